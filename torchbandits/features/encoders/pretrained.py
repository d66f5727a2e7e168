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
from torchbandits.devices import pick_device
from torchbandits.features.encoders.cache import EmbeddingCache
from torchbandits.features.encoders.surroundings import MAY_CACHE, USUAL_DEVICE

ROUNDING = 1e-3  # the most by which two passes may differ, relative to a vector's length


class Pretrained(nn.Module, ABC):
    """A frozen encoder, by its name on the Hugging Face hub or its folder: -> `[batch, width]`.

    It loads on first use, runs in float32 on `device`, and returns tensors on the CPU. "auto" is
    the device of the job or the `Bandit` that uses it, and otherwise a GPU if there is one. It is
    not a submodule, so `train()` and `.to()` leave it alone. `state_dict` holds a digest of its
    weights in their place, and loading it refuses other weights.

    With `cache`, batches are kept on disk. Single contexts and those of `choose_batch` never are.
    """

    batches_itself = True

    def __init__(
        self,
        model: str | Path,
        batch_size: int,
        cache: bool,
        device: str,
        revision: str | None = None,
    ) -> None:
        super().__init__()
        require_count("batch_size", batch_size)
        self.name, self.batch_size, self.cache = str(model), batch_size, cache
        self.revision = None if revision is None else str(revision)
        self.follows = device == "auto"
        self.device = str(pick_device(USUAL_DEVICE.get())) if self.follows else device
        self._lacking: list[str] = []
        self._is_checked = False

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

    def follow(self, device: torch.device | str) -> None:
        """Run on `device`, unless this encoder was given one."""
        if self.follows:
            self.device = str(device)
            if "network" in vars(self):
                self.network.to(device)

    @cached_property
    def network(self) -> Any:
        """Weights that the checkpoint lacks are NaN, so that no random layer can pass unseen."""
        with self.loading():
            stream, network = torch.get_rng_state(), self.load()
            if not torch.get_rng_state().equal(stream):
                self._lacking = _blank_differences(network, self.load())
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
        cache = EmbeddingCache(self._cache_name()) if self.cache and MAY_CACHE.get() else None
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
            if not self._is_checked:
                self._check(items[:1])
            return self.encode(items).to("cpu", torch.float32, copy=True)

    def _check(self, items: Sequence[Any]) -> None:
        first, second = self.encode(items), self.encode(items)
        if self._lacking and first.isnan().any():
            raise ValueError(
                f"the checkpoint of {self.name!r} lacks weights that its vectors need, such as "
                f"{self._lacking[0]!r}; they would be random"
            )
        if (first - second).norm() > ROUNDING * first.norm():
            raise ValueError(f"{self.name!r} draws random numbers, so an input has no one vector")
        self._is_checked = True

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
        except ImportError as error:
            cause = str(error).strip().partition("\n")[0].partition(". ")[0]
            raise ImportError(f"cannot load the model {self.name!r}: {cause}") from error
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            at = "" if self.revision is None else f" at the revision {self.revision!r}"
            raise FileNotFoundError(
                f"cannot load the model {self.name!r}{at}: pass its name on the Hugging Face hub, "
                f"or its folder ({cause:.160})"
            ) from error

    def get_extra_state(self) -> Tensor:
        return torch.tensor(list(self.weights_digest), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        if bytes(state.tolist()) != self.weights_digest:
            raise ValueError(f"the state was saved with other weights than those of {self.name!r}")

    def extra_repr(self) -> str:
        return repr(self.name)


def _blank_differences(network: nn.Module, twin: nn.Module) -> list[str]:
    """Set to NaN the weights in which two loads of one checkpoint differ, and name them."""
    own, other = network.state_dict(), twin.state_dict()
    drawn = [name for name, w in own.items() if w.is_floating_point() and not w.equal(other[name])]
    for name in drawn:
        own[name].fill_(torch.nan)
    return drawn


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
