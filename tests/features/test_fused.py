import math

import numpy as np
import pytest
import torch
from torch import nn

from torchbandits import kernels
from torchbandits.features import (
    Chain,
    Concatenate,
    Intercept,
    Layer,
    Project,
    Rescale,
    kernel_maps,
    layer_maps,
    linear_maps,
    random_maps,
)
from torchbandits.features.maps.steps import Ranks
from torchbandits.features.pipeline import Pipeline, Preparation

X = np.random.default_rng(0).normal(size=(40, 4)) * [1, 1e3, 0, 1e-3]


class InPlace(nn.Module):
    def forward(self, x):
        return x.mul_(2)


def many_maps():
    network = nn.Sequential(nn.Linear(4, 3), nn.Dropout(), nn.Tanh())
    return linear_maps() | {
        "overwriting": InPlace(),
        "plain": nn.Identity(),
        "random": random_maps(8, scales=[1], depths=[2]),
        "layers": layer_maps(network, [0, 2]),
        "kernel": kernel_maps(),
        "ranked": Chain(nn.Linear(4, 5), Ranks(), Project(3)),
        "joined": Concatenate(Layer(network, 1), Intercept()),
    }


@pytest.mark.parametrize(
    ("steps", "dtype"),
    [(Preparation(), torch.float32), (Preparation(True, False, False, False), torch.float64)],
)
@pytest.mark.parametrize("maps", [many_maps, linear_maps, kernel_maps])
def test_the_fused_maps_give_what_the_bank_does(monkeypatch, maps, steps, dtype):
    pipeline, fresh = Pipeline(maps(), steps, dtype=dtype), np.vstack([50 * X[:7] + 1, X])
    pipeline.fit(X)
    expected = pipeline(fresh).numpy()
    pipeline.arrays(fresh)
    monkeypatch.setattr(pipeline.bank, "forward", lambda *_: pytest.fail("the bank ran"))
    np.testing.assert_allclose(pipeline.arrays(fresh), expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(pipeline.arrays(fresh[:1]), expected[:1], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("change", ["in place", "new weights", "a hook"])
def test_a_small_layer_is_followed_when_it_changes(change):
    layer, x = nn.Linear(4, 3), X[:1].astype(np.float32)
    maps = {"first": nn.Linear(4, 3), "mine": layer, "deep": Chain(layer, nn.Linear(3, 5))}
    pipeline = Pipeline(maps, Preparation(False, False, False, False))
    pipeline.fit(X)
    for _ in range(2):
        before = pipeline.arrays(x)
    np.testing.assert_allclose(before, pipeline(x).numpy(), rtol=1e-4, atol=1e-5)
    if change == "in place":
        layer.weight.data.mul_(2)
    elif change == "new weights":
        layer.weight.data = 2 * layer.weight.data
    else:
        layer.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert not np.allclose(pipeline.arrays(x), before)
    np.testing.assert_allclose(pipeline.arrays(x), pipeline(x).numpy(), rtol=1e-4, atol=1e-5)


class Reciprocal(nn.Module):
    def forward(self, x):
        return 1 / x[:, :2]


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(
    ("maps", "context", "named"),
    [
        (linear_maps(), [1, 1, math.inf, 1], "context of row 0"),
        (linear_maps(), [1, 1, 1], "3 numbers"),
        ({"mine": Reciprocal()}, [1, 1, math.nan, 1], "context of row 0"),
        ({"mine": Reciprocal()}, [0, 1, 1, 1], "'mine' gave NaN or infinity"),
        ({"mine": Chain(Reciprocal(), Ranks())}, [0, 1, 1, 1], "'mine' gave NaN or infinity"),
        ({"mine": Chain(Reciprocal(), Rescale(), Project())}, [0, 1, 1, 1], "'mine' gave NaN"),
    ],
)
def test_a_fault_is_named_on_both_paths(maps, context, named, fused):
    pipeline = Pipeline(maps, Preparation())
    pipeline.fit(X)
    with kernels.use_kernels(fused):
        pipeline.arrays(X[:1])
        with pytest.raises(ValueError, match=named):
            pipeline.arrays(np.array([context], dtype=float))
