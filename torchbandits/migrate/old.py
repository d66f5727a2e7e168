"""What the conversions of a policy and of a pipeline are told about an old file."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Old:
    """A conversion writes the defaults that the file was made with into `recipe`.

    `settings` are the arguments of a `Bandit`, or the config of a job. `maps` and `widths` are
    the pipeline's, where the file names them. `edition` is 1 for the defaults of version 0.1.0.
    """

    format: int
    edition: int
    policy: str  # the name of its class
    settings: dict[str, Any]
    is_job: bool = False
    maps: list[str] = field(default_factory=list)
    widths: list[int] = field(default_factory=list)
    record: dict[str, Any] = field(default_factory=dict)  # all of a saved bandit's
    recipe: dict[str, dict[str, Any]] = field(default_factory=dict)
