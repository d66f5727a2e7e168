"""A policy's state in formats 1 and 2, as `state.stored` keys it."""

import copy
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch

from torchbandits.features.bank import SUFFIX
from torchbandits.features.maps.learned import feeds_a_network
from torchbandits.migrate.old import Old
from torchbandits.migrate.papers import paper_state
from torchbandits.migrate.stacking import stacking_state
from torchbandits.policies.learned import learned_key
from torchbandits.state import Tensors, prefixed, under

# The defaults that the releases had, as sections of a recipe.
AGENTS: dict[str, Any] = {
    "plain": {"prior_variance": 10.0, "bonus": 0.3, "thompson_scale": 0.1},
    "described_arms": {"prior_variance": 1.0, "bonus": 0.1, "thompson_scale": 0.1},
    "exclusive": {"prior_variance": 10.0, "bonus": 0.5, "thompson_scale": 0.1},
    "known_noise": {"prior_variance": None, "bonus": 2.0, "thompson_scale": 1.0},
    "calibration": {"narrow": 0.03, "imagined_clicks": 4, "compare_every": 64, "usual_noise": 0.25},
}
NETWORK = {"width": 100, "depth": 1, "encoding": "heads"}
LEARNED_MAP: dict[int, dict[str, Any]] = {  # by edition
    1: {"width": 128, "depth": 2, "activation": "ReLU", "first_refresh": 256, "growth": 1.3}
    | {"min_steps": 0, "learning_rate": 0.005},
    2: {"width": 64, "depth": 2, "activation": "SiLU"},
}

FIRST_BLOCK = re.compile(r"((?:\w+/)*agents/)estimator/(.+)")  # version 0.1.0 had no other
BLOCK = re.compile(r"((?:\w+/)*agents/)blocks/(\d+)/(?:estimator/|(?=exploration/))(.+)")
ALONG_FEATURES = ("belief/mean", "rule/origin", "/_rows")  # by their last axis


def policy_state(old: Old, tensors: Tensors) -> Tensors:
    """`tensors` is the policy's `state_dict`, or empty if it had not been built yet."""
    tensors = {key.replace(".", "/"): tensor for key, tensor in tensors.items()}
    if not tensors:
        return tensors
    if "fixed/rounds" in tensors:
        tensors = _learners_as_trained_maps(tensors)
    if "trained_maps/0/seen" in tensors:
        return _with_learned_maps(old, tensors)
    return _policy(old, tensors)


def _policy(old: Old, tensors: Tensors) -> Tensors:
    """A policy without learned maps, or the one inside them. `old.maps` are those that it sees."""
    if "history/appended" in tensors:
        old.recipe["NeuralPolicy"] = dict(NETWORK)
        tensors = _without("history/", tensors) | prefixed(
            "history/", _ring(under("history/", tensors))
        )
    if "tally/overall" in tensors:
        return stacking_state(old, tensors)
    return paper_state(old, _keyed_agents(old, tensors))


# Agents.


def _keyed_agents(old: Old, tensors: Tensors) -> Tensors:
    """Blocks were keyed by their position, and are now by their width."""
    found: dict[str, dict[int, Tensors]] = defaultdict(lambda: defaultdict(dict))
    rest = {}
    for key, tensor in tensors.items():
        if match := BLOCK.fullmatch(key):
            found[match[1]][int(match[2])][match[3]] = tensor
        elif match := FIRST_BLOCK.fullmatch(key):
            found[match[1]][0][match[2]] = tensor
        else:
            rest[key] = tensor
    if found:
        defaults = old.recipe["agents"] = copy.deepcopy(AGENTS)
        if not any("/rival/" in key for key in tensors):
            defaults["calibration"] = None
    for prefix, numbered in found.items():
        blocks = [numbered[number] for number in sorted(numbered)]
        if old.edition == 1 and prefix == "agents/" and "unvisited" in tensors:
            blocks = _unpadded(old, blocks)
        seen: dict[int, int] = defaultdict(int)
        for block in blocks:
            width = block["belief/mean"].shape[-1]
            rest |= prefixed(f"{prefix}width_{width}/{seen[width]}/", block)
            seen[width] += 1
    return rest


