"""A policy's state in formats 1 and 2, as `state.stored` keys it."""

from torchbandits.migrate.old import Old
from torchbandits.state import Tensors


def policy_state(old: Old, tensors: Tensors) -> Tensors:
    """`tensors` is the policy's `state_dict`, or empty if it had not been built yet."""
    return {key.replace(".", "/"): tensor for key, tensor in tensors.items()}
