"""Pretrained text encoders as feature maps."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from torchbandits.features.encoders.pretrained import Pretrained, encoder_library, model_settings

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class TextEmbedding(Pretrained):
    """Any sentence-transformers model: a list of strings -> `[batch, width]`.

    `prefix` goes before each text. By default it is the prompt in the model's own config: its
    default one, or that for queries. The e5 models state none, and get "query: ", with which they
    were trained. The model cuts a text at its own limit of tokens.
    """

    reads = "texts"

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
        self.has_given_prefix = prefix is not None
        self.prefix = ("query: " if _is_e5(self.name) else "") if prefix is None else prefix

    def load(self) -> nn.Module:
        library = encoder_library("sentence_transformers")
        return library.SentenceTransformer(self.name, device="cpu", revision=self.revision)

    def preprocessing(self) -> Any:
        network = self.network
        # Not the whole tokenizer: each call changes the padding that it would save.
        tokenizer = getattr(network.tokenizer, "backend_tokenizer", network.tokenizer)
        steps = [getattr(tokenizer, step, None) for step in ("normalizer", "pre_tokenizer")]
        return {
            "prefix": self._openings(),
            "tokens": [network.max_seq_length, tokenizer.get_vocab(), steps],
            "modules": repr(network),
            "models": [
                model_settings(m.auto_model.config) for m in network if hasattr(m, "auto_model")
            ],
        }

    def key(self, item: str) -> bytes:
        return hashlib.sha256(item.encode(errors="replace")).digest()

    def size(self, item: str) -> int:
        return len(item)

    def encode(self, items: Sequence[str]) -> Tensor:
        prefix, prompt = self._openings()
        texts = [prefix + text.encode(errors="replace").decode() for text in items]
        options = {"convert_to_tensor": True, "show_progress_bar": False}
        return self.network.encode(texts, prompt=prompt, batch_size=len(texts), **options)

    def _openings(self) -> tuple[str, str | None]:
        """The prefix, and the model's own prompt, which its pooling may leave out."""
        prompts = self.network.prompts
        prompt = prompts.get(self.network.default_prompt_name)
        if not self.has_given_prefix and (own := prompt or prompts.get("query")):
            return "", own
        return self.prefix, prompt

    def forward(self, items: Sequence[str]) -> Tensor:
        if isinstance(items, str) or not all(isinstance(item, str) for item in items):
            raise ValueError("TextEmbedding takes a list of strings")
        return super().forward(items)


def _is_e5(model: str) -> bool:
    """The hub's client keeps a model in `models--OWNER--NAME/snapshots/REVISION`."""
    path = Path(model).absolute()
    folder = path.parent.parent if path.parent.name == "snapshots" else path
    return "e5" in folder.name.lower().split("-")
