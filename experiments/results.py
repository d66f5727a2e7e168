"""Measured cells of a table, kept so that a long benchmark can be run in parts."""

import json
from pathlib import Path

from filelock import FileLock

from torchbandits.files import replacing

FORMAT = 1


class Results:
    """The cells measured so far on one seed, kept in a file if there is one."""

    def __init__(self, path: Path | None, seed: int) -> None:
        self.path, self.seed, self.seeds = path, str(seed), {}

    def row(self, problem: str) -> dict[str, dict]:
        if self.path is not None and self.path.exists():
            content = json.loads(self.path.read_text(encoding="utf-8"))
            if content.get("format") != FORMAT:
                raise SystemExit(f"{self.path} does not hold results of format {FORMAT}")
            self.seeds = content["seeds"]
        return self.seeds.setdefault(self.seed, {}).setdefault(problem, {})

    def add(self, problem: str, contender: str, measured: dict) -> None:
        if self.path is None:
            self.row(problem)[contender] = measured
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self.path}.lock"), replacing(self.path) as scratch:  # runs may share it
            self.row(problem)[contender] = measured
            scratch.write_text(
                json.dumps({"format": FORMAT, "seeds": self.seeds}), encoding="utf-8"
            )
