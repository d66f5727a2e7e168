"""Off-policy estimates for slates, against values that are summed over every possible slate."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pytest
import torch

from torchbandits.data import LogRow, read_log
from torchbandits.environments import Replay
from torchbandits.evaluation import LogWarning, doubly_robust, ips, snips
from torchbandits.features import linear_maps

ITEMS = np.array(["a", "b", "c"])
LOGGER, TARGET = np.array([0.5, 0.3, 0.2]), np.array([0.1, 0.3, 0.6])
SLATES = np.array(list(itertools.permutations(range(3), 2)))
# A click in the second slot depends on the item above it, so that marginals would mislead.
RATES = np.array([[0.1, 0.9], [0.4, 0.2], [0.8, 0.1]])[SLATES[:, 0]]
ESTIMATORS = ips, snips, doubly_robust


def conditional(policy, slates):
    """Each item's chance in each slot given the one above, `[slates, 2, items]`."""
    left = policy * (np.arange(3) != slates[:, :1])
    return np.stack([np.tile(policy, (len(slates), 1)), left / left.sum(1, keepdims=True)], 1)


def of_slots(policy, slates):
    return np.take_along_axis(conditional(policy, slates), slates[..., None], -1)[..., 0]


def logged(count, seed=0):
    """The log, and the target's probabilities. Rewards come in any order, and so do the rows."""
    random = np.random.default_rng(seed)
    drawn = random.choice(len(SLATES), count, p=of_slots(LOGGER, SLATES).prod(1))
    slates, order = SLATES[drawn], random.permutation(2 * count)
    columns = {
        "request": np.arange(count).repeat(2),
        "position": [1, 2] * count,
        "arm": ITEMS[slates].ravel(),
        "propensity": of_slots(LOGGER, slates).ravel(),
        "reward": 1 * (random.random((count, 1)) < RATES[drawn]).ravel(),
    }
    return pd.DataFrame(columns).iloc[order], conditional(TARGET, slates).reshape(-1, 3)[order]


def read(frame, kind="conditional"):
    return read_log(frame, slot="position", slate="request", propensity_kind=kind)


def test_estimates_are_unbiased_and_their_intervals_cover():
    truth, found = of_slots(TARGET, SLATES).prod(1) @ RATES.mean(1), []
    frame, chances = logged(60 * 600)
    whole = read(frame)
    for part in range(60):
        rows = torch.tensor(frame.request.to_numpy() % 60 == part)
        log, target, guess = whole.where(rows), chances[rows], np.tile([0.1, 0.5, 0.9], (1_200, 1))
        robust = doubly_robust(log, target, predictions=guess)
        found.append([ips(log, target), snips(log, target), robust])
    value, low, high, *_ = np.array(found).T
    np.testing.assert_allclose(value.mean(1), truth, atol=0.012)
    assert (((low < truth) & (high > truth)).mean(1) >= 0.9).all()
    # At 600 slates, an interval for all times is 2 × 3.5 standard errors wide.
    assert ((high - low).mean(1) < 9 * value.std(1)).all()


def test_marginal_propensities_weigh_each_row_alone():
    frame, target = logged(500)
    weights = target[np.arange(1000), ITEMS.searchsorted(frame.arm)] / frame.propensity
    for log in read(frame, "marginal"), read_log(frame, slot="position"):
        assert ips(log, target).value == pytest.approx((weights * frame.reward).mean())
        assert snips(log, target).value == pytest.approx(np.average(frame.reward, weights=weights))


def test_slots_that_share_their_luck_count_once_in_the_interval():
    once = pd.DataFrame({"request": range(400), "reward": [0, 1] * 200, "propensity": 1.0})
    frame = pd.concat([once.assign(position=slot, arm=f"{slot}") for slot in range(4)])
    alone = ips(read_log(once.assign(arm="0")), ["0"] * 400)
    assert ips(read(frame), frame.arm)[:3] == pytest.approx(alone[:3])


def test_a_slate_that_lacks_an_upper_slot_is_left_out():
    frame, target = logged(500)
    whole = (frame.request >= 20).to_numpy()
    cut = whole | (frame.position == 2).to_numpy()
    for estimate in ips, snips:
        with pytest.warns(LogWarning, match="20 of 980 rows are left out"):
            found = estimate(read(frame[cut]), target[cut])
        assert found == pytest.approx(estimate(read(frame[whole]), target[whole]))


@pytest.mark.parametrize("catalogue", [None, 5_000])
def test_a_fixed_slate_is_valued_from_a_bandits_rows(catalogue):
    rows = []
    for n, (a, b) in enumerate([*itertools.permutations("abc", 2)] * 150):
        for slot, (arm, left) in enumerate([(a, "abc"), (b, "abc".replace(a, ""))]):
            paid, offer = float((a, b, slot) == ("c", "a", 1)), catalogue or tuple(left)
            row = LogRow(f"{n}.{slot}", arm, 1 / len(left), paid, available=offer)
            rows.append(row._replace(slate=f"{n}", slot=slot))
    log = read_log(rows)
    for estimate in ESTIMATORS:
        assert estimate(log, ["c", "a"] * 900).value == pytest.approx(0.5, abs=0.01)
    with warnings.catch_warnings(action="ignore"):
        if catalogue:  # an item that was never shown may still have been on offer
            assert ips(log, ["c", "unseen"] * 900).mean_weight == pytest.approx(0.5)
        else:
            with pytest.raises(ValueError, match="not available"):
                ips(log, ["c", "c"] * 900)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"slot": "position", "slate": "request"}, "propensity_kind=conditional"),
        ({"slot": "position", "propensity_kind": "conditional"}, "names the `slate`"),
        ({"slate": "request"}, "set `slot`"),
        ({"slot": "position", "slate": "shop", "propensity_kind": "marginal"}, "repeats a slot"),
    ],
)
def test_the_two_kinds_of_propensity_are_never_guessed(keys, message):
    with pytest.raises(ValueError, match=message):
        read_log(logged(20)[0].assign(shop=1), **keys)


def test_replay_takes_the_first_slots():
    frame, _ = logged(2_000)
    replay = Replay(read(frame), features=linear_maps())
    assert replay.log.reward.equal(torch.tensor(frame.reward[frame.position == 1].to_numpy(float)))
