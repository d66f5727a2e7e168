"""Whether the kernels or the torch code run."""

import os

import torch
from torch import Tensor
from torch.compiler import is_compiling

VARIABLE = "TORCHBANDITS_KERNELS"
NOTICE = "torchbandits: compiling CPU kernels, once for this install\n"
DTYPES = frozenset({torch.float32, torch.float64, torch.int64, torch.bool})

_enabled = os.environ.get(VARIABLE, "").strip().lower() not in ("0", "false", "no", "off")


class use_kernels:
    """Turn the kernels on or off for the whole process, or for the length of a `with` block."""

    def __init__(self, enabled: bool) -> None:
        global _enabled
        if not isinstance(enabled, bool):
            raise ValueError(f"kernels must be true or false, not {enabled!r}")
        self.before, _enabled = _enabled, enabled

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        use_kernels(self.before)


def kernels_enabled() -> bool:
    return _enabled


def applies(*tensors: Tensor | None) -> bool:
    """Whether a kernel may take these: plain CPU tensors that no gradient or graph depends on."""
    if is_compiling() or not _enabled:
        return False
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) is not Tensor
            or not tensor.is_cpu
            or tensor.requires_grad
            or tensor.dtype not in DTYPES
        ):
            return False
    return True
