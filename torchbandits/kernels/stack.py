"""Rounds of stacking in one call: the tally's steps around those of every block of processes."""

from typing import Any

from numba.typed import List
from numpy import ndarray

from torchbandits.kernels.jit import kernel
from torchbandits.kernels.processes import Arrays, learn
from torchbandits.kernels.tally import Tally, prepare, record

Block = tuple[Arrays, ndarray]  # the first two arguments of `learn`


def listed(blocks: list[Block]) -> Any:
    """A list that kernels can read. Its own methods would be compiled anew in every process."""
    found = _start(blocks[0])
    for block in blocks[1:]:
        _append(found, block)
    return found


@kernel
def _start(block: Block) -> Any:
    blocks = List()
    blocks.append(block)
    return blocks


@kernel
def _append(blocks: Any, block: Block) -> None:
    blocks.append(block)


@kernel
def teach(
    blocks: Any,
    tally: Tally,
    stack: Arrays,
    limits: ndarray,
    columns: ndarray,
    lessons: ndarray,
    forecasts: ndarray,
) -> None:
    """`columns` and `lessons` are `learn`'s, with the rounds as a first dimension."""
    for turn in range(len(lessons)):
        prepare(tally, lessons[turn])
        for state, form in blocks:
            learn(state, form, columns[turn], lessons[turn], forecasts)
        record(tally, stack, lessons[turn], forecasts, limits)
