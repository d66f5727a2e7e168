"""Gaussian processes on both paths, against dense formulas."""

import pytest
import torch

from torchbandits.estimators.processes import Covariance, Processes
from torchbandits.estimators.processes.estimator import INTERCEPT_PRIOR
from torchbandits.kernels import use_kernels
from torchbandits.kernels.constants import GAUSSIAN, LAPLACE, LINEAR, NUGGET
from torchbandits.reindexing import Reindex

RUNS, ARMS, PRIORS = 2, 3, (0.5, 20.0)
INDEX = torch.arange(38).view(2, 19).flip(0)  # two maps, wider than one vector register


def covariances(covariance, a, b):
    if covariance.shape == LINEAR:
        return a @ b.T + covariance.constant
    distances = torch.cdist(a, b, p=1) if covariance.shape == LAPLACE else torch.cdist(a, b) ** 2
    return (-covariance.rate * distances).exp() + covariance.constant


def dense_ridge(x, y, at, prior):
    x, at = (torch.nn.functional.pad(rows, (1, 0), value=1.0) for rows in (x, at))
    precisions = torch.full((x.shape[1],), 1 / prior, dtype=x.dtype)
    precisions[0] = 1 / INTERCEPT_PRIOR
    covariance = (x.T @ x + precisions.diag()).inverse()
    return at @ covariance @ x.T @ y, (at @ covariance @ at.T).squeeze()


def dense_process(covariance, budget, x, y, at, prior):
    """The first rows are the dictionary. Each row has the noise that those up to it leave out."""
    rows = x[:budget]
    root = torch.linalg.cholesky(
        covariances(covariance, rows, rows) + NUGGET * torch.eye(len(rows))
    )
    features, own = (
        torch.linalg.solve_triangular(root, covariances(covariance, rows, points), upper=False).T
        for points in (x, at)
    )
    features = features.tril()
    missed = covariances(covariance, x, x).diagonal() - features.square().sum(-1)
    weighted = features.T / (1 / prior + missed)
    posterior = (weighted @ features + torch.eye(len(rows))).inverse()
    left = covariances(covariance, at, at) - own @ own.T + own @ posterior @ own.T
    return own @ posterior @ weighted @ y, prior * left.squeeze()


def taught(covariance, budget, per_arm, dtype, rounds=70, offsets=None):
    generator = torch.Generator().manual_seed(0)
    shape = rounds + 1, RUNS, 1 if per_arm else ARMS, 38
    columns = (torch.randn(shape, generator=generator) / 4).to(dtype)
    arms = torch.randint(ARMS, (rounds, RUNS), generator=generator)
    targets = torch.randn(rounds, RUNS, generator=generator).double()
    block = Processes(covariance, INDEX, RUNS, ARMS if per_arm else None, budget, dtype, offsets)
    forecasts = torch.zeros(2, RUNS, 4, dtype=torch.float64)
    for row, arm, target in zip(columns, arms, targets, strict=False):
        block.learn(row, torch.stack([arm.double(), target, target * 0]), forecasts)
    return block, columns, arms, targets


def scored(block, columns, agent):
    shares = torch.zeros(2, RUNS, block.agents.stop, dtype=torch.float64)
    shares[..., agent] = 1
    found = torch.zeros(2, RUNS, block.sizes.shape[-1] if block.form.per_arm else ARMS).double()
    block.score(columns, shares, torch.tensor([-torch.inf, torch.inf]).double(), found)
    return found


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("per_arm", [True, False])
@pytest.mark.parametrize(
    ("shape", "budget", "dtype"),
    [
        (LINEAR, 0, torch.float32),
        (LINEAR, 12, torch.float64),
        (GAUSSIAN, 80, torch.float32),
        (GAUSSIAN, 18, torch.float64),
        (LAPLACE, 18, torch.float64),
    ],
)
def test_means_and_spreads_are_the_dense_posterior(fused, per_arm, shape, budget, dtype):
    covariance = Covariance(shape, PRIORS, rate=0.7, constant=0.2)
    offsets = torch.linspace(-1, 1, 2 * ARMS * 19).view(2, ARMS, 19)[:, : ARMS if per_arm else 1]
    with use_kernels(fused):
        block, columns, arms, targets = taught(covariance, budget, per_arm, dtype, offsets=offsets)
        found = torch.stack([scored(block, columns[-1], agent) for agent in range(4)])
    columns = columns.double().expand(-1, -1, ARMS, -1)
    for run, agent, arm in torch.cartesian_prod(*map(torch.arange, (RUNS, 4, ARMS))).tolist():
        model, prior = agent // 2, PRIORS[agent % 2]
        played = columns[torch.arange(len(arms)), run, arms[:, run]][:, INDEX[model]]
        own = (arms[:, run] == arm) | (not per_arm)
        x, at = played[own], columns[-1, run, arm, None][:, INDEX[model]]
        theta, scales = offsets[model, arm * per_arm].double(), block.scales[run, model]
        given = x * scales, targets[own, run] - x @ theta, at * scales, prior
        mean, variance = (
            dense_process(covariance, budget, *given) if budget else dense_ridge(*given)
        )
        expected = torch.stack([(mean + at @ theta).squeeze(), variance.sqrt()])
        tolerance = 2e-3 if dtype == torch.float32 else 1e-7
        torch.testing.assert_close(found[agent, :, run, arm], expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("fused", [False, True])
def test_a_filling_dictionary_takes_only_new_and_surprising_rows(fused):
    block = Processes(Covariance(GAUSSIAN, (5.0,)), INDEX[:1], 1, 1, 10, torch.float64)
    rows = 3 * torch.eye(38, dtype=torch.float64)[19:, None, None]
    sizes, out = [], torch.zeros(2, 1, 1, dtype=torch.float64)
    with use_kernels(fused):
        for row, target in [*((at, 0.0) for at in range(8)), (8, 2.0), (8, -5.0), (8, 5.0)]:
            block.learn(rows[row], torch.tensor([[0], [target], [1.0]]).double(), out)
            sizes.append(int(block.sizes))
    assert sizes == [1, 2, 3, 4, 4, 4, 4, 4, 5, 5, 5]


def test_relevance_finds_the_features_that_matter():
    x = torch.randn(300, 1, 1, 38, generator=torch.Generator().manual_seed(0)).double()
    arms = (torch.arange(300) % 2).double()[:, None]
    lessons = torch.stack([arms, x[:, :, 0, 24] * (2 * arms - 1), arms * 0], 1)
    block = Processes(
        Covariance(LAPLACE, (5.0,), scaling="relevance"), INDEX[:1], 1, 2, 40, x.dtype
    )
    block.relearn(x, lessons)
    scales = block.scales.flatten()
    assert scales[5] > 8 * scales[scales != scales[5]].max()
    features = x[:, 0, 0, INDEX[0]] * scales
    assert torch.cdist(features, features, p=1).mean() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("budget", [0, 18])
def test_new_features_and_arms_leave_what_was_learned(budget):
    covariance = Covariance(LAPLACE if budget else LINEAR, PRIORS)
    old, columns, _, _ = taught(covariance, budget, True, torch.float64)
    index = torch.cat([INDEX[1:], torch.tensor([[38, 39]])], 1)
    new = Processes(covariance, index, RUNS, 4, 7, torch.float64)
    new.take_over(old, Reindex.between("ab", "b"), Reindex.between("xyz", "wzvx"))
    found = scored(new, torch.nn.functional.pad(columns[-1], (0, 2)), 1)
    torch.testing.assert_close(found[..., [3, 1]], scored(old, columns[-1], 3)[..., [0, 2]])
    assert not found[0, :, [0, 2]].any()
