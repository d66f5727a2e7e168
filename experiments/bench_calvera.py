"""Regret of `neural_ucb` and `neural_ts` beside calvera's, on the same rows and network."""

import argparse
import logging
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import neural_problems
import timing
import torch
from regret import cell, regrets
from torch import Tensor, nn

from torchbandits.environments import Environment
from torchbandits.features import linear_maps
from torchbandits.policies.neural import NeuralTS, NeuralUCB

OURS = {"neural_ucb": NeuralUCB, "neural_ts": NeuralTS}
PEERS = {"neural_ucb": "NeuralUCBBandit", "neural_ts": "NeuralTSBandit"}
SCALES = (0.02, 0.1)  # ν; calvera's bonus is √(λ·rate·gᵀZ⁻¹g), so its rate is ν²/λ
PENALTY = 1e-4  # λ, which calvera also takes as the weight decay
WIDTH, LEARNING_RATE, BATCH, TRAIN_EVERY = 100, 0.01, 32, 16


class Calvera:
    """One run. Each training is one pass over its history, by its own Lightning module."""

    def __init__(self, kind: str, inputs: int, scale: float) -> None:
        from calvera import bandits

        network = nn.Sequential(nn.Linear(inputs, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))
        self.rounds = 0
        self.bandit = getattr(bandits, kind)(
            inputs,
            network,
            exploration_rate=scale**2 / PENALTY,
            weight_decay=PENALTY,
            learning_rate=LEARNING_RATE,
            train_batch_size=BATCH,
            min_samples_required_for_training=TRAIN_EVERY,
            early_stop_threshold=None,
        )

    def choose(self, arms: Tensor) -> int:
        return int(self.bandit(arms[None])[0].argmax())

    def learn(self, x: Tensor, reward: Tensor) -> None:
        from lightning.pytorch import Trainer

        self.bandit.record_feedback(x[None, None], reward.view(1, 1))
        self.rounds += 1
        if self.rounds % TRAIN_EVERY == 0:
            off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
            Trainer(accelerator="cpu", max_epochs=1, **dict.fromkeys(off, False)).fit(self.bandit)


def peer_regrets(kind: str, scale: float, environment: Environment) -> Tensor:
    """It gets the inputs that our network gets, and real rewards in the same unit."""
    problem, total = environment.problem, 0
    torch.manual_seed(problem.seed)
    inputs = problem.layout.width * (problem.arms if problem.per_arm else 1)
    peers = [Calvera(kind, inputs, scale) for _ in range(problem.runs)]
    for _ in range(problem.horizon):
        rows = environment.offer().columns * problem.layout.width**0.5
        if problem.per_arm:
            rows = [torch.block_diag(*[row] * problem.arms) for row in rows]
        arms = [peer.choose(x) for peer, x in zip(peers, rows, strict=True)]
        rewards, regret = environment.pay(torch.tensor(arms))
        for peer, x, arm, reward in zip(peers, rows, arms, rewards, strict=True):
            peer.learn(x[arm], reward / 2 if problem.reward == "real" else reward)
        total += regret
    return total


def best(play: Callable[[float], Tensor], clock: str) -> tuple[timing.Timing, str]:
    timed = {s: timing.measure(partial(play, s), 1, warmups=0, clock=clock) for s in SCALES}
    scale = min(timed, key=lambda scale: float(timed[scale].result.mean()))
    return timed[scale], f"{cell(timed[scale].result)} (ν {scale:g})"


def row(name: str, make: Callable[[], Environment], arguments: argparse.Namespace) -> list[Any]:
    def alike(scale: float) -> Tensor:
        """With calvera's λ and schedule, and over the horizon about as many steps."""
        steps = arguments.horizon // (2 * BATCH)
        training = {"batch_size": BATCH, "train_every": TRAIN_EVERY, "steps": steps}
        options = {"encoding": "disjoint", "learning_rate": LEARNING_RATE, **training}
        policy = partial(OURS[name], scale=scale, penalty=PENALTY, **options)
        return regrets(policy, make(), arguments.device)

    peer, peer_cell = best(lambda scale: peer_regrets(PEERS[name], scale, make()), arguments.clock)
    ours, our_cell = best(alike, arguments.clock)
    default = cell(regrets(OURS[name], make(), arguments.device))
    ratio = f"{ours.result.mean() / peer.result.mean():.2f}×"
    return [peer_cell, our_cell, ratio, default, f"{peer.seconds / ours.seconds:.0f}×"]


def main() -> None:
    options = timing.parser(__doc__)
    neural_problems.add_options(options, ["cosine", "shuttle"], horizon=512)
    arguments = timing.parse(options)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    logging.disable(logging.WARNING)
    header = [
        "Policy",
        "Problem",
        "calvera",
        "Ours, set alike",
        "Ratio",
        "Ours, defaults",
        "Faster",
    ]
    print(timing.markdown_table(header, []))
    for problem, make in neural_problems.problems(arguments).items():
        for name in OURS:
            cells = row(name, lambda make=make: make(features=linear_maps()), arguments)
            print(timing.markdown_row([f"`{name}`", problem, *cells]), flush=True)


if __name__ == "__main__":
    main()
