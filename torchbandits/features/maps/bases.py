"""Maps with no statistics: random ones, drawn when the first input comes, and polynomials."""

import hashlib
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from torchbandits.checks import require_count, require_positive
from torchbandits.features.maps.steps import OnArrays, Step, require_inputs
from torchbandits.limits import MAX_COLUMNS, MAX_MAPS
from torchbandits.problem import Layout
from torchbandits.randomness import seeded_generator


class RandomLayer(Step):
    """Holds Gaussian weights `[inputs, width]`, which the seed and the settings determine."""

    weight: Tensor

    def __init__(self, width: int, seed: int, stream: str) -> None:
        super().__init__()
        require_count("width", width)
        require_count("seed", seed, least=-(2**63))
        self.width, self.seed, self.stream = width, seed, stream
        self.register_buffer("weight", torch.empty(0, width, device="cpu"))

    def draw(self, part: str, *shape: int) -> Tensor:
        generator = seeded_generator(self.seed, f"{self.stream}/{part}")
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)

    def weight_for(self, x: Tensor) -> Tensor:
        weight = self.weight
        if weight.shape[0] == 0:
            weight = self.weight = self.draw("weight", x.shape[-1], self.width).to(x)
        require_inputs(x, weight.shape[0])
        return weight


class RandomFourier(RandomLayer):
    """φ(x)·φ(x′) ≈ exp(−scale²·‖x − x′‖²/2): the larger the scale, the finer the detail."""

    phase: Tensor

    def __init__(self, width: int = 256, scale: float = 1.0, seed: int = 0) -> None:
        require_positive("scale", scale)
        super().__init__(width, seed, f"fourier/{scale:g}")
        self.scale = scale
        self.register_buffer("phase", torch.atan2(*self.draw("phase", 2, width)))  # uniform

    def forward(self, x: Tensor) -> Tensor:
        angles = torch.addmm(self.phase, x, self.weight_for(x), alpha=self.scale)
        return angles.cos_().mul_(math.sqrt(2 / self.width))


class RandomReLU(RandomLayer):
    """An untrained network of `depth` layers, scaled so that lengths stay about the same."""

    hidden: Tensor
    bias: Tensor

    def __init__(self, width: int = 256, depth: int = 1, seed: int = 0) -> None:
        require_count("depth", depth)
        super().__init__(width, seed, f"relu/{depth}")
        self.register_buffer("hidden", self.draw("hidden", depth - 1, width, width))
        self.register_buffer("bias", self.draw("bias", depth, width))

    def forward(self, x: Tensor) -> Tensor:
        gain, size = math.sqrt(2 / self.width), self.constants.relu_bias
        for weight, bias in zip((self.weight_for(x), *self.hidden), self.bias, strict=True):
            x = torch.addmm(bias, x, weight, beta=gain * size, alpha=gain).relu_()
        return x


class Project(RandomLayer):
    """A Gaussian projection down to `width`. Inputs that are no wider pass unchanged."""

    def __init__(self, width: int = 256, seed: int = 0) -> None:
        super().__init__(width, seed, "project")

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] <= self.width:
            return x
        return (x @ self.weight_for(x)).div_(math.sqrt(self.width))

    def on_arrays(self, like: Tensor) -> OnArrays:
        if not len(self.weight):  # the inputs that it has had were no wider
            return np.asarray
        return lambda x: self.forward(torch.from_numpy(x)).numpy()


class Noise(Step):
    """A hash of the context, as numbers on [−1, 1): a control that no selector should trust.

    Equal contexts get equal features, and contexts that differ at all get independent ones.
    """

    reads = None  # type: ignore[assignment]  # any kind of context

    def __init__(self, width: int = 256, seed: int = 0, stream: str = "noise") -> None:
        super().__init__()
        require_count("width", width)
        self.width, self.salt = width, f"{stream}/{seed}/".encode()

    def forward(self, contexts: Tensor | list) -> Tensor:
        items = contexts.float().cpu().numpy() if isinstance(contexts, Tensor) else contexts
        hashed = bytearray().join(
            hashlib.shake_128(self.salt + _as_bytes(item)).digest(2 * self.width) for item in items
        )
        noise = torch.frombuffer(hashed, dtype=torch.int16).view(-1, self.width) / 2**15
        return noise.to(contexts) if isinstance(contexts, Tensor) else noise


def _as_bytes(item: object) -> bytes:
    return item.tobytes() if hasattr(item, "tobytes") else str(item).encode(errors="replace")


class LegendreMap(nn.Module):
    """The polynomials of the given degrees at each input: `[batch, d]` -> `[batch, d·degrees]`."""

    def __init__(self, degrees: Sequence[int]) -> None:
        super().__init__()
        for degree in degrees:
            require_count("each degree", degree, least=0)
        self.degrees = tuple(degrees)

    def forward(self, x: Tensor) -> Tensor:
        values = torch.special.legendre_polynomial_p(x.unsqueeze(-1), x.new_tensor(self.degrees))
        return values.flatten(1)


def legendre_subsets(degree: int, terms: int) -> Layout:
    """Every set of `terms` polynomials, over the shared columns of degrees 0 to `degree`."""
    require_count("degree", degree, least=0, most=MAX_COLUMNS - 1)
    require_count("terms", terms, most=degree + 1)
    if math.comb(degree + 1, terms) > MAX_MAPS:
        raise ValueError(f"degree={degree} and terms={terms} give more than {MAX_MAPS:,} maps")
    subsets = list(itertools.combinations(range(degree + 1), terms))
    names = tuple("P" + "+P".join(map(str, subset)) for subset in subsets)
    return Layout(names, torch.tensor(subsets, device="cpu"), degree + 1)
