"""Ids of decisions that no other bandit, process or restart ever issues."""

import os
import re
import secrets
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from weakref import WeakSet

Runs = list[tuple[int, int]]  # the starts and stops of sorted ranges that do not touch

_ID = re.compile(r"([0-9]{1,18})-([0-9a-f]{16})")


class Ids:
    """An id is a serial number and a random `token`, which is new after each load or fork.

    `known` holds, by token, the serial numbers that were issued earlier or learned from a log.
    """

    def __init__(self) -> None:
        self.known: dict[str, Runs] = {}
        self.token, self.issued = secrets.token_hex(8), 0
        _IN_USE.add(self)

    def new(self) -> str:
        self.issued += 1
        return f"{self.issued - 1}-{self.token}"

    def __contains__(self, id: str) -> bool:
        if not (parts := _ID.fullmatch(id)):
            return False
        serial, runs = int(parts[1]), self.known.get(parts[2], [])
        if parts[2] == self.token:
            return serial < self.issued
        before = bisect_right(runs, serial, key=lambda run: run[0])
        return before > 0 and serial < runs[before - 1][1]

    def __len__(self) -> int:
        return sum(stop - start for runs in self.record().values() for start, stop in runs)

    def add(self, ids: Iterable[str]) -> None:
        """Ids of another form cannot be told from those of other logs, and are not kept."""
        added: dict[str, Runs] = defaultdict(list)
        for parts in filter(None, map(_ID.fullmatch, ids)):
            added[parts[2]].append((int(parts[1]), int(parts[1]) + 1))
        for token, runs in added.items():
            self.known[token] = _merged(self.known.get(token, []) + runs)

    def record(self) -> dict[str, Runs]:
        return self.known | ({self.token: [(0, self.issued)]} if self.issued else {})

    def restore(self, record: dict[str, Runs]) -> None:
        self.known = {token: _merged(runs) for token, runs in record.items()}

    def renew(self) -> None:
        self.known, self.token, self.issued = self.record(), secrets.token_hex(8), 0


def _merged(runs: Runs) -> Runs:
    merged: Runs = []
    for start, stop in sorted(runs):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return merged


def _renew_all() -> None:
    for ids in _IN_USE:
        ids.renew()


_IN_USE: WeakSet[Ids] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
