"""Write reference.md from the signatures and docstrings of the public names: `make reference`."""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("reference.md")
WIDTH = 100
OPENING = """\
# Reference

Use this page to look up a public name: where to import it from, which arguments it takes, and what
it is for. `help(name)` in Python says more. `make reference` writes the page from the docstrings,
so change those and not the page."""
PACKAGES = (
    "torchbandits",
    "torchbandits.features",
    "torchbandits.environments",
    "torchbandits.policies",
    "torchbandits.policies.selection",
    "torchbandits.policies.logistic",
    "torchbandits.policies.neural",
    "torchbandits.estimators",
    "torchbandits.evaluation",
    "torchbandits.data",
)
WITH_MEMBERS = ("Bandit",)


def reference() -> str:
    parts = [OPENING]
    for package in map(importlib.import_module, PACKAGES):
        entries = []
        for name in sorted(package.__all__, key=str.casefold):
            entries.append(entry(name, getattr(package, name)))
            if name in WITH_MEMBERS:
                entries += members(getattr(package, name))
        parts += [f"## `{package.__name__}`", summary(package), "\n".join(entries)]
    return "\n\n".join(parts) + "\n"


def members(owner: type) -> Iterator[str]:
    for name, member in inspect.getmembers(owner):
        if not name.startswith("_"):
            yield entry(name, member, indent="  ")


def entry(name: str, value: Any, indent: str = "") -> str:
    text = f"**{name}**{arguments(value)}: {summary(value)}".removesuffix(": ")
    margins = {"initial_indent": f"{indent}- ", "subsequent_indent": f"{indent}  "}
    return textwrap.fill(text, WIDTH, break_long_words=False, break_on_hyphens=False, **margins)


def arguments(value: Any) -> str:
    """With their defaults, and without types."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return ""
    if inspect.isclass(value) and inspect.isabstract(value):
        return ""
    given = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
    if [each.name for each in given] == ["args", "kwargs"]:  # inherited, and unused
        given = []
    plain = [each.replace(annotation=each.empty, default=_shown(each.default)) for each in given]
    return f"`{inspect.Signature(plain)}`"


def summary(value: Any) -> str:
    """The first paragraph of its own docstring. An inherited one would be about something else."""
    text = value.__doc__ or ""
    if inspect.isclass(value) and text.startswith(f"{value.__name__}("):  # made up by a dataclass
        return ""
    return " ".join(inspect.cleandoc(text).partition("\n\n")[0].split())


class Verbatim(str):
    __repr__ = str.__str__


def _shown(default: Any) -> Any:
    """The text of a function or of another object may hold its address, which always differs."""
    if default is inspect.Parameter.empty or not re.search("[<>]", repr(default)):
        return default
    return Verbatim(getattr(default, "__name__", "…"))


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
