"""Stacking: its weights, its two paths, and what it does on noisy, drifting and wild rewards."""

import itertools
import warnings

import numpy as np
import pytest
import torch

from torchbandits import Bandit
from torchbandits.environments import Labelled, Legendre
from torchbandits.evaluation import Simulation
from torchbandits.features import Ranks, kernel_maps, linear_maps, noise_maps
from torchbandits.features.maps.steps import SPARE
from torchbandits.kernels import use_kernels
from torchbandits.kernels.constants import CLOCK, COUNT, PULLS, WINS
from torchbandits.policies.selection import Evidence, Stacking
from torchbandits.policies.selection.stacking import rule
from torchbandits.policies.selection.stacking.weights import MOST_MEMBERS, least_on_simplex
from torchbandits.problem import Layout, Offer, Problem


def play(bandit, contexts, rewards):
    """The arms played, where `rewards` is `[rounds, arms]`."""
    played = []
    for context, row in zip(contexts, rewards.tolist(), strict=False):
        decision = bandit.choose(context)
        bandit.learn(decision.id, row[decision.arm])
        played.append(decision.arm)
    return np.array(played)


def without_context(rewards, reward):
    """The arms played in many runs at once: `[rounds, runs, arms]` -> `[rounds, runs]`."""
    _, runs, arms = rewards.shape
    layout = Layout.side_by_side(["mean"], [1])
    policy = Stacking(Problem(runs, arms, layout, per_arm=True, reward=reward))
    offer, played = Offer(torch.ones(1, 1, 1), layout.index), []
    for row in rewards:
        played.append(policy.distribution(offer).argmax(-1))
        policy.update(offer, played[-1], row[torch.arange(runs), played[-1]])
    return torch.stack(played)


def clicks(chances, runs):
    luck = torch.rand(len(chances), runs, 2, generator=torch.Generator().manual_seed(0))
    return (luck < chances[:, None]).double()


@pytest.mark.parametrize("seed", range(5))
def test_weights_are_the_least_on_any_face_of_the_simplex(seed):
    random = np.random.default_rng(seed)
    errors = random.normal(size=(30, 1)) + random.normal(size=(30, 3)) @ random.normal(size=(3, 6))
    matrix, least = errors.T @ errors + 0.5 * np.eye(6), np.inf
    for face in map(np.flatnonzero, list(itertools.product((0, 1), repeat=6))[1:]):
        solved = np.linalg.solve(matrix[np.ix_(face, face)], np.ones(len(face)))
        least = min(least, 1 / solved.sum()) if (solved >= 0).all() else least
    weights = least_on_simplex(errors.T @ errors, 0.5, np.eye(6)[seed])
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1)
    assert weights @ matrix @ weights == pytest.approx(least, rel=1e-7)


@pytest.mark.parametrize(
    ("arms", "facts"),
    [
        (3, {"reward": "binary"}),
        (30, {"reward": "binary", "exclusive": True}),
        (3, {"reward": "real"}),
        (3, {"reward": "real", "noise": 0.5, "per_arm": False}),
    ],
)
def test_the_torch_path_and_the_kernels_agree(arms, facts):
    layout = Layout(
        ("a", "b"), torch.arange(6).view(2, 3), 6, kernels={"a": "smooth", "b": "forest"}
    )
    problem = Problem(2, arms, layout, dtype=torch.float64, **{"per_arm": True} | facts)
    policies, generator = [Stacking(problem, budget=6) for _ in "ab"], torch.Generator()
    for step in range(40):
        generator.manual_seed(step)
        columns = torch.randn(2, 1 if problem.per_arm else arms, 6, generator=generator).double()
        arm = torch.randint(arms, (2,), generator=generator)
        offer = Offer(columns, layout.index, torch.arange(arms) != arm[:, None])
        reward = columns[:, 0, 0] + 300 * (step in (3, 35))
        reward = (reward > 1).double() if problem.reward == "binary" else reward
        answers = []
        for fused, policy in zip((False, True), policies, strict=True):
            with use_kernels(fused):
                answers.append(policy.answer(offer))
                policy.update(offer, arm, reward)
        torch.testing.assert_close(answers[0][1:4], answers[1][1:4], atol=1e-6, rtol=1e-6)
        assert answers[0].probabilities.mul(answers[1].probabilities).sum(-1).all()
    torch.testing.assert_close(*(policy.state_dict() for policy in policies), atol=1e-6, rtol=1e-6)


