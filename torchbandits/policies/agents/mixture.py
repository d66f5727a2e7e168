"""A softmax mixture of distributions that arrive a tile at a time."""

import torch
from torch import Tensor


class RunningMixture:
    """Σ_j softmax(logits)_j·p_j for each run, without holding all the p_j at once."""

    def __init__(self, like: Tensor) -> None:
        """`like` is `[runs, arms]`."""
        self.value = torch.zeros_like(like)
        self.log_mass = like.new_full((len(like), 1), -torch.inf, dtype=torch.float64)

    def add(self, runs: slice, logits: Tensor, distributions: Tensor) -> None:
        """`logits` is `[runs, models]`, and `distributions` is `[runs, models, arms]`."""
        logits = torch.cat([self.log_mass[runs], logits], -1)
        shares = logits.softmax(-1).to(distributions.dtype)
        fresh = (shares[:, None, 1:] @ distributions).squeeze(1)
        self.value[runs] = fresh.addcmul_(self.value[runs], shares[:, :1])
        self.log_mass[runs] = logits.logsumexp(-1, keepdim=True)
