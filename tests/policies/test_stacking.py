"""Stacking: its two paths, its stored state, and its play on noisy, moving and wild rewards."""

import pickle
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchbandits import Bandit
from torchbandits.environments import Labelled, Legendre
from torchbandits.evaluation import Simulation
from torchbandits.features import Ranks, kernel_maps, linear_maps, noise_maps
from torchbandits.features.maps.steps import SPARE
from torchbandits.kernels import use_kernels
from torchbandits.policies.base import Records, draw
from torchbandits.policies.selection import Evidence, Stacking
from torchbandits.problem import Layout, Offer, Problem
from torchbandits.randomness import Randomness
from torchbandits.recipe import Recipe
from torchbandits.state import restore, stored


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
    random = Randomness(0, "arms")
    for row in rewards:
        played.append(draw(policy.distribution(offer), random))
        policy.update(offer, played[-1], row[torch.arange(runs), played[-1]])
    return torch.stack(played)


def clicks(chances, runs):
    luck = torch.rand(len(chances), runs, 2, generator=torch.Generator().manual_seed(0))
    return (luck < chances[:, None]).double()


def small_problem(arms=3, runs=2, **facts):
    kernels = {"a": "smooth", "b": "forest"}
    layout = Layout(("a", "b"), torch.arange(6).view(2, 3), 6, kernels=kernels)
    return Problem(runs, arms, layout, **{"per_arm": True} | facts)


def random_rounds(problem, count):
    generator, runs, arms = torch.Generator().manual_seed(0), problem.runs, problem.arms
    for step in range(count):
        shape = runs, 1 if problem.per_arm else arms, 6
        columns = torch.randn(shape, generator=generator).to(problem.dtype)
        arm = torch.randint(arms, (runs,), generator=generator)
        reward = columns[:, 0, 0].double() + 300 * (step in (3, 33))
        reward = (reward > 0.5).double() if problem.reward == "binary" else reward
        yield Offer(columns, problem.layout.index, torch.arange(arms) != arm[:, None]), arm, reward


def solo(arms, reward, width=1, maps=("x",)):
    """One run on arrays, with no pipeline in the way."""
    layout = Layout.side_by_side(maps, [width] * len(maps))
    return Stacking(Problem(1, arms, layout, per_arm=True, reward=reward)).one_run()


def in_batches(run, x, rewards, size=1):
    """Each round's probabilities, where rewards are heard `size` at a time."""
    x, random, found = x[:, None].astype(np.float32), np.random.default_rng(0), []
    for start in range(0, len(x), size):
        rows = np.arange(start, start + size)
        chances = np.array([run.answer(row, None).probabilities for row in x[rows]])
        arms = (chances.cumsum(1)[:, :-1] < random.random((size, 1))).sum(1)
        run.update_block(x[rows], arms, rewards[rows, arms].astype(float))
        found.append(chances)
    return np.concatenate(found)


@pytest.mark.parametrize(
    "facts",
    [
        {"reward": "binary"},
        {"reward": "binary", "exclusive": True, "arms": 30},
        {"reward": "real"},
        {"reward": "real", "noise": 0.5, "per_arm": False},
    ],
)
def test_the_torch_path_and_the_kernels_agree(facts):
    problem = small_problem(dtype=torch.float64, **facts)
    policies = [Stacking(problem, budget=6) for _ in "ab"]
    for policy in policies:
        policy.tally.youth[:, 1] = 0.7  # as if it had just joined
    for step, (offer, arm, reward) in enumerate(random_rounds(problem, 35)):
        answers = []
        for fused, policy in zip((False, True), policies, strict=True):
            with use_kernels(fused):
                answers.append(policy.answer(offer)[:4] if step % 4 == 2 else ())
                policy.update(offer, arm, reward)
        torch.testing.assert_close(*answers, atol=1e-6, rtol=1e-6)
    torch.testing.assert_close(*(policy.state_dict() for policy in policies), atol=1e-6, rtol=1e-6)


