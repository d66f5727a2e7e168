"""Pretrained image encoders as feature maps."""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from torchbandits.features.encoders.pretrained import Pretrained, encoder_library, model_settings
from torchbandits.features.inputs.pictures import Picture, upright_rgb

DINOV2 = "facebook/dinov2-small"


class ImageEmbedding(Pretrained):
    """Any vision model of transformers: a list of PIL images or paths -> `[batch, width]`."""

    reads = "images"
    opens_files = True

    def __init__(
        self,
        model: str | Path = DINOV2,
        *,
        batch_size: int = 16,
        cache: bool = True,
        device: str = "auto",
    ) -> None:
        super().__init__(model, batch_size, cache, device)

    def load(self) -> nn.Module:
        network = encoder_library("transformers").AutoModel.from_pretrained(self.name)
        return getattr(network, "vision_model", network)  # the half of CLIP that sees

    @cached_property
    def processor(self) -> Any:
        library = encoder_library("transformers")
        with self.loading():
            return library.AutoImageProcessor.from_pretrained(self.name)

    def preprocessing(self) -> Any:
        processor = self.processor
        return [model_settings(self.network.config), type(processor), processor.to_dict()]

    def key(self, item: Picture) -> bytes:
        if isinstance(item, Image.Image):
            image = upright_rgb(item)
            return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
        with Path(item).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    def encode(self, items: Sequence[Picture]) -> Tensor:
        pixels = [
            self.processor(upright_rgb(item), return_tensors="pt").pixel_values for item in items
        ]
        output = self.network(pixel_values=torch.cat(pixels).to(self.device))
        pooled = getattr(output, "pooler_output", None)
        return output.last_hidden_state[:, 0] if pooled is None else pooled.flatten(1)
