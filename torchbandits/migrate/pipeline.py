"""A pipeline's statistics in formats 1 and 2, as `Pipeline.stored` keys them."""

from torchbandits.migrate.old import Old
from torchbandits.state import Tensors


def pipeline_state(old: Old, tensors: Tensors) -> Tensors:
    """`tensors` is what a saved bandit held under `maps/`, or empty before its first context."""
    return tensors
