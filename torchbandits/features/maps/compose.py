"""Maps made of maps, and the evaluation that runs a module once however many maps share it."""

import inspect
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import chain
from pathlib import PurePath
from typing import Any, Literal

import torch
from torch import Tensor, nn

from torchbandits.checks import require_choice
from torchbandits.features.contexts import Contexts
from torchbandits.features.maps.steps import Fitted, Following, Numbers, Step
from torchbandits.features.pictures import Pixels, upright_rgb
from torchbandits.features.rows import Split

KERNELS = ("smooth", "forest", "embedding")
BATCH = 256  # contexts that a module is given at a time
IMAGE_BATCH = 16
THUMBNAILS = Pixels(12)  # the numbers of an image; small enough for a linear map to take whole

Learn = Literal["fit", "adapt"]  # the method of `Fitted` by which steps take their statistics


class Composite(nn.Module):
    def __init__(self, *parts: nn.Module) -> None:
        super().__init__()
        if not parts or not all(isinstance(part, nn.Module) for part in parts):
            raise ValueError(f"{type(self).__name__} takes one or more torch modules")
        self.parts = nn.ModuleList(parts)

    def forward(self, contexts: Any) -> Tensor:
        return Evaluation().run(self, contexts)


class Chain(Composite):
    """Each module feeds the next."""


class Concatenate(Composite):
    """All modules read the same input, and their features stand side by side."""

    def join(self, features: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(features), -1)


class BothForms(Concatenate):
    """A network's features of a standardised row, beside those of the row as it was given.

    Nothing says which form it was trained on, so the agents find that out. Where the contexts are
    not rows with numbers, there is only the first part.
    """

    def join(self, features: Sequence[Tensor]) -> Tensor:
        standardised, raw = features  # raw numbers may be too large for a network
        return torch.cat([standardised, raw.nan_to_num(0, 0, 0)], -1).mul_(0.5**0.5)


class RawRow(Numbers):
    """A row's vector, with its numbers as they were given."""

    reads = "raw"  # type: ignore[assignment]


class IfNumbers(Chain):
    """A candidate that a bank leaves out when its contexts have no numbers."""


class Outer(Concatenate):
    """All modules read the same input, and each feature of one multiplies each of the others."""

    def join(self, features: Sequence[Tensor]) -> Tensor:
        return reduce(lambda a, b: (a.unsqueeze(2) * b.unsqueeze(1)).flatten(1), features)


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


def first_of(module: nn.Module, kind: type) -> Any:
    """The `kind` of chain that a map is or starts with, if any."""
    while isinstance(module, Chain | BothForms) and not isinstance(module, kind):
        module = module.parts[0]
    return module if isinstance(module, kind) else None


def kernel_of(module: nn.Module) -> str | None:
    return getattr(first_of(module, KernelMap), "kernel", None)


def keeps_length(module: nn.Module) -> bool:
    return kernel_of(module) in ("smooth", "forest") or hasattr(type(module), "keeps_length")


class ContextPart(nn.Module):
    """The context of each pair. It starts a chain that is to read the context alone."""

    def forward(self, context: Tensor, action: Tensor) -> Tensor:
        return context


class ActionPart(nn.Module):
    """The action of each pair."""

    def forward(self, context: Tensor, action: Tensor) -> Tensor:
        return action


def takes_pairs(module: nn.Module) -> bool:
    """Whether `forward` needs two arguments: the contexts and the actions."""
    kind: Any = type(module)
    return _needs_two(kind)


