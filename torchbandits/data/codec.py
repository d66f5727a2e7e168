"""Contexts in a saved file or a store, with no pickle and no rounding."""

import math
from typing import Any

import numpy as np

Context = Any  # None, a string, a NumPy array, a dict of plain cells, or an RGB image


class ContextCodec:
    """Contexts to JSON values and back. The numbers of arrays and images lie in one `blob`."""

    def __init__(self, blob: bytes = b"") -> None:
        self.blob = bytearray(blob)

    def pack(self, context: Context) -> Any:
        if context is None or isinstance(context, str | dict):
            return context
        values, start = np.asarray(context), len(self.blob)
        self.blob += values.tobytes()
        return [values is not context, values.dtype.str, values.shape, start]

    def unpack(self, record: Any) -> Context:
        if not isinstance(record, list):
            return record
        is_image, dtype, shape, start = record
        values = np.frombuffer(self.blob, dtype, math.prod(shape), start).reshape(shape).copy()
        if not is_image:
            return values
        from PIL import Image

        return Image.fromarray(values)
