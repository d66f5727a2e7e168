"""A table's file as lines of text, gzipped or not, and held to the limits."""

import gzip
import io
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from torchbandits import limits
from torchbandits.limits import require_within

HEAD_LINES = 200


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str
    skip_rows: int
    without_last_line: bool = False

    def open(self) -> IO[str]:
        with self.path.open("rb") as file:
            opener = gzip.open if file.read(2) == b"\x1f\x8b" else open
        encoding = "utf-8-sig" if self.encoding.lower() in ("utf-8", "utf8") else self.encoding
        try:
            text = opener(self.path, "rt", encoding=encoding)
        except LookupError:
            raise ValueError(f"`encoding={self.encoding}` is not known") from None
        for _ in range(self.skip_rows):
            if not text.readline(limits.MAX_LINE_CHARACTERS):
                break
        if not self.without_last_line:
            return text
        with text:
            return io.StringIO(text.read().rpartition("\n")[0])

    def survey(self) -> tuple[list[str], int, str]:
        """The first lines, the count of all and the last, from a pass that meets any fault."""
        try:
            head, lines, last = self._read_through()
        except UnicodeError:
            raise ValueError(
                f"{self.path.name} is not {self.encoding} text: set `encoding`, "
                "to cp1252 or utf-16 for example"
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{self.path.name} is a damaged gzip file: {error}") from None
        if not "".join(head).strip():
            raise ValueError(f"{self.path.name} is empty")
        return head, lines, last

    def _read_through(self) -> tuple[list[str], int, str]:
        head: list[str] = []
        lines, characters, last = 0, 0, ""
        name, longest = self.path.name, limits.MAX_LINE_CHARACTERS
        with self.open() as text:
            while line := text.readline(longest + 1):
                lines, characters, last = lines + 1, characters + len(line), line
                if "\0" in line:  # UTF-16 without its mark, or no text at all
                    raise ValueError(
                        f"line {lines + self.skip_rows} of {name} holds a NUL character: remove "
                        "it, or set `encoding`, to utf-16-le for example"
                    )
                if lines <= HEAD_LINES and characters <= 2 * longest:
                    head.append(line)
                require_within(longest, len(line), name, "characters in one line")
                require_within(limits.MAX_ROWS, lines - 1, name, "rows")
                require_within(limits.MAX_TABLE_CHARACTERS, characters, name, "characters")
        return head, lines, last
