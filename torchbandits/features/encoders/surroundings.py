"""What encoders are told by the job or the service around them, however deep in a map they lie."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

USUAL_DEVICE = ContextVar("USUAL_DEVICE", default="auto")
MAY_CACHE = ContextVar("MAY_CACHE", default=True)


def encoders_on(device: str) -> AbstractContextManager[None]:
    """Encoders that are made within it, with no device of their own, take this one."""
    return _setting(USUAL_DEVICE, device)


def uncached() -> AbstractContextManager[None]:
    """For a service's live contexts, which seldom recur and would fill the cache without end."""
    return _setting(MAY_CACHE, False)


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
