"""A table with a column of rewards for each arm."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from torchbandits.environments import KnownRewards, Rewards
from torchbandits.evaluation import Simulation, build_policy
from torchbandits.policies import SingleAgent

ROUTED = "size,small,kind,large\n1,0.5,x,0.25\n2,0.5,y,1\n3,0,x,2\n4,1.5,y,0\n"
PLAIN = {"plain": nn.Identity()}


@pytest.fixture
def table(tmp_path):
    def table(content=ROUTED, arms=("small", "large"), **options):
        (tmp_path / "rewards.csv").write_text(content, encoding="utf-8")
        return Rewards(tmp_path / "rewards.csv", arms, **{"features": PLAIN} | options)

    return table


def always(arm, environment):
    """Each run's total reward and total regret."""
    arms = torch.full((environment.problem.runs,), arm)
    outcomes = [environment.pay(arms) for _ in range(environment.problem.horizon)]
    return [sum(part).tolist() for part in zip(*outcomes, strict=True)]


def regret_of_ucb(environment):
    simulation = Simulation(build_policy(SingleAgent, environment), environment)
    return simulation.play(environment.problem.horizon).mean().item()


def test_regret_is_against_each_rows_best_arm(table):
    assert always(0, table(runs=2)) == [[2.5, 2.5], [2.5, 2.5]]
    assert always(1, table(runs=2)) == [[3.25, 3.25], [1.75, 1.75]]
    assert table().facts() == {"rows": 4, "arms": 2, "best_fixed_arm_regret": 1.75}


def test_the_best_fixed_arm_is_that_of_the_rows_that_each_run_shows(table):
    regrets = np.array([always(arm, table(runs=9, horizon=2))[1] for arm in (0, 1)])
    assert len(set(regrets.argmin(0))) == 2
    found = table(runs=9, horizon=2).facts()["best_fixed_arm_regret"]
    assert found == pytest.approx(regrets.min(0).mean())


def test_arms_keep_their_order_and_are_no_part_of_the_context(table):
    environment = table(arms=[3, "Small"], ignore="kind")
    assert environment.arms == ("large", "small")
    assert environment.rewards[0].tolist() == [0.25, 0.5]
    assert environment.inputs.shape == (4, 1)


@pytest.mark.parametrize(("cell", "kind"), [("true", "binary"), ("1.0", "binary"), ("2", "real")])
def test_rewards_of_0_and_1_alone_are_clicks(table, cell, kind):
    assert table(f"size,small,large\n5,0,1\n6,{cell},0\n7,0,0\n").problem.reward == kind


def test_the_context_is_learned_whatever_the_rewards_unit():
    x = np.random.default_rng(0).normal(size=(200, 2))
    environment = KnownRewards(x, 500 + 40 * x, features=PLAIN, runs=2)
    assert regret_of_ucb(environment) < 0.25 * environment.facts()["best_fixed_arm_regret"]


class Lengths(nn.Module):
    def forward(self, texts):
        return torch.tensor([[float(len(text))] for text in texts])


def test_a_text_column_reaches_the_maps(table):
    prompts = ["hi", "a long, hard question"] * 40
    rows = pd.DataFrame({"prompt": prompts, "small": [1, 0] * 40, "large": [0, 1] * 40})
    environment = table(rows.to_csv(index=False), text="prompt", features={"length": Lengths()})
    assert regret_of_ucb(environment) < 10


@pytest.mark.parametrize(("row", "most"), [("7,7", 0), ("0,0", 0), ("0,1", 8)])
def test_columns_of_one_value_and_no_context_work(table, row, most):
    environment = table("small,large\n" + f"{row}\n" * 30, features=None)
    assert regret_of_ucb(environment) <= most


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (ROUTED + "5,,x,1\n", {}, "row 6 has nothing in the column 'small'"),
        (ROUTED + "5,1,x,n/a\n", {}, "row 6 has 'n/a' in the column 'large'"),
        (ROUTED + "5,1,x,inf\n", {}, "row 6 .* finite number"),
        (ROUTED + "5,1,x,1\n15,3.5,Total,4.25\n", {}, "row 7 holds the totals"),
        (ROUTED, {"arms": ["small", "kind"]}, "row 2 has 'x' in the column 'kind'"),
        (ROUTED, {"arms": "small"}, "two columns"),
        (ROUTED, {"arms": ["small", 1]}, "'small' twice"),
        (ROUTED, {"arms": ["small", "huge"]}, "huge` is not a column"),
        (ROUTED, {"text": "large"}, "also in `arms`"),
    ],
)
def test_a_faulty_table_is_refused_with_its_cause(table, content, options, message):
    with pytest.raises(ValueError, match=message):
        table(content, **options)


@pytest.mark.parametrize(
    ("rewards", "arms", "message"),
    [
        (torch.zeros(3), None, r"\[rows, arms\]"),
        (torch.zeros(2, 2), None, "3 contexts"),
        (torch.full((3, 2), torch.nan), None, "finite"),
        (torch.zeros(3, 2), ["a", "a"], "its own name"),
    ],
)
def test_faulty_rewards_are_refused(rewards, arms, message):
    with pytest.raises(ValueError, match=message):
        KnownRewards(torch.eye(3), rewards, arms, features=PLAIN)


def test_a_state_is_refused_once_a_reward_has_changed(table):
    with pytest.raises(ValueError, match="has changed"):
        table(ROUTED.replace("1.5", "1.25")).load_state_dict(table().state_dict())
