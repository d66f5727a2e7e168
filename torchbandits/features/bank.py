"""Many feature maps, evaluated together."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from torchbandits.features.inputs.actions import Split
from torchbandits.features.inputs.batches import (
    as_contexts,
    first_bad_row,
    holds_rows,
    require_sound,
)
from torchbandits.features.inputs.contexts import Contexts, WrongKindError
from torchbandits.features.inputs.rows import RowEncoder
from torchbandits.features.maps.compose import Chain, Composite, Evaluation, IfNumbers, wrong_shape
from torchbandits.features.maps.distances import keeps_length, kernel_of
from torchbandits.features.maps.steps import WARM_UP, Step, unit_length
from torchbandits.limits import MAX_MAPS, require_within
from torchbandits.problem import Layout
from torchbandits.state import Stateful


class FeatureBank(Stateful):
    """Candidate maps φ_1 … φ_M: a batch of contexts -> `[batch, layout.columns]`.

    `maps` gives names to modules, or to families, which are mappings or lists of modules. A
    batch is a tensor or an array, a DataFrame, or a list of texts, images, dicts or vectors.
    `text` names the text column of rows. Maps run in eval mode, without gradients, and are left
    in the mode that they were in.
    """

    counters = ("seen",)
    widths: Tensor  # of each map; 0 for one left out, and empty before the first batch
    like: Tensor
    split: Split | None = None  # where the contexts are joined to actions

    def __init__(
        self,
        maps: Mapping[str, Any],
        unit_length: bool = True,
        text: str | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        named = flatten(maps)
        self.names, self.maps = tuple(named), nn.ModuleList(named.values())
        self.unit_length, self.rows, self.seen = unit_length, RowEncoder(text), 0
        self.register_buffer("widths", torch.empty(0, dtype=torch.long, device="cpu"))
        self.register_buffer("like", torch.empty(0, dtype=dtype, device="cpu"), persistent=False)
        for step in self._steps():
            step.to(dtype)
        self._parts = [
            part for part in self.maps.modules() if not isinstance(part, Step | Composite)
        ]

    @property
    def layout(self) -> Layout:
        """Known once the bank has been fitted, called or loaded."""
        if not len(self.widths):
            raise ValueError("the widths of the maps are not known before the first context")
        kept = {
            n: width for n, width in zip(self.names, self.widths.tolist(), strict=True) if width
        }
        named = zip(self.names, map(kernel_of, self.maps), strict=True)
        kernels = {name: kernel for name, kernel in named if kernel}
        return replace(Layout.side_by_side(list(kept), list(kept.values())), kernels=kernels)

    def train(self, mode: bool = True) -> Self:
        return self

    def fit(self, contexts: Any) -> Self:
        """Take the statistics of all fitted steps from a data set, for good."""
        with self._undone_on_error():
            if holds_rows(contexts):
                self.rows.fit(contexts)
            self._evaluate(contexts, "fit")
            self.seen = WARM_UP
        return self

    def forward(self, contexts: Any, adapt: bool = False) -> Tensor:
        """With `adapt`, a bank that was never fitted learns its statistics as contexts come.

        Pass it once for each new context. Means and spreads settle after `WARM_UP` of them.
        """
        learn: Literal["adapt"] | None = "adapt" if adapt else None
        if self.seen >= WARM_UP or (self.seen and not adapt):
            return self._evaluate(contexts, learn)
        with self._undone_on_error():
            columns = self._evaluate(contexts, learn)
            self.seen += len(columns) * adapt
        return columns

    def one(self, context: Any, adapt: bool = False) -> Tensor:
        """The columns of a single context, `[layout.columns]`."""
        return self.forward(context[None] if isinstance(context, Tensor) else [context], adapt)[0]

    def review(self, contexts: Contexts) -> bool:
        """Let the steps take in inputs that never varied before. Says if any has changed."""
        evaluation = Evaluation(self.like, split=self.split)
        with self.evaluating():
            return any([evaluation.review(m, contexts) for m in self._usable(contexts).values()])  # noqa: C419

    def of_texts(self, texts: Sequence[str]) -> dict[str, Tensor]:
        """The features, `[len(texts), width]`, of each map that needs nothing but text."""
        contexts, evaluation, blocks = Contexts(texts=list(texts)), Evaluation(self.like), {}
        require_sound(contexts)
        for name, module in zip(self.names, self.maps, strict=True):
            if not _needs_numbers(module):
                with suppress(WrongKindError), self.evaluating():
                    blocks[name] = self._features(name, module, contexts, evaluation)
        _blame(blocks, contexts)
        return blocks

    def _evaluate(self, batch: Any, learn: Literal["fit", "adapt"] | None) -> Tensor:
        contexts = self.rows(batch, learn == "adapt") if holds_rows(batch) else as_contexts(batch)
        require_sound(contexts)
        evaluation = Evaluation(self.like, learn, self.split)
        with self.evaluating():
            blocks = {
                name: self._features(name, module, contexts, evaluation)
                for name, module in self._usable(contexts).items()
            }
        columns = _side_by_side(list(blocks.values()))
        if first_bad_row(columns) is not None:
            _blame(blocks, contexts)
        self._record_widths(blocks, anew=learn == "fit")
        return columns

    def _usable(self, contexts: Contexts) -> dict[str, nn.Module]:
        named = zip(self.names, self.maps, strict=True)
        numbers = contexts.numbers is not None
        return {name: module for name, module in named if numbers or not _needs_numbers(module)}

    def evaluating(self) -> "EvalMode":
        return EvalMode(self._parts)

    def _features(
        self, name: str, module: nn.Module, contexts: Contexts, evaluation: Evaluation
    ) -> Tensor:
        try:
            features = evaluation.run(module, contexts)
        except WrongKindError as error:
            raise WrongKindError(f"feature map {name!r}: {error}") from None
        except (ValueError, TypeError, RuntimeError, AttributeError, LookupError) as error:
            cause = str(error).strip().partition("\n")[0]
            given = "" if type(error) is ValueError else f" failed on {contexts.kind}"
            raise ValueError(f"feature map {name!r}{given}: {cause}") from error
        if not (isinstance(features, Tensor) and features.ndim == 2 and features.shape[1]):
            raise ValueError(wrong_shape(features, len(contexts), f"feature map {name!r}"))
        features = features.to(evaluation.like)
        return unit_length(features) if self.unit_length and not keeps_length(module) else features

    def _record_widths(self, blocks: dict[str, Tensor], anew: bool) -> None:
        widths = [blocks[name].shape[1] if name in blocks else 0 for name in self.names]
        known = self.widths.tolist()
        if anew or not known:
            self.widths = self.widths.new_tensor(widths)
        elif widths != known:
            name, now, was = next(w for w in zip(self.names, widths, known) if w[1] != w[2])  # noqa: B905
            raise ValueError(f"feature map {name!r} returned {now} features, and before it {was}")

    def _steps(self) -> list[Step]:
        return [module for module in self.modules() if isinstance(module, Step)]

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """Steps replace their buffers and never write into them, so no copy is needed."""
        saved = [(step, step.state_dict()) for step in self._steps()]
        schema = self.rows.get_extra_state()
        try:
            yield
        except BaseException:
            for step, state in saved:
                step.load_state_dict(state, assign=True)
            self.rows.set_extra_state(schema)
            raise


class EvalMode:
    """For the length of a block, modules are in eval mode and no gradient is kept."""

    def __init__(self, modules: list[nn.Module]) -> None:
        # Through `vars`, since setting an attribute of a module takes longer than a small map.
        self.training = [vars(module) for module in modules if module.training]

    def __enter__(self) -> None:
        self.gradients = torch.set_grad_enabled(False)
        for attributes in self.training:
            attributes["training"] = False

    def __exit__(self, *error: Any) -> None:
        self.gradients.__exit__(*error)
        for attributes in self.training:
            attributes["training"] = True


def flatten(maps: Any, prefix: str = "") -> dict[str, nn.Module]:
    """A member of a family is named `family.member`; an only member, as the family."""
    if not prefix and not (isinstance(maps, Mapping | nn.ModuleDict) and len(maps)):
        raise ValueError("features must map at least one name to a torch module")
    if isinstance(maps, list | tuple | nn.ModuleList):
        maps = dict(enumerate(maps))
    if not isinstance(maps, Mapping | nn.ModuleDict):
        if not isinstance(maps, nn.Module):
            raise ValueError(f"feature map {prefix!r} must be a torch module, not {maps!r:.60}")
        return {prefix: maps}
    named: dict[str, nn.Module] = {}
    for key, member in maps.items():
        name = (f"{prefix}.{key}" if len(maps) > 1 else prefix) if prefix else str(key)
        members = flatten(member, name)
        if twice := named.keys() & members.keys():
            raise ValueError(f"two feature maps are named {min(twice)!r}")
        named |= members
        require_within(MAX_MAPS, len(named), "the bank", "feature maps")
    return named


def _needs_numbers(module: nn.Module) -> bool:
    """Whether this is an `IfNumbers`, or a chain that starts with one."""
    while isinstance(module, Chain) and not isinstance(module, IfNumbers):
        module = module.parts[0]
    return isinstance(module, IfNumbers)


def _side_by_side(blocks: list[Tensor]) -> Tensor:
    """As `Layout.side_by_side` has it: unequal widths end in a column of zeros."""
    if len({block.shape[1] for block in blocks}) > 1:
        blocks.append(blocks[0].new_zeros(len(blocks[0]), 1))
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, -1)


def _blame(blocks: dict[str, Tensor], contexts: Contexts) -> None:
    for name, block in blocks.items():
        if (row := first_bad_row(block)) is not None:
            raise ValueError(f"feature map {name!r} gave NaN or infinity for {contexts.name(row)}")
