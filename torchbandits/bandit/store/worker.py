"""What a worker brings to a store and keeps to itself: its maps, limits and random numbers."""

import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from torchbandits.bandit.storage import files
from torchbandits.bandit.storage.saving import State, unpack_state
from torchbandits.randomness import Randomness, UniformNumbers, seeded_generator

OWN_SETTINGS = (
    "floor",
    "max_pending",
    "expire_after",
    "expired_reward",
)  # no state depends on them


class Worker:
    """`maps` must be the store's. The `spares` are used once the store has maps of their names."""

    def __init__(self, state: State, maps: Any, spares: Mapping[str, Any] | None) -> None:
        if not isinstance(spares, Mapping | None):
            raise ValueError("spare_features must map names to torch modules")
        live = state.live
        self.settings, self.device = live.settings, live.features.device
        self.factory = live.make if live.settings.policy is None else None
        self.maps, self.spares = dict(maps.items()) if maps else {}, dict(spares or {})

    def open(self, snapshot: bytes, name: str) -> State:
        contents = files.from_bytes(snapshot, f"the snapshot in the store {name}")
        record, ours = contents.record, self.settings.record()
        for key, value in ours.items():
            if key not in OWN_SETTINGS and (theirs := record["settings"].get(key)) != value:
                raise ValueError(
                    f"the store {name} was made with {key}={theirs!r}, and this worker has "
                    f"{value!r}. To change it, make a new store and warm_start it from this one"
                )
        record["settings"] = ours
        families = {name.partition(".")[0] for name in record["own_maps"]} | {*record["own_maps"]}
        maps = self.maps | {name: each for name, each in self.spares.items() if name in families}
        try:
            return unpack_state(contents, maps or None, self.factory, self.device)
        except ValueError as error:
            raise ValueError(f"this worker does not match the store {name}: {error}") from error


class OwnDraws:
    """Random numbers for choices. A policy's streams are shared, so only learning moves them."""

    def __init__(self) -> None:
        self.process = 0
        self.streams: list[Randomness] = []
        self.source: object = None

    def follow(self, source: object, modules: list[nn.Module]) -> None:
        """Find the streams in `modules`, unless `source` is what it was the last time."""
        if source != self.source:
            parts = (part for module in modules for part in module.modules())
            self.streams = list({part: None for part in parts if isinstance(part, Randomness)})
            self.source = source

    @contextmanager
    def in_use(self) -> Iterator[UniformNumbers]:
        if self.process != os.getpid():
            seed, self.process = secrets.randbits(62), os.getpid()
            self.generator = seeded_generator(seed, "choices")
            self.uniform = UniformNumbers(seed, "arms")
        shared: list[torch.Generator] = [stream.generator for stream in self.streams]
        for stream in self.streams:
            stream.generator = self.generator
        try:
            yield self.uniform
        finally:
            for stream, generator in zip(self.streams, shared, strict=True):
                stream.generator = generator
