"""Maps whose features are compared by distance, and the ranks that suit a forest-like kernel."""

import torch
from torch import Tensor, nn

from torchbandits import kernels
from torchbandits.checks import require_choice
from torchbandits.features.maps.compose import Chain
from torchbandits.features.maps.steps import Fitted, OnArrays, require_inputs

KERNELS = ("smooth", "forest", "embedding")
KNOTS = 256  # values of each column that stand for its distribution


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
