"""What a user might keep in their working folder."""

import signal
import time
from pathlib import Path

import torch
from torch import nn

from torchbandits.environments import Legendre
from torchbandits.features import load_weights


class Squares(nn.Module):
    def forward(self, x):
        return torch.cat([x, x.square()], dim=-1)


class Broken(nn.Module):
    def forward(self, x):
        return x * torch.nan


class Stopping(Legendre):
    """In the middle of round 5, raises the signals named in the file `signals`, once."""

    counters = (*Legendre.counters, "paid")
    paid = 0

    def pay(self, arm):
        self.paid += 1
        orders = Path("signals")
        if self.paid == 5 and orders.exists():
            names = orders.read_text().split()
            orders.unlink()
            for name in names:
                signal.raise_signal(getattr(signal, name))
        return super().pay(arm)


class Lingering(Legendre):
    """The ninth job of a sweep plays a round a second, for as long as there is a file `linger`."""

    def pay(self, arm):
        if Path("linger").exists() and len(list(Path().glob("sweep/*/summary.json"))) == 8:
            time.sleep(1)
        return super().pay(arm)


def network():
    return nn.Sequential(nn.Linear(64, 6), nn.Tanh(), nn.Linear(6, 4), nn.Tanh())


def from_file(weights):
    return load_weights(nn.Linear(2, 3), weights)
