"""Embeddings on disk, so that a text or an image goes through an encoder once."""

import hashlib
import os
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from torchbandits.files import replacing

FORMAT = "1"
VARIABLE = "TORCHBANDITS_CACHE"
SHARD = 1_024  # rows in a file: the most work that a killed job loses
KEY_BYTES = 32

Compute = Callable[[Sequence[bytes]], Iterator[Tensor]]  # yields the vector of each key


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "torchbandits"
    return Path(os.environ.get(VARIABLE) or usual).expanduser()


class EmbeddingCache:
    """One encoder's vectors, by the SHA-256 of each input.

    `encoder` is a digest of the weights and the preprocessing, so other weights never find these
    files. A file is written whole and never changed; one that fails its checksum is passed over.
    """

    def __init__(self, encoder: str) -> None:
        self.folder = cache_folder() / f"embeddings-{FORMAT}" / encoder

    def read(self, keys: Sequence[bytes]) -> dict[bytes, Tensor]:
        """The vectors of those keys that are stored."""
        wanted = set(keys)
        found: dict[bytes, Tensor] = {}
        for path in sorted(self.folder.glob("[!.]*.safetensors")):
            if wanted:
                found |= (rows := _read_shard(path, wanted))
                wanted -= rows.keys()
        return found

    def complete(self, keys: Sequence[bytes], compute: Compute) -> dict[bytes, Tensor]:
        """The vectors of all keys. A parallel job waits for the missing ones, then reads them."""
        if len(found := self.read(keys)) == len(keys):
            return found
        with ExitStack() as held:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(self.folder / "lock"))
            except OSError as error:
                self._warn(error)
            found |= self.read([key for key in keys if key not in found])
            missing = [key for key in keys if key not in found]
            vectors = compute(missing)
            for start in range(0, len(missing), SHARD):
                found |= (shard := dict(zip(missing[start : start + SHARD], vectors, strict=False)))
                self._write(list(shard), torch.stack(list(shard.values())))
        return found

    def _write(self, keys: Sequence[bytes], vectors: Tensor) -> None:
        packed = torch.frombuffer(bytearray().join(keys), dtype=torch.uint8).view(-1, KEY_BYTES)
        tensors = {"keys": packed, "vectors": vectors.contiguous()}
        metadata = {"format": FORMAT, "sha256": _checksum(*tensors.values())}
        try:
            with replacing(self.folder / f"{uuid.uuid4().hex}.safetensors") as scratch:
                save_file(tensors, scratch, metadata)
        except (OSError, SafetensorError) as error:
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        warnings.warn(f"embeddings are not cached ({error}): set {VARIABLE}", stacklevel=2)


def _read_shard(path: Path, wanted: set[bytes]) -> dict[bytes, Tensor]:
    try:
        with safe_open(path, "pt", device="cpu") as shard:
            keys = shard.get_tensor("keys")
            rows = {key: row for row, key in enumerate(map(bytes, keys.numpy())) if key in wanted}
            if not rows:
                return {}
            vectors = shard.get_tensor("vectors")
            sound = shard.metadata() == {"format": FORMAT, "sha256": _checksum(keys, vectors)}
    except (OSError, SafetensorError):
        return {}
    return dict(zip(rows, vectors[list(rows.values())], strict=True)) if sound else {}


def _checksum(keys: Tensor, vectors: Tensor) -> str:
    return hashlib.sha256(keys.numpy().tobytes() + vectors.numpy().tobytes()).hexdigest()
