"""Contexts, arms and cells as one line of text that gives their type back.

| Value | Text |
| --- | --- |
| None, a bool, a number | as in JSON: `null`, `true`, `12`, `12.0` |
| a string | itself: `paid` |
| one that would be read as something else | after an apostrophe: `'01234`, `'=A1`, `'NA` |
| one with outer spaces or control characters | as in JSON: `"two\\nlines"` |
| a dict or a list of the above | as in JSON: `{"age":30}` |
| an array | under its dtype: `{"float32":[[1.0,2.0],[3.0,4.0]]}` |

No text is empty, holds a control character or has outer spaces, and a spreadsheet runs none.
"""

import json
import re
from typing import Any

import numpy as np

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


def encode(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return _json({value.dtype.name: _shortest(value).tolist()})
    if isinstance(value, str) and is_visible(value):
        return f"'{value}" if not value or _MISREAD.match(value) else value
    return repr(value) if type(value) in (int, float) else _json(value)


def decode(text: str) -> Any:
    """The inverse of `encode`, but that a tuple comes back as a list."""
    if not _MISREAD.match(text):
        return text
    if text[0] == "'":
        return text[1:]
    if _REAL.fullmatch(text):
        return int(text) if _WHOLE.fullmatch(text) else float(text)
    if text.lower() in _CONSTANTS:  # spreadsheets save them in capitals
        return _CONSTANTS[text.lower()]
    try:
        return _with_array(json.loads(text))
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise ValueError(f"{text!r:.40} is no number, and as text it needs a ' before it") from None


def is_visible(text: str) -> bool:
    """Whether a table's cell keeps all of it: it has no outer space and no control character."""
    return text == text.strip() and not _UNSEEN.search(text)


def encode_entries(array: np.ndarray) -> list[str]:
    """Each entry in the fewest digits that give it back in the array's dtype."""
    numbers = array.astype(np.uint8) if array.dtype == bool else _shortest(array)
    return list(map(repr, numbers.ravel().tolist()))


def numeric_dtype(name: str) -> np.dtype:
    if not re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)", name):
        raise ValueError(f"{name!r:.40} is not a dtype of numbers")
    return np.dtype(name)


def _shortest(array: np.ndarray) -> np.ndarray:
    """float32's 0.1 would otherwise be written as 0.10000000149011612."""
    is_narrow = array.dtype.kind == "f" and array.itemsize < 8
    return array.astype(str).astype(np.float64) if is_narrow else array


def _json(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return _UNSEEN.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _with_array(value: Any) -> Any:
    """A row's cells are never lists, so a dict that holds one is an array."""
    if isinstance(value, dict) and len(value) == 1:
        ((name, entries),) = value.items()
        if isinstance(entries, list):
            return np.array(entries, numeric_dtype(name))
    return value
