"""A pipeline's statistics in formats 1 and 2, as `Pipeline.stored` keys them."""

from collections import Counter
from typing import Any

import torch

from torchbandits.features.rows import json_tensor, tensor_json, value_key
from torchbandits.migrate.old import Old
from torchbandits.state import Tensors, prefixed, under

NEVER = 1e30
CLIP = 6.0

# The defaults of version 0.2.0, as sections of a recipe.
DEFAULTS: dict[str, dict[str, Any]] = {
    "pipeline": {"intercept": 0.3, "fit_rows": 1_024, "fit_stream": "fit", "both_forms": False},
    "maps": {
        **{"width": 256, "scales": [0.25, 0.5, 1, 2, 4, 8], "depths": [1, 2, 4]},
        **{"linear_width": 512, "joined_width": 128},
        "text_model": "sentence-transformers/all-MiniLM-L6-v2",
        "image_model": "facebook/dinov2-small",
        **{"scales_beside_text": [1, 2], "depths_beside_text": [2]},
        **{"pairs": True, "pair_side": 31, "pair_joined": 15},
    },
    "steps": {"standardise_clip": CLIP, "rescale_clip": CLIP, "relu_bias": 0.3},
    "matching": {
        **{"side": 32, "widest_side": 512, "constant": 0.5, "longest": 3.0},
        **{"most_similarity_gain": 8.0, "slot_step": 0.5},
    },
}
# A job stores no statistics, and takes them from its data again, so it must do so in the old way.
JOBS: dict[str, dict[str, Any]] = {
    "steps": {"least_reach": 10.0, "same_unit": 2.5, "fewest_varied": 3, "knots": 256, "spare": 31},
    "cells": {"time_parts": [], "id_names": "", "most_words": 0, "numeric_share": 0.5},
    "rows": {
        **{"fitted_slots": 128, "open_slots": 32, "identifier_share": 0.9, "most_late": 512},
        **{"late_step": 512, "reserved": 0, "most_of_free": NEVER, "crowded_from": NEVER},
    },
}
FIRST_JOBS: dict[str, dict[str, Any]] = {
    "pipeline": {"fit_stream": "rows/0"},
    "steps": {"rescale_clip": NEVER, "least_reach": NEVER, "same_unit": NEVER, "fewest_varied": 0},
    "cells": {"numeric_share": 1.0, "fewest_decimals": NEVER},
}


def pipeline_recipe(old: Old) -> None:
    """Write the defaults of the old pipeline into `old.recipe`. It is all that a job needs."""
    layers = [DEFAULTS, JOBS] if old.is_job else [DEFAULTS]
    if old.edition == 1:
        layers.append({"maps": {"pairs": False}})
    if old.edition == 1 and old.is_job:
        layers += [FIRST_JOBS, {"preparation": _first_switches(old.settings)}]
    for layer in layers:
        for section, values in layer.items():
            old.recipe[section] = old.recipe.get(section, {}) | values


def _first_switches(config: dict[str, Any]) -> dict[str, bool]:
    """Jobs on a data set did not centre a map's output, and no job had late columns."""
    on_data = not str(config.get("env", {}).get("_target_")).endswith(("Function", "Catalogue"))
    given = config.get("preparation") or {}
    steps = [step for step in ("centre_outputs", "intercept") if given.get(step) is None]
    return dict.fromkeys([*(steps if on_data else ()), "late_columns"], False)


def pipeline_state(old: Old, tensors: Tensors) -> Tensors:
    """`tensors` is what a saved bandit held under `maps/`, or empty before its first context."""
    pipeline_recipe(old)
    if not tensors:
        return {}
    state = prefixed("column/", _columns(under("rows/", tensors)))
    for number, name in enumerate(old.maps):
        own, earlier = under(f"{number}/", tensors), Counter[str]()
        for path in sorted({key.partition("/")[0] for key in own}, key=_position):
            role, step = _step(under(f"{path}/", own))
            state |= prefixed(f"map/{name}/{role}.{earlier[role]}/", step)
            earlier[role] += 1
    return state


def _position(path: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in path.split(".")]


def _step(tensors: Tensors) -> tuple[str, Tensors]:
    """A step's role, and its own tensors. Those of its parts come again under their own paths."""
    own = {name: tensor for name, tensor in tensors.items() if "." not in name}
    if "shift" in own:
        return "scale", _scale(own)
    roles = {"knots": "ranks", "places": "fold", "basis": "summary"}
    default = "products" if "item.basis" in tensors else "step"
    return next((role for name, role in roles.items() if name in own), default), own


def _scale(own: Tensors, clip: float | None = None) -> Tensors:
    """Plain scalers divided by `scale`. Only `Standardise` had one for each input, and clipped."""
    if "scale" not in own:
        return own
    shift, scale, _ = own["shift"], own.pop("scale"), own.pop("moments")
    limit = torch.full_like(shift, clip or (CLIP if len(scale) > 1 else torch.inf))
    return own | {"gain": torch.ones_like(shift) / scale, "limit": limit, "quiet": limit < 0}


def _columns(tensors: Tensors) -> Tensors:
    numeric, flagged, slots, places = tensor_json(tensors["_extra_state"])
    state = prefixed("scale/", _scale(under("standardise.", tensors), CLIP))
    late: dict[str, Any] = {}
    if "late._extra_state" in tensors:
        numbers, words, once, used, width = tensor_json(tensors["late._extra_state"])
        late = {"numbers": numbers, "places": _by_key(words), "used": used, "width": width}
        late["counts"] = {value_key(column, value): 1 for column, value in once}
        state |= prefixed("late_scale/", _scale(under("late.scale.", tensors)))
    columns = {"numeric": numeric, "flagged": flagged, "slots": slots, "places": _by_key(places)}
    # What was learned of an id as a number, or of a date as a category, must stay of use.
    learned = [name for name, values in places.items() if values]
    columns["plain"] = [*numeric, *learned, *late.get("numbers", ()), *late.get("places", ())]
    return state | {"layout": json_tensor({"columns": columns, "late": late})}


def _by_key(places: dict[str, dict[str, int]]) -> dict[str, dict[str, int]]:
    return {
        column: {value_key(column, value): place for value, place in values.items()}
        for column, values in places.items()
    }