def _unpadded(old: Old, blocks: list[Tensors]) -> list[Tensors]:
    """The first edition padded every agent of a selector to the widest map, a block for each kind.

    A feature that was always 0 has told nothing about the others, so cutting it off is exact.
    """
    options = (old.settings["policy"] if old.is_job else old.settings.get("options")) or {}
    kinds = [(kind, _maps_of(kind, old)) for kind in options.get("agents") or ()]
    kinds.append(({}, [name for name in old.maps if not any(name in maps for _, maps in kinds)]))
    kinds = [(kind, maps) for kind, maps in kinds if maps]
    if len(kinds) != len(blocks):  # the kinds were a factory's
        kinds = [({}, old.maps)] * len(blocks)
    found = []
    for block, (kind, maps) in zip(blocks, kinds, strict=True):
        padded = block["belief/mean"].shape[-1]
        prior = _prior_variance(old, kind.get("estimator") or options.get("estimator"), padded)
        widths = [old.widths[old.maps.index(name)] + padded - max(old.widths) for name in maps]
        for width in dict.fromkeys(widths):
            models = [model for model, each in enumerate(widths) if each == width]
            own = {
                key: part[:, models] if part.ndim > 1 else part.clone()
                for key, part in block.items()
            }
            found.append(own if width == padded else _narrowed(own, width, prior))
    return found


def _maps_of(kind: dict[str, Any], old: Old) -> list[str]:
    wanted = [kind["maps"]] if isinstance(kind.get("maps"), str) else kind.get("maps")
    return [name for name in old.maps if wanted is None or name in wanted]


def _prior_variance(old: Old, estimator: Any, width: int) -> float:
    """Of a first-edition agent whose estimator had these options."""
    options: Any = estimator if isinstance(estimator, dict) else {"name": estimator or "auto"}
    name = options.get("name") or options.get("_target_", "").rpartition(".")[2]
    noise, bound = old.settings.get("noise"), old.settings.get("norm_bound")
    is_logistic = noise is None and bound is not None and old.settings.get("reward") == "binary"
    if name == "ecolog" or (is_logistic and name != "ridge"):
        return (options.get("norm_bound") or bound or 3 * width**0.5) ** 2 / width
    if options.get("prior_variance") or noise is not None:
        return options.get("prior_variance") or (bound or 1.0) ** 2 / width
    is_described = any(each.endswith(SUFFIX) for each in old.maps)
    return AGENTS["described_arms" if is_described else "plain"]["prior_variance"]


def _narrowed(block: Tensors, width: int, prior: float) -> Tensors:
    """The agents' first `width` features, with a square factor F of their covariance FᵀF."""
    cut = {
        k: v[..., :width].contiguous() if k.endswith(ALONG_FEATURES) else v
        for k, v in block.items()
    }
    factor = block["belief/factor"]
    rows = factor[..., :width].double()
    covariance = rows.mT @ rows
    if factor.shape[-2] < factor.shape[-1]:  # the low-rank form
        covariance = prior * torch.eye(width, device="cpu").double() - covariance
    values, vectors = torch.linalg.eigh(covariance)
    root = (vectors * values.clamp_min(prior * 1e-12).sqrt().unsqueeze(-2)).mT
    return cut | {"belief/factor": root.to(factor.dtype).contiguous()}


# Histories and learned maps.


def _ring(history: Tensors) -> Tensors:
    """A neural baseline's newest round replaced its oldest."""
    appended, room = int(history["appended"]), history["arms"].shape[1]
    order = torch.arange(max(appended - room, 0), appended, device="cpu") % max(room, 1)
    names = {"columns": "inputs", "arms": "arms", "rewards": "rewards"}
    return {new: history[name][:, order] for new, name in names.items()}


def _in_use(prefix: str, tensors: Tensors) -> Tensors:
    """`tensors`, with only the rows in use of the history under `prefix`."""
    history = under(prefix, tensors)
    size = int(history.pop("stored", 0))
    rows = {name: part[:, :size] for name, part in history.items()}
    return _without(prefix, tensors) | prefixed(prefix, rows)


def _without(prefix: str, tensors: Tensors) -> Tensors:
    return {key: tensor for key, tensor in tensors.items() if not key.startswith(prefix)}


