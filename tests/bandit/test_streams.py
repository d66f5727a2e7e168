"""What real streams begin with must not keep a bandit from learning."""

import numpy as np
import pandas as pd
import pytest
from torch import nn

from tests.bandit.routing import CONTEXTS, maps, router, serve
from torchbandits import Bandit
from torchbandits.features import Rescale, linear_maps
from torchbandits.policies.selection import ExploreThenSelect

LATE = 270  # rewards; the statistics have settled by then
MAPS = {"ready-made": linear_maps, "own": lambda: {"plain": nn.Identity()}}

# The right arm is the sign of z, and u is noise.
STREAMS = {
    "None first": lambda t, z, u: {"z": z if t else None, "u": u},
    "absent first": lambda t, z, u: {"u": u} | ({"z": z} if t else {}),
    "a word first": lambda t, z, u: {"z": z if t else "unknown", "u": u},
    "numbers as strings": lambda t, z, u: {"z": f"{z:.3f}", "u": u},
    "an outlier": lambda t, z, u: {"z": 999_999 if t == 5 else z, "u": u},
    "an outlier first, in a vector": lambda t, z, u: [z if t else -1e9, u],
    "mixed units": lambda t, z, u: [z, 5e4 + 2e4 * u],
    "tiny units": lambda t, z, u: [1e-6 * z, u, u**2],
    "category 33": lambda t, z, u: {"c": f"old {t}" if t < 32 else "pq"[z > 0], "u": u},
}
LATE_STREAMS = {
    "a quiet column": lambda t, z, u: {"z": 1e-3 * z * (t > LATE), "u": u},
    "a quiet entry that moves away": lambda t, z, u: [(5e4 + 1e3 * z) * (t > LATE), u],
    "None for long": lambda t, z, u: {"z": z if t > LATE else None, "u": u},
    "a new column": lambda t, z, u: {"u": u} | ({"z": 50 + z} if t > LATE else {}),
    "new categories": lambda t, z, u: {"c": "pq"[z > 0] if t > LATE else f"old {t % 40}", "u": u},
}


def accuracy(bandit, stream, rounds, last=60):
    hits = []
    for t, (z, u) in enumerate(np.random.default_rng(0).normal(size=(rounds, 2)).tolist()):
        decision = bandit.choose(stream(t, z, u))
        hits.append(decision.arm == (z > 0))
        bandit.learn(decision.id, hits[-1])
    return np.mean(hits[-last:])


def greedy_learner(features, **options):
    return Bandit([0, 1], features, policy="ucb", **options)


@pytest.mark.parametrize("kind", MAPS)
@pytest.mark.parametrize("name", STREAMS)
def test_a_bad_start_is_outgrown(name, kind):
    assert accuracy(greedy_learner(MAPS[kind]()), STREAMS[name], 140) > 0.85


@pytest.mark.parametrize("kind", MAPS)
@pytest.mark.parametrize("name", LATE_STREAMS)
def test_what_comes_late_is_learned(name, kind):
    assert accuracy(greedy_learner(MAPS[kind]()), LATE_STREAMS[name], LATE + 200) > 0.85


def test_hundreds_of_categories_are_learned_and_identifiers_take_no_room():
    def stream(t, z, u):
        return {"shop": f"{z > 0} {int(1e4 * abs(u)) % 100}", "request": f"id {t}"}

    bandit = greedy_learner(linear_maps())
    assert accuracy(bandit, stream, 1300, last=200) > 0.9
    assert bandit.policy.problem.layout.width <= 2 * 32 + 1 + 256


@pytest.mark.parametrize("policy", ["evidence", "alexp", "ofu_ecolog"])
def test_a_late_column_spoils_nothing_and_is_saved(tmp_path, policy):
    rows = [{"a": a, "b": b} for a, b in CONTEXTS[:, :2].tolist()]
    bandit, narrow = (
        router(
            policy,
            reward="binary" if policy == "ofu_ecolog" else "real",
            sample=rows,
            preparation={"late_columns": on},
        )
        for on in (True, False)
    )
    for each in bandit, narrow:
        for t, row in enumerate(rows[:32]):
            each.learn(each.choose(row | {"late": "xy"[t % 2]}).id, row["a"] > 0)
    assert bandit.policy.problem.layout.width > narrow.policy.problem.layout.width
    assert bandit.weights() == pytest.approx(narrow.weights(), abs=1e-5)
    assert bandit.choose(rows[0]).scores == pytest.approx(narrow.choose(rows[0]).scores, abs=1e-5)
    bandit.save(tmp_path / "bandit")
    loaded, row = Bandit.load(tmp_path / "bandit", maps()), rows[0] | {"late": "x"}
    assert loaded.choose(row).bounds == bandit.choose(row).bounds != bandit.choose(rows[0]).bounds


