"""A job's record of format 1, and its checkpoint of format 1 or 2, as today's."""

from typing import Any

from torchbandits.migrate.old import Old
from torchbandits.migrate.pipeline import pipeline_recipe
from torchbandits.migrate.policies import policy_state
from torchbandits.problem import Problem
from torchbandits.state import prefixed, under


def job_record(record: dict[str, Any]) -> dict[str, Any]:
    """The content of `job.json`. Keys that came later get the values that it ran with."""
    config = {"delay": 0, "batch": 1, "chart_spacing": 1} | record["config"]
    edition = config.pop("edition", 1)
    return record | {"config": config, "converted_from": edition}


def old_job(checkpoint: dict[str, Any], config: dict[str, Any], edition: int) -> Old:
    """Its `recipe` holds what the environment's maps need to come out as they were."""
    policy = config["policy"]["_target_"].rpartition(".")[2]
    old = Old(checkpoint["format"], edition, policy, config, is_job=True)
    pipeline_recipe(old)
    return old


def job_checkpoint(checkpoint: dict[str, Any], old: Old, problem: Problem) -> dict[str, Any]:
    """`problem` is that of the environment, built anew."""
    old.maps, old.widths = list(problem.layout.names), problem.layout.widths.tolist()
    known = {"reward": problem.reward, "noise": problem.noise, "norm_bound": problem.norm_bound}
    old.settings = old.settings | known
    tensors = checkpoint["simulation"]
    # An environment fits its maps again from the seed, by the old recipe.
    rest = {
        key.replace(".", "/"): tensor
        for key, tensor in tensors.items()
        if not key.startswith(("policy.", "environment.bank."))
    }
    rest |= prefixed("policy/", policy_state(old, under("policy.", tensors)))
    return checkpoint | {"simulation": rest, "recipe": old.recipe}
