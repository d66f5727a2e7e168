"""The entries of a journal. `docs/formats.md` describes them for users."""

import json
from typing import Any, NamedTuple, Self

from torchbandits.data.codec import ContextCodec

DECISION = "decision"
REWARD = "reward"
EXPIRY = "expiry"  # has the reward that was learned in its place, if any
CORRECTION = "correction"  # a reward that came after an expiry; it is logged, and not learned
ARMS = "arms"
STATE = "state"  # a change that workers follow by loading the latest snapshot


class Entry(NamedTuple):
    kind: str
    time: float
    id: str | None = None
    reward: float | None = None
    record: str | None = None  # JSON, in ASCII since PostgreSQL's text cannot hold every string
    arrays: bytes | None = None

    def holding(self, record: Any, codec: ContextCodec | None = None) -> Self:
        arrays = bytes(codec.blob) if codec is not None and codec.blob else None
        return self._replace(record=json.dumps(record, separators=(",", ":")), arrays=arrays)

    def contents(self) -> tuple[Any, ContextCodec]:
        return json.loads(self.record or "{}"), ContextCodec(self.arrays or b"")
