"""A simulated shop: slates of items that come and go, in slots that are seen less and less."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchbandits.checks import require_between, require_count
from torchbandits.devices import require_memory
from torchbandits.environments.base import Environment, Outcome, SlateRules, drawn_reward
from torchbandits.features import linear_maps
from torchbandits.features.maps.families import AUTO, AUTO_KERNELS, DefaultMaps, pair_maps
from torchbandits.features.maps.matching import POSITIONS, position_values
from torchbandits.features.pipeline import FIT_ROWS, Pipeline, Preparation, Switches
from torchbandits.limits import MAX_ARMS, MAX_COLUMNS
from torchbandits.problem import Offer, Problem
from torchbandits.randomness import Randomness
from torchbandits.recipe import Recipe

DEFAULT_HORIZON = 1_000


@dataclass(frozen=True)
class PairSizes:
    side: int = DefaultMaps.pair_side
    joined: int = DefaultMaps.pair_joined


class Catalogue(Environment):
    """Simulates clicks on slates of items that come and go.

    Users and items are Gaussian vectors of `dim` numbers, and each round has a new user.

    An item that is seen is clicked with chance sigmoid(`base` + `strength`·uᵀWv), where uᵀWv has
    deviation about 1. Slot k, from 1, is seen with chance k^−`decay`. After each round, each item
    gives way to a new one with chance `turnover`. Regret is the expected clicks of the best
    slate less those of the one shown. Every map gains columns for the slot of a reward.
    """

    index: Tensor
    taste: Tensor  # W, `[runs, dim, dim]`
    vectors: Tensor  # `[runs, items, dim]`
    user: Tensor  # `[runs, 1, dim]`
    seen: Tensor  # `[slate]`

    def __init__(
        self,
        items: int = 200,
        dim: int = 4,
        slate: int = 5,
        base: float = -3.0,
        strength: float = 1.0,
        decay: float = 0.5,
        turnover: float = 0.002,
        *,
        features: Mapping[str, Any] | None = None,
        runs: int = 1,
        seed: int = 0,
        horizon: int | None = None,
        dtype: torch.dtype = torch.float32,
        preparation: Switches = None,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        require_count("runs", runs)
        require_count("items", items, most=MAX_ARMS)
        require_count("dim", dim, most=MAX_COLUMNS)
        require_between("base", base, -30, 30)
        require_between("strength", strength, 0)
        require_between("decay", decay, 0)
        require_between("turnover", turnover, 0, 1)
        self.rules = SlateRules.of(items, slate)
        self.base, self.turnover, self.random = base, turnover, Randomness(seed, "catalogue")
        like = torch.empty(0, dtype=dtype, device="cpu")
        steps = Preparation.of(preparation, unit_length=False)
        recipe = recipe or Recipe()
        pipeline = Pipeline(
            _with_defaults(features, seed, recipe), steps, dtype=dtype, actions=dim, recipe=recipe
        )
        pipeline.fit(self.random.normal((FIT_ROWS, 2 * dim), like), seed)
        self.bank, self.own = pipeline.bank, int(pipeline.bank.widths.sum())
        layout = pipeline.layout()[0].with_shared(POSITIONS)
        needed = 3 * runs * items * layout.columns * dtype.itemsize
        require_memory(f"{runs:,} runs of {items:,} items", needed)
        self.problem = Problem(
            runs,
            items,
            layout,
            reward="binary",
            horizon=horizon or DEFAULT_HORIZON,
            seed=seed,
            dtype=dtype,
            recipe=recipe,
        )
        seen = torch.arange(1, slate + 1, dtype=dtype, device="cpu") ** -decay
        self.register_fixed(seen=seen, index=layout.index)
        self.register_buffer("taste", strength / dim * self.random.normal((runs, dim, dim), like))
        self.register_buffer("vectors", self.random.normal((runs, items, dim), like))
        self.register_buffer("user", self.random.normal((runs, 1, dim), like))

    def offer(self) -> Offer:
        pairs = torch.cat([self.user.expand_as(self.vectors), self.vectors], -1)
        columns = self.bank(pairs.flatten(0, 1)).unflatten(0, pairs.shape[:2])
        first = columns.new_zeros(*pairs.shape[:2], POSITIONS)
        parts = [columns[..., : self.own], first, columns[..., self.own :]]
        return Offer(torch.cat(parts, -1), self.index)

    def in_slot(self, offer: Offer, slot: int) -> Offer:
        columns = offer.columns.clone()
        columns[..., self.own : self.own + POSITIONS] = columns.new_tensor(position_values(slot))
        return Offer(columns, offer.index, offer.available)

    def pay(self, arm: Tensor) -> Outcome:
        chances = (self.base + (self.user @ self.taste * self.vectors).sum(-1)).sigmoid()
        shown = self.seen * chances.gather(1, arm.view(len(arm), -1))
        best = self.seen * chances.topk(len(self.seen)).values
        clicks = drawn_reward(shown, None, self.random)
        self.user = self.random.normal(self.user.shape, shown)
        leaving = self.random.uniform((*chances.shape, 1), shown) < self.turnover
        self.vectors = self.random.normal(self.vectors.shape, shown).where(leaving, self.vectors)
        return Outcome(clicks.view(arm.shape), (best - shown).sum(-1))


def _with_defaults(features: Mapping[str, Any] | None, seed: int, recipe: Recipe) -> dict[str, Any]:
    """No kernels or wide random maps, since every item is scored for every slot."""
    features = {AUTO: AUTO} if features is None else features
    own = {name: entry for name, entry in features.items() if entry not in (AUTO, AUTO_KERNELS)}
    if len(own) == len(features):
        return own
    sizes = recipe.resolve("catalogue_maps", PairSizes())
    return {"pairs": pair_maps(sizes.side, sizes.joined, seed)} | linear_maps() | own
