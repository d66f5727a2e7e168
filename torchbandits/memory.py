"""Refusing work that cannot fit in memory, before any of it is allocated."""

import psutil


def require_memory(what: str, size: float) -> None:
    """`size` is in bytes."""
    available = psutil.virtual_memory().available
    if size > available:
        raise ValueError(
            f"{what} would need {size / 1e9:,.1f} GB, and {available / 1e9:,.1f} GB is free; "
            "use fewer runs, or fewer or narrower maps"
        )
