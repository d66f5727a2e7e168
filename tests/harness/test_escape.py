import html
import re
from pathlib import PurePosixPath, PureWindowsPath

import markdown
import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchbandits.harness.escape import for_csv, for_folder, for_markdown

AWKWARD = ["=1+1", "../x", "a|b", "<b>", "${x}", "$x$", "*a* _b_ `c`", "[a](b)", "a\\|b", "&lt;"]


@pytest.mark.parametrize("text", AWKWARD)
def test_markdown_renders_a_cell_as_written(text):
    table = f"| name |\n| --- |\n| {for_markdown(text)} |"
    (cell,) = re.findall("<td>(.*)</td>", markdown.markdown(table, extensions=["tables"]))
    assert "<" not in cell
    assert html.unescape(cell) == text


def test_ordinary_names_stay_readable_in_markdown():
    assert for_markdown("random.fourier_0.5") == "random.fourier_0.5"


def test_only_what_a_spreadsheet_would_run_is_marked():
    texts = ["=1+1", " @a", "-b", "a=1"]
    assert [for_csv(text) for text in texts] == ["'=1+1", "' @a", "'-b", "a=1"]


@given(
    st.lists(
        st.text() | st.sampled_from([*AWKWARD, ".", "..", "x" * 999, "数" * 999, "nul"]),
        unique=True,
    )
)
def test_folder_names_are_distinct_single_components(texts):
    names = [for_folder(text) for text in texts]
    assert len(set(names)) == len(texts)
    for name in names:
        assert PurePosixPath(name).parts == PureWindowsPath(name).parts == (name,)
        assert name not in ("..", "nul") and len(name.encode()) < 255
