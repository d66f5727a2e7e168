"""Room for the columns and categories that a table's encoding has no place for."""

import json
import warnings
from collections import Counter

import numpy as np
import torch
from torch import Tensor, nn

from torchbandits.features.inputs.cells import Columns, as_numbers, as_word
from torchbandits.features.maps.robust import RobustStandardise

MOST_LATE = 512  # every agent grows by this many features at most
MOST_LATE_NUMBERS = 64
MOST_COUNTED = 16_384  # words that have come once, and get a place if they come again


class LateColumns(nn.Module):
    """Places are given in order of arrival and never move, so features only ever get longer.

    `numbers` has the place of each column of numbers, and `words` that of each column's words.
    `width` is how many places the policy has room for; later ones are not shown.
    """

    def __init__(self, scaled: bool) -> None:
        super().__init__()
        self.numbers: dict[str, int] = {}
        self.words: dict[str, dict[str, int]] = {}
        self.seen_once: dict[tuple[str, str], None] = {}  # an ordered set
        self.used = self.width = 0
        self.scaled, self.scale = scaled, RobustStandardise().double()
        self.scale.fit(torch.full((1, MOST_LATE_NUMBERS), torch.nan, device="cpu").double())

    @property
    def width_needed(self) -> int:
        """A power of two, so that agents seldom have to grow."""
        return self.used and max(4, 1 << (self.used - 1).bit_length())

    def repeated(self, name: str, words: list[str]) -> list[str]:
        """Those of `words` that have now come twice, the commonest first. An id never has."""
        found = []
        for word, count in Counter(words).most_common():
            if count > 1 or (name, word) in self.seen_once:
                self.seen_once.pop((name, word), None)
                found.append(word)
            else:
                self.seen_once[name, word] = None
        for oldest in list(self.seen_once)[:-MOST_COUNTED]:
            del self.seen_once[oldest]
        return found

    def add_number(self, name: str) -> bool:
        if room := self._has_room(name, len(self.numbers) < MOST_LATE_NUMBERS):
            self.numbers[name], self.used = self.used, self.used + 1
        return room

    def add_word(self, name: str, word: str) -> bool:
        if room := self._has_room(name):
            self.words.setdefault(name, {})[word], self.used = self.used, self.used + 1
        return room

    def review(self, columns: Columns, count: int) -> bool:
        return bool(self.numbers) and self.scale.review(self._numbers(columns, count))

    def forward(self, columns: Columns, count: int) -> Tensor:
        """`[count, width]`"""
        encoded = np.zeros((count, max(self.used, self.width)), dtype=np.float32)
        if self.numbers:
            numbers = self._numbers(columns, count)
            numbers = (self.scale(numbers) if self.scaled else numbers).nan_to_num_(0)
            encoded[:, list(self.numbers.values())] = numbers[:, : len(self.numbers)].numpy()
        for name, places in self.words.items():
            for row, cell in enumerate(columns.get(name, ())):
                if (place := places.get(as_word(cell))) is not None:
                    encoded[row, place] = 1
        return torch.from_numpy(encoded[:, : self.width])

    def _numbers(self, columns: Columns, count: int) -> Tensor:
        numbers = np.full((count, MOST_LATE_NUMBERS), np.nan)
        numbers[:, : len(self.numbers)] = as_numbers(columns, list(self.numbers), count)
        return torch.from_numpy(numbers)

    def _has_room(self, name: str, also: bool = True) -> bool:
        room = also and self.used < MOST_LATE
        if not room:
            warnings.warn(
                f"the column {name!r} has values that are left out: there is room for "
                f"{MOST_LATE} late categories and columns, {MOST_LATE_NUMBERS} of them numbers",
                stacklevel=2,
            )
        return room

    def get_extra_state(self) -> Tensor:
        return json_tensor([self.numbers, self.words, list(self.seen_once), self.used, self.width])

    def set_extra_state(self, state: Tensor) -> None:
        self.numbers, self.words, once, self.used, self.width = tensor_json(state)
        self.seen_once = dict.fromkeys(map(tuple, once))


def json_tensor(content: list) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(content).encode()), dtype=torch.uint8)


def tensor_json(state: Tensor) -> list:
    return json.loads(state.cpu().numpy().tobytes())
