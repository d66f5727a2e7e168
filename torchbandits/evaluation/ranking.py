"""Which feature map to deploy, judged from a log."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from torchbandits.checks import require_between
from torchbandits.data.logs import Log
from torchbandits.editions import CURRENT_EDITION
from torchbandits.estimators import OnlineGroupLasso
from torchbandits.evaluation.log_ridge import LogRidge, log_evidence, unit_scale
from torchbandits.evaluation.off_policy import Estimate, LogWarning, doubly_robust
from torchbandits.features.preparation import Switches
from torchbandits.problem import Layout
from torchbandits.randomness import seeded_generator

BASELINE = "(no context)"
CLEAR_LEAD = 2.5  # standard errors; above the usual 2, since the best of several maps is tested
LASSO_ROWS_PER_ARM = 400
LASSO_ROWS = 20_000
LASSO_MARGIN = 1.2  # over σ/√n, the penalty at which a map of noise would enter


@dataclass(frozen=True)
class MapScore:
    name: str
    loss: float  # of predictions made before learning each row; see `LogRidge`
    weight: float | None  # its share of the evidence; None for the baseline, as is the norm
    lasso_norm: float | None
    behind: float  # the best map's lead in loss, in standard errors
    value: Estimate | None  # of its greedy policy; None for a log with no propensities


@dataclass(frozen=True)
class Ranking:
    """`maps` runs from the least loss to the most. `baseline` predicts from the arm alone."""

    maps: tuple[MapScore, ...]
    baseline: MapScore

    @property
    def leaders(self) -> tuple[MapScore, ...]:
        """The best map, and those that the log cannot tell from it."""
        return tuple(score for score in self.maps if score.behind < CLEAR_LEAD)

    @property
    def verdict(self) -> Literal["clear", "tied", "thin"]:
        if self.baseline.behind < CLEAR_LEAD:
            return "thin"
        return "clear" if len(self.leaders) == 1 else "tied"


def rank_maps(
    log: Log,
    features: Mapping[str, Any] | None = None,
    *,
    confidence: float = 0.95,
    seed: int = 0,
    device: torch.device | str = "cpu",
    preparation: Switches = None,
    edition: int = CURRENT_EDITION,
) -> Ranking:
    """`features` gives names to modules; None takes the defaults. They run on `device`."""
    require_between("confidence", confidence, 0.5, 0.9999)
    _require_rankable(log)
    columns, layout = log.features(
        features, seed=seed, device=device, preparation=preparation, edition=edition
    )
    columns = columns.cpu()
    losses, greedy, predictions = _fit_each(log, columns, layout, seed, edition)
    means = losses.mean(-1)
    best = int(means[:-1].argmin())
    weights = [*log_evidence(losses[:-1].sum(-1), len(log), log.binary).softmax(0).tolist(), None]
    norms = [*_lasso_norms(log, columns, layout, seed).tolist(), None]
    scores = [
        MapScore(
            name,
            float(means[j]),
            weights[j],
            norms[j],
            _lead(losses[best], losses[j]),
            _value(log, greedy[j], predictions, confidence),
        )
        for j, name in enumerate([*layout.names, BASELINE])
    ]
    return Ranking(tuple(sorted(scores[:-1], key=lambda score: score.loss)), scores[-1])


def _require_rankable(log: Log) -> None:
    if not log.context_names:
        reasons = "".join(f"{name!r} {why}; " for name, why in list(log.left_out.items())[:5])
        raise ValueError(
            f"the log has no context for maps to read: {reasons}set `text` or `context`"
        )
    if log.reward.min() == log.reward.max():
        raise ValueError(
            f"the log is too thin to tell: every reward is {float(log.reward[0]):g} (`reward`)"
        )


def _fit_each(
    log: Log, columns: Tensor, layout: Layout, seed: int, edition: int
) -> tuple[Tensor, list[Tensor], Tensor]:
    """Losses, `[maps + 1, rows]`, and greedy arms, the baseline last; the best's predictions."""
    losses, greedy, least = [], [], math.inf
    for index in [*layout.index, None]:
        model = LogRidge(log, None if index is None else _own(columns, index), seed, edition)
        predictions = model.cross_fitted()
        losses.append(model.losses)
        hidden = None if log.available is None else ~log.available
        offered = predictions if hidden is None else predictions.masked_fill(hidden, -math.inf)
        greedy.append(offered.argmax(-1))
        if (loss := float(model.losses.sum())) < least:
            least, best = loss, predictions
    return torch.stack(losses), greedy, best


def _own(columns: Tensor, index: Tensor) -> Tensor:
    """One map's columns: a view where they are adjacent, which saves a slow gather."""
    index = index[index >= 0]
    first, last = int(index[0]), int(index[-1])
    return columns[:, first : last + 1] if last - first == len(index) - 1 else columns[:, index]


def _lead(best: Tensor, other: Tensor) -> float:
    """A paired comparison of two maps' losses on the same rows."""
    gains = other - best
    spread = float(gains.std()) * math.sqrt(len(gains))
    return float(gains.sum()) / spread if spread > 1e-9 * float(best.sum()) else 0.0


def _value(log: Log, greedy: Tensor, predictions: Tensor, confidence: float) -> Estimate | None:
    if log.propensity is None:
        return None
    with warnings.catch_warnings(action="ignore", category=LogWarning):
        return doubly_robust(log, greedy, confidence, predictions=predictions)


def _lasso_norms(log: Log, columns: Tensor, layout: Layout, seed: int) -> Tensor:
    """‖θ_j‖ in one group lasso over all maps, on what the arms' means leave unexplained."""
    count = min(len(log), LASSO_ROWS, LASSO_ROWS_PER_ARM * len(log.arms))
    rows = torch.randperm(len(log), generator=seeded_generator(seed, "lasso"), device="cpu")[:count]
    arm, reward, design = log.arm[rows], log.reward[rows], columns[rows]
    residual = reward - (arm.bincount(reward) / arm.bincount().clamp_min(1))[arm]
    for index in layout.index:
        own = _own(design, index)
        design.index_copy_(1, index[index >= 0], unit_scale(own, out=torch.empty_like(own)))
    noise = float(residual.square().mean().sqrt())
    lasso = OnlineGroupLasso(layout, 1, len(log.arms), tol=1e-4, dtype=design.dtype, device="cpu")
    for row in zip(design[:, None], residual[:, None] / (noise or 1), arm[:, None], strict=True):
        lasso.append(*row)
    lasso.refit(LASSO_MARGIN / math.sqrt(count))
    return lasso.norms[0].double().abs() * noise
