"""Which feature map to deploy, judged from a log."""

import math
import warnings
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from torchbandits.checks import require_between
from torchbandits.data.logs import Log
from torchbandits.devices import require_memory
from torchbandits.estimators.lasso.online import History, OnlineGroupLasso
from torchbandits.evaluation.off_policy import Estimate, LogWarning, doubly_robust
from torchbandits.evaluation.reward_model import Features, LogRidge, log_evidence
from torchbandits.features.contexts import Contexts
from torchbandits.features.maps.compose import Composite
from torchbandits.features.maps.steps import Step
from torchbandits.features.pipeline import Pipeline, Switches
from torchbandits.problem import Layout
from torchbandits.randomness import seeded_generator

BASELINE = "(no context)"
CLEAR_LEAD = 2.5  # standard errors; above the usual 2, since the best of several maps is tested
MOST_SHARED = 2**30  # bytes of features, held so that maps which share an encoder run it once
LASSO_ROWS_PER_ARM, MOST_LASSO_ROWS = 400, 20_000
MARGIN = 1.2  # over σ/√n, the penalty at which a map of noise would enter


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
) -> Ranking:
    """`features` gives names to modules; None takes the defaults. They run on `device`.

    Each map is judged by the loss of its forecasts for rows that they were not fitted on, by its
    norm in one group lasso over all maps, and by the doubly robust value of its greedy policy.
    """
    require_between("confidence", confidence, 0.5, 0.9999)
    _require_rankable(log := log.unweighted(seed))
    pipeline, inputs = log.pipeline(features, seed, preparation, device=device)
    maps, widths = _features_by_map(pipeline, inputs), pipeline.layout()[0].widths
    layout = Layout.side_by_side(list(maps), widths.tolist())  # no column is shared
    drawn = torch.randperm(len(log), generator=seeded_generator(seed, "lasso"), device="cpu")
    sample = drawn[: min(MOST_LASSO_ROWS, LASSO_ROWS_PER_ARM * len(log.arms))]
    require_memory(f"the features of {len(sample):,} rows", 8 * len(sample) * layout.columns)
    losses, greedy, predictions, designs = _fit_each(log, maps, sample, seed)
    means = losses.mean(-1)
    best = int(means[:-1].argmin())
    weights = [*log_evidence(losses[:-1].sum(-1), len(log), log.binary).softmax(0).tolist(), None]
    norms = [*_lasso_norms(log, sample, layout, designs).tolist(), None]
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


def _lasso_norms(log: Log, rows: Tensor, layout: Layout, designs: list[Tensor]) -> Tensor:
    """‖θ_j‖ in one group lasso, `[maps]`, for what the arms and the slots leave unexplained.

    `designs` begin with each map's features at the log's `rows`, and are centred and scaled there.
    """
    parts = [x[:, :width] for x, width in zip(designs, layout.widths.tolist(), strict=False)]
    for x in parts:
        x -= x[0].clone()  # a constant column gives exact zeros
        x -= x.mean(0)
        x /= float(x.square().sum(-1).mean().sqrt()) or 1
    arm, residual = log.arm[rows], log.reward[rows]
    for group in [arm] if log.slot is None else [arm, log.slot[rows]]:
        residual = residual - (group.bincount(residual) / group.bincount().clamp_min(1))[group]
    padding = parts[0].new_zeros(len(rows), layout.columns - int(layout.widths.sum()))
    noise, columns = float(residual.square().mean().sqrt()), torch.cat([*parts, padding], -1)
    lasso = OnlineGroupLasso(layout, 1, len(log.arms), tol=1e-4, dtype=columns.dtype, device="cpu")
    lasso.start_with(History(columns[None], (residual[None] / (noise or 1)).float(), arm[None]))
    lasso.refit(MARGIN / math.sqrt(len(rows)))
    return lasso.norms[0].double().abs() * noise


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
    log: Log, maps: Mapping[str, Features], sample: Tensor, seed: int
) -> tuple[Tensor, list[Tensor], Tensor, list[Tensor]]:
    """Losses, `[maps + 1, rows]`, and greedy arms, the baseline last; the best's predictions;
    and each design at the rows of the `sample`.

    Of slates, only the first slots get arms and predictions. One map is held at a time.
    """
    losses, greedy, designs, least = [], [], [], math.inf
    top = slice(None) if log.slot is None else log.slot == 0
    hidden = None if log.available is None else ~log.available[top]
    for features in [*maps.values(), None]:
        model = LogRidge(log, features, seed)
        predictions = model.cross_fitted()[top]
        losses.append(model.losses)
        offered = predictions if hidden is None else predictions.masked_fill(hidden, -math.inf)
        greedy.append(offered.argmax(-1))
        designs.append(torch.from_numpy(model.design.at(sample.numpy())))
        if (loss := float(model.losses.sum())) < least:
            least, best = loss, predictions
        del model
    return torch.stack(losses), greedy, best, designs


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


def _features_by_map(pipeline: Pipeline, inputs: Contexts) -> dict[str, Features]:
    """Maps that share an encoder are run together instead, if all their columns can be held."""
    layout, modules = pipeline.layout()[0], pipeline.modules
    if _share_a_module(pipeline) and 4 * len(inputs) * layout.columns <= MOST_SHARED:
        columns = pipeline.evaluate(inputs, torch.arange(len(inputs), device="cpu")).cpu()
        pairs = zip(layout.names, layout.index.cpu(), strict=True)
        return {name: partial(_among, columns, index[index >= 0]) for name, index in pairs}
    alone = {name: pipeline.with_modules({name: modules[name]}) for name in layout.names}
    return {name: partial(_run, each, inputs) for name, each in alone.items()}


def _share_a_module(pipeline: Pipeline) -> bool:
    """The library's own steps cost too little to count."""
    parts = (part for module in pipeline.modules.values() for part in module.modules())
    uses = Counter(id(part) for part in parts if not isinstance(part, Step | Composite))
    return max(uses.values(), default=0) > 1


def _among(columns: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    return columns[rows[:, None], index]


def _run(pipeline: Pipeline, inputs: Contexts, rows: Tensor) -> Tensor:
    with suppress(ValueError):  # looking up the rows' names is slow, and only an error needs them
        return pipeline(replace(inputs, names=None).take(rows)).cpu()
    return pipeline(inputs.take(rows)).cpu()
