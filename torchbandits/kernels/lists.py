"""Lists that kernels can read. One reaches a kernel as a pointer, however many arrays it holds."""

from collections.abc import Sequence
from typing import Any

from numba.typed import List

from torchbandits.kernels.jit import kernel


def listed(entries: Sequence[Any]) -> Any:
    """Made by kernels, since a list's own methods would be compiled anew in every process."""
    found = _start(entries[0])
    for entry in entries[1:]:
        _append(found, entry)
    return found


@kernel
def _start(entry: Any) -> Any:
    entries = List()
    entries.append(entry)
    return entries


@kernel
def _append(entries: Any, entry: Any) -> None:
    entries.append(entry)
