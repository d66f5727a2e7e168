"""Editions of the defaults. Each stored file keeps the edition that it was made with."""

FIRST_EDITION = 1  # the defaults of release 0.1
CURRENT_EDITION = 2


def require_edition(edition: object) -> None:
    if type(edition) is not int or not FIRST_EDITION <= edition <= CURRENT_EDITION:
        raise ValueError(f"edition must be from 1 to {CURRENT_EDITION}, not {edition!r}")
