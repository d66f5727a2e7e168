"""docs/reference.md is what the docstrings give now, and says something of every name."""

import re
import runpy
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def test_the_reference_is_current_and_complete():
    text = runpy.run_path(str(DOCS / "write_reference.py"))["reference"]()
    assert (DOCS / "reference.md").read_text(encoding="utf-8") == text, "run `make reference`"
    entries = re.split(r"^ *- (?=\*\*)", text, flags=re.MULTILINE)[1:]
    assert len(entries) > 100
    assert not [entry for entry in entries if not re.search(r"(\*\*|\)`):\s", entry)]
