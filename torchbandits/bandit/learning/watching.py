"""Noticing that a user has changed the weights of a module that a bandit is using."""

import warnings
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from torchbandits.bandit.inputs.candidates import Candidates
from torchbandits.features.encoders import Pretrained
from torchbandits.features.maps.learned import INPUTS
from torchbandits.features.maps.steps import Step

CHECK_EVERY = 64  # rewards
SAMPLE = 1_024  # numbers of each tensor that are compared, at most


class Watch:
    """Remembers a sample of each map's weights, from when the map was first used."""

    def __init__(self) -> None:
        self.known: dict[str, tuple[nn.Module, list[bytes]]] = {}
        self.unchecked = 0

    def follow(self, candidates: Candidates) -> None:
        recipes = candidates.learned.items()
        starts = {name: r.network for name, r in recipes if isinstance(r.network, nn.Module)}
        known, self.known = self.known, {}
        for name, module in (candidates.own | starts).items():
            is_known = name in known and known[name][0] is module
            self.known[name] = known[name] if is_known else (module, _sample(module))

    def count(self, rewards: int) -> None:
        self.unchecked += rewards
        if self.unchecked >= CHECK_EVERY:
            self.check()

    def check(self) -> None:
        self.unchecked = 0
        for name, (module, before) in self.known.items():
            if (now := _sample(module)) != before:
                self.known[name] = module, now
                name = name.removesuffix(INPUTS)
                warnings.warn(
                    f"the module of the map {name!r} was changed in place, and what the bandit has "
                    "learned is for its old weights. To swap in new ones, pass a copy to add_map "
                    f"under a new name, then call remove_map({name!r})",
                    stacklevel=2,
                )


def _sample(module: nn.Module) -> list[bytes]:
    flat = [weight.detach().reshape(-1) for weight in _weights(module)]
    return [w[:: len(w) // SAMPLE + 1].double().cpu().numpy().tobytes() for w in flat]


def _weights(module: nn.Module) -> Iterator[Tensor]:
    """The library's steps are left out, since the bandit has its own copies of them."""
    for part in module.modules():
        if isinstance(part, Pretrained) and "network" in vars(part):
            yield from part.network.parameters()
        elif not isinstance(part, Step):
            own = [*part.parameters(recurse=False), *part.buffers(recurse=False)]
            yield from (
                w for w in own if not is_lazy(w) and w.is_floating_point() and not w.is_sparse
            )
