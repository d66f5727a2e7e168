"""The real data sets of the benchmarks, as environments."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from torchbandits.environments import Digits, Labelled, Table

FILES = {
    "shuttle": ("shuttle.data", {"label": 9, "header": False}),
    "BANKING77": ("banking77/train.csv", {"label": "category", "text": "text"}),
}


def add_data_option(options: argparse.ArgumentParser) -> None:
    options.add_argument("--data", type=Path, help="the folder that docs/benchmarks.md describes")


def digits() -> tuple[np.ndarray, np.ndarray]:
    """The pixels, from 0 to 1, and the labels."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    return (pixels / 16).astype(np.float32), labels


def available(folder: Path | None) -> dict[str, partial[Labelled]]:
    """For each data set, a function from `Labelled`'s options to its environment."""
    sets: dict[str, Any] = {"digits": partial(Digits)}
    if folder is not None:
        sets |= {
            name: partial(Table, folder / file, **keys) for name, (file, keys) in FILES.items()
        }
    return sets
