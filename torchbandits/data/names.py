"""Matching arms' names between a log, a bandit and a target policy, which may spell 1 as 1.0."""

import re
from collections.abc import Iterable

_WHOLE = re.compile(r"-?[0-9]+(\.0)?")


def without_point(name: object) -> str:
    text = str(name)
    return text.removesuffix(".0") if _WHOLE.fullmatch(text) else text


def by_name(arms: Iterable[object]) -> dict[str, int]:
    """Each arm's position, by its name as text. A whole number is found by both spellings."""
    exact = {str(arm): position for position, arm in enumerate(arms)}
    whole = {without_point(name): at for name, at in exact.items() if _WHOLE.fullmatch(name)}
    return whole | {f"{name}.0": position for name, position in whole.items()} | exact