def test_it_beats_each_map_where_two_hold_half_of_the_truth():
    x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    maps = {str(at): torch.nn.Linear(2, 1, bias=False) for at in range(2)}
    for at, module in enumerate(maps.values()):
        module.weight.data = torch.eye(2)[at, None]

    def mistakes(features):
        environment = Labelled(x, (x.sum(-1) > 0).long(), features=features, runs=3)
        return Simulation(Stacking(environment.problem), environment).play(500).mean()

    assert mistakes(maps) < 0.75 * min(mistakes({name: maps[name]}) for name in maps)


def test_among_hundreds_of_maps_the_true_one_is_stacked():
    environment = Legendre(degree=10, terms=3, grid=40, runs=3)
    policy = Stacking(environment.problem)
    assert environment.problem.layout.models > MOST_MEMBERS
    for arm in torch.randint(40, (100, 3), generator=torch.Generator().manual_seed(0)):
        policy.update(environment.offer(), arm, environment.pay(arm).reward)
    assert policy.weights().argmax(-1).equal(environment.true_model())


@pytest.mark.parametrize(("chances", "prices"), [((0.5, 0.7), (1, 1)), ((0.5, 0.3), (10, 30))])
def test_the_better_arm_is_not_given_up(chances, prices):
    rewards = clicks(torch.tensor(chances).expand(400, 2), 100) * torch.tensor(prices)
    played = without_context(rewards, "binary" if prices[0] == 1 else "real")
    assert (played[200:].sum(0) < 20).sum() <= 4


def test_a_swap_of_the_arms_is_noticed():
    chances = torch.tensor([[0.6, 0.3], [0.3, 0.6]]).repeat_interleave(torch.tensor([2500, 600]), 0)
    played = without_context(clicks(chances, 8), "binary").float()
    assert played[1000:2500].mean() < 0.03
    assert played[-300:].mean(0).min() > 0.6


def test_arms_that_never_pay_in_a_steady_log_are_taken_for_no_change():
    random = np.random.default_rng(0)
    labels, arms = random.integers(10, size=(2, 4000))
    x = np.eye(10)[labels] + 0.2 * random.normal(size=(4000, 10))
    bandit = Bandit(range(10), linear_maps())
    bandit.warm_start(list(zip(x, arms.tolist(), (arms == labels).tolist(), strict=True)))
    assert bandit.policy.tally.overall[0, CLOCK] == 4000


@pytest.mark.parametrize("exclusive", [False, True])
def test_an_arm_that_keeps_failing_loses_its_bonus_for_being_undiscovered(exclusive):
    layout = Layout.side_by_side(["mean"], [1])
    tally = Stacking(Problem(2, 3, layout, True, "binary", exclusive=exclusive)).tally
    tally.by_arm[:, WINS] = torch.tensor([30.0, 30, 0])
    tally.by_arm[:, PULLS] = torch.tensor([[100.0, 100, 2], [100, 100, 100]])
    found = torch.tensor([0.02, 3]).double()[:, None, None].expand(2, 2, 3)
    found = found - torch.tensor([0, 0, 0.01])
    tally.overall[:, COUNT] = 100  # the failures were foreseen, so the noise seems small
    assert rule.choose(tally, found, None)[0, :, 2].tolist() == [1, 0]


@pytest.mark.parametrize(("when", "size"), [(0, 1e4), (5, -1e6), (300, 1e4)])
def test_one_wild_reward_does_no_lasting_harm(when, size):
    random = np.random.default_rng(0)
    x = random.normal(size=(800, 3))
    rewards = x + 0.3 * random.normal(size=x.shape)
    rewards[when] = size
    played = play(Bandit(range(3), linear_maps(), "real"), x, rewards)
    assert (played == x.argmax(1))[-300:].mean() > 0.9


def test_rare_large_rewards_that_recur_count():
    random = np.random.default_rng(0)
    rewards = np.stack([random.normal(1, 0.2, 1000), 100.0 * (np.arange(1000) % 40 == 39)], 1)
    bandit = Bandit(range(2), reward="real")
    bandit.warm_start([(None, arm, row[arm]) for row in rewards for arm in range(2)])
    assert bandit.choose().scores == pytest.approx({0: 1, 1: 2.5}, abs=0.2)


def test_the_units_of_real_rewards_do_not_matter():
    random = np.random.default_rng(0)
    x = random.normal(size=(150, 3))
    rewards = x + random.normal(size=x.shape)
    plain, moved = (
        play(Bandit(range(3), reward="real", dtype=torch.float64), x, values)
        for values in (rewards, 1e-4 * rewards + 1e3)
    )
    assert (plain == moved).all()


