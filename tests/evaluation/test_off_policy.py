import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from tests.evaluation.simulated import BEST_VALUE, CHANCES, logged
from torchbandits import Bandit
from torchbandits.data import LogRow, read_log
from torchbandits.environments import Replay
from torchbandits.evaluation import LogWarning, Simulation, doubly_robust, ips, lift, snips
from torchbandits.evaluation.intervals import mean_bounds
from torchbandits.features import linear_maps
from torchbandits.policies import Uniform
from torchbandits.policies.selection import Evidence


def best_arms(frame):
    return torch.tensor((frame.x <= 0).to_numpy()).long()


def test_the_estimates_are_their_formulas():
    frame = logged(1000)
    log, target = read_log(frame), best_arms(frame)
    weights = (target.numpy() == frame.arm) / frame.propensity
    paid, guess = weights * frame.reward, torch.tensor([0.5, 0.4, 0.1]).double()
    assert ips(log, target).value == pytest.approx(paid.mean())
    assert snips(log, target).value == pytest.approx(paid.sum() / weights.sum())
    assert ips(log, target).effective_rows == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    robust = guess[target].numpy() + weights * (frame.reward - guess.numpy()[frame.arm])
    found = doubly_robust(log, target, predictions=guess.expand(1000, 3))
    assert found.value == pytest.approx(robust.mean())


def test_estimates_are_unbiased_and_their_intervals_cover():
    found, whole = [], logged(20_000)
    log, best = read_log(whole, context=[]), best_arms(whole)
    features = torch.tensor(np.c_[whole.x, np.sign(whole.x)])
    for part in range(40):
        rows = torch.arange(20_000) % 40 == part
        given = log.where(rows), best[rows]
        found.append([ips(*given), snips(*given), doubly_robust(*given, features=features[rows])])
    value, low, high, *_ = np.array(found).T
    np.testing.assert_allclose(value.mean(1), BEST_VALUE, atol=0.01)
    assert (((low < BEST_VALUE) & (high > BEST_VALUE)).mean(1) >= 0.95).all()
    # At 500 rows, an interval for all times is 2 × 3.7 standard errors wide.
    assert ((high - low).mean(1) < 9 * value.std(1)).all()
    assert value[2].std() < value[0].std()


def test_the_ends_for_clicks_are_those_of_the_binomial_likelihood():
    rows, limit = 2_000, 1.25 * np.log(5 / 0.1**2)
    for clicks in 0, 3, 900:
        ends = mean_bounds(1.0 * (np.arange(rows) < clicks), 0, 1, 0.9)[clicks == 0 :]
        best, *at_ends = stats.binom.logpmf(clicks, rows, [clicks / rows, *ends])
        np.testing.assert_allclose(2 * (best - np.array(at_ends)), limit, rtol=1e-3)


def test_an_interval_holds_through_many_readings():
    readings, held = np.geomspace(100, 20_000, 12).astype(int), []
    for terms in np.random.default_rng(0).normal(size=(40, 20_000)):
        ends = [mean_bounds(terms[:rows], 0, 0, 0.95) for rows in readings]
        held.append(all(low < 0 < high for low, high in ends))
    assert np.mean(held) >= 0.95


def test_an_interval_is_wide_where_the_log_never_tried_the_target():
    """The logging rule plays each arm just where it pays, so "0" looks perfect and earns 0.5."""
    frame = pd.DataFrame({"arm": [0, 1] * 2_000, "reward": [1, 1] * 1_999 + [0, 0]})
    log = read_log(frame, propensity=1.0)
    for estimate, truth in (ips, 0.5), (snips, 0.5), (doubly_robust, 0.5), (lift, 0.4995):
        with pytest.warns(LogWarning, match="never tried"):
            found = estimate(log, "0")
        assert found.low < truth < found.high < found.low + 0.65


def test_a_slightly_uneven_split_with_an_outlier_has_the_width_of_an_even_one():
    reward = np.random.default_rng(0).lognormal(3, 1.3, 90_000)
    reward[0], widths = 50_000, []
    for olds in 45_000, 44_600:
        frame = pd.DataFrame({"arm": 1 * (np.arange(90_000) >= olds), "reward": reward})
        found = snips(read_log(frame, propensity=0.5), "0")
        widths.append(found.high - found.low)
    assert widths[1] < min(1.05 * widths[0], 15)


def test_lift_is_what_was_earned_less_the_baselines_value():
    frame = logged(6_000).assign(old=lambda f: np.where(f.x > 0, "0", "1"))
    log, earned = read_log(frame), 0.9 * 0.45 + 0.1 * 0.2
    rule = lambda context: int(context["x"] <= 0)  # noqa: E731
    for baseline, value in ("uniform", 1.1 / 3), ("2", 0.2), (2, 0.2), (rule, 0.7), ("old", 0.7):
        found = lift(log, baseline)
        assert found.value == pytest.approx(frame.reward.mean() - snips(log, baseline).value)
        assert found.low < earned - value < found.high
        assert found.low * found.high > 0
    perfect = lift(read_log(frame.assign(reward=frame.arm == 0)), "0")
    assert perfect.low < perfect.value - 0.01 < CHANCES[0] - 1 < perfect.high
    itself = lift(log, np.tile(CHANCES, (6_000, 1)))
    assert itself[:3] == pytest.approx((0, 0, 0), abs=0.002)


def test_uniform_play_is_over_the_arms_that_were_on_offer():
    offers = [("a", "b"), ("a", "b", "c"), 500] * 200
    rows = [LogRow("", "a", 1 / (n if n == 500 else len(n)), 0.5, available=n) for n in offers]
    assert ips(read_log(rows), "uniform")[3:] == pytest.approx((600, 1))


