"""Choosing the device to run on."""

import torch

from torchbandits.problem import Problem

# Multiplications a round, below which launching a GPU's kernels takes longer than the CPU's work.
# It is reckoned from about a hundred launches a round, and has not been measured on a GPU.
SMALL_ROUND = 5e7


def pick_device(name: object, problem: Problem | None = None) -> torch.device:
    """`auto` takes the first GPU that works, unless the rounds of `problem` are small."""
    name, gpus = str(name), torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        name = "cuda" if gpus and (problem is None or _work(problem) >= SMALL_ROUND) else "cpu"
    if name in ("cpu", "cpu:0"):
        return torch.device("cpu")
    if name == "cuda" and gpus:
        return torch.device("cuda", torch.cuda.current_device())
    if name in [f"cuda:{index}" for index in range(gpus)]:
        return torch.device(name)
    if name.startswith("cuda"):
        raise ValueError(f'device={name} needs a GPU, and torch finds {gpus}; use `device="cpu"`')
    raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")


def _work(problem: Problem) -> int:
    return problem.runs * problem.arms * int(problem.layout.widths.square().sum())
