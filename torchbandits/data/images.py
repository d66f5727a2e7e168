"""A folder of images, with a subfolder for each class."""

from pathlib import Path

import torch
from torch import Tensor

from torchbandits.features.contexts import Contexts
from torchbandits.limits import MAX_ARMS, MAX_ROWS, require_within

# Formats that Pillow decodes by itself. HEIC is here so that it is refused, and not passed over.
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".pbm", ".heic"}


def read_images(path: str | Path) -> tuple[Contexts, Tensor, list[str]]:
    """The files, each one's class, `[files]`, and the classes' names. No image is opened yet."""
    root = Path(str(path)).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(f"`path`: there is no folder {root}")
    folders = sorted(each for each in root.iterdir() if each.is_dir() and _visible(each.name))
    require_within(MAX_ARMS, len(folders), str(root), "subfolders")
    if len(folders) < 2:
        raise ValueError(f"`path={root}` must have a subfolder for each class, and two or more")
    files: list[Path] = []
    labels: list[int] = []
    for label, folder in enumerate(folders):
        found = _images_in(folder)
        files += found
        labels += [label] * len(found)
        require_within(MAX_ROWS, len(files), str(root), "images")
    names = [file.relative_to(root).as_posix() for file in files]
    contexts = Contexts(images=files, names=names)
    return contexts, torch.tensor(labels, device="cpu"), [folder.name for folder in folders]


def _images_in(folder: Path) -> list[Path]:
    files = sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in SUFFIXES
        and file.is_file()
        and all(map(_visible, file.relative_to(folder).parts))
    )
    if not files:
        raise ValueError(f"the class folder {folder} holds no images")
    return files


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"