class Launches(TorchDispatchMode):
    """The operators that would be launched on a GPU, and the largest result in float64."""

    def __init__(self):
        super().__init__()
        self.names, self.largest_double = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        found, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if not (operator.is_view or "empty" in name or name == "_unsafe_view"):
            self.names.append(name)
            sizes = [
                x.numel() for x in tree_leaves(found) if getattr(x, "dtype", 0) == torch.float64
            ]
            self.largest_double = max([self.largest_double, *sizes])
        return found


@pytest.mark.parametrize("facts", [{"reward": "binary"}, {"reward": "real", "per_arm": False}])
def test_a_round_on_tensors_launches_few_operators_and_never_waits(facts):
    problem = small_problem(arms=4, **facts)
    policy = Stacking(problem, budget=40)
    offer, arm, reward = next(random_rounds(problem, 1))
    policy.rounds = 39  # between the rounds of its schedule
    with use_kernels(False), Launches() as launches:
        policy.distribution(offer)
        policy.learn(offer, arm, reward)
    assert len(launches.names) <= 1.05 * policy.launches < 500
    assert not {"_local_scalar_dense", "nonzero", "equal"} & {*launches.names}
    # Only the mixture and the tally are float64: nothing that grows with a width or a budget.
    assert launches.largest_double <= 4 * problem.runs * problem.arms * len(policy.agents.names)