def test_bounds_hold_the_true_means_most_of_the_time():
    random = np.random.default_rng(1)
    x = random.normal(size=(1500, 4))
    means = x @ random.normal(size=(4, 6)) / 3
    bandit = Bandit(range(6), reward="real")
    play(bandit, x[:1200], means + random.normal(size=means.shape))
    bounds = np.array([list(bandit.choose(row).bounds.values()) for row in x[1200:]])
    assert 0.88 < ((bounds[..., 0] <= means[1200:]) & (means[1200:] <= bounds[..., 1])).mean() < 1


def test_a_useless_context_leaves_the_weight_to_no_context():
    shares = []
    for random in map(np.random.default_rng, range(3)):
        bandit = Bandit(range(2), {"auto": "auto", "noise": noise_maps(2, 200)})
        play(bandit, random.normal(size=(600, 5)), random.random((600, 2)) < [0.3, 0.6])
        weights = bandit.weights()
        shares.append(weights["no_context"])
    assert list(weights) == ["kernel.smooth", "kernel.forest", "noise.0", "noise.1", "no_context"]
    assert np.mean(shares) > 0.4  # agents of narrow priors predict almost alike, and take the rest


def test_exclusive_finds_many_arms_sooner():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(48, (1500,), generator=generator)
    x = torch.eye(48)[labels] + 0.1 * torch.randn(1500, 48, generator=generator)
    mistakes = []
    for exclusive in False, True:
        environment = Labelled(x, labels, features=kernel_maps(), exclusive=exclusive)
        mistakes.append(Simulation(Stacking(environment.problem), environment).play(1500))
    assert mistakes[1] < 0.9 * mistakes[0]


def test_arms_and_maps_come_and_go_and_the_rest_is_kept(tmp_path):
    x = np.random.default_rng(0).normal(size=(500, 3))
    bandit = Bandit(range(3), sample=x)
    play(bandit, x[:300], np.eye(3)[x.argmax(1)])
    before = bandit.choose(x[0]).scores
    bandit.add_arm(7)
    bandit.remove_arm(1)
    assert bandit.choose(x[0]).scores == pytest.approx({0: before[0], 2: before[2], 7: 0})
    bandit.add_map("mine", linear_maps()["linear"])
    bandit.remove_map("kernel.smooth")
    bandit.remove_map("kernel.forest")
    assert [bandit.choose(3 * np.eye(3)[arm], [0, 2]).arm for arm in (0, 2)] == [0, 2]
    bandit.save(tmp_path / "bandit")
    loaded, rewards = Bandit.load(tmp_path / "bandit", {"mine": linear_maps()["linear"]}), x > 0
    rewards = np.pad(rewards, ((0, 0), (0, 5)))
    assert (play(bandit, x[:50], rewards) == play(loaded, x[:50], rewards)).all()


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ({}, Stacking),
        ({"options": {"budget": 20}}, Stacking),
        ({"options": {"discount": 0.99}}, Evidence),
        ({"options": {"exploration": "thompson"}}, Evidence),
        ({"norm_bound": 3.0}, Evidence),
        ({"edition": 1}, Evidence),
    ],
)
def test_the_default_policy(arguments, kind):
    assert type(Bandit(["a", "b"], sample=[[0.0], [1.0]], **arguments).policy) is kind


def test_a_log_without_a_floor_gets_one_warning(tmp_path):
    with (
        pytest.warns(UserWarning, match="off-policy") as caught,
        Bandit(["a", "b"], log=tmp_path / "a") as b,
    ):
        b.learn(b.choose().id, 1)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        Bandit(["a", "b"], log=tmp_path / "b", floor=0.1).close()


def test_ranks_ignore_units_and_outliers_and_ties_share_one():
    x = torch.tensor([[1.0, 0], [2, 0], [3, 0], [1e9, 5]])
    ranks = Ranks()
    ranks.fit(x)
    expected = torch.tensor([[-3.0, -1], [-1, -1], [1, -1], [3, 3]]) / 4 * 1.5**0.5
    torch.testing.assert_close(ranks(x), expected)


def test_free_slots_for_categories_are_folded_and_a_late_category_is_still_learned(tmp_path):
    random = np.random.default_rng(0)
    rows = [{str(at): random.choice(["a", "b"]) for at in range(20)} for _ in range(420)]
    for row in rows[300::3]:
        row["7"] = "late"
    rewards = np.eye(2)[[int(row["7"] == "b") for row in rows]]
    bandit = Bandit(range(2))
    assert (play(bandit, rows, rewards) == rewards.argmax(1))[-60:].mean() > 0.95
    assert bandit.policy.problem.layout.width == 40 + SPARE
    bandit.save(tmp_path / "bandit")
    loaded = Bandit.load(tmp_path / "bandit")
    assert loaded.choose(rows[-3]).scores == bandit.choose(rows[-3]).scores
