"""The state of the selectors, the lasso and ECOLog in formats 1 and 2, as format 3 keys it."""

import re
from typing import Any

from torchbandits.migrate.old import Old
from torchbandits.state import Tensors

RENAMED = {
    "rule/stored/": "rule/rejects/",
    "/_rows": "/vectors",
    "/_sums": "/totals",
}
DERIVED = re.compile(r"/rule/\w+/(keys|used)$|lasso/squares$")
# The releases' defaults, where today's differ in what is stored or in how it is read.
SECTIONS: dict[str, dict[str, Any]] = {
    "ecolog": {"radius": "certified"},
    "ts_ecolog": {"radius": "none"},
    "alexp/data": {"rule": "draw", "credit": "next", "per_arm_penalty": None},
    "baselines": {"share": False, "rate": 1.0, "confidence": 1.0, "least_regret": 1.0},
}
FIRST_SECTIONS: dict[str, dict[str, Any]] = {  # and those of version 0.1.0 alone
    "alexp/linear model": {"learning_rate": [10, 0], "optimism": 2.5, "optimism_rule": "joint"},
    "alexp/logistic model": {"learning_rate": [3, 0.5], "optimism": 2.5, "optimism_rule": "joint"},
}


def paper_state(old: Old, tensors: Tensors) -> Tensors:
    """`tensors` are one policy's, with its agents keyed as they are today."""
    for section, values in (SECTIONS | (FIRST_SECTIONS if old.edition == 1 else {})).items():
        old.recipe[section] = dict(values)
    for before, after in RENAMED.items():
        tensors = {
            key.replace(before, after) if "/rule/" in key else key: tensor
            for key, tensor in tensors.items()
        }
    queues = {
        key.removesuffix("origin") + "queue": mean.new_zeros(
            *mean.shape[:-1], 0, mean.shape[-1] + 3
        )
        for key, mean in tensors.items()
        if key.endswith("rule/origin")
    }
    return queues | {key: tensor for key, tensor in tensors.items() if not DERIVED.search(key)}
