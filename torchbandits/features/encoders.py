"""Pretrained encoders of text and of images as feature maps."""

import hashlib
import importlib
import inspect
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

from torchbandits.checks import require_count
from torchbandits.devices import pick_device
from torchbandits.features.cache import EmbeddingCache
from torchbandits.features.pictures import Picture, upright_rgb

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DINOV2 = "facebook/dinov2-small"
MASKED_AUTOENCODER = "vit_mae"  # it shuffles patches and hides most of them, also in eval mode
ROUNDING = 1e-3  # the most by which two passes may differ, relative to a vector's length

# What the job or the service around an encoder tells it, however deep in a map it lies.
USUAL_DEVICE = ContextVar("USUAL_DEVICE", default="auto")
MAY_CACHE = ContextVar("MAY_CACHE", default=True)


def encoders_on(device: str) -> AbstractContextManager[None]:
    """Encoders that are made within it, with no device of their own, take this one."""
    return _setting(USUAL_DEVICE, device)


def uncached() -> AbstractContextManager[None]:
    """For a service's live contexts, which seldom recur and would fill the cache without end."""
    return _setting(MAY_CACHE, False)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class Pretrained(nn.Module, ABC):
    """A frozen encoder, by its name on the Hugging Face hub or its folder: -> `[batch, width]`.

    It loads on first use, runs in float32 on `device`, and returns tensors on the CPU. "auto" is
    the device of the job or the `Bandit` that uses it, and otherwise a GPU if there is one. It is
    not a submodule, so `train()` and `.to()` leave it alone. `state_dict` holds a digest of its
    weights in their place, and loading it refuses other weights.

    With `cache`, batches are kept on disk. Single contexts and those of `choose_batch` never are.
    """

    reads: str
    example: Any  # any input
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

    @abstractmethod
    def encode_layers(self, items: Sequence[Any]) -> list[Tensor]:
        """Each hidden state's mean over tokens or pixels, `[batch, width]`, from one pass."""

    @cached_property
    def layer_widths(self) -> list[int]:
        """Layer 0 is the input's embedding, and layer n the output of block n."""
        with torch.device("cpu"), torch.no_grad():
            return [layer.shape[1] for layer in self.encode_layers([self.example])]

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

    def forward(self, items: Sequence[Any], layers: tuple[int, ...] = ()) -> Tensor:
        """With `layers`, those side by side in place of the model's own vector."""
        if len(items) == 1:
            return self._encode(items, layers)
        keys = [self.key(item) for item in items]
        distinct = dict(zip(keys, items, strict=True))

        def compute(keys: Sequence[bytes]) -> Iterator[Tensor]:
            starts, title = range(0, len(keys), self.batch_size), f"Embedding with {self.name}"
            for start in tqdm(starts, title, unit="batch", delay=1, leave=False, disable=None):
                batch = keys[start : start + self.batch_size]
                yield from self._encode([distinct[key] for key in batch], layers)

        order = list(distinct)
        if self.reads == "texts":  # those of a like length share a batch, which saves padding
            order.sort(key=lambda key: len(distinct[key]))
        if self.cache and MAY_CACHE.get():
            found = EmbeddingCache(self._cache_name(layers)).complete(order, compute)
        else:
            found = dict(zip(order, compute(order), strict=True))
        return torch.stack([found[key] for key in keys])

    def _encode(self, items: Sequence[Any], layers: tuple[int, ...]) -> Tensor:
        with torch.device("cpu"), torch.no_grad():
            if not self._is_checked:
                self._check(items[:1])
            every = self.encode_layers(items) if layers else [self.encode(items)]
            return torch.cat([every[layer] for layer in layers or [0]], -1).to("cpu", torch.float32)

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

    def _cache_name(self, layers: tuple[int, ...]) -> str:
        settings = [type(self).__name__, self.preprocessing(), *layers]
        text = json.dumps(settings, sort_keys=True, default=str)
        return hashlib.sha256(self.weights_digest + text.encode()).hexdigest()[:32]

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


