"""A small module's state among the JSON values of a record."""

from typing import Any

import torch
from torch import nn

from torchbandits.bandit.inputs.contexts import ContextCodec


def pack_module(module: nn.Module, codec: ContextCodec) -> dict[str, Any]:
    return {name: codec.pack(part.numpy()) for name, part in module.state_dict().items()}


def unpack_module(module: nn.Module, record: dict[str, Any], codec: ContextCodec) -> None:
    module.load_state_dict({name: torch.from_numpy(codec.unpack(p)) for name, p in record.items()})
