"""Labelled data from scikit-learn, from a user's table and from a folder of images."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torchbandits.data.images import read_images
from torchbandits.environments.labelled import Labelled


class Digits(Labelled):
    """scikit-learn's 1,797 handwritten digits of 8 × 8 pixels. The options are `Labelled`'s."""

    def __init__(self, *, features: Mapping[str, Any] | None = None, **options: Any) -> None:
        try:
            from sklearn.datasets import load_digits
        except ImportError:
            raise ImportError("`Digits` needs: pip install 'torchbandits[digits]'") from None
        pixels, labels = load_digits(return_X_y=True)
        super().__init__(
            torch.from_numpy(pixels).float() / 16, labels, features=features, **options
        )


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
        decimal: str = ".",
        thousands: str | None = None,
        encoding: str = "utf-8",
        skip_rows: int = 0,
        features: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        from torchbandits.data.encoding import encode_labels  # these load pandas
        from torchbandits.data.tables import find_column, read_table

        categories, ignore = _listed(categories), _listed(ignore)
        as_text = [label, text, *categories, *ignore]
        frame = read_table(
            path,
            header,
            separator,
            decimal,
            encoding,
            skip_rows,
            thousands=thousands,
            as_text=as_text,
        )
        label = find_column(frame, label, "label")
        text = None if text is None else find_column(frame, text, "text")
        for column in categories:
            find_column(frame, column, "categories")
        unused = {label, *(find_column(frame, column, "ignore") for column in ignore)}
        if text in unused:
            raise ValueError(f"`text={text}` is also `label` or in `ignore`")
        labels, arms = encode_labels(frame[label], "label")
        contexts = frame.drop(columns=list(unused))
        super().__init__(contexts, labels, arms, features=features, text=text, **options)


class Images(Labelled):
    """A folder with a subfolder of images for each class. The options are `Labelled`'s."""

    def __init__(
        self, path: str | Path, *, features: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        super().__init__(*read_images(path), features=features, **options)


def _listed(columns: Sequence[str | int] | int | None) -> Sequence[str | int]:
    return [columns] if isinstance(columns, str | int) else columns or ()
