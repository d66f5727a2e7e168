"""Pretrained image encoders as feature maps."""

import hashlib
import inspect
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
MASKED_AUTOENCODER = "vit_mae"  # it shuffles patches and hides most of them, also in eval mode


class ImageEmbedding(Pretrained):
    """Any vision model of transformers: a list of PIL images or paths -> `[batch, width]`.

    The vector is the model's pooled output, if the checkpoint has the weights for that. Otherwise
    it is the last layer's class token, or without one the mean of its tokens or pixels.
    """

    reads = "images"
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
        inputs = [self.processor(upright_rgb(item), return_tensors="pt") for item in items]
        if len({each.pixel_values.shape for each in inputs}) > 1:
            return torch.cat([self._vectors([each]) for each in inputs])
        return self._vectors(inputs)

    def _vectors(self, inputs: Sequence[Any]) -> Tensor:
        output = self.network(**self._arguments(inputs))
        pooled = getattr(output, "pooler_output", None)
        if pooled is not None and not pooled.isnan().all():
            return pooled.flatten(1)
        if (hidden := getattr(output, "last_hidden_state", None)) is None:
            raise ValueError(f"{self.name!r} returns no hidden state to take as an image's vector")
        if hidden.ndim > 3:
            return hidden.flatten(2).mean(2)
        return hidden[:, 0] if self._has_class_token else hidden.mean(1)

    def _arguments(self, inputs: Sequence[Any]) -> dict[str, Tensor]:
        """What the processor made, joined into a batch, as far as the network takes it."""
        taken = inspect.signature(self.network.forward).parameters
        names = {key: key for key in inputs[0] if key in taken or key == "pixel_values"}
        if "pixel_attention_mask" in inputs[0].keys() - taken:  # SigLIP2 in transformers 4
            names["attention_mask"] = "pixel_attention_mask"
        batch = {name: torch.cat([each[key] for each in inputs]) for name, key in names.items()}
        if self.network.config.model_type == MASKED_AUTOENCODER:
            patches = self.network.embeddings.patch_embeddings.num_patches
            batch["noise"] = torch.arange(patches).expand(len(inputs), -1)  # their order
        return {key: part.to(self.device) for key, part in batch.items()}

    @property
    def _has_class_token(self) -> bool:
        names = (name for name, _ in self.network.named_parameters())
        return any(name.endswith(("cls_token", "class_embedding")) for name in names)