def mean_of(state: Tensor, mask: Tensor | None = None) -> Tensor:
    """Of `[batch, tokens, width]` over the tokens in `mask`, or of `[batch, channels, ...]`."""
    if state.ndim > 3:
        return state.flatten(2).mean(2)
    if mask is None:
        return state.mean(1)
    mask = mask.to(state.device, torch.bool).unsqueeze(-1)
    return state.where(mask, 0).sum(1) / mask.sum(1).clamp_min(1)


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


class TextEmbedding(Pretrained):
    """Any sentence-transformers model: a list of strings -> `[batch, width]`.

    `prefix` goes before each text. By default it is the prompt in the model's own config: its
    default one, or that for queries. The e5 models state none, and get "query: ", with which they
    were trained. The model cuts a text at its own limit of tokens.
    """

    reads, example = "texts", "a"

    def __init__(
        self,
        model: str | Path = MINILM,
        prefix: str | None = None,
        *,
        batch_size: int = 64,
        cache: bool = True,
        device: str = "auto",
        revision: str | None = None,
    ) -> None:
        super().__init__(model, batch_size, cache, device, revision)
        self.prefix = prefix

    def load(self) -> nn.Module:
        library = encoder_library("sentence_transformers")
        return library.SentenceTransformer(self.name, device="cpu", revision=self.revision)

    def preprocessing(self) -> Any:
        network = self.network
        # Not the whole tokenizer: each call changes the padding that it would save.
        tokenizer = getattr(network.tokenizer, "backend_tokenizer", network.tokenizer)
        steps = [getattr(tokenizer, step, None) for step in ("normalizer", "pre_tokenizer")]
        configs = [part.auto_model.config for part in network if hasattr(part, "auto_model")]
        return {
            "prefix": self._openings(),
            "tokens": [network.max_seq_length, tokenizer.get_vocab(), steps],
            "modules": repr(network),
            "models": list(map(model_settings, configs)),
        }

    def key(self, item: str) -> bytes:
        return hashlib.sha256(item.encode(errors="replace")).digest()

    def encode(self, items: Sequence[str]) -> Tensor:
        prefix, prompt = self._openings()
        texts = [prefix + text.encode(errors="replace").decode() for text in items]
        options = {"convert_to_tensor": True, "show_progress_bar": False}
        return self.network.encode(texts, prompt=prompt, batch_size=len(texts), **options)

    def encode_layers(self, items: Sequence[str]) -> list[Tensor]:
        network, (prefix, prompt) = self.network, self._openings()
        if not hasattr(network[0], "auto_model"):
            raise ValueError(f"{self.name!r} is not a transformer, and has no layers")
        texts = [(prompt or "") + prefix + text.encode(errors="replace").decode() for text in items]
        options = {"padding": True, "truncation": True, "max_length": network.max_seq_length}
        tokens = network.tokenizer(texts, return_tensors="pt", **options).to(self.device)
        states = network[0].auto_model(**tokens, output_hidden_states=True).hidden_states
        return [mean_of(state, tokens["attention_mask"]) for state in states]

    def _openings(self) -> tuple[str, str | None]:
        """The prefix, and the model's own prompt, which its pooling may leave out."""
        prompts = self.network.prompts
        prompt = prompts.get(self.network.default_prompt_name)
        if self.prefix is not None:
            return self.prefix, prompt
        if own := prompt or prompts.get("query"):
            return "", own
        return "query: " if _is_e5(self.name) else "", prompt

    def forward(self, items: Sequence[str], layers: tuple[int, ...] = ()) -> Tensor:
        if isinstance(items, str) or not all(isinstance(item, str) for item in items):
            raise ValueError("TextEmbedding takes a list of strings")
        return super().forward(items, layers)


