"""A job's record of format 1, and its checkpoint of format 1 or 2, as today's."""

import copy
from typing import Any

from torchbandits.migrate.old import Old
from torchbandits.migrate.policies import policy_state
from torchbandits.problem import Problem
from torchbandits.state import prefixed, under

CLASSES = {"ofu_ecolog": "SingleAgent", "ts_ecolog": "SingleAgent"}  # of targets that are functions
ON_DATA = [
    f"torchbandits.environments.{name}"
    for name in ("Digits", "Images", "Replay", "Rewards", "Table")
]


def job_record(record: dict[str, Any]) -> dict[str, Any]:
    """The content of `job.json`. Defaults that have changed since are spelled out."""
    config = {"delay": 0, "batch": 1, "chart_spacing": 1} | copy.deepcopy(record["config"])
    edition = config.pop("edition", 1)
    on_data = config.get("env", {}).get("_target_") in ON_DATA
    if on_data and not config["env"]["_target_"].endswith("Replay"):
        config["env"]["shuffle"] = True
    if on_data and edition == 1:
        given = {k: v for k, v in (config.get("preparation") or {}).items() if v is not None}
        config["preparation"] = {"centre_outputs": False, "intercept": False} | given
    return record | {"config": config, "converted_from": edition}


def old_job(checkpoint: dict[str, Any], config: dict[str, Any], edition: int) -> Old:
    """Its `recipe` holds what the environment's maps need to come out as they were."""
    return Old(checkpoint["format"], edition, "", config, is_job=True)


def job_checkpoint(
    checkpoint: dict[str, Any], old: Old, problem: Problem, has_learned_maps: bool
) -> dict[str, Any]:
    """`problem` is that of the environment, built anew."""
    target = old.settings["policy"]["_target_"].rpartition(".")[2]
    old.policy = "WithLearnedMaps" if has_learned_maps else CLASSES.get(target, target)
    old.maps, old.widths = list(problem.layout.names), problem.layout.widths.tolist()
    known = {"reward": problem.reward, "noise": problem.noise, "norm_bound": problem.norm_bound}
    old.settings = old.settings | known
    tensors = checkpoint["simulation"]
    # An environment now fits its maps again from the seed, and stores nothing of them.
    rest = {
        key.replace(".", "/"): tensor
        for key, tensor in tensors.items()
        if not key.startswith(("policy.", "environment.bank."))
    }
    rest |= prefixed("policy/", policy_state(old, under("policy.", tensors)))
    return checkpoint | {"simulation": rest, "recipe": old.recipe}
