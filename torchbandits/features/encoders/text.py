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

    `prefix` goes before each text; by default it is "query: " for the e5 models, which were
    trained with it. The model cuts a text at its own limit of tokens.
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
    ) -> None:
        super().__init__(model, batch_size, cache, device)
        is_e5 = "e5" in Path(self.name).name.lower().split("-")
        self.prefix = ("query: " if is_e5 else "") if prefix is None else prefix

    def load(self) -> nn.Module:
        library = encoder_library("sentence_transformers")
        return library.SentenceTransformer(self.name, device="cpu")

    def preprocessing(self) -> Any:
        network = self.network
        # Not the whole tokenizer: each call changes the padding that it would save.
        tokenizer = getattr(network.tokenizer, "backend_tokenizer", network.tokenizer)
        steps = [getattr(tokenizer, step, None) for step in ("normalizer", "pre_tokenizer")]
        return {
            "prefix": [self.prefix, network.prompts.get(network.default_prompt_name)],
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
        texts = [self.prefix + text.encode(errors="replace").decode() for text in items]
        return self.network.encode(
            texts, batch_size=len(texts), convert_to_tensor=True, show_progress_bar=False
        )

    def forward(self, items: Sequence[str]) -> Tensor:
        if isinstance(items, str) or not all(isinstance(item, str) for item in items):
            raise ValueError("TextEmbedding takes a list of strings")
        return super().forward(items)
