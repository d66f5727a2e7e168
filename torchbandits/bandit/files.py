"""A saved bandit's file: safetensors, with a format version, a JSON record and a checksum."""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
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
    with replacing(path) as scratch:
        scratch.write_bytes(to_bytes(contents))


def read(path: str | Path) -> Contents:
    path = Path(path).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"there is no saved bandit at {path}")
    return from_bytes(path.read_bytes(), str(path))


def to_bytes(contents: Contents) -> bytes:
    """The record is a tensor of bytes, since safetensors limits the size of its metadata."""
    record, codec, tensors = contents
    tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    tensors |= {"record": _tensor(json.dumps(record).encode()), "contexts": _tensor(codec.blob)}
    tensors[CHECKSUM] = torch.tensor(_checksum(tensors), device="cpu")
    return save(tensors, {MARKER: str(FORMAT)})


def from_bytes(data: bytes, name: str) -> Contents:
    try:
        tensors, header = load(data), json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        if (version := header["__metadata__"][MARKER]) not in READABLE:
            raise ValueError(
                f"{name} has format {version:.20}, and this version of torchbandits reads "
                f"formats up to {FORMAT}: upgrade torchbandits"
            )
        if version != "1" and tensors.pop(CHECKSUM).tolist() != _checksum(tensors):
            raise SafetensorError("its checksum does not match")
        record = json.loads(tensors.pop("record").numpy().tobytes())
        codec = ContextCodec(tensors.pop("contexts").numpy().data)
        if int(version) < FORMAT:
            record, tensors = saved_bandit(int(version), record, codec, tensors)
    except (SafetensorError, KeyError, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{name} is truncated, damaged or not a saved bandit: {error}") from None
    return Contents(record, codec, tensors)


def _checksum(tensors: Tensors) -> int:
    checksum = 0
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), checksum)
        if tensor.numel():
            flat = tensor.detach().as_strided((tensor.numel(),), (1,))
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum


def _tensor(data: bytes | bytearray) -> Tensor:
    """A `bytearray`, which may hold a whole catalogue, is not copied."""
    return torch.from_numpy(np.require(np.frombuffer(data, np.uint8), requirements="W"))