def _is_e5(model: str) -> bool:
    """The hub's client keeps a model in `models--OWNER--NAME/snapshots/REVISION`."""
    path = Path(model).absolute()
    folder = path.parent.parent if path.parent.name == "snapshots" else path
    return "e5" in folder.name.lower().split("-")


class ImageEmbedding(Pretrained):
    """Any vision model of transformers: a list of PIL images or paths -> `[batch, width]`.

    The vector is the model's pooled output, if the checkpoint has the weights for that. Otherwise
    it is the last layer's class token, or without one the mean of its tokens or pixels.
    """

    reads, example = "images", Image.new("RGB", (224, 224))
    opens_files = True

    def __init__(
        self,
        model: str | Path = DINOV2,
        *,
        batch_size: int = 16,
        cache: bool = True,
        device: str = "auto",
        revision: str | None = None,
    ) -> None:
        super().__init__(model, batch_size, cache, device, revision)

    def load(self) -> nn.Module:
        library = encoder_library("transformers")
        network = library.AutoModel.from_pretrained(self.name, revision=self.revision)
        if network.config.model_type == MASKED_AUTOENCODER:
            network.config.mask_ratio = 0.0
        return getattr(network, "vision_model", network)  # the half of CLIP that sees

    @cached_property
    def processor(self) -> Any:
        library = encoder_library("transformers")
        with self.loading():
            return library.AutoImageProcessor.from_pretrained(self.name, revision=self.revision)

    def preprocessing(self) -> Any:
        processor = self.processor
        settings = model_settings(self.network.config)
        return [settings, type(processor), processor.to_dict(), self._has_class_token]

    def key(self, item: Picture) -> bytes:
        if isinstance(item, Image.Image):
            image = upright_rgb(item)
            return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
        with Path(item).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    def encode(self, items: Sequence[Picture]) -> Tensor:
        return torch.cat([self._vectors(self.network(**batch)) for batch in self._batches(items)])

    def encode_layers(self, items: Sequence[Picture]) -> list[Tensor]:
        found = []
        for batch in self._batches(items):
            states = self.network(**batch, output_hidden_states=True).hidden_states
            mask = batch.get("pixel_attention_mask", batch.get("attention_mask"))
            found.append([mean_of(state, mask) for state in states])
        return [torch.cat(layer) for layer in zip(*found, strict=True)]

    def _batches(self, items: Sequence[Picture]) -> Iterator[dict[str, Tensor]]:
        """What the processor makes, as far as the network takes it. Unequal shapes go singly."""
        inputs = [self.processor(upright_rgb(item), return_tensors="pt") for item in items]
        taken = inspect.signature(self.network.forward).parameters
        names = {key: key for key in inputs[0] if key in taken or key == "pixel_values"}
        if "pixel_attention_mask" in inputs[0].keys() - taken:  # SigLIP2 in transformers 4
            names["attention_mask"] = "pixel_attention_mask"
        is_even = len({each.pixel_values.shape for each in inputs}) == 1
        for group in [inputs] if is_even else [[each] for each in inputs]:
            batch = {name: torch.cat([each[key] for each in group]) for name, key in names.items()}
            if self.network.config.model_type == MASKED_AUTOENCODER:
                patches = self.network.embeddings.patch_embeddings.num_patches
                batch["noise"] = torch.arange(patches).expand(len(group), -1)  # their order
            yield {key: part.to(self.device) for key, part in batch.items()}

    def _vectors(self, output: Any) -> Tensor:
        pooled = getattr(output, "pooler_output", None)
        if pooled is not None and not pooled.isnan().all():
            return pooled.flatten(1)
        if (hidden := getattr(output, "last_hidden_state", None)) is None:
            raise ValueError(f"{self.name!r} returns no hidden state to take as an image's vector")
        return hidden[:, 0] if hidden.ndim == 3 and self._has_class_token else mean_of(hidden)

    @property
    def _has_class_token(self) -> bool:
        names = (name for name, _ in self.network.named_parameters())
        return any(name.endswith(("cls_token", "class_embedding")) for name in names)
