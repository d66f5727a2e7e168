"""Where learned maps find their inputs among a bank's columns, and where they put their own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchbandits.features.maps.learned import INPUTS, LearnedMap, feeds_a_network
from torchbandits.problem import Layout, Problem


class Source(nn.Module):
    """Reads a network's `inputs` from a bank's columns, followed by those that all maps share."""

    picked: Tensor

    def __init__(self, layout: Layout, name: str, recipe: LearnedMap) -> None:
        super().__init__()
        self.name = _source_name(layout.names, name, recipe)
        columns = layout.index[layout.position(self.name)]
        columns = columns[columns >= 0]
        self.is_scaled = feeds_a_network(self.name)
        self.inputs = len(columns) - layout.shared - self.is_scaled
        self.register_buffer("picked", columns, persistent=False)

    def forward(self, columns: Tensor) -> Tensor:
        """`[..., bank's columns]` -> `[..., inputs + shared]`"""
        columns, inputs = columns[..., self.picked], self.inputs
        if not self.is_scaled:
            return columns
        constant = columns[..., inputs, None]  # it was 1 before the bank scaled the row
        return torch.cat([columns[..., :inputs] / constant, columns[..., inputs + 1 :]], -1)


def _source_name(names: Sequence[str], name: str, recipe: LearnedMap) -> str:
    if name + INPUTS in names:
        return name + INPUTS
    if isinstance(recipe.inputs, nn.Module):
        raise ValueError("nothing evaluates its inputs: pass the features through split_learned")
    if recipe.inputs is not None:
        return str(recipe.inputs)
    return next((fixed for fixed in names if fixed.rpartition(".")[2] == "linear"), names[0])


def with_learned_maps(problem: Problem, widths: Mapping[str, int]) -> tuple[Problem, Tensor]:
    """The problem with the fixed maps that compete, and then learned ones of these `widths`.

    Its columns are those of the bank that are returned with it, then each learned map's, and
    then a column of zeros if the widths differ.
    """
    layout = problem.layout
    fixed = [model for model, name in enumerate(layout.names) if not feeds_a_network(name)]
    rows = [row[row >= 0] for row in layout.index[fixed]]
    kept = torch.cat([layout.index[0, :0], *rows]).unique()
    learned = len(kept) + torch.arange(sum(widths.values()), device="cpu")
    rows = [*(torch.searchsorted(kept, row) for row in rows), *learned.split(list(widths.values()))]
    index = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
    columns = len(kept) + len(learned) + bool((index < 0).any())
    joined = Layout((*(layout.names[model] for model in fixed), *widths), index, columns)
    joined, prior_mean = replace(joined, kernels=layout.kernels), problem.prior_mean
    if prior_mean is not None:
        padding = 0, joined.width - layout.width, 0, 0, 0, len(widths)
        prior_mean = functional.pad(prior_mean[fixed], padding)
    return replace(problem, layout=joined, prior_mean=prior_mean), kept


def alone(problem: Problem, name: str) -> Problem:
    """The problem with only the learned map `name`."""
    model = problem.layout.position(name)
    width, prior_mean = int(problem.layout.widths[model]), problem.prior_mean
    prior_mean = None if prior_mean is None else prior_mean[model, None, :, :width]
    return replace(problem, layout=Layout.side_by_side([name], [width]), prior_mean=prior_mean)
