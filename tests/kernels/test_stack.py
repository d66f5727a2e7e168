"""Stacking's kernels give the same bits, however the work is cut up."""

import numpy as np
import pytest
import torch

from torchbandits.policies.selection import Stacking
from torchbandits.problem import Layout, Problem

ARMS, WIDTH, ROUNDS = 3, 19, 600


@pytest.mark.parametrize("per_arm", [True, False])
def test_blocks_of_rows_give_what_single_rows_do(per_arm):
    random, kinds = np.random.default_rng(0), {"a": "smooth", "b": "forest"}
    layout = Layout(("a", "b"), torch.arange(2 * WIDTH).view(2, -1), 2 * WIDTH, kernels=kinds)
    problem = Problem(1, ARMS, layout, per_arm=per_arm, reward="binary")
    columns = random.normal(size=(ROUNDS, 1 if per_arm else ARMS, 2 * WIDTH)).astype("f") / 4
    arms, rewards = random.integers(ARMS, size=ROUNDS), random.integers(2, size=ROUNDS)
    together, singly = (Stacking(problem, budget=18).one_run() for _ in "ab")
    together.update_block(columns, arms, rewards)
    for row, arm, reward in zip(columns, arms, rewards, strict=True):
        singly.update(row, None, arm, reward)
    assert together.policy.agents.blocks[1].sizes.min() == 18  # so rounds were prepared ahead
    states = (run.policy.state_dict() for run in (together, singly))
    torch.testing.assert_close(*states, atol=0, rtol=0)
    scores = [singly.answer(row, None).estimates[0] for row in columns[:270]]
    np.testing.assert_allclose(together.scores(columns[:270]), scores, atol=1e-12, rtol=0)
