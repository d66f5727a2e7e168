"""What pretrained encoders have in common: loading, batches, the cache and the fingerprint."""

import hashlib
import importlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from torchbandits.checks import require_count
from torchbandits.features.encoders.cache import EmbeddingCache


class Pretrained(nn.Module, ABC):
    """A frozen encoder, by its name on the Hugging Face hub or its folder: -> `[batch, width]`.

    It loads on first use, runs in float32 on `device`, and returns tensors on the CPU. It is not
    a submodule, so `train()` and `.to()` leave it alone. `state_dict` holds a digest of its
    weights in their place, and loading it refuses other weights.

    With `cache`, batches are kept on disk. A single context, as in a live service, never is.
    """

    batches_itself = True

    def __init__(self, model: str | Path, batch_size: int, cache: bool, device: str) -> None:
        super().__init__()
        require_count("batch_size", batch_size)
        self.name, self.batch_size, self.cache = str(model), batch_size, cache
        self.device = (
            ("cuda" if torch.cuda.is_available() else "cpu") if device == "auto" else device
        )

    @abstractmethod
    def load(self) -> nn.Module:
        """The network, on the CPU."""

    @abstractmethod
    def preprocessing(self) -> Any:
        """All that shapes the vectors besides the weights, as JSON values."""

    @abstractmethod
    def key(self, item: Any) -> bytes:
        """The SHA-256 of an input."""

    @abstractmethod
    def encode(self, items: Sequence[Any]) -> Tensor:
        """Run the network on one batch."""

    def size(self, item: Any) -> int:
        """Inputs are batched in order of size, which saves padding."""
        return 0

    @cached_property
    def network(self) -> Any:
        with self.loading():
            network = self.load()
        return network.to(self.device, torch.float32).eval().requires_grad_(False)

    @property
    def weights_digest(self) -> bytes:
        """Taken anew each time, since a user may tune `network` in place."""
        digest = hashlib.sha256()
        for weight in self.network.state_dict().values():
            digest.update(weight.cpu().contiguous().numpy())
        return digest.digest()

    def forward(self, items: Sequence[Any]) -> Tensor:
        if len(items) == 1:
            return self._encode(items)
        keys = [self.key(item) for item in items]
        distinct = dict(zip(keys, items, strict=True))
        cache = EmbeddingCache(self._cache_name()) if self.cache else None
        found = cache.read(keys) if cache else {}
        if missing := {key: item for key, item in distinct.items() if key not in found}:
            found |= self._embed(missing, cache)
        return torch.stack([found[key] for key in keys])

    def _embed(self, items: dict[bytes, Any], cache: EmbeddingCache | None) -> dict[bytes, Tensor]:
        keys = sorted(items, key=lambda key: self.size(items[key]))
        title = f"Embedding with {Path(self.name).name}"
        with tqdm(desc=title, total=len(keys), delay=1, leave=False, disable=None) as progress:

            def compute(keys: Sequence[bytes]) -> Tensor:
                vectors = []
                for start in range(0, len(keys), self.batch_size):
                    batch = keys[start : start + self.batch_size]
                    vectors.append(self._encode([items[key] for key in batch]))
                    progress.update(len(batch))
                return torch.cat(vectors)

            if cache:
                return cache.complete(keys, compute)
            return dict(zip(keys, compute(keys), strict=True))

    def _encode(self, items: Sequence[Any]) -> Tensor:
        with torch.device("cpu"), torch.no_grad():
            return self.encode(items).to("cpu", torch.float32, copy=True)

    def _cache_name(self) -> str:
        settings = json.dumps(
            [type(self).__name__, self.preprocessing()], sort_keys=True, default=str
        )
        return hashlib.sha256(self.weights_digest + settings.encode()).hexdigest()[:32]

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Turn the many ways in which a model can be missing into one line."""
        try:
            with torch.device("cpu"):
                yield
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise FileNotFoundError(
                f"cannot load the model {self.name!r}: pass its name on the Hugging Face hub, "
                f"or its folder ({cause:.160})"
            ) from error

    def get_extra_state(self) -> Tensor:
        return torch.tensor(list(self.weights_digest), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        if bytes(state.tolist()) != self.weights_digest:
            raise ValueError(f"the state was saved with other weights than those of {self.name!r}")

    def extra_repr(self) -> str:
        return repr(self.name)


def encoder_library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"pretrained encoders need {error.name}: pip install 'torchbandits[encoders]'"
        ) from None


def model_settings(config: Any) -> dict[str, Any]:
    """A transformers config, less where it was loaded from."""
    return {key: value for key, value in config.to_dict().items() if not key.startswith("_")}
