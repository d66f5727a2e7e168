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
from torchbandits.evaluation.off_policy import Estimate, LogWarning, doubly_robust
from torchbandits.evaluation.reward_model.design import Features
from torchbandits.evaluation.reward_model.lasso_sample import LassoSample
from torchbandits.evaluation.reward_model.log_ridge import LogRidge, log_evidence
from torchbandits.evaluation.reward_model.map_features import features_by_map
from torchbandits.features.pipeline import Switches

BASELINE = "(no context)"
CLEAR_LEAD = 2.5  # standard errors; above the usual 2, since the best of several maps is tested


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
    """What `rank_maps` found.

    `maps` runs from the least loss to the most. `baseline` predicts from the arm alone.
    """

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
    pipeline, inputs = log.pipeline(features, seed, preparation, edition, device=device)
    maps, sample = features_by_map(pipeline, inputs), LassoSample(log, pipeline.layout()[0], seed)
    losses, greedy, predictions = _fit_each(log, maps, sample, seed, edition)
    means = losses.mean(-1)
    best = int(means[:-1].argmin())
    weights = [*log_evidence(losses[:-1].sum(-1), len(log), log.binary).softmax(0).tolist(), None]
    norms = [*sample.norms().tolist(), None]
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


def _fit_each(
    log: Log, maps: Mapping[str, Features], sample: LassoSample, seed: int, edition: int
) -> tuple[Tensor, list[Tensor], Tensor]:
    """Losses, `[maps + 1, rows]`, and greedy arms, the baseline last; the best's predictions.

    Of slates, only the first slots get arms and predictions. One map is held at a time.
    """
    losses, greedy, least = [], [], math.inf
    top = slice(None) if log.slot is None else log.slot == 0
    hidden = None if log.available is None else ~log.available[top]
    for name, features in [*maps.items(), (BASELINE, None)]:
        model = LogRidge(log, features, seed, edition)
        predictions = model.cross_fitted()[top]
        losses.append(model.losses)
        offered = predictions if hidden is None else predictions.masked_fill(hidden, -math.inf)
        greedy.append(offered.argmax(-1))
        if features is not None:
            model.map_columns(sample.rows, out=sample.columns_of[name])
        if (loss := float(model.losses.sum())) < least:
            least, best = loss, predictions
        del model
    return torch.stack(losses), greedy, best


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
