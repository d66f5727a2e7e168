"""Policies by name, the defaults that a saved one keeps, and the form of its state."""

import inspect
import pickle
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from hydra.utils import get_object

from tests.bandit.routing import CONTEXTS, maps, router, serve, without_id
from tests.estimators.lasso.reference import normal
from torchbandits import Bandit
from torchbandits.estimators import Ridge
from torchbandits.estimators.ridge import Calibration
from torchbandits.features import LearnedMap
from torchbandits.features.maps import learned
from torchbandits.migrate.old import Old
from torchbandits.migrate.policies import policy_state
from torchbandits.policies import defaults
from torchbandits.policies.catalogue import EVERY_POLICY, ONLY_IN_JOBS, policy_factory
from torchbandits.policies.history import History
from torchbandits.policies.neural import NeuralPolicy, NeuralUCB
from torchbandits.policies.selection import Evidence
from torchbandits.problem import Layout, Problem
from torchbandits.randomness import Randomness
from torchbandits.recipe import Recipe
from torchbandits.state import prefixed, restore, stored, under

CONFIGS = Path(__file__).parents[2] / "conf" / "policy"
PRESETS = {"alexp_paper", "neural_linear"}


def test_each_policy_has_a_config_that_makes_it_with_its_own_defaults():
    assert {path.stem for path in CONFIGS.glob("*.yaml")} - PRESETS == EVERY_POLICY.keys()
    makers = {name: partial(make).func for name, make in EVERY_POLICY.items()}
    for name, make in (makers | {"network/perceptron": NeuralPolicy}).items():
        config = yaml.safe_load((CONFIGS / f"{name}.yaml").read_text(encoding="utf-8"))
        assert name not in makers or get_object(config["_target_"]) is make
        for key, parameter in inspect.signature(make).parameters.items():
            if not isinstance(value := config.get(key), dict | None):
                assert value == parameter.default, f"{name}: {key}"


def test_the_manual_names_each_policy_and_those_that_a_bandit_does_not_take():
    page = (CONFIGS.parents[1] / "docs" / "policies.md").read_text(encoding="utf-8")
    (for_jobs,) = (part for part in page.split("\n\n") if "for jobs only" in part)
    assert set(re.findall(r"`([a-z]\w+)`", page)) >= EVERY_POLICY.keys() | PRESETS
    assert set(re.findall(r"`([a-z]\w+)`", for_jobs)) == {*ONLY_IN_JOBS, *PRESETS}


def retune_agents(monkeypatch):
    row, calibration = defaults.RidgeDefaults(0.5, 2.0, 1.0), Calibration(imagined_clicks=40)
    other = partial(defaults.AgentDefaults, plain=row, calibration=calibration, thompson_draws=3)
    monkeypatch.setattr(defaults, "AgentDefaults", other)


def retune_argument(function, name, value, monkeypatch):
    function = inspect.unwrap(function)
    parameters = inspect.signature(function).parameters.values()
    values = {p.name: p.default for p in parameters if p.default is not p.empty} | {name: value}
    monkeypatch.setattr(function, "__defaults__", tuple(values.values()))


def retune_learned_maps(monkeypatch):
    other = partial(learned.TrainingOptions, activation="Tanh")
    monkeypatch.setattr(learned, "TrainingOptions", other)


@pytest.mark.parametrize(
    ("policy", "retune"),
    [
        ("ucb", retune_agents),
        ("thompson", retune_agents),
        ("evidence", partial(retune_argument, Evidence.__init__, "noise", "known")),
        ("greedy", partial(retune_argument, defaults.ridge, "prior_variance", 0.01)),
        ("neural_ucb", partial(retune_argument, NeuralUCB.__init__, "scale", 30.0)),
        ("equal", retune_learned_maps),
    ],
)
def test_other_defaults_in_the_source_leave_a_saved_bandit_alone(
    policy, retune, monkeypatch, tmp_path
):
    def features():
        return {"net": LearnedMap()} if retune is retune_learned_maps else maps()

    def started():
        serve(bandit := router(policy, features=features()), CONTEXTS[:5])
        return bandit

    started().save(tmp_path / "bandit")
    expected = serve(Bandit.load(tmp_path / "bandit", features()), CONTEXTS[5:30])
    assert without_id(started().choose(CONTEXTS[5])) == expected[0]
    retune(monkeypatch)
    assert serve(Bandit.load(tmp_path / "bandit", features()), CONTEXTS[5:30]) == expected
    assert serve(started(), CONTEXTS[5:30]) != expected