def _with_learned_maps(old: Old, tensors: Tensors) -> Tensors:
    if old.is_job:
        entries = {
            name: each for name, each in old.settings["features"].items() if isinstance(each, dict)
        }
        inputs = {
            n: e.get("inputs")
            for n, e in entries.items()
            if e.get("_target_", "").endswith("LearnedMap")
        }
    else:
        inputs = old.record["learned_inputs"]
    pairs = zip(old.maps, old.widths, strict=True)
    widths = {name: width for name, width in pairs if not feeds_a_network(name)}
    fixed = replace(old, maps=[*widths], widths=[*widths.values()])
    linear = [name for name in widths if name.rpartition(".")[2] == "linear"] or list(widths)
    found = _in_use("fixed_history/", prefixed("fixed_history/", under("fixed_history/", tensors)))
    for number, name in enumerate(inputs):
        own = _in_use("history/", under(f"trained_maps/{number}/", tensors))
        widths[name] = sum(own["networks/heads/0/weight"].shape)
        defaults = old.recipe[f"learned map {name}"] = dict(LEARNED_MAP[old.edition])
        if old.edition == 1 and old.is_job and inputs[name] is None and linear:
            defaults["inputs"] = linear[0]
        if "policy/parts/0/units/mean" in tensors:
            own["history/rewards"] = _in_own_units(
                own["history/rewards"], under("policy/parts/0/units/", tensors)
            )
        found |= prefixed(learned_key(name), own)
    inner, seen = under("policy/", tensors), replace(old, maps=[*widths], widths=[*widths.values()])
    if "parts/0/rounds" in inner:
        inner, seen = _joined_parts(seen, fixed, inner), replace(seen, edition=2)
    return found | prefixed("policy/", _policy(seen, inner))


def _in_own_units(rewards: torch.Tensor, units: Tensors) -> torch.Tensor:
    """The first edition kept real rewards with a mean of 0 and a deviation of a half."""
    deviation = (units["squares"] / units["count"].clamp_min(1)).sqrt()
    return units["mean"][:, None] + 2 * deviation[:, None] * rewards


def _joined_parts(old: Old, fixed: Old, tensors: Tensors) -> Tensors:
    """The first edition had one `Evidence` for the `fixed` maps, and one for each learned map."""
    count = 1 + max(int(key.split("/")[1]) for key in tensors if key.startswith("parts/"))
    parts = [under(f"parts/{number}/", tensors) for number in range(count)]
    joined = _without("agents/estimator/", _without("agents/blocks/", parts[0]))
    for key in ("unvisited", "losses"):
        joined[key] = torch.cat([part[key] for part in parts], 1)
    by_width = defaultdict(list)
    for number, part in enumerate(parts):
        block = under("agents/estimator/", part) | under("agents/blocks/0/estimator/", part)
        for each in _unpadded(fixed, [block]) if fixed.maps and not number else [block]:
            by_width[each["belief/mean"].shape[-1]].append(each)
    for number, (width, blocks) in enumerate(by_width.items()):
        if len(blocks) > 1:
            prior = _prior_variance(old, old.settings["policy"].get("estimator"), width)
            blocks = [_narrowed(block, width, prior) for block in blocks]
        for key, first in blocks[0].items():
            whole = torch.cat([block[key] for block in blocks], 1) if first.ndim > 1 else first
            joined[f"agents/blocks/{number}/estimator/{key}"] = whole
    return joined


def _learners_as_trained_maps(tensors: Tensors) -> Tensors:
    """The names that version 0.1.0 gave to learned maps and their policies, as those of 0.2.0."""
    found = prefixed("policy/parts/0/", under("fixed/", tensors))
    number = 0
    while own := under(f"_learners/{number}/", tensors):
        found |= prefixed(f"policy/parts/{number + 1}/", under("policy/", own))
        size, (runs, room) = own["stored"], own["arms"].shape
        trained = {key: own[key] for key in own if key.startswith("networks/")}
        trained |= {name: size.clone() for name in ("history/stored", "seen", "began", "learned")}
        trained |= {"history/columns": own["inputs"], "history/arms": own["arms"]}
        trained |= {"history/rewards": own["rewards"], "losses": torch.zeros(2, runs, device="cpu")}
        # The history had room for just the rewards until the next training.
        trained |= {"taken": torch.zeros_like(size), "due": size.new_tensor(room)}
        found |= prefixed(f"trained_maps/{number}/", trained)
        number += 1
    return found
