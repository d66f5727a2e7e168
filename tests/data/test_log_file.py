"""The log's file stays readable through rotation, other writers, kills and a full disk."""

import csv
import os
import resource
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from torchbandits import Bandit
from torchbandits.data import LogRow, read_log
from torchbandits.data.csv_log import LogWriter


@pytest.fixture
def path(tmp_path):
    return tmp_path / "log.csv"


def row(number, **context):
    return LogRow(f"id{number}", "a", 0.5, 1.0, {"n": number} | context, ("a", "b"))


def numbers(path):
    return [row.context["n"] for row in read_log(path).rows]


@contextmanager
def disk_full_at(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("later", [{"x": 1.0}, {"x": 1.0, "new": "column"}])
def test_a_full_disk_leaves_the_log_and_every_decision_of_a_batch(path, later):
    bandit = Bandit(["a", "b"], policy="uniform", log=path)
    bandit.learn(bandit.choose({"x": 0.0}).id, 0)
    before, ids = path.read_bytes(), [bandit.choose(later).id for _ in range(10)]
    with disk_full_at(len(before) + 500), pytest.raises(OSError, match="too large"):
        bandit.learn_batch(ids, [1] * 10)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])
    assert (bandit.pending, bandit.policy.rounds) == (10, 1)
    bandit.learn_batch(ids, [1] * 10)
    assert [row.id for row in read_log(path).rows[1:]] == ids


@pytest.mark.parametrize("how", ["renamed", "copied and emptied"])
def test_a_rotated_log_begins_with_a_header(path, how):
    writer, old = LogWriter(path), path.with_suffix(".1")
    writer.write([row(0, only="early")])
    if how == "renamed":
        path.rename(old)
    else:
        old.write_bytes(path.read_bytes())
        path.write_bytes(b"")
    LogWriter(path).write([row(1, other="writer's column")])
    writer.write([row(2)])
    assert (numbers(path), numbers([old, path])) == ([1, 2], [0, 1, 2])


def test_a_rotation_in_the_middle_of_a_write_loses_no_header(path, monkeypatch):
    writer, append = LogWriter(path), LogWriter._append
    writer.write([row(0)])
    monkeypatch.setattr(LogWriter, "_append", lambda *given: os.truncate(path, 0) or append(*given))
    writer.write([row(1)])
    assert numbers(path) == [1]


def test_writers_that_each_add_columns_lose_no_row(path):
    def write(first):
        writer = LogWriter(path)
        for number in range(first, 80, 4):
            writer.write([row(number, **{f"c{number // 3}": number})])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    contexts = sorted((row.context for row in read_log(path).rows), key=lambda row: row["n"])
    assert contexts == [{"n": number, f"c{number // 3}": number} for number in range(80)]
    assert path.read_text().count("torchbandits_log") == 1


@pytest.mark.parametrize("kept", [1, 6, 24, 40])
def test_half_a_row_from_a_killed_writer_is_dropped(path, kept):
    writer = LogWriter(path)
    writer.write([row(0), row(1)])
    size = path.stat().st_size
    writer.write([row(2)])
    os.truncate(path, size + kept)
    with pytest.warns(UserWarning, match="half a row"):
        assert numbers(path) == [0, 1]
    with pytest.warns(UserWarning, match="half a row"):
        writer.write([row(3)])
    assert numbers(path) == [0, 1, 3]


@pytest.mark.parametrize("content", ["a,b\n1,2\n", "{header}4,later\n", "{header}1,half"])
def test_a_file_that_is_no_whole_log_is_left_alone(path, content):
    content = content.format(header="torchbandits_log,id,time,arm,propensity,reward,available\n")
    path.write_text(content)
    with pytest.raises(ValueError, match=r"not a log of format 3|half a row"):
        LogWriter(path)
    assert path.read_text() == content


def test_a_new_column_keeps_a_link_and_the_files_mode(path, tmp_path):
    target = tmp_path / "target.csv"
    target.touch(0o640)
    path.symlink_to(target)
    writer = LogWriter(path)
    for each in row(0), row(1, new="column"):
        writer.write([each])
    assert (path.is_symlink(), stat.S_IMODE(target.stat().st_mode)) == (True, 0o640)
    with target.open(newline="") as file:
        assert [cells["context.new"] for cells in csv.DictReader(file)] == ["", "column"]


@pytest.mark.parametrize("limit", ["data.csv_log.WIDEN_BELOW", "limits.MAX_COLUMNS"])
def test_a_long_or_wide_log_takes_new_columns_in_one_cell(path, monkeypatch, limit):
    writer = LogWriter(path)
    writer.write([row(0)])
    before = path.read_bytes()
    monkeypatch.setattr(f"torchbandits.{limit}", 15)
    writer.write([row(1, new="column")])
    assert path.read_bytes().startswith(before)
    assert read_log(path).rows[1].context == {"n": 1, "new": "column"}


def test_a_pipe_gets_one_header(path, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        writer = LogWriter(pipe)
        for each in row(0), row(1, new="column"):
            writer.write([each])
        path.write_bytes(reader.read())
    assert numbers(path) == [0, 1]
    assert path.read_text().count("torchbandits_log") == 1
