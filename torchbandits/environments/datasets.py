"""Data sets from scikit-learn, from a user's table and from a folder of images."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchbandits.data.images import read_images
from torchbandits.environments.rows import KnownRewards, Labelled

READING = ("header", "separator", "decimal", "thousands", "encoding", "skip_rows", "sheet")
TRAINING_DIGITS = 600  # the first rows, on which `digit_checkpoints` trains


class Digits(Labelled):
    """scikit-learn's 1,797 handwritten digits of 8 × 8 pixels. The options are `Labelled`'s.

    `held_out` leaves out the rows that `digit_checkpoints` was trained on.
    """

    def __init__(
        self, *, features: Mapping[str, Any] | None = None, held_out: bool = False, **options: Any
    ) -> None:
        pixels, labels = (part[TRAINING_DIGITS if held_out else 0 :] for part in _digits())
        super().__init__(pixels, labels, features=features, **options)


def digit_checkpoints(epochs: Sequence[int] = (1, 5, 40)) -> dict[str, nn.Module]:
    """A perceptron of three hidden layers, after each of `epochs` passes over the first 600 digits.

    It stands in for a user's own network. Its weights follow from torch's global seed.
    """
    pixels, labels = (part[:TRAINING_DIGITS] for part in _digits())
    network, checkpoints = nn.Sequential(), dict[str, nn.Module]()
    for number, sizes in enumerate(pairwise((64, 64, 48, 32)), 1):
        network.add_module(f"linear{number}", nn.Linear(*sizes))
        network.add_module(f"layer{number}", nn.ReLU())
    network.add_module("head", nn.Linear(32, 10))
    optimiser = torch.optim.AdamW(network.parameters(), 0.005)
    for epoch in range(max(epochs) + 1):
        if epoch in epochs:
            checkpoints[f"epoch{epoch}"] = copy.deepcopy(network).eval()
        for batch, classes in zip(pixels.split(120), labels.split(120), strict=True):
            with torch.enable_grad():
                nn.functional.cross_entropy(network(batch), classes).backward()
            optimiser.step()
            optimiser.zero_grad()
    return checkpoints


def _digits() -> tuple[Tensor, Tensor]:
    try:
        from sklearn.datasets import load_digits
    except ImportError:
        raise ImportError("`Digits` needs: pip install 'torchbandits[digits]'") from None
    pixels, labels = load_digits(return_X_y=True)
    return torch.from_numpy(pixels).float() / 16, torch.from_numpy(labels)


class Table(Labelled):
    """A table whose column `label` holds each row's class.

    Columns are given by name or by position from 0. `text` is one of free text, `categories`
    are not to be read as numbers, and those in `ignore` are left out. `read_table` explains the
    settings of the file, and `Labelled` the other options.
    """

    def __init__(
        self,
        path: str | Path,
        label: str | int,
        text: str | int | None = None,
        *,
        categories: Sequence[str | int] = (),
        ignore: Sequence[str | int] = (),
        header: bool | None = None,
        separator: str | None = None,
        decimal: str | None = None,
        thousands: str | None = None,
        encoding: str = "utf-8",
        skip_rows: int = 0,
        sheet: str | None = None,
        features: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        from torchbandits.data.tables import encode_labels  # pandas is slow to load

        options |= {"categories": categories, "ignore": ignore, "header": header, "sheet": sheet}
        options |= {"separator": separator, "decimal": decimal, "thousands": thousands}
        options |= {"encoding": encoding, "skip_rows": skip_rows}
        contexts, classes, options = _read(path, "label", [label], text, **options)
        labels, arms = encode_labels(classes.iloc[:, 0], "label", label in _listed(categories))
        super().__init__(contexts, labels, arms, features=features, **options)


class Rewards(KnownRewards):
    """A table with a column of rewards for each of the `arms`. The other columns are the context.
    The `options` are `Table`'s for reading the file, and `KnownRewards`'s.
    """

    def __init__(
        self,
        path: str | Path,
        arms: Sequence[str | int],
        text: str | int | None = None,
        *,
        features: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        from torchbandits.data.tables import encode_rewards

        if len(arms := _listed(arms)) < 2:
            raise ValueError("`arms` must list two columns of rewards or more, as in `arms=[a,b]`")
        contexts, cells, options = _read(path, "arms", arms, text, **options)
        contexts = None if contexts.empty else contexts
        super().__init__(contexts, encode_rewards(cells), list(cells), features=features, **options)


class Images(Labelled):
    """A folder with a subfolder of images for each class. The options are `Labelled`'s."""

    def __init__(
        self, path: str | Path, *, features: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        super().__init__(*read_images(path), features=features, **options)


def _read(
    path: str | Path,
    key: str,
    outcomes: Sequence[str | int],
    text: str | int | None,
    categories: Sequence[str | int] = (),
    ignore: Sequence[str | int] = (),
    **options: Any,
) -> tuple[Any, Any, dict[str, Any]]:
    """The context's columns, the `outcomes` as they are written, and the options for `Rows`.

    `key` is the argument that names the outcomes.
    """
    from torchbandits.data.tables import find_column, read_table

    categories, ignore = _listed(categories), _listed(ignore)
    reading = {name: options.pop(name) for name in READING if name in options}
    reading["as_rewards"] = outcomes if key == "arms" else ()
    frame = read_table(path, **reading, as_text=[*outcomes, text, *categories, *ignore])
    names = [find_column(frame, column, key) for column in outcomes]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"`{key}` lists the column {twice[0]!r} twice")
    text = None if text is None else find_column(frame, text, "text")
    for column in categories:
        find_column(frame, column, "categories")
    unused = {*names, *(find_column(frame, column, "ignore") for column in ignore)}
    if text in unused:
        raise ValueError(f"`text={text}` is also in `{key}` or in `ignore`")
    return frame.drop(columns=list(unused)), frame[names], options | {"text": text}


def _listed(columns: Sequence[str | int] | int | None) -> Sequence[str | int]:
    return [columns] if isinstance(columns, str | int) else columns or ()
