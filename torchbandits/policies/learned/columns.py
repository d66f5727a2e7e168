"""Where learned maps find their inputs among a bank's columns, and where they put their own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from torchbandits.features.maps.learned import ACTIONS, INPUTS, LearnedMap, feeds_a_network
from torchbandits.problem import Layout, Problem


class Source(nn.Module):
    """Reads a network's `inputs` from a bank's columns, followed by those that all maps share.

    `names` are the maps that it reads, one for each of the network's arguments, of these `sizes`.
    """

    picked: Tensor
    divisors: Tensor | None  # the column of each input's constant, which was 1 before any scaling

    def __init__(self, layout: Layout, name: str, recipe: LearnedMap) -> None:
        super().__init__()
        self.names = source_names(layout.names, name, recipe)
        rows = [row[row >= 0] for row in (layout.index[layout.position(n)] for n in self.names)]
        own, divisors = [row[: len(row) - layout.shared] for row in rows], None
        shared = rows[0][len(own[0]) :]
        if feeds_a_network(self.names[0]):
            divisors = torch.cat([row[-1].repeat(len(row) - 1) for row in own])
            own = [row[:-1] for row in own]
        self.sizes = [len(row) for row in own]
        self.inputs = sum(self.sizes)
        self.register_buffer("picked", torch.cat([*own, shared]), persistent=False)
        self.register_buffer("divisors", divisors, persistent=False)

    def forward(self, columns: Tensor) -> Tensor:
        """`[..., bank's columns]` -> `[..., inputs + shared]`"""
        picked = columns.index_select(-1, self.picked)
        if self.divisors is not None:
            picked[..., : self.inputs] /= columns.index_select(-1, self.divisors)
        return picked


def source_names(names: Sequence[str], name: str, recipe: LearnedMap) -> list[str]:
    """Which of the maps `names` the learned map `name` reads."""
    if own := [name + suffix for suffix in (INPUTS, ACTIONS) if name + suffix in names]:
        return own
    if isinstance(recipe.inputs, nn.Module):
        raise ValueError("nothing evaluates its inputs: pass the features through split_learned")
    if recipe.inputs is not None:
        return [str(recipe.inputs)]
    fixed = [each for each in names if not feeds_a_network(each)]
    return [next((each for each in fixed if each.rpartition(".")[2] == "linear"), fixed[0])]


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
