"""Maps whose features are compared by distance, and the ranks that suit a forest-like kernel."""

import torch
from torch import Tensor, nn

from torchbandits import kernels
from torchbandits.checks import require_choice
from torchbandits.features.maps.compose import Chain
from torchbandits.features.maps.steps import Fitted, OnArrays, require_inputs

KERNELS = ("smooth", "forest", "embedding")
KNOTS = 256  # values of each column that stand for its distribution
SPARE = 31  # prime, so that the free slots of different columns seldom fall together
FEWEST_TO_FOLD = 8  # rows


class KernelMap(Chain):
    """A chain on whose features `stacking` puts kernel agents. To others it is a plain map.

    "smooth" has linear and Gaussian kernels, and "forest" has exp(−‖x − x′‖₁). Both learn how much
    each feature matters, and their features keep their length. "embedding" has a Gaussian kernel
    for vectors of unit length.
    """

    def __init__(self, *parts: nn.Module, kernel: str = "smooth") -> None:
        require_choice("kernel", kernel, KERNELS)
        super().__init__(*parts)
        self.kernel = kernel


def kernel_of(module: nn.Module) -> str | None:
    """The kernel of a map that is a `KernelMap`, or a chain that starts with one."""
    while isinstance(module, Chain) and not isinstance(module, KernelMap):
        module = module.parts[0]
    return module.kernel if isinstance(module, KernelMap) else None


def keeps_length(module: nn.Module) -> bool:
    return kernel_of(module) in ("smooth", "forest") or hasattr(type(module), "keeps_length")


class Ranks(Fitted):
    """Each input's rank among those seen, centred, so that neither units nor outliers matter.

    Ties share their middle rank. Inputs without ties have a mean square length of 1.
    """

    knots: Tensor  # sorted values, `[inputs, count]`

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("knots", torch.zeros(1, 1, device="cpu"))

    def gather(self, x: Tensor) -> None:
        filled = x.where(~x.isnan(), x.nanmedian(0).values.nan_to_num(0))
        count = min(len(x), KNOTS)
        picked = (2 * torch.arange(count, device=x.device) + 1) * len(x) // (2 * count)
        self.knots = filled.sort(0).values[picked].T.contiguous()

    def forward(self, x: Tensor) -> Tensor:
        if not self.seen:
            return x
        knots, columns = self.knots, x.T.contiguous()
        inputs, count = knots.shape
        require_inputs(x, inputs)
        ranks = torch.searchsorted(knots, columns) + torch.searchsorted(knots, columns, right=True)
        # Adding 0·x lets NaN and infinity through, to be refused.
        return (x * 0).add_(ranks.T.sub_(count), alpha=self._unit)

    def on_arrays(self, like: Tensor) -> OnArrays | None:
        if not self.seen:
            return None
        ranks, knots, unit = kernels.features.ranks, self.knots.to(like).numpy(), self._unit
        return lambda x: ranks(require_inputs(x, len(knots)), knots, unit)

    @property
    def _unit(self) -> float:
        inputs, count = self.knots.shape
        return (3 / inputs) ** 0.5 / count


class FoldUnused(Fitted):
    """Adds the inputs that were zero in all the first rows into a few spare ones, after the others.

    A stream's rows have many slots for categories yet to come. Projecting those away would mix
    the columns, whose relevance a kernel then could not learn.
    """

    counters = ("seen", "width")
    places: Tensor  # of each input among the outputs

    def __init__(self) -> None:
        super().__init__()
        self.width = 0  # of the outputs, or 0 where nothing is folded
        self.register_buffer("places", torch.zeros(0, dtype=torch.long, device="cpu"))

    def gather(self, x: Tensor) -> None:
        if self.seen or len(x) < FEWEST_TO_FOLD:  # the width may not change under a policy
            return
        used = (x != 0).any(0)
        count = int(used.sum())
        self.width = count + SPARE if len(used) > count + SPARE else 0
        self.places = (used.cumsum(0) - 1).where(used, count + (~used).cumsum(0) % SPARE)

    def forward(self, x: Tensor) -> Tensor:
        if not self.width:
            return x
        require_inputs(x, len(self.places))
        return x.new_zeros(len(x), self.width).index_add_(1, self.places, x)

    def on_arrays(self, like: Tensor) -> OnArrays:
        return lambda x: self.forward(torch.from_numpy(x)).numpy() if self.width else x
