"""The defaults that a bandit or a job was made with, which are stored with it."""

import json
from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass, replace
from typing import Any, TypeVar

Constants = TypeVar("Constants")


class Recipe:
    """Named sections of plain values. Whatever reads its defaults here keeps them for good.

    So the defaults in the source can improve without changing what users have stored.
    """

    def __init__(self, sections: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        self.sections: dict[str, dict[str, Any]] = _as_json(sections or {})

    def resolve(self, section: str, defaults: Constants) -> Constants:
        """`defaults`, a dataclass, with the values that this section holds. It gains the rest."""
        today = _as_json(asdict(defaults))  # type: ignore[call-overload]
        self.sections[section] = today | self.sections.get(section, {})
        return _with_values(defaults, self.sections[section])


def _as_json(values: Any) -> Any:
    return json.loads(json.dumps(values))


def _with_values(default: Any, value: Any) -> Any:
    """JSON has neither tuples nor dataclasses."""
    if is_dataclass(default) and isinstance(value, dict):
        names = [field.name for field in fields(default) if field.name in value]
        found = {name: _with_values(getattr(default, name), value[name]) for name in names}
        return replace(default, **found)  # type: ignore[type-var]
    return tuple(_with_values(None, each) for each in value) if isinstance(value, list) else value
