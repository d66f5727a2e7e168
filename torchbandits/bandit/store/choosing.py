"""Choices that leave a shared policy as it was, and that draw a worker's own random numbers."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from torchbandits.policies import Policy
from torchbandits.randomness import Randomness, UniformNumbers, seeded_generator


class OwnChoices:
    """A policy's random streams are shared state, so only learning may move them."""

    def __init__(self) -> None:
        self.process = 0
        self.source: object = None
        self.streams: list[Randomness] = []
        self.moved: list[tuple[Policy, str]] = []

    @contextmanager
    def of(self, policy: Policy | None, stage: object) -> Iterator[UniformNumbers]:
        """Yields the numbers by which to draw arms. The policy has other parts at each `stage`."""
        if self.process != os.getpid():
            seed, self.process = secrets.randbits(62), os.getpid()
            self.generator = seeded_generator(seed, "choices")
            self.uniform = UniformNumbers(seed, "arms")
        if self.source != (policy, stage):
            self._find_parts(policy)
            self.source = policy, stage
        before = [(stream, "generator", stream.generator) for stream in self.streams]
        for stream in self.streams:
            stream.generator = self.generator
        for part, name in self.moved:
            before.append((part, name, value := getattr(part, name)))  # type: ignore[arg-type]
            setattr(part, name, value.clone() if isinstance(value, Tensor) else value)
        try:
            yield self.uniform
        finally:
            for entry in before:
                setattr(*entry)

    def _find_parts(self, policy: Policy | None) -> None:
        parts = [] if policy is None else list(policy.modules())
        self.streams = [part for part in parts if isinstance(part, Randomness)]
        policies = (part for part in parts if isinstance(part, Policy))
        self.moved = [(part, name) for part in policies for name in part.moved_by_choice]
