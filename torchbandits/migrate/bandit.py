"""A saved bandit of format 1 or 2, as format 3."""

from typing import Any

from torchbandits.migrate.old import Old
from torchbandits.migrate.pipeline import pipeline_state
from torchbandits.migrate.policies import policy_state
from torchbandits.state import Tensors, prefixed, under


def saved_bandit(
    format: int, record: dict[str, Any], tensors: Tensors
) -> tuple[dict[str, Any], Tensors]:
    settings, learned = dict(record["settings"]), record["learner"] or {}
    old = Old(format, settings.pop("edition", 1), learned.get("policy", ""), settings)
    old.maps, old.widths, old.record = learned.get("maps", []), learned.get("widths", []), record
    rest = {
        key: value for key, value in tensors.items() if not key.startswith(("policy/", "maps/"))
    }
    rest |= prefixed("maps/", pipeline_state(old, under("maps/", tensors)))
    rest |= prefixed("policy/", policy_state(old, under("policy/", tensors)))
    return record | {"settings": settings, "recipe": old.recipe}, rest
