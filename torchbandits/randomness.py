"""Named random streams that are module state, and the same on every device."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn


def seeded_generator(seed: int, stream: str) -> torch.Generator:
    """A CPU generator. Streams of different names are independent under one seed."""
    digest = hashlib.blake2b(f"{stream}/{seed}".encode(), digest_size=7).digest()
    return torch.Generator("cpu").manual_seed(int.from_bytes(digest))


class Randomness(nn.Module):
    """Draws on the CPU, and hands the numbers over with the device and dtype of `like`."""

    def __init__(self, seed: int, stream: str) -> None:
        super().__init__()
        self.generator = seeded_generator(seed, stream)

    def uniform(self, shape: Sequence[int], like: Tensor) -> Tensor:
        """Numbers on [0, 1)."""
        draws = torch.rand(shape, generator=self.generator, device="cpu", dtype=torch.float32)
        return _hand_over(draws, like)

    def normal(self, shape: Sequence[int], like: Tensor) -> Tensor:
        draws = torch.randn(shape, generator=self.generator, device="cpu", dtype=torch.float32)
        return _hand_over(draws, like)

    def get_extra_state(self) -> Tensor:
        return self.generator.get_state()

    def set_extra_state(self, state: Tensor) -> None:
        self.generator.set_state(state.cpu().clone())


def continue_streams(new: nn.Module, old: nn.Module) -> None:
    """Let a module that replaces `old` go on with its random numbers, and not repeat them."""
    streams = dict(old.named_modules())
    for name, module in new.named_modules():
        if isinstance(module, Randomness) and name in streams:
            module.set_extra_state(streams[name].get_extra_state())


def _hand_over(draws: Tensor, like: Tensor) -> Tensor:
    if like.is_cpu and like.dtype == draws.dtype:  # `to` takes longer to find that out
        return draws
    if like.is_cuda:  # a copy from pinned memory does not wait for queued kernels
        draws = draws.pin_memory().to(like.device, non_blocking=True)
    return draws.to(like)
