"""Many feature maps evaluated together, and their twins for arms that are described."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchbandits.features.contexts import (
    Contexts,
    WrongKindError,
    as_contexts,
    first_bad_row,
    holds_rows,
    mixed_batch,
    require_sound,
)
from torchbandits.features.encoders import Pretrained, uncached
from torchbandits.features.maps.compose import (
    Composite,
    Evaluation,
    IfNumbers,
    Learn,
    first_of,
    keeps_length,
    kernel_of,
    wrong_shape,
)
from torchbandits.features.maps.network import EncoderLayers, Pick
from torchbandits.features.maps.steps import Fitted, Step, unit_length
from torchbandits.features.pictures import Pixels
from torchbandits.features.rows import RowEncoder, Split
from torchbandits.limits import MAX_MAPS, require_within
from torchbandits.problem import Layout
from torchbandits.state import Stateful, Tensors, under

SUFFIX = "+described"
ROUNDING = 0.02  # of the features' length; half precision comes near it

Descriptions = bool | Mapping[str, str]


class FeatureBank(Stateful):
    """Candidate maps φ_1 … φ_M: a batch of contexts -> `[batch, layout.columns]`.

    `maps` gives names to modules, or to families, which are mappings or lists of modules. A
    batch is a tensor or an array, a DataFrame, or a list of texts, images, dicts or vectors.
    `text` names the text column of rows. Maps run in eval mode, without gradients, and are left
    in the mode that they were in.
    """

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
        self.unit_length, self.rows = unit_length, RowEncoder(text)
        self.register_buffer("widths", torch.empty(0, dtype=torch.long, device="cpu"))
        self.register_buffer("like", torch.empty(0, dtype=dtype, device="cpu"), persistent=False)
        for step in self._steps():
            step.to(dtype)
        self._parts = [m for m in self.maps.modules() if not isinstance(m, Step | Composite)]

    @property
    def layout(self) -> Layout:
        """Known once the bank has been fitted, called or loaded."""
        if not len(self.widths):
            raise ValueError("the widths of the maps are not known before the first context")
        kept = {n: w for n, w in zip(self.names, self.widths.tolist(), strict=True) if w}
        named = zip(self.names, map(kernel_of, self.maps), strict=True)
        kernels = {name: kernel for name, kernel in named if kernel}
        return replace(Layout.side_by_side(list(kept), list(kept.values())), kernels=kernels)

    def train(self, mode: bool = True) -> Self:
        return self

    def fit(self, contexts: Any) -> Self:
        """Take the statistics of all fitted steps from a data set, for good."""
        self._learn(contexts, "fit")
        return self

    def forward(self, contexts: Any, adapt: bool = False) -> Tensor:
        """With `adapt`, the steps that have no statistics yet take them from these contexts."""
        return self._learn(contexts, "adapt") if adapt else self._evaluate(contexts, None)

    def _learn(self, batch: Any, learn: Learn) -> Tensor:
        """An error undoes it. Steps replace their buffers, so no copy of those is needed."""
        saved = [(part, part.state_dict()) for part in (self.rows, *self._steps())]
        try:
            if holds_rows(batch) and (learn == "fit" or not self.rows.scale.seen):
                self.rows.fit(batch) if learn == "fit" else self.rows.fit_open(batch)
            return self._evaluate(batch, learn)
        except BaseException:
            for part, state in saved:
                part.load_state_dict(state, assign=True)
            raise

    def is_calm(self, contexts: Contexts, bounded: bool) -> bool:
        """Whether a review of these contexts is sure to change nothing."""
        with self.evaluating():
            return all(
                step.is_calm(x.cpu().numpy(), step.usual_range(bounded))
                for step, x in self._watched(contexts)
            )

    def review(self, contexts: Contexts, bounded: bool) -> bool:
        """Let each step review what reaches it. Says if any has changed."""
        with self.evaluating():
            return any([step.review(x, bounded) for step, x in self._watched(contexts)])  # noqa: C419

    def _watched(self, contexts: Contexts) -> Iterator[tuple[Fitted, Tensor]]:
        """Texts and images are not embedded again just to see whether the embeddings have moved."""
        evaluation = Evaluation(self.like, split=self.split)
        for name, module in self._usable(contexts).items():
            with _naming(name, contexts):
                yield from evaluation.watched(module, contexts, follow=contexts.kind == "numbers")

    def stored(self) -> Tensors:
        """The statistics, as `map/NAME/scale.0/shift`. Weights are the user's to keep."""
        return {
            key + name: torch.as_tensor(getattr(step, name)).clone()  # maps share steps
            for key, step in self._fitted().items()
            for name in (*step.counters, *dict(step.named_buffers(recurse=False)))
        }

    def restore(self, tensors: Tensors) -> None:
        """A step that `tensors` has nothing for stays as it is."""
        for key, step in self._fitted().items():
            if saved := under(key, tensors):
                for name, tensor in saved.items():
                    setattr(step, name, int(tensor) if name in step.counters else tensor.clone())
                step.to(self.like.device)

    def _fitted(self) -> dict[str, Fitted]:
        steps = {}
        for name, module in zip(self.names, self.maps, strict=True):
            earlier = Counter[str]()
            for step in (part for part in module.modules() if isinstance(part, Fitted)):
                steps[f"map/{name}/{step.role}.{earlier[step.role]}/"] = step
                earlier[step.role] += 1
        return steps

    def of_texts(self, texts: Sequence[str]) -> dict[str, Tensor]:
        """The features, `[len(texts), width]`, of each map that needs nothing but text."""
        contexts, evaluation, blocks = Contexts(texts=list(texts)), Evaluation(self.like), {}
        require_sound(contexts)
        for name, module in self._usable(contexts).items():
            with suppress(WrongKindError), self.evaluating():
                blocks[name] = self._features(name, module, contexts, evaluation)
        _blame(blocks, contexts)
        return blocks

    def _evaluate(self, batch: Any, learn: Learn | None) -> Tensor:
        contexts = self.rows(batch) if holds_rows(batch) else as_contexts(batch)
        require_sound(contexts)
        evaluation = Evaluation(self.like, learn, self.split)
        with self.evaluating():
            if learn or not len(self.widths):
                self._require_independent(contexts)
            blocks = {
                name: self._features(name, module, contexts, evaluation)
                for name, module in self._usable(contexts).items()
            }
        parts = list(blocks.values())
        if len({part.shape[1] for part in parts}) > 1:  # as `Layout.side_by_side` has it
            parts.append(parts[0].new_zeros(len(contexts), 1))
        columns = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
        if first_bad_row(columns) is not None:
            _blame(blocks, contexts)
        self._record_widths(blocks, anew=learn == "fit")
        return columns

    def _require_independent(self, contexts: Contexts) -> None:
        """Refuse a map that gives a context other features in a batch than alone."""
        if not (maps := {n: m for n, m in self._usable(contexts).items() if _is_untried(m)}):
            return
        batch = mixed_batch(contexts)
        first = batch.take(torch.zeros(1, dtype=torch.long, device="cpu"))
        together, alone, again = (Evaluation(self.like, split=self.split) for _ in range(3))
        for name, module in maps.items():
            # A fault is named by the evaluation that follows, if the real contexts have it.
            try:
                with uncached():
                    found = self._features(name, module, batch, together)[:1]
            except ValueError:
                continue
            own = self._features(name, module, first, alone)
            # A map that draws random numbers does not even repeat itself.
            if _differ(found, own) and not _differ(own, self._features(name, module, first, again)):
                raise ValueError(
                    f"feature map {name!r} gives a context other features in a batch than alone: "
                    "it must not average over padding, or take statistics of its batch"
                )

    def _usable(self, contexts: Contexts) -> dict[str, nn.Module]:
        named = zip(self.names, self.maps, strict=True)
        numbers = contexts.numbers is not None
        return {name: each for name, each in named if numbers or not first_of(each, IfNumbers)}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """For the length of a block, the maps are in eval mode and no gradient is kept."""
        # Through `vars`, since setting an attribute of a module takes longer than a small map.
        training = [vars(part) for part in self._parts if part.training]
        try:
            for attributes in training:
                attributes["training"] = False
            with torch.set_grad_enabled(False):
                yield
        finally:
            for attributes in training:
                attributes["training"] = True

    def _features(
        self, name: str, module: nn.Module, contexts: Contexts, evaluation: Evaluation
    ) -> Tensor:
        with _naming(name, contexts):
            features = evaluation.run(module, contexts)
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
def _naming(name: str, contexts: Contexts) -> Iterator[None]:
    """Whatever goes wrong in a user's module becomes a `ValueError` that names its map."""
    try:
        yield
    except WrongKindError as error:
        raise WrongKindError(f"feature map {name!r}: {error}") from None
    except (ValueError, TypeError, RuntimeError, AttributeError, LookupError) as error:
        cause = str(error).strip().partition("\n")[0]
        given = "" if type(error) is ValueError else f" failed on {contexts.kind}"
        raise ValueError(f"feature map {name!r}{given}: {cause}") from error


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


