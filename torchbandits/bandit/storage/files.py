"""A saved bandit's file: safetensors, with a format version and one JSON record."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from torchbandits.bandit.inputs.contexts import ContextCodec
from torchbandits.files import replacing

FORMAT = 2
READABLE = ("1", "2")  # format 1 lacks what only later editions keep
MARKER = "torchbandits_bandit"

Tensors = dict[str, Tensor]


def write(path: str | Path, record: dict[str, Any], codec: ContextCodec, tensors: Tensors) -> None:
    """The record is a tensor of bytes, since safetensors limits the size of its metadata."""
    path = Path(path).expanduser()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {path.parent}")
    parts = {"record": bytearray(json.dumps(record).encode()), "contexts": codec.blob}
    tensors = tensors | {k: torch.from_numpy(np.frombuffer(v, np.uint8)) for k, v in parts.items()}
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    try:
        with replacing(path) as scratch:
            save_file(tensors, scratch, {MARKER: str(FORMAT)})
    except SafetensorError as error:
        raise OSError(f"cannot save {path}: {error}") from None


def read(path: str | Path) -> tuple[dict[str, Any], ContextCodec, Tensors]:
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"there is no saved bandit at {path}")
    try:
        with safe_open(path, "pt", device="cpu") as file:
            _check_format(path, (file.metadata() or {}).get(MARKER))
            # Copied, since they are views of the file.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        record = json.loads(tensors.pop("record").numpy().tobytes())
        return record, ContextCodec(tensors.pop("contexts").numpy().tobytes()), tensors
    except (SafetensorError, KeyError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is truncated, damaged or not a saved bandit: {error}") from None


def _check_format(path: Path, version: str | None) -> None:
    if version is None:
        raise ValueError(f"{path} is a safetensors file, but not a saved bandit")
    if version not in READABLE:
        raise ValueError(
            f"{path} has format {version:.20}, and this version of torchbandits reads "
            f"formats up to {FORMAT}: upgrade torchbandits"
        )


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    """The inverse of `prefixed`, which leaves the other tensors out."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