@cache
def _needs_two(kind: Any) -> bool:
    try:
        parameters = inspect.signature(kind.forward).parameters.values()
    except (AttributeError, TypeError, ValueError):  # a compiled module may show no signature
        return False
    needed = [p for p in parameters if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    return len(needed) == 3  # with `self`


class Evaluation:
    """One evaluation of any number of maps on one batch.

    With `learn`, fitted steps first take their statistics from what reaches them. The library's
    steps compute in the dtype and on the device of `like`; other modules, in their own. With
    `split`, the contexts are joined to actions, and a module of two arguments gets them apart.
    """

    def __init__(
        self, like: Tensor | None = None, learn: Learn | None = None, split: Split | None = None
    ) -> None:
        self.like, self.learn, self.split = like, learn, split
        self.done: dict[tuple[int, int], tuple[Any, Any]] = {}
        self.learned_from: dict[Fitted, Tensor] = {}

    def run(self, module: nn.Module, x: Any) -> Any:
        key = id(module), id(x)
        if key not in self.done:
            self.done[key] = self._evaluate(module, x), x  # holding x keeps its id its own
        return self.done[key][0]

    def watched(self, module: nn.Module, x: Any, follow: bool) -> Iterator[tuple[Fitted, Tensor]]:
        """Each step that a review may change, with what reaches it, in the order of evaluation.

        Without `follow`, modules are run only for the sake of steps with quiet inputs.
        """
        if isinstance(module, Fitted):
            has_numbers = not isinstance(x, Contexts) or x.numbers is not None
            if module.has_quiet or (isinstance(module, Following) and has_numbers):
                yield module, self._suited(x, module)
        elif isinstance(module, Concatenate):
            for part in _in_use(module, x):
                yield from self.watched(part, x, follow)
        for position, link in enumerate(links := links_of(module)):
            steps = [part for part in link.modules() if isinstance(part, Fitted)]
            if steps and (follow or not position or any(step.has_quiet for step in steps)):
                reaching = reduce(lambda y, earlier: self.run(earlier, y), links[:position], x)
                yield from self.watched(link, reaching, follow)

    def _evaluate(self, module: nn.Module, x: Any) -> Any:
        if isinstance(module, Concatenate):
            features = [self._rows(self.run(part, x)) for part in _in_use(module, x)]
            return module.join(features) if len(features) > 1 else features[0]
        if links := links_of(module):
            for link in links:
                x = self.run(link, x)
            return x
        if takes_pairs(module):
            return self._on_pairs(module, x)
        x = self._suited(x, module)
        if self.learn and isinstance(module, Fitted):
            if (first := self.learned_from.setdefault(module, x)) is not x and not first.equal(x):
                name = type(module).__name__
                raise ValueError(f"one {name} follows different modules: give each its own")
            getattr(module, self.learn)(x)
        return _in_batches(module, x)

    def _on_pairs(self, module: nn.Module, x: Any) -> Any:
        name = type(module).__name__
        if self.split is None:
            raise ValueError(
                f"{name} takes a context and an action, and there are no actions here: "
                "they come from the arms' features, such as a Bandit's arm_features"
            )
        if not isinstance(x, Contexts):
            raise ValueError(f"{name} takes a context and an action, so it must start its chain")
        sides = (side.split(BATCH) for side in self.split(x.read("numbers")))
        batches = ([cast_for(side, module) for side in pair] for pair in zip(*sides, strict=True))
        return _joined([_checked(module(*pair), len(pair[0]), module) for pair in batches])

    def _suited(self, x: Any, module: nn.Module) -> Any:
        if isinstance(x, Contexts):
            kind = getattr(module, "reads", None)
            needs_pixels = kind == "numbers" and x.kind == "images"
            x = self.run(THUMBNAILS, x) if needs_pixels else x.read(kind)
        if isinstance(x, Tensor):
            return self._rows(x) if isinstance(module, Step) else cast_for(x, module)
        return x

    def _rows(self, x: Tensor) -> Tensor:
        x = x if x.ndim == 2 else x.reshape(len(x), -1)
        if self.like is None:
            return x if x.is_floating_point() else x.float()
        return x.to(self.like)


def links_of(module: nn.Module) -> Sequence[nn.Module]:
    """The modules of a chain. An `nn.Sequential` that holds maps of this library is one too."""
    if isinstance(module, Chain):
        return list(module.parts)
    if type(module) is nn.Sequential and any(
        hasattr(part, "reads") or isinstance(part, Composite) or takes_pairs(part)
        for part in module
    ):
        return list(module)
    return ()


def _in_use(module: Concatenate, x: Any) -> list[nn.Module]:
    has_one_form = isinstance(module, BothForms) and getattr(x, "raw", None) is None
    return list(module.parts)[: 1 if has_one_form else None]


def first_link(module: nn.Module) -> nn.Module:
    while links := links_of(module):
        module = links[0]
    return module


def cast_for(x: Tensor, module: nn.Module) -> Tensor:
    """A copy of `x`, which the module may overwrite, cast as the module's weights are."""
    weight = first_weight(module)
    if weight is None:
        return x.clone()
    dtype = weight.dtype if x.is_floating_point() and weight.is_floating_point() else x.dtype
    return x.to(weight.device, dtype, copy=True)


def first_weight(module: nn.Module) -> Tensor | None:
    """A parameter, or else a buffer."""
    return next(chain(module.parameters(), module.buffers()), None)


def _in_batches(module: nn.Module, x: Any) -> Any:
    if isinstance(x, dict) or getattr(module, "batches_itself", False):
        return module(x)
    files = isinstance(x, list) and isinstance(x[0], PurePath)
    size = IMAGE_BATCH if files else BATCH
    outputs = []
    for start in range(0, len(x), size):
        batch = x[start : start + size]
        if files and not getattr(module, "opens_files", False):
            batch = [upright_rgb(file) for file in batch]
        outputs.append(_checked(module(batch), len(batch), module))
    return _joined(outputs)


def _joined(outputs: list[Any]) -> Any:
    if len(outputs) == 1:
        return outputs[0]
    if isinstance(outputs[0], Tensor):
        return torch.cat(outputs)
    if isinstance(outputs[0], dict):
        return {key: _joined([output[key] for output in outputs]) for key in outputs[0]}
    return [item for output in outputs for item in output]


def _checked(output: Any, count: int, module: nn.Module) -> Any:
    """A link of a chain may hand on a dict, or a list of cleaned texts, as well as a tensor."""
    if isinstance(output, Tensor) and output.shape[:1] == (count,):
        return output
    if isinstance(output, dict) or (isinstance(output, list) and len(output) == count):
        return output
    raise ValueError(wrong_shape(output, count, type(module).__name__))


def wrong_shape(output: Any, count: int, subject: str) -> str:
    got = f"shape {list(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
    return f"{subject} returned {got} for {count} contexts, not a tensor of shape [{count}, width]"
