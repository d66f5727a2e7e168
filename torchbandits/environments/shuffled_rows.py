"""What the environments on a data set share: the order of its rows, and their features."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from torchbandits.checks import require_count
from torchbandits.editions import CURRENT_EDITION
from torchbandits.environments.base import Environment
from torchbandits.features.bank import Descriptions
from torchbandits.features.contexts import Contexts, as_contexts, holds_rows
from torchbandits.features.pipeline import Pipeline, Preparation, Switches
from torchbandits.problem import Offer, Problem
from torchbandits.randomness import seeded_generator

DEFAULT_HORIZON = 5_000


class ShuffledRows(Environment):
    """Shows each run the rows in its own order. A subclass says what each arm pays for a row.

    `contexts` is a batch that a `FeatureBank` takes, and is the sample that the pipeline is
    fitted to; `text` names its text column. `outcomes`, `[rows, ...]`, is what the subclass pays
    by. `exclusive` tells the policy that exactly one arm is right. With `describe_arms`, true or
    a mapping from arms to texts, their descriptions set priors.

    Round t of run r shows the row `order[r, t]`. The maps are evaluated once, on the rows that
    some run needs: that row's features are `columns[slots[r, t]]`.
    """

    counters = ("round",)
    order: Tensor
    slots: Tensor
    columns: Tensor
    index: Tensor

    def __init__(
        self,
        contexts: Any,
        outcomes: Tensor,
        arms: Sequence[str],
        reward: Literal["binary", "real"],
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
        self.arms, self.rows = tuple(arms), len(contexts)
        horizon = _horizon(horizon, len(contexts))
        require_count("runs", runs)
        order = torch.stack([_shuffle(len(contexts), seed, run, horizon) for run in range(runs)])
        if describe_arms and text is None and getattr(contexts, "texts", None) is None:
            raise ValueError("`describe_arms` needs contexts that are text: set `text`")
        steps = Preparation.of(preparation)
        pipeline, self.contexts = Pipeline.for_data_set(
            contexts, features, steps, text, seed, dtype=dtype
        )
        layout, prior = pipeline.layout(self.arms, describe_arms or None)
        rows, slots = _by_first_use(order)
        columns = pipeline.evaluate(self.contexts, rows)
        data = {"order": order, "slots": slots, "columns": columns}
        for name, values in (data | {"index": layout.index}).items():
            self.register_buffer(name, values, persistent=False)
        self.round = 0
        self.fingerprint = _fingerprint(self.contexts, outcomes, self.arms)
        self.problem = Problem(
            runs,
            len(self.arms),
            layout,
            per_arm=True,
            reward=reward,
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

    def facts(self) -> dict[str, float]:
        return {"rows": self.rows, "arms": len(self.arms)}

    def get_extra_state(self) -> Tensor:
        return torch.tensor(list(self.fingerprint), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        if bytes(state.tolist()) != self.fingerprint:
            raise ValueError("the data (`path`) has changed since this run was saved")


def as_batch(contexts: Any) -> Any:
    """Rows stay as they are, since the pipeline encodes them."""
    return contexts if holds_rows(contexts) else as_contexts(contexts)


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


def _fingerprint(contexts: Contexts, outcomes: Tensor, arms: Sequence[str]) -> bytes:
    digest = hashlib.sha256(json.dumps([arms, contexts.texts]).encode())
    for values in (outcomes, contexts.numbers):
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
