"""The arms that a policy sees in place of a catalogue's items."""

from dataclasses import dataclass
from typing import Any

from torchbandits.bandit.inputs.arms import Arms
from torchbandits.bandit.inputs.contexts import Context, ContextCodec
from torchbandits.bandit.settings import Settings
from torchbandits.features.maps.families import Family, kernel_maps
from torchbandits.features.maps.matching import ItemSample, Widths, matching_maps

PLAYED = 0  # the place as which every item is taught
WIDEST_FOR_KERNELS = 48  # numbers in a pair; a few hundred rows cannot cover many more


@dataclass(frozen=True, eq=False)
class Places(Arms):
    """The places of a shortlist. Each of the policy's contexts is a context joined to an item.

    `widths` is None until both sides are known.
    """

    widths: Widths | None = None
    sample: ItemSample = lambda: None

    @classmethod
    def for_shortlist(cls, size: int, **known: Any) -> "Places":
        return cls(tuple(range(size)), features={}, **known)

    def __post_init__(self) -> None:
        pass

    @property
    def action_columns(self) -> int | None:
        return None if self.widths is None else sum(self.widths.item)

    def inputs(self, context: Context) -> list[Context]:
        return [context]

    def one_input(self, context: Context, turn: int) -> Context:
        return context

    def default_maps(self, settings: Settings) -> dict[str, Family] | None:
        assert self.widths is not None
        maps = {"pairs": matching_maps(self.widths, self.sample, settings.seed)}
        is_narrow = sum(self.widths.context + self.widths.item) <= WIDEST_FOR_KERNELS
        if is_narrow and settings.policy == "stacking":
            maps["kernel"] = kernel_maps(settings.seed)
        return maps

    def record(self, codec: ContextCodec) -> list[Any]:
        return []
