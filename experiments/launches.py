"""What a round would ask of a GPU, counted on CPU tensors that say they are elsewhere."""

from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchbandits.evaluation import Simulation

WAITS = {"_local_scalar_dense", "_linalg_check_errors", "_linalg_eigh", "equal", "nonzero"}
NO_LAUNCH = {"_unsafe_view", "empty", "empty_like", "lift_fresh", "new_empty"}


class Launches(NamedTuple):
    """Of one round, on average."""

    operators: float
    in_float64: float
    waits: float


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operators = self.in_float64 = self.waits = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None):
        # Under inference mode, torch has not yet broken these up into what is launched.
        with self:
            parts = function.decompose(*args, **kwargs or {})
        if parts is not NotImplemented:
            return parts
        name = function.overloadpacket.__name__
        if name in WAITS:
            self.waits += 1
        elif not (function.is_view or name in NO_LAUNCH):
            self.operators += 1
            self.in_float64 += any(getattr(arg, "dtype", None) == torch.float64 for arg in args)
        return function(*args, **kwargs or {})


def count(simulation: Simulation, warm: int = 40, rounds: int = 32) -> Launches:
    """Random numbers are drawn on the host, and each draw stands for its copy to the device."""
    counter, tolist = _Counter(), torch.Tensor.tolist

    def waited(tensor: torch.Tensor) -> Any:
        counter.waits += 1
        return tolist(tensor)

    with patch.multiple(torch.Tensor, is_cpu=False, tolist=waited), torch.no_grad():
        simulation.play(warm)
        counter.waits = 0
        with counter:
            for _ in range(rounds):
                simulation.round()
    return Launches(*(n / rounds for n in (counter.operators, counter.in_float64, counter.waits)))
