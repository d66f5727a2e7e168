import csv
import gzip
import io

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchbandits import limits
from torchbandits.data.tables import read_table
from torchbandits.environments import Table
from torchbandits.features import linear_maps

CLEAN = "size,colour,region\n1.5,red,NA\n2.25,blue,EU\n,red,EU\n-4,blue,NA\n10,red,None\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def environment(tmp_path, content, **options):
    path = tmp_path / "rows.data"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Table(path, **{"label": "region", "features": linear_maps()} | options)


def assert_like_clean(tmp_path, content, **options):
    clean, found = environment(tmp_path, CLEAN), environment(tmp_path, content, **options)
    assert found.arms == clean.arms == ("EU", "NA", "None")
    assert found.labels.equal(clean.labels)
    assert found.columns.equal(clean.columns)


def workbook(*titles):
    """A sheet for each title."""
    book, file = openpyxl.Workbook(), io.BytesIO()
    rows = pd.read_csv(io.StringIO(CLEAN), keep_default_na=False, na_values="")
    for title in titles:
        sheet = book.create_sheet()
        for row in [title, [], list(rows), *rows.to_numpy(na_value=None).tolist()]:
            sheet.append(row)
    book.active.append(["Notes, which are no table"])
    book.save(file)
    return file.getvalue()


SAVED_AS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace("\n,", "\n?,").replace(",", "   "),
    "a byte-order mark": "\ufeff" + CLEAN,
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "padded cells": CLEAN.replace(",", " , "),
    "empty rows": "\n" + CLEAN.replace("EU\n", "EU\n\n,,\n"),
    "quoted line breaks": CLEAN.replace("red", '"red,\nor so"'),
    "capitals": CLEAN.replace("region", "Region"),
    "a last separator": CLEAN.replace("\n", ",\n"),
    "decimal commas": EUROPEAN,
    "a title": "Sales of May, 2024\n\n" + EUROPEAN,
    "a padded title": "Sales of May,,\nMade on,Monday,\n,,\n" + CLEAN,
    "a line that names the separator": "sep=;\n" + EUROPEAN,
    "padded quotes": CLEAN.replace("red", ' "red" '),
    "a workbook": workbook(["Sales of May"]),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "Parquet": pd.read_csv(io.StringIO(CLEAN), keep_default_na=False, na_values="").to_parquet(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, form):
    assert_like_clean(tmp_path, SAVED_AS[form])


@pytest.mark.parametrize(
    ("content", "message", "remedy"),
    [
        (workbook(["May"], ["June"]), "`sheet`", {"sheet": "Sheet1"}),
        (CLEAN.partition("\n")[2], "`header=False`", {"header": False, "label": 2}),
        (CLEAN.replace("red", "röd").encode("cp1252"), "`encoding`", {"encoding": "cp1252"}),
        (CLEAN.encode("utf-16"), "`encoding`", {"encoding": "utf-16"}),
    ],
)
def test_an_ambiguous_file_names_the_argument_that_mends_it(tmp_path, content, message, remedy):
    with pytest.raises(ValueError, match=message):
        environment(tmp_path, content)
    assert_like_clean(tmp_path, content, **remedy)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("size,colour,region\n", "no rows"),
        (CLEAN + "1,red,EU,extra\n", "row 7 has more than 3 cells"),
        (CLEAN + "1,red,\n", "row 7 has nothing in the column 'region'"),
        (CLEAN + "l0,red,EU\n", "row 7 of the column 'size'"),
        (CLEAN + "inf,red,EU\n", "'size' holds infinity"),
        (CLEAN.replace("colour", "size"), "two columns are named 'size'"),
        (SAVED_AS["a workbook"][:-30], "no readable .xlsx"),
        (CLEAN + "1,red,eu\n", "row 7 has 'eu' in the column 'region'"),
        (SAVED_AS["gzip"][:-12], "damaged gzip"),
        (SAVED_AS["Parquet"][:-12], "not a readable Parquet"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        environment(tmp_path, content)


@pytest.mark.parametrize("form", ["tabs", "gzip", "Parquet", "a workbook"])
@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_COLUMNS", "MAX_CELLS", "MAX_TABLE_CHARACTERS"])
def test_a_file_past_a_limit_is_refused_before_it_is_parsed(tmp_path, monkeypatch, form, limit):
    monkeypatch.setattr(limits, limit, 2)
    monkeypatch.setattr(pd, "read_csv", lambda *_, **__: pytest.fail("it was parsed"))
    with pytest.raises(ValueError, match="limit"):
        environment(tmp_path, SAVED_AS[form])


@pytest.mark.parametrize(
    ("rows", "options", "expected"),
    [
        ("950;1\n1.200;2", {}, None),
        ("950;1\n1,200;2", {}, None),
        ('950,1\n"1,200",2', {}, None),
        ("950;1,5\n1.200;2.5", {}, None),
        ("950;1\n1.200;2", {"decimal": ","}, 1200),
        ("950;1\n1.200;2", {"decimal": "."}, 1.2),
        ("950;1\n1.200;2", {"thousands": "."}, 1200),
        ("950;0,5\n1.200;2", {}, 1200),
        ("950;0.5\n1.200;2", {}, 1.2),
        ("950;1.000.000\n1.200;2", {}, 1200),
        ("950;1\n1 200;2", {}, 1200),
        ("950,1\n1.200,2", {}, 1.2),
        ('950,0.5\n"1,200",2', {}, 1200),
    ],
)
def test_a_mark_before_three_digits_is_read_as_the_other_numbers_show(
    tmp_path, rows, options, expected
):
    (path := tmp_path / "rows.csv").write_text(f"a{rows[3]}b\n{rows}\n")
    if expected is None:
        with pytest.raises(ValueError, match="set `decimal`"):
            read_table(path, **options)
    else:
        assert read_table(path, **options)["a"].tolist() == [950, expected]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("first", ["word " * 20_000, "well, then; " * 5_000, "a b"], ids=len)
def test_texts_do_not_hide_the_separator(tmp_path, separator, first):
    rows = [(text.strip(), 1.0) for text in (first, "c d", "e f")]
    with (path := tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("the text", "size"), *rows])
    assert list(read_table(path).itertuples(index=False, name=None)) == rows


words = st.text('ab ,;\t"\n=ü', min_size=1, max_size=8).map(lambda text: f"w{text}w")
numbers = st.floats(allow_nan=False, allow_infinity=False)


@settings(max_examples=12)
@given(st.lists(st.tuples(words, numbers, words), min_size=1, max_size=12), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_saves_is_read_back(tmp_path_factory, rows, separator):
    path = tmp_path_factory.mktemp("tables") / "rows.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([("first", "value", "last"), *rows])
    assert list(read_table(path).itertuples(index=False, name=None)) == rows


def test_long_quoted_texts_of_many_lines_do_not_hide_the_separator(tmp_path):
    question = "Pick one; say why | be brief:\n" + "".join(f"{n}; a|b; {n}\n" for n in range(40))
    rows = "".join(f'"{question}{n}",0.{n},1.0\n' for n in range(9))
    (path := tmp_path / "scores.csv").write_text("prompt,small,large\n" + rows)
    assert read_table(path, as_text=["prompt"]).shape == (9, 3)
