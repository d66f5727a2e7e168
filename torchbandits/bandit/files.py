"""A saved bandit's file: safetensors, with a format version, a JSON record and a checksum."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save, save_file
from torch import Tensor

from torchbandits.data.codec import ContextCodec
from torchbandits.files import replacing
from torchbandits.migrate.bandit import saved_bandit
from torchbandits.state import Tensors

FORMAT = 3
READABLE = ("1", "2", "3")
MARKER = "torchbandits_bandit"
CHECKSUM = "checksum"


class Contents(NamedTuple):
    record: dict[str, Any]
    codec: ContextCodec
    tensors: Tensors


def write(path: str | Path, contents: Contents) -> None:
    path = Path(path).expanduser()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {path.parent}")
    try:
        with replacing(path) as scratch:
            save_file(_sealed(contents), scratch, {MARKER: str(FORMAT)})
    except SafetensorError as error:
        raise OSError(f"cannot save {path}: {error}") from None


def read(path: str | Path) -> Contents:
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"there is no saved bandit at {path}")
    with _naming_damage(path), safe_open(path, "pt", device="cpu") as file:
        version = _checked_format(path, (file.metadata() or {}).get(MARKER))
        # Copied, since they are views of the file.
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        return _opened(tensors, version)


def to_bytes(contents: Contents) -> bytes:
    """What `write` would put in a file."""
    return save(_sealed(contents), {MARKER: str(FORMAT)})


def from_bytes(data: bytes, name: str) -> Contents:
    with _naming_damage(name):
        tensors, header = load(data), json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        version = _checked_format(name, header["__metadata__"][MARKER])
        return _opened(tensors, version)


def _sealed(contents: Contents) -> Tensors:
    """The record is a tensor of bytes, since safetensors limits the size of its metadata."""
    record, codec, tensors = contents
    tensors = tensors | {
        "record": as_tensor(json.dumps(record).encode()),
        "contexts": as_tensor(codec.blob),
    }
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    return tensors | {CHECKSUM: torch.tensor(_checksum(tensors), device="cpu")}


def _opened(tensors: Tensors, version: int) -> Contents:
    if version > 1 and tensors.pop(CHECKSUM).tolist() != _checksum(tensors):
        raise SafetensorError("its checksum does not match")
    record = json.loads(tensors.pop("record").numpy().tobytes())
    codec = ContextCodec(tensors.pop("contexts").numpy().tobytes())
    if version < FORMAT:
        record, tensors = saved_bandit(version, record, codec, tensors)
    return Contents(record, codec, tensors)


def _checksum(tensors: Tensors) -> int:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            flat = tensor.detach().as_strided((tensor.numel(),), (1,))
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum


@contextmanager
def _naming_damage(name: object) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, KeyError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{name} is truncated, damaged or not a saved bandit: {error}") from None


def _checked_format(path: object, version: str | None) -> int:
    if version is None:
        raise ValueError(f"{path} is a safetensors file, but not a saved bandit")
    if version not in READABLE:
        raise ValueError(
            f"{path} has format {version:.20}, and this version of torchbandits reads "
            f"formats up to {FORMAT}: upgrade torchbandits"
        )
    return int(version)


def as_tensor(data: bytes | bytearray) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())
