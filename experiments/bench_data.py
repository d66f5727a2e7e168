"""Mistakes on real data: this project's one setting beside each peer's best of several."""

import argparse
import itertools
from collections.abc import Mapping

import numpy as np
import real_data
import timing
import torch
from bandit_peers import VOWPAL_SETTINGS, LinUCB, MABWiser, MakePeer, Peer, linucb_settings
from regret import cell, regrets

from torchbandits import Bandit
from torchbandits.environments import Labelled
from torchbandits.policies.selection import Evidence

Choice = tuple[str, str]  # a setting, and a form of the inputs


def peer_inputs(environment: Labelled) -> dict[str, np.ndarray]:
    """The ways to show the rows to a peer, each `[runs, horizon, inputs]`, with an intercept."""
    if environment.inputs is None:
        forms = {"embedded": environment.columns[environment.slots]}
    else:
        raw = environment.inputs.float()
        spread = raw.std(0).clamp_min(1e-6)
        standard = (raw - raw.mean(0)) / spread / raw.shape[1] ** 0.5
        unit = (raw - raw.amin(0)) / (raw.amax(0) - raw.amin(0)).clamp_min(1e-6)
        forms = {"0 to 1": unit[environment.order], "standardised": standard[environment.order]}
    padded = {name: torch.nn.functional.pad(x, (0, 1), value=1.0) for name, x in forms.items()}
    return {name: x.numpy() for name, x in padded.items()}


def mistakes(peer: Peer, rows: np.ndarray, labels: list[int]) -> int:
    wrong = 0
    for x, label in zip(rows, labels, strict=True):
        arm = peer.choose(x)
        peer.learn(x, arm, float(arm == label))
        wrong += arm != label
    return wrong


def best_of(
    settings: Mapping[str, MakePeer], environment: Labelled, among: list[Choice] | None = None
) -> tuple[str, list[Choice]]:
    """The figure of the choice that does best on the first run, and all choices, best first."""
    labels, inputs = environment.labels[environment.order].tolist(), peer_inputs(environment)

    def play(setting: str, form: str, run: int) -> int:
        rows = inputs[form][run]
        peer = settings[setting](len(environment.arms), rows.shape[1], run)
        return mistakes(peer, rows, labels[run])

    first = {choice: play(*choice, 0) for choice in among or itertools.product(settings, inputs)}
    ranked = sorted(first, key=first.__getitem__)
    counts = [first[ranked[0]], *(play(*ranked[0], run) for run in range(1, len(labels)))]
    return cell(torch.tensor(counts).double()), ranked


def peer_cells(environment: Labelled) -> list[str]:
    """MABWiser's LinUCB is slow, so it gets the plain one's three best settings, and no text."""
    linucb, ranked = best_of(linucb_settings(LinUCB), environment)
    mabwiser = ""
    if environment.inputs is not None:
        mabwiser, _ = best_of(linucb_settings(MABWiser), environment, ranked[:3])
    return [best_of(VOWPAL_SETTINGS, environment)[0], mabwiser, linucb]


def through_bandit(environment: Labelled, device: torch.device) -> str:
    """The same rows, one at a time, through `Bandit` with its defaults."""
    contexts = environment.contexts.texts or environment.inputs
    counts = []
    for run, order in enumerate(environment.order.tolist()):
        bandit = Bandit(environment.arms, reward="binary", seed=run, device=device)
        wrong = 0
        for row in order:
            decision = bandit.choose(contexts[row])
            right = decision.arm == environment.arms[environment.labels[row]]
            bandit.learn(decision.id, float(right))
            wrong += not right
        counts.append(wrong)
    return cell(torch.tensor(counts).double())


def row(name: str, arguments: argparse.Namespace) -> list[str]:
    make = real_data.available(arguments.data)[name]
    options = {"runs": arguments.runs, "seed": arguments.seed}
    ours = cell(regrets(Evidence, make(**options), arguments.device))
    bandit = through_bandit(make(**options), arguments.device)
    return [name, ours, bandit, *([] if arguments.no_peers else peer_cells(make(**options)))]


def main() -> None:
    options = timing.parser(__doc__)
    real_data.add_data_option(options)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--runs", type=int, default=3)
    options.add_argument("--only", nargs="+", choices=["digits", *real_data.FILES])
    options.add_argument("--no-peers", action="store_true")
    arguments = timing.parse(options)
    header = ["Data", "`evidence`", "`Bandit`", "Vowpal Wabbit", "MABWiser", "NumPy LinUCB"]
    print(timing.markdown_table(header[:3] if arguments.no_peers else header, []))
    for name in arguments.only or real_data.available(arguments.data):
        print(timing.markdown_row(row(name, arguments)), flush=True)


if __name__ == "__main__":
    main()