def _is_untried(module: nn.Module) -> bool:
    """A map is tried before it has statistics, which may magnify the rounding of a batch."""
    has_statistics = any(isinstance(part, Fitted) and part.seen for part in module.modules())
    return not has_statistics and not all(map(_is_rowwise, module.modules()))


def _is_rowwise(module: nn.Module) -> bool:
    """Whether this module, apart from its submodules, is known to treat each context alone."""
    is_ours = isinstance(module, Step | Composite | Pretrained | Pixels | EncoderLayers | Pick)
    return is_ours or type(module) in (nn.Identity, nn.Linear, nn.ModuleList, nn.Sequential)


def _differ(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return True
    return bool((first - second).norm() > ROUNDING * max(first.norm(), second.norm()))


def _blame(blocks: dict[str, Tensor], contexts: Contexts) -> None:
    for name, block in blocks.items():
        if (row := first_bad_row(block)) is not None:
            raise ValueError(f"feature map {name!r} gave NaN or infinity for {contexts.name(row)}")


class Described(NamedTuple):
    """The bank's maps and then their twins, which share their columns.

    `prior_mean` is θ₀, `[models, arms, width]`: zeros for the bank's own maps.
    """

    layout: Layout
    prior_mean: Tensor


def describe(
    bank: FeatureBank, arms: Sequence[str], descriptions: Descriptions = True
) -> Described:
    """Give each map that reads only text a twin, whose θ₀ for an arm is its description's features.

    An arm with no entry in `descriptions` is described by its name. The undescribed maps stay
    among the candidates, so that useless descriptions do no lasting harm.
    """
    layout, features = bank.layout, bank.of_texts(_texts(arms, descriptions))
    if not features:
        raise ValueError("described arms need a map that reads text: use `features=text_maps()`")
    twins = [layout.position(name) for name in features]
    priors = [bank.like.new_zeros(len(arms), layout.width)] * layout.models
    for described in features.values():
        # What all descriptions share is the style of a label, and no context is written in it.
        distinctive = unit_length(described - described.mean(0))
        priors.append(functional.pad(distinctive, (0, layout.width - described.shape[1])))
    names = (*layout.names, *(name + SUFFIX for name in features))
    index = torch.cat([layout.index, layout.index[twins]])
    kernels = {name + SUFFIX: kernel for name, kernel in layout.kernels.items()}
    layout = replace(layout, names=names, index=index, kernels={**layout.kernels, **kernels})
    return Described(layout, torch.stack(priors))


def as_words(name: str) -> str:
    """`card_arrival`, `card-arrival` and `CardArrival` are all "card arrival"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name)
    return " ".join(re.split(r"[\s_/.-]+", spaced)).strip().lower()


def _texts(arms: Sequence[str], descriptions: Descriptions) -> list[str]:
    if descriptions is True:
        descriptions = {}
    if not isinstance(descriptions, Mapping):
        raise ValueError("describe_arms must be true, false or a mapping from arms to descriptions")
    given = {str(arm): str(text) for arm, text in descriptions.items()}
    if unknown := given.keys() - set(map(str, arms)):
        shown = ", ".join(map(str, arms[:8]))
        raise ValueError(f"describe_arms names {min(unknown)!r}, but the arms are {shown}, …")
    return [given.get(str(arm), as_words(str(arm))) for arm in arms]
