"""Data sets as bandits: the order and the features of their rows, and what each arm pays."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from torchbandits.checks import require_count
from torchbandits.environments.base import Environment, Outcome, SlateRules
from torchbandits.features import linear_maps
from torchbandits.features.bank import SUFFIX, Descriptions
from torchbandits.features.contexts import Contexts, as_contexts, holds_rows
from torchbandits.features.maps.families import AUTO
from torchbandits.features.pipeline import BLOCK, Pipeline, Preparation, Switches
from torchbandits.limits import LARGEST_REWARD, MAX_ARMS, require_within
from torchbandits.problem import Offer, Problem
from torchbandits.randomness import seeded_generator
from torchbandits.recipe import Recipe

DEFAULT_HORIZON = 5_000


class OnData(Environment):
    """Offers rows of `columns`, and refuses a checkpoint whose data had another `fingerprint`."""

    counters = ("round",)
    round = 0
    columns: Tensor
    index: Tensor
    fingerprint: bytes

    def get_extra_state(self) -> Tensor:
        return torch.tensor(list(self.fingerprint), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        if bytes(state.tolist()) != self.fingerprint:
            raise ValueError("the data (`path`) has changed since this run was saved")


class Rows(OnData):
    """Shows each run the rows of a data set. A subclass says what each arm pays for a row.

    Each run has an order of its own, or without `shuffle` all have that of the data.
    `contexts` is a batch that a `FeatureBank` takes, and is the sample that the pipeline is
    fitted to; `text` names its text column. `outcomes`, `[rows, ...]`, is what the subclass pays
    by. `exclusive` tells the policy that exactly one arm is right. With `describe_arms`, true or
    a mapping from arms to texts, their descriptions set priors.

    Round t of run r shows the row `order[r, t]`. The maps are evaluated once, on the rows that
    some run needs: that row's features are `columns[slots[r, t]]`.
    """

    order: Tensor
    slots: Tensor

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
        shuffle: bool = True,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        self.arms, self.rows = tuple(arms), len(contexts)
        horizon = min(self.rows, DEFAULT_HORIZON) if horizon is None else horizon
        require_count("horizon", horizon)
        if horizon > self.rows:
            raise ValueError(
                f"horizon={horizon} is more than there are rows: set it to {self.rows} or less"
            )
        require_count("runs", runs)
        if not isinstance(shuffle, bool):
            raise ValueError(f"`shuffle` must be true or false, not {shuffle!r}")
        order = torch.arange(horizon, device="cpu").repeat(runs, 1)
        for run in range(runs) if shuffle else ():
            generator = seeded_generator(seed, f"rows/{run}")
            order[run] = torch.randperm(self.rows, generator=generator, device="cpu")[:horizon]
        if describe_arms and text is None and getattr(contexts, "texts", None) is None:
            raise ValueError("`describe_arms` needs contexts that are text: set `text`")
        steps, recipe = Preparation.of(preparation), recipe or Recipe()
        pipeline, self.contexts = Pipeline.for_data_set(
            contexts, features, steps, text, seed, dtype=dtype, recipe=recipe
        )
        layout, prior = pipeline.layout(self.arms, describe_arms or None)
        # In the order of first use, a longer horizon only appends rows. Each so keeps its place in
        # its batch, and its features keep their last bit when a run is resumed with more rounds.
        uses = order.T.flatten()
        rows = uses[np.sort(np.unique(uses.numpy(), return_index=True)[1])]
        places = order.new_zeros(self.rows).index_copy(
            0, rows, torch.arange(len(rows), device="cpu")
        )
        columns = pipeline.evaluate(self.contexts, rows)
        self.register_fixed(order=order, slots=places[order], columns=columns, index=layout.index)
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
            recipe=recipe,
        )

    @property
    def inputs(self) -> Tensor | None:
        """The encoded numbers of all rows before any map, `[rows, inputs]`, on the CPU."""
        return self.contexts.numbers

    def offer(self) -> Offer:
        return Offer(self.columns[self.slots[:, self.round]].unsqueeze(1), self.index)

    def facts(self) -> dict[str, float]:
        return {"rows": self.rows, "arms": len(self.arms)}


def _as_batch(contexts: Any) -> Any:
    """Rows stay as they are, since the pipeline encodes them."""
    return contexts if holds_rows(contexts) else as_contexts(contexts)


def _fingerprint(contexts: Contexts, outcomes: Tensor, arms: Sequence[str]) -> bytes:
    digest = hashlib.sha256(json.dumps([arms, contexts.texts]).encode())
    for values in (outcomes, contexts.numbers):
        if values is not None:
            digest.update(values.detach().float().cpu().contiguous().numpy().data)
    for image in contexts.images or ():
        if isinstance(
            image, Path
        ):  # its size and its start, so that a large folder is not read whole
            with image.open("rb") as file:
                digest.update(b"%d/" % image.stat().st_size + file.read(2**16))
        else:
            digest.update(image.tobytes())
    return digest.digest()


class Labelled(Rows):
    """Plays labelled contexts: each class is an arm, and the right one pays 1.

    `labels`, `[rows]`, counts the classes `arms` from 0. Regret counts mistakes.

    `Rows` explains the other arguments, and `options` are its own.
    """

    labels: Tensor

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
        **options: Any,
    ) -> None:
        contexts, labels = _as_batch(contexts), torch.as_tensor(labels, device="cpu")
        names = _class_names(labels, arms, len(contexts))
        options |= {"features": features, "describe_arms": describe_arms, "exclusive": exclusive}
        options |= {"runs": runs, "seed": seed, "horizon": horizon, "dtype": dtype}
        super().__init__(contexts, labels, names, "binary", **options)
        self.register_fixed(labels=labels.long())

    def pay(self, arm: Tensor) -> Outcome:
        reward = (arm == self.labels[self.order[:, self.round]]).to(self.columns.dtype)
        self.round += 1
        return Outcome(reward, 1 - reward)

    def facts(self) -> dict[str, float]:
        facts = super().facts()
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


def _class_names(labels: Tensor, arms: Sequence[str] | None, rows: int) -> tuple[str, ...]:
    if labels.shape != (rows,) or labels.is_floating_point() or labels.min() < 0:
        raise ValueError(f"labels must be {rows:,} whole numbers from 0, one for each context")
    count = int(labels.max()) + 1
    require_within(MAX_ARMS, max(count, len(arms or ())), "the data", "classes")
    names = tuple(map(str, range(count) if arms is None else arms))
    if len(names) < max(count, 2):
        raise ValueError(f"the data needs {max(count, 2)} classes or more, and has {len(names)}")
    return names


class KnownRewards(Rows):
    """Plays contexts for which the reward of every arm is known.

    `rewards` is `[rows, arms]`. Regret is against each row's best arm.

    The rewards count as clicks if all of them are 0 or 1, and otherwise as real numbers.
    `contexts` may be None. `slate` arms are played for each row, against as many best ones.
    `costs` are by arm or in the arms' order, and `budget` is the highest mean cost of a decision.
    `Rows` explains the other arguments, and `options` are its own.
    """

    precise = ("rewards",)
    rewards: Tensor

    def __init__(
        self,
        contexts: Any,
        rewards: Tensor,
        arms: Sequence[str] | None = None,
        *,
        slate: int = 1,
        costs: Sequence[float] | Mapping[str, float] | None = None,
        budget: float | None = None,
        features: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        rewards = torch.as_tensor(rewards, dtype=torch.float64, device="cpu")
        names = _arm_names(rewards, arms)
        rules = SlateRules.of(len(names), slate, _in_order(costs, names), budget)
        if contexts is None:  # an intercept is all that there is to learn
            contexts = torch.zeros(len(rewards), 1, device="cpu")
            features = linear_maps() if features in (None, {AUTO: AUTO}) else features
        if len(contexts := _as_batch(contexts)) != len(rewards):
            raise ValueError(f"there are {len(contexts):,} contexts and {len(rewards):,} rewards")
        clicks = ((rewards == 0) | (rewards == 1)).all()
        options |= {"reward": "binary" if clicks else "real", "features": features}
        super().__init__(contexts, rewards, names, **options)
        self.rules = rules
        self.register_fixed(rewards=rewards)

    def pay(self, arm: Tensor) -> Outcome:
        rewards = self.rewards[self.order[:, self.round]]
        won = rewards.gather(1, arm.view(len(arm), -1))
        self.round += 1
        return Outcome(won.to(self.columns).view(arm.shape), self._best(rewards) - won.sum(-1))

    def facts(self) -> dict[str, float]:
        """The best fixed arms are picked in hindsight, in each run for the rows that it shows."""
        if self.rules.budget is not None:  # which they might break
            return super().facts() | {"budget": self.rules.budget}
        shown = (self.rewards[rows] for rows in self.order)
        regrets = [float(self._best(each).sum() - self._best(each.sum(0))) for each in shown]
        return super().facts() | {"best_fixed_arm_regret": sum(regrets) / len(regrets)}

    def _best(self, rewards: Tensor) -> Tensor:
        return rewards.topk(self.rules.slate).values.sum(-1)


def _in_order(costs: Any, names: Sequence[str]) -> Any:
    if not isinstance(costs, Mapping):
        return costs
    by_name = {str(name): cost for name, cost in costs.items()}
    if odd := by_name.keys() ^ set(names):
        raise ValueError(f"`costs` must name just the arms, and {min(odd)!r} is not in both")
    return [by_name[name] for name in names]


def _arm_names(rewards: Tensor, arms: Sequence[str] | None) -> tuple[str, ...]:
    if rewards.ndim != 2 or len(rewards) == 0 or rewards.shape[1] < 2:
        raise ValueError(
            f"rewards must be [rows, arms], with two arms or more, not {list(rewards.shape)}"
        )
    count = rewards.shape[1]
    require_within(MAX_ARMS, count, "the data", "arms")
    if not (rewards.abs() <= LARGEST_REWARD).all():
        raise ValueError(f"every reward must be a finite number within ±{LARGEST_REWARD:g}")
    names = tuple(map(str, range(count) if arms is None else arms))
    if len(set(names)) != count or len(names) != count:
        raise ValueError(f"`arms` must give each of the {count} columns of rewards its own name")
    return names
