"""Classification as a bandit: each class is an arm, and the right one pays 1."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchbandits.checks import require_count
from torchbandits.editions import CURRENT_EDITION, FIRST_EDITION
from torchbandits.environments.base import Environment, Outcome
from torchbandits.features.described import SUFFIX, Descriptions
from torchbandits.features.inputs.batches import as_contexts, holds_rows
from torchbandits.features.inputs.contexts import Contexts
from torchbandits.features.pipeline import BLOCK, FIT_ROWS, Pipeline
from torchbandits.features.preparation import Preparation, Switches
from torchbandits.limits import MAX_ARMS, require_within
from torchbandits.problem import Offer, Problem
from torchbandits.randomness import seeded_generator

DEFAULT_HORIZON = 5_000


class Labelled(Environment):
    """Shows each run the rows in its own order. Regret counts mistakes.

    `contexts` is a batch that a `FeatureBank` takes, and is the sample that the pipeline is
    fitted to; `text` names its text column. `labels`, `[rows]`, counts the classes `arms` from 0.
    `exclusive` tells the policy that exactly one arm is right. With `describe_arms`, true or a
    mapping from arms to texts, their descriptions set priors.

    Round t of run r shows the row `order[r, t]`. The maps are evaluated once, on the rows that
    some run needs: that row's features are `columns[slots[r, t]]`.
    """

    counters = ("round",)
    labels: Tensor
    order: Tensor
    slots: Tensor
    columns: Tensor
    index: Tensor

    def __init__(
        self,
        contexts: Any,
        labels: Tensor,
        arms: Sequence[str] | None = None,
        *,
        features: Mapping[str, Any] | None = None,
        describe_arms: Descriptions = False,
        exclusive: bool = False,
        runs: int = 1,
        seed: int = 0,
        horizon: int | None = None,
        dtype: torch.dtype = torch.float32,
        text: str | None = None,
        preparation: Switches = None,
        edition: int = CURRENT_EDITION,
    ) -> None:
        super().__init__()
        contexts = contexts if holds_rows(contexts) else as_contexts(contexts)
        labels = torch.as_tensor(labels, device="cpu")
        self.arms = _arm_names(labels, arms, len(contexts))
        horizon = _horizon(horizon, len(labels))
        require_count("runs", runs)
        order = torch.stack([_shuffle(len(labels), seed, run, horizon) for run in range(runs)])
        if describe_arms and text is None and getattr(contexts, "texts", None) is None:
            raise ValueError("`describe_arms` needs contexts that are text: set `text`")
        steps = Preparation.for_data_set(preparation, edition)
        fit_rows = _shuffle(len(labels), seed, 0, FIT_ROWS) if edition == FIRST_EDITION else None
        pipeline, self.contexts = Pipeline.for_data_set(
            contexts, features, steps, text, seed, fit_rows, dtype=dtype
        )
        layout, prior = pipeline.layout(self.arms, describe_arms or None)
        rows, slots = _by_first_use(order)
        columns = pipeline.evaluate(self.contexts, rows)
        data = {"labels": labels.long(), "order": order, "slots": slots, "columns": columns}
        for name, values in (data | {"index": layout.index}).items():
            self.register_buffer(name, values, persistent=False)
        self.round = 0
        self.fingerprint = _fingerprint(self.contexts, labels, self.arms)
        self.problem = Problem(
            runs,
            len(self.arms),
            layout,
            per_arm=True,
            reward="binary",
            horizon=horizon,
            prior_mean=prior,
            exclusive=bool(exclusive),
            seed=seed,
            dtype=dtype,
            edition=edition,
        )

    @property
    def inputs(self) -> Tensor | None:
        """The encoded numbers of all rows before any map, `[rows, inputs]`, on the CPU."""
        return self.contexts.numbers

    def offer(self) -> Offer:
        return Offer(self.columns[self.slots[:, self.round]].unsqueeze(1), self.index)

    def pay(self, arm: Tensor) -> Outcome:
        reward = (arm == self.labels[self.order[:, self.round]]).to(self.columns.dtype)
        self.round += 1
        return Outcome(reward, 1 - reward)

    def facts(self) -> dict[str, float]:
        facts: dict[str, float] = {"rows": len(self.labels), "arms": len(self.arms)}
        if (prior_mean := self.problem.prior_mean) is not None:
            names = self.problem.layout.names
            twins = [model for model, name in enumerate(names) if name.endswith(SUFFIX)]
            mistakes = [self._mistakes(model, prior_mean[model]) for model in twins]
            facts["nearest_description_mistakes"] = min(mistakes)
        return facts

    def _mistakes(self, model: int, theta: Tensor) -> float:
        """The mean over runs for a fixed θ, `[arms, width]`, which never learns."""
        theta, blocks = theta.to(self.columns), self.columns.split(BLOCK)
        best = torch.cat([(block[:, self.index[model]] @ theta.T).argmax(-1) for block in blocks])
        return int((best[self.slots] != self.labels[self.order]).sum()) / self.problem.runs

    def get_extra_state(self) -> Tensor:
        return torch.tensor(list(self.fingerprint), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        if bytes(state.tolist()) != self.fingerprint:
            raise ValueError("the data (`path`) has changed since this run was saved")


def _arm_names(labels: Tensor, arms: Sequence[str] | None, rows: int) -> tuple[str, ...]:
    if labels.shape != (rows,) or labels.is_floating_point() or labels.min() < 0:
        raise ValueError(f"labels must be {rows:,} whole numbers from 0, one for each context")
    count = int(labels.max()) + 1
    require_within(MAX_ARMS, max(count, len(arms or ())), "the data", "classes")
    names = tuple(map(str, range(count) if arms is None else arms))
    if len(names) < max(count, 2):
        raise ValueError(f"the data needs {max(count, 2)} classes or more, and has {len(names)}")
    return names


def _horizon(horizon: int | None, rows: int) -> int:
    if horizon is None:
        return min(rows, DEFAULT_HORIZON)
    require_count("horizon", horizon)
    if horizon > rows:
        raise ValueError(f"horizon={horizon} is more than there are rows: set it to {rows} or less")
    return horizon


def _shuffle(rows: int, seed: int, run: int, first: int) -> Tensor:
    generator = seeded_generator(seed, f"rows/{run}")
    return torch.randperm(rows, generator=generator, device="cpu")[:first].clone()


def _by_first_use(order: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows of `order`, `[runs, horizon]`, and the place of each entry among them.

    A longer horizon only appends rows. Each row so keeps its place in its batch, and its
    features keep their last bit when a run is resumed with more rounds.
    """
    rows, inverse = order.T.flatten().unique(return_inverse=True)
    uses = torch.arange(order.numel(), device="cpu")
    first = torch.empty_like(rows).scatter_reduce_(0, inverse, uses, "amin", include_self=False)
    ranked = first.argsort()
    return rows[ranked], ranked.argsort()[inverse].view(order.T.shape).T


def _fingerprint(contexts: Contexts, labels: Tensor, arms: Sequence[str]) -> bytes:
    digest = hashlib.sha256(json.dumps([arms, contexts.texts]).encode())
    for values in (labels, contexts.numbers):
        if values is not None:
            digest.update(values.detach().float().cpu().contiguous().numpy().data)
    for image in contexts.images or ():
        digest.update(_image_sample(image))
    return digest.digest()


def _image_sample(image: Any) -> bytes:
    """A file's size and its start, so that a large folder is not read whole."""
    if not isinstance(image, Path):
        return image.tobytes()
    with image.open("rb") as file:
        return b"%d/" % image.stat().st_size + file.read(2**16)
