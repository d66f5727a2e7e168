"""Fonts for users' names, which may be in any script."""

from functools import cache
from pathlib import Path

from matplotlib import font_manager, get_data_path
from matplotlib.ft2font import FT2Font

USUAL_FONT = str(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))


def font_for(text: str) -> str:
    """The file of an installed font that has all of the text's characters, or the usual one."""
    needed = set(map(ord, text))
    if needed <= _characters(USUAL_FONT):
        return USUAL_FONT
    return next((file for file in _installed() if needed <= _characters(file)), USUAL_FONT)


def legible(text: str) -> str:
    """A character that no font has is written as its number, so that names still differ."""
    known = _characters(font_for(text))
    return "".join(sign if ord(sign) in known else f"<U+{ord(sign):X}>" for sign in text)


def _installed() -> list[str]:
    """Upright and regular ones first. Matplotlib's own are for formulas, or draw only boxes."""
    fonts = [font for font in font_manager.fontManager.ttflist if get_data_path() not in font.fname]
    fonts.sort(key=lambda font: (font.style != "normal", font.weight != 400, font.fname))
    return [font.fname for font in fonts]


@cache
def _characters(file: str) -> frozenset[int]:
    try:
        return frozenset(FT2Font(file).get_charmap())
    except (OSError, RuntimeError):  # Matplotlib's list outlives a font that was removed
        return frozenset()