@pytest.mark.parametrize(("unit", "centre"), [(1, 1e9), (1e-25, 0), (1e25, 0)])
def test_sums_in_float64_take_rewards_that_float32_would_round_away_or_overflow(unit, centre):
    problem, answers = small_problem(reward="real"), []
    for scale, shift in (1, 0), (unit, centre):
        policy = Stacking(problem, budget=6)
        with use_kernels(False):
            for offer, arm, reward in random_rounds(problem, 10):
                policy.update(offer, arm, scale * reward + shift)
            answer = policy.answer(offer)
        answers.append([answer.probabilities, (torch.stack(answer[1:4]) - shift) / scale])
    torch.testing.assert_close(*answers, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("facts", [{"reward": "binary"}, {"reward": "real", "per_arm": False}])
def test_its_rounds_compile_whole_and_once_and_give_what_they_do_uncompiled(facts):
    """The rounds cover reviews, new centres, new scales and the end of the first rounds' record."""
    from torch._dynamo.utils import counters

    recipe = Recipe({"stacking schedule": {"rescale": [8, 32]}})
    problem = small_problem(dtype=torch.float64, recipe=recipe, **facts)
    eager, compiled = Stacking(problem, budget=6), Stacking(problem, budget=6)
    compiled.compile_rounds()
    graphs = counters["stats"]["unique_graphs"]
    for step, (offer, arm, reward) in enumerate(random_rounds(problem, 50)):
        with (
            use_kernels(False),
            torch.compiler.set_stance("fail_on_recompile" if step else "default"),
        ):
            torch.testing.assert_close(compiled.distribution(offer), eager.distribution(offer))
            for policy in eager, compiled:
                policy.update(offer, arm, reward)
    assert counters["stats"]["unique_graphs"] == graphs + 2
    torch.testing.assert_close(stored(pickle.loads(pickle.dumps(compiled))), stored(eager))


def test_the_arrays_of_one_run_give_what_its_tensors_do():
    problem = small_problem(runs=1, reward="binary", per_arm=False)
    run, plain, rounds = (
        Stacking(problem).one_run(),
        Stacking(problem),
        [*random_rounds(problem, 40)],
    )
    for each in rounds:
        plain.update(*each)
    offers, arms, rewards = zip(*rounds, strict=True)
    columns = torch.cat([offer.columns for offer in offers]).numpy()
    run.update_block(columns, torch.cat(arms).numpy(), torch.cat(rewards).numpy())
    torch.testing.assert_close(run.policy.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert run.scores(columns[:2])[1] == pytest.approx(plain.answer(offers[1]).scores[0].numpy())
    records, found = Records(np.linspace(0, 1, 6), np.zeros(6), np.zeros(6)), []
    for fused in False, True:
        with use_kernels(fused):
            answer = run.compare(columns[:2].reshape(6, 6), records)(np.arange(6) > 0)
        found.append(np.vstack([answer.probabilities, answer.estimates]))
    assert found[0] == pytest.approx(found[1], abs=1e-4)
    assert (found[1][0] > 0).tolist() == [False] + [True] * 5


def test_bad_input_is_refused_before_anything_changes():
    run, row = solo(3, "real", width=2), np.ones((1, 2), np.float32)
    policy, one = run.policy, torch.ones(1)
    offer, before = run.offer(row, None), stored(policy)
    for mistake in (
        lambda: run.update(row, None, 3, 1.0),
        lambda: run.update(row, None, 0, np.nan),
        lambda: run.answer(row[:, :1], None),
        lambda: run.scores(row[None, :, :1]),
        lambda: run.update_block(np.stack([row] * 3), np.array([0, -1, 1]), np.ones(3)),
        lambda: run.update_block(np.stack([row] * 3), np.arange(3), np.array([0, np.nan, 1])),
        lambda: policy.update(offer, torch.tensor([10**7]), one),
        lambda: policy.preferences(run.offer(row[:, :1], None)),
    ):
        with pytest.raises(ValueError, match=r"arm|reward|columns"):
            mistake()
    torch.testing.assert_close(stored(policy), before, atol=0, rtol=0)


def test_every_arm_on_offer_has_a_chance_and_answering_changes_nothing():
    run = solo(4, "binary")
    in_batches(run, np.zeros((300, 1)), np.tile([1, 0, 0, 0], (300, 1)), 10)
    before = stored(run.policy)
    chances = run.answer(np.zeros((1, 1), np.float32), np.arange(4) < 3).probabilities
    assert (chances > 0).tolist() == [True, True, True, False]
    assert chances[0] > 0.99
    assert chances.sum() == pytest.approx(1, abs=1e-12)
    torch.testing.assert_close(stored(run.policy), before, atol=0, rtol=0)


def test_what_is_stored_is_named_small_and_whole():
    problem = small_problem(arms=40, reward="binary")
    policy, rounds = Stacking(problem), [*random_rounds(problem, 20)]
    for each in rounds[:11]:
        policy.update(*each)
    tensors, again = stored(policy), Stacking(problem)
    assert {"agent/a/ridge/factor", "agent/b/forest/rows", "agent/a/trackers/slopes"} < set(tensors)
    assert sum(part.nbytes for part in tensors.values()) < 150_000
    restore(again, tensors)
    for each in rounds[11:]:
        policy.update(*each)
        again.update(*each)
    torch.testing.assert_close(again.state_dict(), policy.state_dict(), atol=0, rtol=0)
    with pytest.raises(ValueError, match="does not fit"):
        restore(Stacking(small_problem(arms=39, reward="binary")), tensors)


def test_its_constants_come_from_the_recipe():
    widths = []
    for sections in {}, {"stacking": {"bound": 0.01}}, {"stacking agents": {"level_variance": 1e4}}:
        problem = small_problem(reward="real", noise=1.0, recipe=Recipe(sections))
        answer = Stacking(problem).answer(next(random_rounds(problem, 1))[0])
        widths.append((answer.highs - answer.lows).mean())
    assert 50 * widths[1] < widths[0] < widths[2] / 2


def test_a_batch_is_spread_over_the_arms_that_may_be_best():
    run, steps = solo(3, "binary"), np.arange(600)
    clicks = (steps // 3 * np.array([21, 20, 6])[steps % 3]) % 200 < np.array([21, 20, 6])[
        steps % 3
    ]
    run.update_block(np.zeros((600, 1, 1), np.float32), steps % 3, clicks.astype(float))
    chances = run.answer(np.zeros((1, 1), np.float32), None).probabilities
    assert chances[:2].min() > 0.1 > 0.01 > chances[2]


@pytest.mark.parametrize(("reward", "jump"), [("binary", 0.4), ("real", 10)])
def test_the_better_arm_keeps_its_plays_when_all_rates_jump(reward, jump):
    random, late = np.random.default_rng(0), np.arange(6000)[:, None] >= 3000
    x = random.choice([-1.0, 1.0], (6000, 1))
    means = 0.05 + jump * late + (0.04 if reward == "binary" else 1) * x * [1, -1]
    rewards = random.random(means.shape) < means if reward == "binary" else random.normal(means)
    chances = in_batches(solo(2, reward), x, rewards, 50)
    assert (chances * (means < means.max(1, keepdims=True)))[-1500:].sum(1).mean() < 0.15


def test_a_neglected_arm_that_has_become_the_best_is_found():
    chances = torch.tensor([[0.2, 0.1], [0.2, 0.35]]).repeat_interleave(
        torch.tensor([2000, 3000]), 0
    )
    played = without_context(clicks(chances, 8), "binary").float()
    assert played[1000:2000].mean() < 0.1
    assert (played[-500:].mean(0) > 0.6).sum() >= 6


def test_the_weight_moves_to_a_new_best_map_within_300_rounds():
    random, run = np.random.default_rng(0), solo(3, "binary", 3, ("old", "new"))
    x = random.normal(size=(2300, 6)) / 3**0.5
    in_batches(run, x[:2000], np.eye(3)[x[:2000, :3].argmax(1)], 10)
    assert run.policy.weights()[0, 0] > 0.9
    in_batches(run, x[2000:], np.eye(3)[x[2000:, 3:].argmax(1)])
    assert run.policy.weights()[0, 1] > 0.8


def test_it_beats_each_map_where_two_hold_half_of_the_truth():
    x = torch.randn(500, 2, generator=torch.Generator().manual_seed(0))
    maps = {str(at): torch.nn.Linear(2, 1, bias=False) for at in range(2)}
    for at, module in enumerate(maps.values()):
        module.weight.data = torch.eye(2)[at, None]

    def mistakes(features):
        environment = Labelled(x, (x.sum(-1) > 0).long(), features=features, runs=12)
        return Simulation(Stacking(environment.problem), environment).play(500).mean()

    assert mistakes(maps) < 0.75 * min(mistakes({name: maps[name]}) for name in maps)


def test_among_hundreds_of_maps_the_true_one_leads():
    environment = Legendre(degree=10, terms=3, grid=40, runs=3)
    policy = Stacking(environment.problem)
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
        environment = Labelled(x, labels, features=kernel_maps(), exclusive=exclusive, runs=3)
        mistakes.append(Simulation(Stacking(environment.problem), environment).play(1500).mean())
    assert mistakes[1] < 0.9 * mistakes[0]


def test_arms_and_maps_come_and_go_and_the_rest_is_kept(tmp_path):
    x = np.random.default_rng(0).normal(size=(500, 3))
    bandit = Bandit(range(3), sample=x)
    play(bandit, x[:300], np.eye(3)[x.argmax(1)])
    before = bandit.choose(x[0]).scores
    bandit.add_arm(7)
    bandit.remove_arm(1)
    assert bandit.choose(x[0]).scores == pytest.approx({0: before[0], 2: before[2], 7: ANY})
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
        ({"norm_bound": 3.0}, Evidence),
    ],
)
def test_the_default_policy(arguments, kind):
    assert type(Bandit(["a", "b"], sample=[[0.0], [1.0]], **arguments).policy) is kind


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


def test_a_best_arm_that_starts_unluckily_is_not_given_up():
    arms = np.repeat([0, 1, 2, 1], [60, 60, 55, 1000])
    first_clicks = (np.arange(len(arms)) % 20 == 19) & (arms < 2)  # none for the best arm
    shares = []
    for random in map(np.random.default_rng, range(5)):
        run = solo(3, "binary")
        run.update_block(np.zeros((len(arms), 1, 1), np.float32), arms, first_clicks.astype(float))
        rewards = random.random((3000, 3)) < [0.03, 0.05, 0.1]
        shares.append(in_batches(run, np.zeros((3000, 1)), rewards, 10)[-500:, 2].mean())
    assert min(shares) > 0.5
