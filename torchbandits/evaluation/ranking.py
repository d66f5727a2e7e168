"""Which feature map to deploy, judged from a log."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchbandits.checks import require_between
from torchbandits.data.logs import Log
from torchbandits.editions import CURRENT_EDITION
from torchbandits.estimators.lasso.online import History, OnlineGroupLasso
from torchbandits.evaluation.off_policy import Estimate, LogWarning, doubly_robust
from torchbandits.evaluation.reward_model.design import Features
from torchbandits.evaluation.reward_model.log_ridge import LogRidge, log_evidence
from torchbandits.evaluation.reward_model.map_features import features_by_map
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
    value: Estimate | None  # of its greedy policy, in a slate's first slot; needs propensities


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
    maps = features_by_map(*log.pipeline(features, seed, preparation, edition, device=device))
    count = min(len(log), LASSO_ROWS, LASSO_ROWS_PER_ARM * len(log.arms))
    drawn = torch.randperm(len(log), generator=seeded_generator(seed, "lasso"), device="cpu")
    sample = drawn[:count]
    losses, greedy, predictions, columns = _fit_each(log, maps.values(), sample, seed, edition)
    means = losses.mean(-1)
    best = int(means[:-1].argmin())
    weights = [*log_evidence(losses[:-1].sum(-1), len(log), log.binary).softmax(0).tolist(), None]
    norms = [*_lasso_norms(log, sample, dict(zip(maps, columns, strict=True))).tolist(), None]
    top = log.first_slots()
    scores = [
        MapScore(
            name,
            float(means[j]),
            weights[j],
            norms[j],
            _lead(losses[best], losses[j]),
            _value(top, greedy[j], predictions, confidence),
        )
        for j, name in enumerate([*maps, BASELINE])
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


class _Fits(NamedTuple):
    """The baseline comes after the maps. Only first slots have greedy arms and predictions."""

    losses: Tensor  # `[maps + 1, rows]`
    greedy: list[Tensor]
    predictions: Tensor  # of the model with the least loss
    columns: list[Tensor]  # each map's scaled features at the rows of the lasso's sample


def _fit_each(log: Log, maps: Iterable[Features], sample: Tensor, seed: int, edition: int) -> _Fits:
    """One map's features are held at a time."""
    losses, greedy, columns, least = [], [], [], math.inf
    top = slice(None) if log.slot is None else log.slot == 0
    hidden = None if log.available is None else ~log.available[top]
    for features in [*maps, None]:
        model = LogRidge(log, features, seed, edition)
        predictions = model.cross_fitted()[top]
        losses.append(model.losses)
        offered = predictions if hidden is None else predictions.masked_fill(hidden, -math.inf)
        greedy.append(offered.argmax(-1))
        if features is not None:
            columns.append(model.map_columns(sample))
        if (loss := float(model.losses.sum())) < least:
            least, best = loss, predictions
        del model
    return _Fits(torch.stack(losses), greedy, best, columns)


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


def _lasso_norms(log: Log, rows: Tensor, columns: Mapping[str, Tensor]) -> Tensor:
    """‖θ_j‖ in one group lasso over all maps, on what the means of arms and slots leave over."""
    arm, residual = log.arm[rows], log.reward[rows]
    for group in [arm] if log.slot is None else [arm, log.slot[rows]]:
        residual = residual - (group.bincount(residual) / group.bincount().clamp_min(1))[group]
    layout = Layout.side_by_side(list(columns), [each.shape[1] for each in columns.values()])
    padding = torch.zeros(len(rows), layout.columns - int((layout.index >= 0).sum()), device="cpu")
    design, noise = (
        torch.cat([*columns.values(), padding], -1),
        float(residual.square().mean().sqrt()),
    )
    lasso = OnlineGroupLasso(layout, 1, len(log.arms), tol=1e-4, dtype=design.dtype, device="cpu")
    lasso.start_with(History(design[None], (residual[None] / (noise or 1)).float(), arm[None]))
    lasso.refit(LASSO_MARGIN / math.sqrt(len(rows)))
    return lasso.norms[0].double().abs() * noise