def test_a_policy_that_cannot_widen_goes_on_with_a_warning():
    bandit = Bandit(
        [0, 1],
        linear_maps(),
        policy=lambda problem: ExploreThenSelect(problem, explore=40),
        sample=[{"z": z} for z in range(-2, 3)],
    )
    with pytest.warns(UserWarning, match="were not updated"):
        assert accuracy(bandit, lambda t, z, u: {"z": z, "late": u}, 120) > 0.8


def test_a_network_keeps_the_width_that_it_began_with():
    network = nn.Sequential(nn.LazyLinear(64), nn.Tanh())
    assert accuracy(greedy_learner({"net": network}), STREAMS["None first"], 140) > 0.85
    assert network[0].in_features == 2 + 32


def test_a_column_that_is_constant_in_a_warm_start_may_vary_later():
    log = pd.DataFrame({"arm": [0, 1] * 30, "reward": [0, 1, 1] * 20, "u": [-1, 0, 2] * 20, "z": 0})
    bandit = greedy_learner(linear_maps())
    bandit.warm_start(log)
    assert accuracy(bandit, lambda t, z, u: {"u": u, "z": z}, 200) > 0.8


@pytest.mark.parametrize("rewards", [1, 20, 300])
def test_choosing_does_not_move_the_statistics(rewards):
    busy, calm = router("ucb"), router("ucb")
    busy.choose_batch(100 * CONTEXTS[:300] + 7)
    for bandit in busy, calm:
        for t, context in enumerate(CONTEXTS[:rewards]):
            bandit.learn(bandit.choose(context, ["abc"[t % 3]]).id, context[0] > 0)
            busy.choose(-context)
    assert busy.choose(CONTEXTS[-1]).bounds == calm.choose(CONTEXTS[-1]).bounds


class Witness(nn.Module):
    def forward(self, x):
        self.given, self.was_training = x, self.training
        return x


def test_a_users_modules_are_left_as_they_were():
    witness, frozen, rescale = Witness(), nn.Dropout().eval(), Rescale()
    network = nn.Sequential(witness, frozen)
    serve(router(features={"net": network, "scaled": rescale}), CONTEXTS[:3])
    assert (network.training, witness.training, frozen.training) == (True, True, False)
    assert not witness.was_training
    assert rescale.seen == 0


@pytest.mark.parametrize(
    ("off", "given", "features"),
    [
        ([], [1.5**0.5], [1.5**0.5 / 1.59**0.5, 0.3 / 1.59**0.5]),
        (["standardise_inputs", "unit_length"], [30], [1.5**0.5, 0.3]),
        (["standardise_inputs", "centre_outputs", "unit_length"], [30], [30, 0.3]),
        (["intercept"], [1.5**0.5], [1]),
    ],
)
def test_each_step_does_what_the_manual_says_and_can_be_switched_off(off, given, features):
    witness, sample = Witness(), [{"x": x} for x in (10, 20, 30)] * 2
    bandit = greedy_learner({"mine": witness}, sample=sample, preparation=dict.fromkeys(off, False))
    columns = bandit._current().source.model.features.columns([{"x": 30}])
    assert witness.given[0].tolist() == pytest.approx(given)
    assert columns[0, 0].tolist() == pytest.approx(features)


def test_late_columns_can_be_switched_off():
    bandit = greedy_learner(linear_maps(), sample=[{"u": 0}], preparation={"late_columns": False})
    assert accuracy(bandit, lambda t, z, u: {"u": u, "z": z}, 140) < 0.7


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"preparation": {"centre": False}}, "no step 'centre'"),
        ({"preparation": {"intercept": "no"}}, "preparation.intercept"),
        ({"preparation": True}, "preparation must map"),
    ],
)
def test_a_bad_switch_is_named(options, named):
    with pytest.raises(ValueError, match=named):
        router(**options)


def test_a_matrix_as_one_context_is_taken_with_a_warning():
    with pytest.warns(UserWarning, match="arm_features"):
        assert Bandit([0, 1]).choose(np.eye(2)).arm in (0, 1)
