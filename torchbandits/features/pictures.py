"""Opening images safely, and their pixels as tensors."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from torchbandits.checks import require_count
from torchbandits.limits import MAX_IMAGE_PIXELS, MAX_IMAGE_RATIO, require_within

Picture = Image.Image | PurePath


class Pixels(nn.Module):
    """Images, cropped to a square and resized -> `[batch, 3, size, size]` on [0, 1]."""

    reads = "images"
    opens_files = True

    def __init__(self, size: int = 32) -> None:
        super().__init__()
        require_count("size", size)
        self.size = size

    def forward(self, pictures: Sequence[Picture]) -> Tensor:
        squares = [ImageOps.fit(upright_rgb(each), (self.size, self.size)) for each in pictures]
        return torch.from_numpy(np.array(squares)).permute(0, 3, 1, 2).contiguous() / 255


def upright_rgb(picture: Picture) -> Image.Image:
    """The picture as a viewer shows it: turned as its camera noted, and white where clear."""
    with opened(picture) as image:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # Pillow would clip these to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


@contextmanager
def opened(picture: Picture) -> Iterator[Image.Image]:
    """The image, held to the limits before its pixels are read. Errors name the file."""
    name = "the image" if isinstance(picture, Image.Image) else str(picture)
    try:
        if isinstance(picture, Image.Image):
            yield _within_limits(picture, name)
            return
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # ours is lower
            with Image.open(Path(picture)) as image:
                yield _within_limits(image, name)
    except Image.DecompressionBombError:
        raise ValueError(f"{name} has more than {MAX_IMAGE_PIXELS:,} pixels") from None
    except (OSError, SyntaxError) as error:
        raise ValueError(f"{name} is not a readable image: {error}") from None


def _within_limits(image: Image.Image, name: str) -> Image.Image:
    require_within(MAX_IMAGE_PIXELS, image.width * image.height, name, "pixels")
    if max(image.size) > MAX_IMAGE_RATIO * min(image.size):  # resizing by the short side explodes
        raise ValueError(f"{name} is more than {MAX_IMAGE_RATIO} times as long as it is wide")
    return image
