"""Values come back from their text in the same type, and a spreadsheet takes none for a formula."""

import json
from datetime import date

import numpy as np
import pytest
from hypothesis import given, settings

from tests.data.arbitrary import assert_same, cells, contexts, nested, nested_rows
from torchbandits.data.codec import ContextCodec, decode, encode


@settings(max_examples=120)
@given(cells | contexts | nested)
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
        ({"b", "a"}, '{"set":["a","b"]}'),
        (date(2026, 1, 31), '{"date":["2026-01-31"]}'),
        ({"date": "today"}, '{"date":"today"}'),
        ({"date": [1]}, '{"dict":[["date",[1]]]}'),
        ({"age": 30}, '{"age":30}'),
        (np.float32([[0.1], [2]]), '{"float32":[[0.1],[2.0]]}'),
    ],
    ids=lambda value: ascii(sorted(value) if isinstance(value, set) else value),
)
def test_the_spelling_is_the_stored_one(value, text):
    assert encode(value) == text
    assert_same(decode(text), value)


@pytest.mark.parametrize("text", ["0,5", "=A1", "[1", '{"date":[1]}', "[" * 100_000], ids=len)
def test_text_that_was_never_written_is_refused(text):
    with pytest.raises(ValueError, match="is no number"):
        decode(text)


@settings(max_examples=40)
@given(nested_rows)
def test_a_nested_row_comes_back_from_a_stored_record(row):
    assert_same(ContextCodec().unpack(json.loads(json.dumps(ContextCodec().pack(row)))), row)