@pytest.mark.filterwarnings("ignore::torchbandits.evaluation.LogWarning")
def test_a_chooser_is_asked_for_its_chances_and_its_arms_are_matched_by_name():
    class Best:
        arms = (1, 0, "unlogged")

        def probabilities(self, contexts, available=None):
            chances = [[0.8 * (row["x"] <= 0), 0.8 * (row["x"] > 0), 0.2] for row in contexts]
            return pd.DataFrame(chances, columns=self.arms)

    frame = logged(2_000)
    log, best = read_log(frame), ips(read_log(frame), best_arms(frame))
    found = ips(log, Best())
    assert (found.value, found.mean_weight) == pytest.approx(0.8 * np.array(best)[[0, 4]])
    assert found.high > found.value + 0.2


def test_a_thin_log_and_wrong_propensities_are_warned_of():
    with pytest.warns(LogWarning, match="too thin"):
        ips(read_log(logged(200)), ["2"] * 200)
    with pytest.warns(LogWarning, match="propensities are wrong"):
        ips(read_log(logged(2000).assign(propensity=0.2)), ["0"] * 2000)


@pytest.mark.parametrize(
    ("make", "least", "most"),
    [
        (Uniform, 1.1 / 3 - 0.03, 1.1 / 3 + 0.03),
        pytest.param(Evidence, 0.55, BEST_VALUE, marks=pytest.mark.slow),
    ],
)
def test_replay_undoes_the_logging_policys_preferences(make, least, most):
    environment = Replay(logged(8000), features=linear_maps(), runs=16, horizon=250)
    regret = Simulation(make(environment.problem), environment).play(250)
    assert least < 1 - regret.mean().item() / 250 < most


def of_arms(names):
    """The first arm always pays, and no other does."""
    return read_log(pd.DataFrame({"arm": names * 200, "reward": [1, 0, 0] * 200}), propensity=1 / 3)


@pytest.mark.parametrize(
    ("names", "target", "value"),
    [
        ([1, 2, 3], ["1"] * 600, 1),
        ([1, 2, 3], [1.0] * 600, 1),
        ([1, 2, 3], [1] * 300 + [3] * 300, 0.5),  # 3 is no position
        ([1, 2, 3], [0] * 600, 1),  # 0 is no name
        ([1, 2, 3], torch.ones(600).long(), 0),
        ([1.0, 2.0, 3.0], ["1"] * 600, 1),
        ([10, 20, 30], pd.Series([10] * 600), 1),
        (["a", "b", "c"], np.zeros(600, int), 1),
    ],
)
def test_whole_numbers_are_names_or_positions_as_only_one_reading_fits(names, target, value):
    assert ips(of_arms(names), target).value == pytest.approx(value)


@pytest.mark.parametrize("estimate", [ips, snips, doubly_robust])
def test_whole_numbers_that_fit_both_readings_are_refused(estimate):
    with pytest.raises(ValueError, match="the arm '1' or the position of the arm '2'"):
        estimate(of_arms([1, 2, 3]), [1] * 600)


@pytest.mark.filterwarnings("ignore::torchbandits.evaluation.LogWarning")
def test_a_thin_logs_value_lies_in_the_rewards_range_and_in_its_interval():
    for seed in range(10):
        frame = logged(15, seed).assign(reward=lambda f: f.reward | (f.arm == 2))
        log = read_log(frame)
        for estimate, arm in itertools.product((ips, snips, doubly_robust), log.arms):
            value, low, high, *_ = estimate(log, [arm] * 15)
            assert 0 <= low <= value <= high <= 1


def test_estimated_propensities_are_the_arms_shares_and_are_labelled():
    frame = logged(2_000).drop(columns="propensity")
    with pytest.raises(ValueError, match=r"`propensity=0.5`, or set `propensity=estimated`"):
        read_log(frame)
    with pytest.warns(LogWarning, match="estimated"):
        found = ips(read_log(frame, propensity="estimated"), ["1"] * 2_000)
    assert found.value == pytest.approx(frame.reward[frame.arm == 1].mean())
    with pytest.raises(ValueError, match="depends on the column 'x'"):
        read_log(frame.assign(arm=frame.arm.where(frame.x < 0.5, 2)), propensity="estimated")


def test_a_replay_in_order_follows_the_times():
    frame = logged(600).assign(reward=np.arange(600), timestamp=2e9 - np.arange(600))
    replay = Replay(frame, features=linear_maps(), shuffle=False)
    paid = [
        float(replay.pay(replay.agree(lambda _: torch.tensor([0]))[1]).reward) for _ in range(9)
    ]
    assert paid == sorted(paid, reverse=True)


@pytest.mark.filterwarnings("ignore::torchbandits.evaluation.LogWarning")
def test_a_bandit_is_valued_on_what_was_on_offer():
    frame = logged(900)
    frame["offer"] = np.where((frame.arm == 2) & (frame.x > 0), "[1, 2]", "")
    bandit = Bandit([2, 1, 0], linear_maps(), policy="greedy")
    bandit.warm_start(logged(600, seed=1))
    log = read_log(frame, available="offer")
    offers = [[1, 2] if offer else [0, 1, 2] for offer in frame.offer]
    chances = bandit.probabilities(frame[["x", "other"]], offers)[[0, 1, 2]].to_numpy()
    assert snips(log, bandit) == pytest.approx(snips(log, chances))
    assert snips(log, bandit).value > 0.55
