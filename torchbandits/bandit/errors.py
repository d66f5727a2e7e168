"""The error for a name that a bandit does not know."""

from collections.abc import Collection

SHOWN = 12


class UnknownError(KeyError, ValueError):
    """An id, an arm or a map that is not there. Catch it as either of its bases."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would put the message in quotes


def unknown(what: str, name: object, known: Collection[object]) -> UnknownError:
    shown = ", ".join(map(repr, list(known)[:SHOWN])) + (", …" if len(known) > SHOWN else "")
    return UnknownError(
        f"there is no {what} {name!r:.80}; the {what}s are {shown or 'not known yet'}"
    )
