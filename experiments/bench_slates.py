"""Slates from large catalogues, and routing within a budget: reward, speed and memory."""

import argparse
import resource
from functools import partial
from itertools import islice

import numpy as np
import pandas as pd
import real_data
import timing
from slate_problems import SIZE, Ours, VowpalSlates, bilinear_shop, play, vowpal_settings

from torchbandits import Bandit
from torchbandits.features import Centre, KernelMap, TextEmbedding

FIRST_SEED = 10  # the defaults were chosen on seeds below it
WARM_UP = 250  # slates, after which nothing is learned again from the start
CATALOGUES = 10_000, 100_000, 1_000_000
BUDGET = 0.3


def clicks(arguments: argparse.Namespace) -> str:
    def share(make, seed: int) -> tuple[float, float]:
        items, requests = bilinear_shop(50_000, 8, seed)
        shown, best, blind = play(make(items, seed), islice(requests, 1_500), seed)[-300:].mean(0)
        return shown / best, blind

    seeds = range(FIRST_SEED, FIRST_SEED + arguments.seeds)
    settings = vowpal_settings()
    best = max(settings, key=lambda name: share(settings[name], FIRST_SEED))
    rows = []
    for name, make in {"`Bandit`": Ours, f"Vowpal Wabbit, {best}": settings[best]}.items():
        shares, blind = np.array([share(make, seed) for seed in seeds]).T
        rows.append([name, ", ".join(f"{each:.1%}" for each in shares), f"{blind.mean():.1%}"])
    return timing.markdown_table(["", "Share of the best click rate", "Blind click rate"], rows)


def texts(arguments: argparse.Namespace) -> str:
    items, asked = (
        pd.read_csv(arguments.data / f"banking77/{part}.csv") for part in ("test", "train")
    )
    embed, intents, rows = TextEmbedding(), items["category"].to_numpy(), []
    for seed in range(FIRST_SEED, FIRST_SEED + arguments.seeds):
        sample = asked.sample(4_000, random_state=seed)
        pays = sample["category"].to_numpy()[:, None] == intents
        ours = play(Ours(items["text"], seed), zip(sample["text"], pays * 1.0, strict=True), seed)
        vectors = (embed(list(part["text"])) for part in (sample[-1_000:], items))
        last, every = (each / each.norm(dim=1, keepdim=True) for each in vectors)
        nearest = np.take_along_axis(pays[-1_000:], (last @ every.T).topk(SIZE).indices.numpy(), 1)
        rows.append([seed, f"{ours[-1_000:, 0].mean():.1%}", f"{nearest.mean():.1%}"])
    return timing.markdown_table(["Seed", "`Bandit`", "Nearest five by cosine"], rows)


def budget(arguments: argparse.Namespace) -> str:
    table, rows = pd.read_csv(arguments.data / "rewards/routellm.csv.gz"), []
    blind = (1 - BUDGET) * table["mixtral"].mean() + BUDGET * table["gpt4"].mean()
    # Embedded once for all seeds. `features` are the rest of the default map of a text.
    costs, features = {"mixtral": 0, "gpt4": 1}, {"text": KernelMap(Centre(), kernel="embedding")}
    table["prompt"] = list(TextEmbedding()(list(table["prompt"])).numpy())
    for seed in range(FIRST_SEED, FIRST_SEED + arguments.seeds):
        bandit, outcomes = Bandit(costs, features, costs=costs, budget=BUDGET, seed=seed), []
        for row in table.sample(frac=1, random_state=seed).to_dict("records"):
            decision = bandit.choose(row["prompt"])
            bandit.learn(decision.id, row[decision.arm])
            outcomes.append([costs[decision.arm], row[decision.arm]])
        share, quality = np.mean(outcomes, 0)
        rows.append([seed, f"{share:.1%}", f"{quality:.4f}", f"{blind:.4f}"])
    return timing.markdown_table(["Seed", "Calls to GPT-4", "Quality", "Blind routing"], rows)


def slate_seconds(players: list, requests, arguments: argparse.Namespace) -> np.ndarray:
    """`[players, 2]`: medians of a slate and of its rewards. Taking turns, all meet one load."""
    measure = partial(timing.measure, repeats=1, warmups=0, clock=arguments.clock)
    random, seconds = np.random.default_rng(0), []
    for user, chances in islice(requests, 4 * arguments.repeats):
        for player in players:
            chosen = measure(partial(player.choose, user))
            clicked = (random.random(SIZE) < chances.take(chosen.result, mode="wrap")).tolist()
            seconds.append([chosen.seconds, measure(partial(player.learn, user, clicked)).seconds])
    return np.median(np.reshape(seconds, (-1, len(players), 2)), 0)


def warmed_up(count: int, width: int) -> Ours:
    items, requests = bilinear_shop(count, width, FIRST_SEED)
    play(ours := Ours(items), islice(requests, WARM_UP), FIRST_SEED)
    return ours


def speed(arguments: argparse.Namespace) -> str:
    items, requests = bilinear_shop(2_000, 32, FIRST_SEED)
    ours, theirs = slate_seconds([warmed_up(2_000, 32), VowpalSlates(items)], requests, arguments)
    rows = [
        [name, timing.duration(a), timing.duration(b), f"{b / a:.1f}×"]
        for name, a, b in zip(("a slate", "its five rewards"), ours, theirs, strict=True)
    ]
    return timing.markdown_table(["2,000 items", "`Bandit`", "Vowpal Wabbit", "Ratio"], rows)


def growth(arguments: argparse.Namespace) -> str:
    measure, rows = partial(timing.measure, repeats=3, warmups=0, clock=arguments.clock), []
    for count in CATALOGUES:
        items, requests = bilinear_shop(count, 64, FIRST_SEED)
        ours = warmed_up(count, 64)
        slate = slate_seconds([ours], requests, arguments)[0, 0]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        changed = {at: -items[at] for at in range(0, count, count // 1_000)}
        change = measure(partial(ours.bandit.update_arms, changed)).seconds
        rows.append([f"{count:,}", *map(timing.duration, (slate, change)), f"{peak:,.0f} MB"])
    header = ["Items", "A slate", "Changing 1,000", "Peak of the process"]
    return timing.markdown_table(header, rows)


if __name__ == "__main__":
    options = timing.parser(__doc__)
    real_data.add_data_option(options)
    options.add_argument("--seeds", type=int, default=3)
    tables = {"growth": growth, "speed": speed, "clicks": clicks}
    if options.parse_known_args()[0].data is not None:
        tables |= {"texts": texts, "budget": budget}
    timing.print_tables(options, tables)
