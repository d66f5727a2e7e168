"""Values come back from their text in the same type, and a spreadsheet takes none for a formula."""

import numpy as np
import pytest
from hypothesis import given, settings

from tests.data.arbitrary import assert_same, cells, contexts
from torchbandits.data.values import decode, encode


@settings(max_examples=200)
@given(cells | contexts)
def test_any_value_comes_back(value):
    text = encode(value)
    assert_same(decode(text), value)
    assert text == text.strip() != ""
    assert len(text.encode().decode().splitlines()) == 1
    assert text[0] not in "=+-@" or isinstance(value, int | float)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("paid", "paid"),
        ("gpt-4o, 3 apples", "gpt-4o, 3 apples"),
        ("7b", "7b"),
        ("01234", "'01234"),
        ("1e5", "'1e5"),
        ("$5", "'$5"),
        ("1/2", "'1/2"),
        ("MARCH1", "'MARCH1"),
        ("NA", "'NA"),
        ("TRUE", "'TRUE"),
        ("=A1", "'=A1"),
        ("'", "''"),
        ("", "'"),
        ("a ", '"a "'),
        ("二\n行\ud800", '"二\\n行\\ud800"'),
        (12, "12"),
        (-12.0, "-12.0"),
        (None, "null"),
        (True, "true"),
        ({"age": 30}, '{"age":30}'),
        (np.float32([[0.1], [2]]), '{"float32":[[0.1],[2.0]]}'),
    ],
    ids=ascii,
)
def test_the_spelling_is_that_of_format_2(value, text):
    assert encode(value) == text
    assert_same(decode(text), value)


@pytest.mark.parametrize("text", ["0,5", "=A1", "[1", '{"object":[1]}', "[" * 100_000], ids=len)
def test_text_that_was_never_written_is_refused(text):
    with pytest.raises(ValueError, match="is no number"):
        decode(text)
