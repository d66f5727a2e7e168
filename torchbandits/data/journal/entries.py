"""The entries of a journal. `docs/formats.md` describes them for users."""

import json
from typing import Any, NamedTuple, Self

from torchbandits.data.codec import ContextCodec

DECISION = "decision"
REWARD = "reward"
EXPIRY = "expiry"  # has the reward that was learned in its place, if any
CORRECTION = "correction"  # a reward that came after an expiry; it is logged, and not learned
ARMS = "arms"
BUDGET = "budget"  # the credit and the price of cost after the decisions before it
STATE = "state"  # a change that workers follow by loading the latest snapshot

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Entry(NamedTuple):
    kind: str
    time: float
    id: str | None = None
    reward: float | None = None
    record: str | None = None  # JSON, in ASCII since PostgreSQL's text cannot hold every string
    arrays: bytes | None = None

    def holding(self, record: Any, codec: ContextCodec | None = None) -> Self:
        arrays = bytes(codec.blob) if codec is not None and codec.blob else None
        return type(self)(*self[:4], _encode(record), arrays)

    def contents(self) -> tuple[Any, ContextCodec]:
        return json.loads(self.record or "{}"), ContextCodec(self.arrays or b"")
