"""A batch of contexts, sorted into the kinds of input that feature maps read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

Kind = Literal["numbers", "texts", "images"]

REMEDIES = {
    "numbers": "use `features=text_maps()`",
    "texts": "name the text column (`text=…`), or use `features=random_maps()` for numbers",
    "images": "use `Images`, or `features=random_maps()` for numbers "
    "and `features=text_maps()` for text",
}


class WrongKindError(ValueError):
    """A map reads a kind of input that the contexts do not have."""


@dataclass(frozen=True, eq=False)
class Contexts:
    """A batch of contexts, in the forms that maps read.

    A row of a table may have both `numbers`, `[batch, ...]`, and `texts`.

    `images` holds PIL images or paths. `names` is what messages call each context. `late`,
    `[batch, late columns]`, encodes the columns and categories that `numbers` has no place for.
    """

    numbers: Tensor | None = None
    texts: Sequence[str] | None = None
    images: Sequence[Any] | None = None
    names: Sequence[Any] | None = None
    late: Tensor | None = None

    @property
    def kind(self) -> Kind:
        """What a module is given unless it says, in an attribute `reads`, what it wants."""
        if self.images is not None:
            return "images"
        return "numbers" if self.texts is None else "texts"

    def __len__(self) -> int:
        return len(getattr(self, self.kind))

    def read(self, kind: Kind | None = None) -> Any:
        part = getattr(self, kind or self.kind)
        if kind and part is None:
            raise WrongKindError(
                f"it reads {kind}, but the contexts are {self.kind}: {REMEDIES[kind]}"
            )
        return part

    def take(self, rows: Tensor) -> "Contexts":
        """The contexts at `rows`, `[count]`, under the names that they have here."""
        positions = rows.tolist()

        def pick(items: Sequence[Any] | None) -> list[Any] | None:
            return None if items is None else [items[position] for position in positions]

        parts = self.numbers, self.late
        numbers, late = (x if x is None else x.index_select(0, rows.to(x.device)) for x in parts)
        names = pick(self.names) or positions
        return Contexts(numbers, pick(self.texts), pick(self.images), names, late)

    def name(self, position: int) -> str:
        name = position if self.names is None else self.names[position]
        return f"row {name}" if self.images is None else f"image {name}"


def is_row(context: Any) -> bool:
    """A dict, or a pandas row; told without importing pandas."""
    return isinstance(context, Mapping) or hasattr(context, "iloc")
