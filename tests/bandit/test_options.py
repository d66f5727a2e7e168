"""`policy=` and `options=` give the same policy as the objects and the configs that they name."""

from functools import partial
from pathlib import Path

import pytest
import yaml
from hydra.utils import get_object
from torch import nn

from tests.bandit.routing import CONTEXTS, maps, right, router, serve
from torchbandits import Bandit
from torchbandits.policies import (
    UCB,
    Greedy,
    SingleAgent,
    Thompson,
    catalogue,
    default_estimator,
    ridge,
)
from torchbandits.policies.logistic import ecolog
from torchbandits.policies.selection import ALEXP, Decay, Evidence

CONF = Path(__file__).parents[2] / "conf" / "policy"
# These need the truth or are baselines of papers, so a `Bandit` does not offer them by name.
FOR_JOBS_ONLY = {"oracle", "naive", "alexp_paper", "glm_ucb", "gloc", "log_ucb", "ofulog_r", "ol2m"}
FOR_JOBS_ONLY |= {"ed2rb", "neural_linear"}  # one cannot wait for a reward, and one is a recipe

CLASSES = {"ucb": SingleAgent, "evidence": Evidence, "alexp": ALEXP}
# A policy, one of its options, the option's value for a `Bandit`, and the object that it means.
OPTIONS = [
    ("ucb", "estimator", "ecolog", ecolog),
    ("ucb", "estimator", {"name": "ecolog", "norm_bound": 2.0}, partial(ecolog, norm_bound=2.0)),
    ("ucb", "estimator", {"name": "ridge", "noise": 3.0}, partial(ridge, noise=3.0)),
    (
        "ucb",
        "estimator",
        {"name": "auto", "discount": 0.5},
        partial(default_estimator, discount=0.5),
    ),
    ("ucb", "exploration", "greedy", Greedy()),
    ("ucb", "exploration", "thompson", Thompson(draws=128)),
    ("ucb", "exploration", {"name": "thompson", "scale": 2.0, "draws": 5}, Thompson(2.0, 5)),
    ("ucb", "exploration", {"name": "ucb", "bonus": 9.0}, UCB(9.0)),
    ("ucb", "map", "relu", "relu"),
    ("evidence", "estimator", "ecolog", ecolog),
    ("evidence", "exploration", {"name": "ucb", "bonus": 9.0}, UCB(9.0)),
    ("evidence", "rule", "mixture", "mixture"),
    ("evidence", "discount", 0.7, 0.7),
    ("alexp", "uniform_rate", {"scale": 0.5, "power": 0.1}, Decay(0.5, 0.1)),
    ("alexp", "learning_rate", {"scale": 40.0}, Decay(40.0)),
    ("alexp", "penalty", {"scale": 5.0, "power": 0.0}, Decay(5.0, 0.0)),
]


def behaviour(policy, **arguments):
    narrow = {"plain": nn.Identity(), "relu": nn.ReLU()}
    bandit = router(policy, features=narrow, sample=CONTEXTS[:20], **arguments)
    bandit.warm_start([(x, right(x), 1) for x in CONTEXTS[:10]])
    decisions = serve(bandit, CONTEXTS[10:15])
    return [(decision.probabilities, decision.scores) for decision in decisions], bandit.weights()


@pytest.mark.parametrize(("policy", "key", "value", "meaning"), OPTIONS)
def test_an_option_acts_as_the_object_that_it_names(policy, key, value, meaning):
    with_option = behaviour(policy, options={key: value})
    assert with_option == behaviour(partial(CLASSES[policy], **{key: meaning}))
    assert with_option != behaviour(policy)


@pytest.mark.parametrize(
    ("key", "name", "meaning"),
    [
        ("estimator", "auto", default_estimator),
        ("estimator", "ridge", ridge),
        ("exploration", "ucb", UCB()),
    ],
)
def test_the_usual_parts_can_be_named_too(key, name, meaning):
    assert behaviour("ucb", options={key: name}) == behaviour(
        partial(SingleAgent, **{key: meaning})
    )


def test_options_are_saved(tmp_path):
    first = router("ucb", options={"exploration": {"name": "thompson", "scale": 2.0}})
    first.save(tmp_path / "bandit")
    second = Bandit.load(tmp_path / "bandit", maps())
    assert (
        serve(first, CONTEXTS[:5])[-1].probabilities
        == serve(second, CONTEXTS[:5])[-1].probabilities
    )


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        ("evidense", {}, "evidence"),
        ("evidence", {"speed": 1}, "speed"),
        ("evidence", {"estimator": "forest"}, "ridge"),
        ("evidence", {"exploration": {"bonus": 1}}, "name"),
        ("evidence", {"exploration": {"name": "ucb", "bonus": -1}}, "bonus"),
        ("evidence", {"exploration": UCB()}, "exploration"),
        ("alexp", {"penalty": {"size": 1}}, "size"),
        (Evidence, {"rule": "draw"}, "factory"),
    ],
)
def test_bad_options_are_refused_at_once(policy, options, message):
    with pytest.raises(ValueError, match=message):
        router(policy, options=options)


def config(path):
    return yaml.safe_load(path.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("table", "folder"),
    [
        (catalogue.POLICIES, CONF),
        (catalogue.ESTIMATORS, CONF / "estimator"),
        (catalogue.EXPLORATIONS, CONF / "exploration"),
    ],
)
def test_a_name_means_the_same_to_a_bandit_and_to_a_job(table, folder):
    assert {path.stem for path in folder.glob("*.yaml")} - FOR_JOBS_ONLY == set(table)
    for name, make in table.items():
        target = get_object(config(folder / f"{name}.yaml")["_target_"])
        assert getattr(make, "func", make) is target, name


def as_options(node):
    """A policy's config in the form of `options`, with the pool of draws that a `Bandit` takes."""
    options = {
        key: as_options(value) if isinstance(value, dict) else value
        for key, value in node.items()
        if key != "defaults" and not key.startswith("_")
    }
    for entry in node.get("defaults", []):
        for group, name in entry.items() if isinstance(entry, dict) else ():
            own = as_options(config(CONF / group / f"{name}.yaml"))
            if group == "network":  # its keys are the policy's own
                options = own | options
            else:
                options[group] = own if group == "penalty" else own | {"name": name}
    return options | ({"draws": 128} if "draws" in options else {})


@pytest.mark.parametrize("policy", catalogue.POLICIES)
def test_a_policy_has_the_defaults_of_its_config(policy):
    options = as_options(config(CONF / f"{policy}.yaml"))
    assert behaviour(policy, options=options) == behaviour(policy)


def test_a_map_cannot_take_the_name_of_a_learned_maps_inputs():
    with pytest.raises(ValueError, match="needs another name"):
        Bandit([0, 1], {"the shop's inputs": nn.Identity()})
    with pytest.raises(ValueError, match="needs another name"):
        Bandit([0, 1]).add_map("the shop's inputs", nn.Identity())