def test_a_factory_pickles_and_samples_from_a_pool():
    make = pickle.loads(pickle.dumps(policy_factory("thompson", {})))
    (block,) = make(Problem(1, 2, Layout.side_by_side(["map"], [2]))).agents.blocks
    assert block.exploration.draws == defaults.AgentDefaults().thompson_draws > 1


def taught(model, x):
    for step, row in enumerate(x):
        arm = torch.full(model.batch_shape, step % 2)
        model.update(row.expand(*model.batch_shape, -1), arm * 0 + row[0], arm)
    return model


def test_only_the_rows_in_use_are_stored():
    model = taught(Ridge(500, arms=40), normal(11, 500))
    tensors = stored(model)
    assert sum(part.numel() for part in tensors.values()) < (40 + 11 + 1) * 500
    restore(fresh := Ridge(500, arms=40), tensors)
    assert fresh.belief.factor.equal(model.belief.factor)
    with pytest.raises(ValueError, match="do not fit"):
        restore(Ridge(500, arms=39), tensors)


@pytest.mark.parametrize("rewards", [6, 80])  # a low-rank factor, and a square one
def test_agents_that_were_padded_keep_their_covariance(rewards):
    x, options = normal(rewards, 40), {"arms": 2, "dtype": torch.float64}
    used = torch.arange(40) < torch.tensor([[3], [40]])
    padded = Ridge(40, 4 / 40, 0.5, batch_shape=(1, 2), **options)
    for step, row in enumerate(x):
        padded.update((row * used)[None], torch.ones(1, 2), torch.full((1, 2), step % 2))
    facts = {"reward": "real", "noise": 0.5, "norm_bound": 2.0}
    layout = Layout.side_by_side(["narrow", "wide"], [3, 40])
    problem = Problem(1, 2, layout, per_arm=True, dtype=torch.float64, **facts)
    state = {k: v for k, v in Evidence(problem).state_dict().items() if "blocks" not in k}
    old = Old(1, 1, "Evidence", facts, maps=list(layout.names), widths=[3, 40])
    tensors = policy_state(old, state | padded.state_dict(prefix="agents.estimator."))
    restore(policy := Evidence(replace(problem, recipe=Recipe(old.recipe))), tensors)
    rows = x[::2, :3]
    expected = (rows.T @ rows / 0.25 + 10 * torch.eye(3)).inverse()
    belief = policy.agents.blocks[0].estimator.belief
    torch.testing.assert_close(belief.covariance()[0, 0, 0], expected)
    torch.testing.assert_close(belief.mean[0, 0, 0], expected @ rows.sum(0) / 0.25)


def test_a_history_keeps_its_last_rounds_in_bounded_room_and_old_rings_come_in_order():
    problem = Problem(1, 2, Layout.side_by_side(["map"], [1]))
    history = History(problem, 1, memory=5)
    for step in torch.arange(300.0):
        history.append(step.view(1, 1), torch.tensor([0]), step.view(1))
    assert history.rows.rewards.tolist() == [[295, 296, 297, 298, 299]]
    assert set(history.sample(99, Randomness(0, "rows")).rewards[0].tolist()) == {*range(295, 300)}
    assert history.arms.numel() < 100
    ring = torch.tensor([[5, 6, 2, 3, 4]])
    old = {
        "inputs": ring[..., None],
        "arms": ring * 0,
        "rewards": ring,
        "appended": torch.tensor(7),
    }
    tensors = policy_state(Old(2, 2, "SquareCB", {}), prefixed("history.", old))
    restore(history, under("history/", tensors))
    assert history.rows.rewards.tolist() == [[2, 3, 4, 5, 6]]
