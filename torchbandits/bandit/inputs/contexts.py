"""Private copies of contexts, which outlive the caller's and can be saved without pickle."""

import math
from collections.abc import Iterable
from numbers import Real
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbandits.data.codec import Context, ContextCodec
from torchbandits.features.contexts import is_row

__all__ = ["Context", "ContextCodec", "form_of", "snapshot", "snapshots"]

PLAIN = frozenset(map(np.dtype, ("float32", "float64", "int64")))  # copied as they are
IMAGE_SIDE = 256  # images are kept at this shorter side, which is more than encoders take


def snapshot(context: Any) -> Context:
    """A copy in one of the forms of `Context`. Arrays of whole numbers stay so: they may be ids."""
    if type(context) is np.ndarray and context.dtype in PLAIN and context.ndim and context.size:
        return context.copy()
    if isinstance(context, np.ndarray) and context.dtype.kind in "biuf":
        return _array(np.array(context, context.dtype.newbyteorder("="), order="C"))
    if isinstance(context, Tensor):
        values = context.detach().cpu()
        return snapshot((values.float() if values.dtype == torch.bfloat16 else values).numpy())
    if context is None or isinstance(context, str):
        return context
    if is_row(context):
        return _row(context)
    if isinstance(context, PurePath) or hasattr(context, "getbands"):
        return _image(context)
    try:
        return _array(np.array(context).astype(np.float64, casting="same_kind"))
    except (TypeError, ValueError):
        raise ValueError(
            "a context must be a string, a vector of numbers, a dict, a pandas row, an image or "
            f"None, not {context!r:.60}"
        ) from None


def snapshots(contexts: Any) -> list[Context]:
    """Of a batch: a DataFrame, a tensor or an array `[batch, ...]`, or any other sequence."""
    if hasattr(contexts, "columns"):
        contexts = contexts.to_dict("records")
    if isinstance(contexts, str | dict) or not isinstance(contexts, Iterable):
        raise ValueError(f"a batch of contexts must be a sequence, not {contexts!r:.60}")
    return [snapshot(context) for context in contexts]


def form_of(context: Context) -> str:
    if isinstance(context, np.ndarray):
        return "a vector"
    if isinstance(context, str):
        return "a string"
    if isinstance(context, dict):
        return "a row"
    return "None" if context is None else "an image"


def _array(values: np.ndarray) -> np.ndarray:
    if values.size == 0:
        raise ValueError("a context must not be empty; pass None if there is none")
    return values if values.ndim else values[None]


def _row(row: Any) -> dict[str, Any]:
    if hasattr(row, "columns"):
        raise ValueError("a context is one row; for a whole DataFrame use choose_batch")
    return {str(name): _cell(name, cell) for name, cell in row.items()}


def _cell(name: object, cell: Any) -> str | float | None:
    if isinstance(cell, np.generic | Tensor | np.ndarray) and cell.ndim == 0:
        cell = cell.item()
    if cell is None or isinstance(cell, str):
        return cell
    if isinstance(cell, int):
        return int(cell)
    if isinstance(cell, Real):
        if math.isinf(cell):
            raise ValueError(f"the column {name!r} holds infinity")
        return None if math.isnan(cell) else float(cell)
    if hasattr(cell, "__len__"):
        raise ValueError(f"the column {name!r} must hold one number or string, not {cell!r:.60}")
    return None if str(cell) in ("<NA>", "NaT") else str(cell)


def _image(picture: Any) -> Any:
    from torchbandits.features.pictures import upright_rgb

    image = upright_rgb(picture)
    ratio = IMAGE_SIDE / min(image.size)
    if ratio >= 1:
        return image
    return image.resize((round(image.width * ratio), round(image.height * ratio)))
