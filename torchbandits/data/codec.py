"""Contexts as JSON and as the cells of a CSV log, in forms that give their types back.

JSON holds None, bools, numbers, strings, lists and dicts as they are. Any other value is a list
under the name of its type: `{"set":["a","b"]}`, `{"date":["2026-01-31"]}`, `{"float32":[1.0]}`.
A dict that looks like one of those is written as `{"dict":[[key,value]]}`.

| Value | A cell of the log |
| --- | --- |
| a string | itself: `paid` |
| one that would be read as something else | after an apostrophe: `'01234`, `'=A1`, `'NA` |
| one with outer spaces or control characters | as in JSON: `"two\\nlines"` |
| anything else | as in JSON: `null`, `12.0`, `{"age":30}` |

No cell is empty, holds a control character or has outer spaces, and a spreadsheet runs none.
"""

import datetime as dt
import json
import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

Context = Any  # None, a string, a NumPy array, a dict of cells, or an RGB image

DTYPES: tuple[str, ...] = ("bool", "float16", "float32", "float64")
DTYPES += tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_PLAIN = frozenset({type(None), bool, int, float, str})
_READERS: dict[str, Callable[[list[Any]], Any]] = {
    **{kind.__name__: kind for kind in (dict, tuple, set, frozenset)},
    **{name: partial(np.array, dtype=name) for name in DTYPES},
    "datetime": lambda parts: dt.datetime.fromisoformat(*parts),
    "date": lambda parts: dt.date.fromisoformat(*parts),
    "time": lambda parts: dt.time.fromisoformat(*parts),
    "timedelta": lambda parts: dt.timedelta(*parts),
}

_CONSTANTS = {"null": None, "true": True, "false": False}
_WHOLE = re.compile(r"[-+]?[0-9]+")
_REAL = re.compile(r"(?ai)[-+]?((\d++\.?\d*+|\.\d++)(e[-+]?\d++)?|inf|infinity|nan)")
_UNSEEN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ufeff\ud800-\udfff]")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# What this module, a spreadsheet or pandas takes for a formula, a number, a date or a gap.
_MISREAD = re.compile(
    r"""[-=+@#'"\[{]|(None|NA|N/A|n/a|<NA>|(?i:true|false|null|nan|inf|infinity))$"""
    rf"|(?=\D*+\d)(?i:[\W\d]|{_MONTH}|[ap]m|[etz])++$"
)


class ContextCodec:
    """Contexts to JSON values and back. The numbers of arrays and images lie in one `blob`."""

    def __init__(self, blob: bytes | memoryview = b"") -> None:
        self.blob = bytearray(blob)

    def pack(self, context: Context) -> Any:
        if context is None or isinstance(context, str | dict):
            return to_json(context)
        values, start = np.asarray(context), len(self.blob)
        self.blob += values.tobytes()
        return [values is not context, values.dtype.str, values.shape, start]

    def unpack(self, record: Any) -> Context:
        if not isinstance(record, list):
            return from_json(record)
        is_image, dtype, shape, start = record
        values = np.frombuffer(self.blob, dtype, math.prod(shape), start).reshape(shape).copy()
        if not is_image:
            return values
        from PIL import Image

        return Image.fromarray(values)


def to_json(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, dict):
        if _looks_typed(value) or not all(isinstance(key, str) for key in value):
            return {"dict": [[to_json(key), to_json(cell)] for key, cell in value.items()]}
        return {key: to_json(cell) for key, cell in value.items()}
    if isinstance(value, list):
        return list(map(to_json, value))
    if isinstance(value, tuple):
        return {"tuple": list(map(to_json, value))}
    if isinstance(value, set | frozenset):  # sorted, since each process has an order of its own
        kind = "set" if isinstance(value, set) else "frozenset"
        return {kind: sorted(map(to_json, value), key=repr)}
    if isinstance(value, np.ndarray):
        return {value.dtype.name: _shortest(value).tolist()}
    if isinstance(value, dt.timedelta):
        return {"timedelta": [value.days, value.seconds, value.microseconds]}
    if isinstance(value, dt.date | dt.time):
        kind = next(k.__name__ for k in (dt.datetime, dt.date, dt.time) if isinstance(value, k))
        return {kind: [value.isoformat()]}
    return value


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(from_json, value))
    if not isinstance(value, dict):
        return value
    if _looks_typed(value):
        ((kind, parts),) = value.items()
        return _READERS[kind](parts if kind in DTYPES else from_json(parts))
    return {key: from_json(cell) for key, cell in value.items()}


def encode(value: Any) -> str:
    """A cell of the log."""
    if isinstance(value, str) and is_visible(value):
        return f"'{value}" if not value or _MISREAD.match(value) else value
    if type(value) in (int, float):
        return repr(value)
    text = json.dumps(to_json(value), ensure_ascii=False, separators=(",", ":"))
    return _UNSEEN.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def decode(text: str) -> Any:
    """The inverse of `encode`."""
    if not _MISREAD.match(text):
        return text
    if text[0] == "'":
        return text[1:]
    if _REAL.fullmatch(text):
        return int(text) if _WHOLE.fullmatch(text) else float(text)
    if text.lower() in _CONSTANTS:  # spreadsheets save them in capitals
        return _CONSTANTS[text.lower()]
    try:
        return from_json(json.loads(text))
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise ValueError(f"{text!r:.40} is no number, and as text it needs a ' before it") from None


def is_visible(text: str) -> bool:
    """Whether a table's cell keeps all of it: it has no outer space and no control character."""
    return text == text.strip() and not _UNSEEN.search(text)


def encode_entries(array: np.ndarray) -> list[str]:
    """Each entry in the fewest digits that give it back in the array's dtype."""
    numbers = array.astype(np.uint8) if array.dtype == bool else _shortest(array)
    return list(map(repr, numbers.ravel().tolist()))


def _looks_typed(value: dict[Any, Any]) -> bool:
    return len(value) == 1 and all(k in _READERS and isinstance(v, list) for k, v in value.items())


def _shortest(array: np.ndarray) -> np.ndarray:
    """float32's 0.1 would otherwise be written as 0.10000000149011612."""
    is_narrow = array.dtype.kind == "f" and array.itemsize < 8
    return array.astype(str).astype(np.float64) if is_narrow else array
