"""Which of the steps around the feature maps are taken."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from torchbandits.editions import CURRENT_EDITION, FIRST_EDITION, require_edition

Switches = Mapping[str, bool | None] | None

OUTPUT_STEPS = ("centre_outputs", "intercept", "unit_length")


@dataclass(frozen=True)
class Preparation:
    """`docs/pipeline.md` explains each step."""

    standardise_inputs: bool = True
    centre_outputs: bool = True
    intercept: bool = True
    unit_length: bool = True
    late_columns: bool = True
    edition: int = CURRENT_EDITION

    @classmethod
    def of(cls, switches: Any, edition: int = CURRENT_EDITION, **defaults: bool) -> Self:
        """From a user's `switches`, of which those that are None take their defaults."""
        require_edition(edition)
        steps = [field.name for field in fields(cls) if field.name != "edition"]
        if not isinstance(switches := switches or {}, Mapping):
            raise ValueError(f"preparation must map steps to true or false, not {switches!r:.60}")
        for step, value in switches.items():
            if step not in steps:
                raise ValueError(f"preparation has no step {step!r:.60}, only {', '.join(steps)}")
            if not isinstance(value, bool | None):
                raise ValueError(f"preparation.{step} must be true or false, not {value!r:.60}")
        given = {step: value for step, value in switches.items() if value is not None}
        return cls(**defaults | given, edition=edition)

    @classmethod
    def for_data_set(cls, switches: Any, edition: int = CURRENT_EDITION) -> Self:
        """In the first edition, jobs and rankings did not centre a map's output as `Bandit` did."""
        centres = edition != FIRST_EDITION
        return cls.of(switches, edition, centre_outputs=centres, intercept=centres)
