"""Gaussian processes against dense formulas. Stacking's tests hold the kernels to this code."""

import pytest
import torch

from torchbandits.estimators.processes import Covariance, Processes
from torchbandits.kernels import use_kernels
from torchbandits.reindexing import Reindex

RUNS, ARMS, PRIORS, NO_FLOORS = 2, 3, (0.5, 20.0), (0, 0)
INDEX = torch.arange(38).view(2, 19).flip(0)  # two maps, wider than one vector register


def covariances(covariance, a, b):
    if covariance.shape == "linear":
        return a @ b.T + covariance.constant
    distances = torch.cdist(a, b, p=1) if covariance.shape == "laplace" else torch.cdist(a, b) ** 2
    return (-covariance.rate * distances).exp() + covariance.constant


def dense_ridge(covariance, x, y, at, prior):
    x, at = (torch.nn.functional.pad(rows, (1, 0), value=1.0) for rows in (x, at))
    precisions = torch.full((x.shape[1],), 1 / prior, dtype=x.dtype)
    precisions[0] = 1 / covariance.intercept
    posterior = (x.T @ x + precisions.diag()).inverse()
    return at @ posterior @ x.T @ y, (at @ posterior @ at.T).squeeze()


def dense_process(covariance, x, y, at, prior, budget):
    """The first rows are the dictionary. Each row has the noise that those up to it leave out."""
    rows = x[:budget]
    root = torch.linalg.cholesky(
        covariances(covariance, rows, rows) + covariance.nugget * torch.eye(len(rows))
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


def teach(block, played, arm, target, noise=0.0):
    targets = torch.as_tensor(target).to(played).view(-1, 1).expand(-1, len(block.priors))
    block.learn(played, torch.as_tensor(arm).view(-1), targets, 0 * targets + noise)


def predicted(block, columns):
    """Means and variances, `[2, runs, models, arms, priors]`."""
    return (
        torch.stack(block.predict(columns)).unflatten(-1, (len(block.columns), -1)).transpose(2, 3)
    )


def taught(covariance, budget, per_arm, dtype, rounds=50, offsets=None):
    generator = torch.Generator().manual_seed(0)
    shape = rounds + 1, RUNS, 1 if per_arm else ARMS, 38
    columns = (torch.randn(shape, generator=generator) / 4).to(dtype)
    arms = torch.randint(ARMS, (rounds, RUNS), generator=generator)
    targets = torch.randn(rounds, RUNS, generator=generator).double()
    block = Processes(
        [covariance] * 2, INDEX, RUNS, ARMS if per_arm else None, budget, dtype, offsets
    )
    for row, arm, target in zip(columns, arms, targets, strict=False):
        teach(block, row.expand(-1, ARMS, -1)[torch.arange(RUNS), arm], arm, target)
    return block, columns, arms, targets


@pytest.mark.parametrize("per_arm", [True, False])
@pytest.mark.parametrize(
    ("shape", "budget", "dtype"),
    [
        ("linear", 0, torch.float32),
        ("linear", 12, torch.float64),
        ("gaussian", 60, torch.float32),
        ("laplace", 14, torch.float64),
    ],
)
def test_means_and_variances_are_the_dense_posterior(per_arm, shape, budget, dtype):
    covariance = Covariance(shape, PRIORS, NO_FLOORS, rate=0.7, constant=0.2)
    offsets = torch.linspace(-1, 1, 2 * ARMS * 19).view(2, ARMS, 19)[:, : ARMS if per_arm else 1]
    block, columns, arms, targets = taught(covariance, budget, per_arm, dtype, offsets=offsets)
    found = predicted(block, columns[-1]).double().movedim(0, -1)
    columns = columns.double().expand(-1, -1, ARMS, -1)
    for run, model, arm, p in torch.cartesian_prod(*map(torch.arange, (RUNS, 2, ARMS, 2))).tolist():
        played = columns[torch.arange(len(arms)), run, arms[:, run]][:, INDEX[model]]
        own = (arms[:, run] == arm) | (not per_arm)
        x, at = played[own], columns[-1, run, arm, None][:, INDEX[model]]
        theta, scales = offsets[model, arm * per_arm].double(), block.scales[run, model]
        given = covariance, x * scales, targets[own, run] - x @ theta, at * scales, PRIORS[p]
        mean, variance = dense_process(*given, budget) if budget else dense_ridge(*given)
        expected = torch.stack([(mean + at @ theta).squeeze(), variance])
        tolerance = 2e-3 if dtype == torch.float32 else 1e-7
        torch.testing.assert_close(
            found[run, model, arm, p], expected, atol=tolerance, rtol=tolerance
        )


def test_a_filling_dictionary_takes_only_new_and_surprising_rows():
    block = Processes([Covariance("gaussian", (5.0,), (0,))], INDEX[:1], 1, 1, 10, torch.float64)
    rows, sizes = 3 * torch.eye(38, dtype=torch.float64)[19:, None], []
    for row, target in [*((at, 0.0) for at in range(8)), (8, 2.0), (8, -5.0), (8, 5.0)]:
        teach(block, rows[row], 0, target, noise=1.0)
        sizes.append(int(block.sizes))
    assert sizes == [1, 2, 3, 4, 4, 4, 4, 4, 5, 5, 5]


def test_a_process_with_a_floor_follows_a_change():
    covariance = Covariance("gaussian", (5.0, 5.0), (0, 0.1))
    block, row = Processes([covariance], INDEX[:1], 1, 1, 4, torch.float32), torch.zeros(1, 38)
    for target in [0.0] * 120 + [1.0] * 40:
        teach(block, row, 0, target)
    means, variances = block.predict(row[None])
    assert means.flatten().tolist() == pytest.approx([0.25, 1], abs=0.03)
    assert variances[0, 0, 1] > 0.1


@pytest.mark.parametrize("fused", [False, True])
def test_relevance_finds_the_features_that_matter(fused):
    x = torch.randn(200, 1, 38, generator=torch.Generator().manual_seed(0))
    arms = (torch.arange(200) % 2)[:, None]
    targets = (x[:, :, 24] * (2 * arms - 1)).double()[..., None]
    block = Processes(
        [Covariance("laplace", (5.0,), (0,), scaling="relevance")], INDEX[:1], 1, 2, 40, x.dtype
    )
    with use_kernels(fused):
        block.relearn(x, arms, targets, 0 * targets)
    scales = block.scales.flatten()
    assert scales[5] > 8 * scales[scales != scales[5]].max()
    features = x[:, 0, INDEX[0]] * scales
    assert torch.cdist(features, features, p=1).mean() == pytest.approx(1, abs=0.1)
    means = block.predict(2 * torch.eye(38)[None, 24:25])[0].flatten()
    assert means[0] < -1 < 1 < means[1]


@pytest.mark.parametrize("budget", [0, 18])
def test_new_features_and_arms_leave_what_was_learned(budget):
    covariance = Covariance("laplace" if budget else "linear", PRIORS, NO_FLOORS)
    old, columns, _, _ = taught(covariance, budget, True, torch.float64, rounds=20)
    index = torch.cat([INDEX[1:], torch.tensor([[38, 39]])], 1)
    new = Processes([covariance], index, RUNS, 4, 7, torch.float64)
    new.take_over(old, Reindex.between("ab", "b"), Reindex.between("xyz", "wzvx"))
    found = predicted(new, torch.nn.functional.pad(columns[-1], (0, 2)))[:, :, 0]
    before = predicted(old, columns[-1])[:, :, 1]
    torch.testing.assert_close(found[:, :, [3, 1]], before[:, :, [0, 2]])
    assert not found[0, :, [0, 2]].any()


def test_models_of_one_block_learn_as_they_do_alone_and_keep_it_when_its_budget_grows():
    covariances = [
        Covariance("gaussian", (3.0,), (0,), 0.5),
        Covariance("laplace", PRIORS, (0, 0.1)),
    ]
    together, first, second, larger = (
        Processes(covariances[models], INDEX[models], RUNS, ARMS, budget, torch.float64)
        for models, budget in ((slice(2), 5), (slice(1), 5), (slice(1, 2), 5), (slice(1), 9))
    )
    generator = torch.Generator().manual_seed(0)
    for x in torch.randn(30, RUNS, 38, generator=generator, dtype=torch.float64) / 4:
        arm = torch.randint(ARMS, (RUNS,), generator=generator)
        for block in together, first, second, larger:
            teach(block, x, arm, 4 * x[:, 0], noise=1.0)

    def found(*blocks):
        return torch.cat([torch.stack(block.predict(x[:, None])) for block in blocks], -1)

    torch.testing.assert_close(found(together), found(first, second))
    for other in larger, first:
        together.take_over(other, Reindex.between("a", "ab"), Reindex.unchanged(ARMS))
        torch.testing.assert_close(found(together), found(other, second))
        assert together.budget == 9
