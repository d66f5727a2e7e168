"""Ridge and ECOLog on both paths, against dense references and against each other."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from tests.estimators.lasso.reference import normal
from tests.kernels.dense import DenseECOLog, DenseRidge, assert_near, assert_same_state, learn_rows
from torchbandits.estimators import ECOLog, Ridge
from torchbandits.kernels import use_kernels

# The batch, the arms of the per-arm form, the width, and whether every arm learns each row.
SHAPES = [
    ((), None, 1, False),
    ((1, 1), 1, 1, True),
    ((2, 9), None, 3, False),  # enough beliefs to fill the lanes
    ((16,), 1, 12, False),
    ((2, 1, 2), None, 17, False),
    ((3,), None, 46, False),
    ((2,), 3, 6, False),
    ((1, 2), 2, 35, False),  # low rank throughout
    ((2,), 3, 18, True),  # low rank at first
]
MAKERS = {
    "ridge": lambda dim, **options: Ridge(dim, 2.0, 0.5, **options),
    "certified": lambda dim, **options: ECOLog(dim, 2.0, memory=0, **options),
    "plain": lambda dim, **options: ECOLog(dim, 2.0, radius="none", **options),
    "tally": lambda dim, **options: ECOLog(dim, 2.0, memory=4, **options),
    "forgetting": lambda dim, **options: Ridge(dim, 2.0, 0.5, discount=0.9, **options),
}


def make(kind, shape, dtype):
    batch, arms, dim, _ = shape
    return MAKERS[kind](dim, batch_shape=batch, arms=arms, dtype=dtype)


def samples(kind, shape, dtype, rows=16):
    """Rows of x, reward, arm and active. Vectors repeat, so that a tally finds them again."""
    batch, arms, dim, every_arm = shape
    x = normalize(normal(6, *batch, dim), dim=-1)[np.random.default_rng(0).integers(6, size=rows)]
    size = rows, *batch, *[arms] * every_arm
    reward, active = normal(*size, seed=1), (normal(*size, seed=2) + 1).clamp_min(0).to(dtype)
    if kind not in ("ridge", "forgetting"):
        reward, active = reward > 0, active > 0
    arm = None
    if arms and not every_arm:
        arm = (normal(rows, *batch, seed=3).abs() * 99).long() % arms
    return x.to(dtype), reward.to(dtype), arm, active


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", ["ridge", "certified", "plain"])
def test_learning_and_scoring_match_the_dense_reference(kind, shape, dtype, path):
    (batch, arms, dim, every_arm), model = shape, make(kind, shape, dtype)
    x, reward, arm, active = block = samples(kind, shape, dtype)
    forecasts = learn_rows(model, *block)
    query = normal(*batch, 1 if arms else 19, dim, seed=4).to(dtype)
    means, spreads = model.belief.score(query)
    last = tuple(size - 1 for size in batch)
    slack = 1 if kind == "ridge" or dtype == torch.float32 else 1000  # three Newton steps
    for each in range(arms or 1):
        dense = DenseRidge(dim, 2.0, 0.5)
        if kind != "ridge":
            dense = DenseECOLog(dim, 2.0, 0.05 / (arms or 1), kind == "certified")
        for row in range(len(x)):
            at = row, *last, *[each] * every_arm
            if arm is None or arm[at] == each:
                told = x[row][last].double().numpy(), float(reward[at]), float(active[at])
                assert_near(forecasts[:, *at], dense.learn(*told), dtype, slack)
        scored = (*last, slice(each, each + 1) if arms else slice(None))
        expected = dense.score(query[last].double().numpy())
        assert_near([means[scored], spreads[scored]], expected, dtype, slack)
        if kind == "certified":
            radius = model.radius()[(*last, each)]
            assert_near(radius, math.sqrt(dense.squared_radius), dtype, slack)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", ["ridge", "tally", "forgetting"])
def test_three_threads_give_the_bits_of_one(kind, shape, dtype, threads):
    single, whole = make(kind, shape, dtype), make(kind, shape, dtype)
    block = samples(kind, shape, dtype, rows=24)
    expected = learn_rows(single, *block)
    threads(3)
    assert learn_rows(whole, *block).equal(expected)
    assert_same_state(whole, single)


@pytest.mark.parametrize("shape", SHAPES[2:], ids=str)
@pytest.mark.parametrize("kind", ["ridge", "tally"])
def test_state_from_one_path_goes_on_along_the_other(kind, shape):
    block = samples(kind, shape, torch.float64)
    fused, plain = (make(kind, shape, torch.float64) for _ in range(2))
    for _ in range(2):
        learn_rows(fused, *block)
        with use_kernels(False):
            learn_rows(plain, *block)
        states = copy.deepcopy((fused.state_dict(), plain.state_dict()))
        plain.load_state_dict(states[0])
        fused.load_state_dict(states[1])
    for model in (fused, plain) if kind == "tally" else ():
        model.rule.empty_queue()
    for name, value in plain.state_dict().items():
        other = fused.state_dict()[name]
        if "tally" in name:  # the last slot takes what is not kept
            value, other = (part.narrow(len(shape[0]), 0, 4) for part in (value, other))
        assert_near(other, value, torch.float64, slack=10)


@pytest.mark.parametrize(
    "where", [(slice(1, 2), slice(0, 3, 2)), ([1], [2]), ([0, 1, 1], [2, 0, 2])]
)
@pytest.mark.parametrize("arms", [None, 2])
def test_where_picks_beliefs(where, arms, path):
    shape = (2, 3), arms, 5, False
    model = make("ridge", shape, torch.float32)
    learn_rows(model, *samples("ridge", shape, torch.float32, rows=4))
    where = tuple(part if isinstance(part, slice) else torch.tensor(part) for part in where)
    x = normal(2, 3, 1 if arms else 4, 5).float()
    for part, whole in zip(model.belief.score(x[where], where), model.belief.score(x), strict=True):
        torch.testing.assert_close(part, whole[where])


@pytest.mark.parametrize(
    ("part", "value"), [(0, math.nan), (1, math.inf), (2, 3), (2, -1), (3, math.nan)]
)
@pytest.mark.parametrize("kind", ["ridge", "certified"])
def test_a_bad_sample_is_refused_before_anything_changes(kind, part, value, threads):
    shape = (2,), 3, 40, False
    model, untouched = make(kind, shape, torch.float32), make(kind, shape, torch.float32)
    block = list(samples("ridge", shape, torch.float32))
    block[part][-1, -1] = value
    threads(2)
    with pytest.raises(ValueError, match=r"NaN or infinity|arm is out of range"):
        model.learn(*(rows[-1] for rows in block))
    assert_same_state(model, untouched)


def test_shapes_that_do_not_fit_never_reach_a_kernel():
    model = Ridge(3, batch_shape=(2,))
    with pytest.raises(ValueError, match="do not fit"):
        model.learn(torch.ones(3, 3), torch.ones(3))
    with pytest.raises(ValueError, match="2 features, not 3"):
        model.predict(torch.ones(4, 2))
    model.load_state_dict(model.state_dict() | {"belief.factor": torch.ones(1, 3, 3)})
    with pytest.raises(ValueError, match="reshape"):
        model.learn(torch.ones(2, 3), torch.ones(2))


@pytest.mark.parametrize(
    "move",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), Ridge.share_memory, Ridge.double],
)
def test_kernels_follow_buffers_that_move(move):
    model = Ridge(1)
    model.update([1.0], 3.0)
    model = move(model)
    model.update([1.0], 3.0)
    assert model.theta.item() == pytest.approx(2)


def test_a_subclass_keeps_its_own_step():
    class Doubling(Ridge):
        def step(self, x, reward, arm, active):
            return super().step(x, 2 * reward, arm, active)

    model = Doubling(1)
    learn_rows(model, torch.ones(3, 1), torch.ones(3))
    assert model.theta.item() == pytest.approx(1.5)


def test_gradients_flow_through_scores():
    model, x = Ridge(2, prior_mean=torch.tensor([1.0, 2.0])), torch.ones(1, 2, requires_grad=True)
    model.predict(x).sum().backward()
    assert x.grad.tolist() == [[1, 2]]


@pytest.mark.parametrize("bound", [1e-3, 30.0, 3000.0])
def test_the_fused_step_holds_at_extreme_logits(bound):
    x = normalize(normal(30, 40, 2), dim=-1) * (normal(30, 40, 1, seed=1) > -1)
    reward = (x[..., 0] > 0).double()
    options = {"memory": 0, "batch_shape": (40,), "dtype": torch.float64}
    fused, plain = ECOLog(2, bound, **options), ECOLog(2, bound, **options)
    found = learn_rows(fused, x, reward)
    with use_kernels(False):
        assert_near(found, learn_rows(plain, x, reward), torch.float32)
    assert_near(fused.radius(), plain.radius(), torch.float32)
