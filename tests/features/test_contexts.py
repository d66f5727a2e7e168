"""Rows as services hold them, and columns that move, through the pipeline."""

import copy
import datetime as dt
import json
import pickle
import uuid
from collections import namedtuple
from dataclasses import make_dataclass, replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from torchbandits.features import kernel_maps, linear_maps, with_defaults
from torchbandits.features.cells import checked_row
from torchbandits.features.maps import families, steps
from torchbandits.features.pipeline import Pipeline, Preparation
from torchbandits.features.rows import HashedRows
from torchbandits.recipe import Recipe

AS_ENCODED = Preparation(centre_outputs=False, intercept=False, unit_length=False)
MONDAY = dt.datetime(2026, 3, 2, 9)
WORDS = [a + b + "n" for a in "bdgk" for b in "aeiou"]
User, Home = make_dataclass("User", ["age", "home"]), namedtuple("Home", ["rooms"])


def streamed(rows, maps=None, preparation=AS_ENCODED):
    """The pipeline of a bandit that was rewarded for `rows`."""
    pipeline = Pipeline(maps or {"plain": nn.Identity()}, preparation)
    pipeline.fit_early(rows[:256])
    for start in range(256, len(rows), 32):
        pipeline.arrays(rows[start : start + 1])
        pipeline = pipeline.reviewed(rows[start : start + 32]) or pipeline
    return pipeline


def fitted(rows):
    pipeline = Pipeline({"plain": nn.Identity()}, AS_ENCODED)
    pipeline.fit(rows)
    return pipeline


def unexplained(features, facts):
    """The share of the facts' variance that no linear function of the features explains."""
    x, y = np.column_stack([features, np.ones(len(features))]), np.array(facts, float)
    x = x[:, x.any(0)]
    assert x.shape[1] < len(x) / 3
    return (y - x @ np.linalg.lstsq(x, y, rcond=1e-6)[0]).var() / y.var()


def some_words(t, count):
    return np.random.default_rng(t).choice(WORDS, count, replace=False).tolist()


def at(t):
    return MONDAY + dt.timedelta(minutes=37 * t)


KINDS = {  # a row, and a fact that its features must hold
    "nested": lambda t: ({"user": {"plan": "fpt"[t % 3], "home": {"size": t % 7}}}, t % 3 == 1),
    "tags": lambda t: ({"tags": some_words(t, 3)}, "ban" in some_words(t, 3)),
    "tags that are ids": lambda t: ({"seen": [t % 5, 10 + t % 3]}, t % 5 == 2),
    "a list of floats": lambda t: ({"taste": [t % 4 / 3, t % 7 / 3]}, t % 7),
    "a list of flags": lambda t: ({"owns": [t % 2 == 0, t % 3 == 0, 0]}, t % 3 == 0),
    "a dataclass": lambda t: ({"user": User(t % 7, Home(t % 5))}, t % 7 + t % 5),
    "a list of dicts": lambda t: ({"cart": [{"sku": "ab"[t % 2], "price": t % 5}] * 2}, t % 5),
    "an hour": lambda t: ({"at": at(t)}, np.cos((at(t).hour + at(t).minute / 60) * np.pi / 12)),
    "a weekday as text": lambda t: ({"at": at(t).isoformat() + "Z"}, at(t).weekday() == 3),
    "a time in UTC": lambda t: ({"at": f"{at(t)} UTC"}, at(t).weekday() == 3),
    "a date": lambda t: ({"on": at(t).date()}, at(t).weekday() == 5),
    "a time of day": lambda t: ({"at": f"{at(t):%H:%M}"}, at(t).hour + at(t).minute / 60),
    "a text": lambda t: ({"ask": " ".join(some_words(t, 5)).title()}, "ban" in some_words(t, 5)),
    "a path": lambda t: ({"page": "/".join(some_words(t, 3))}, "ban" in some_words(t, 3)),
    "an id that is a number": lambda t: ({"userId": t * 7919 % 50}, t * 7919 % 50 % 2),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_context_shows_its_fact_in_a_stream_a_table_and_a_catalogue(kind):
    rows, facts = map(list, zip(*map(KINDS[kind], range(480)), strict=True))
    table, stream = pd.DataFrame(rows), streamed(rows)
    hashed = HashedRows(*json.loads(json.dumps(HashedRows.of(rows, None))))
    np.testing.assert_allclose(stream.arrays(rows[:50]), stream(table[:50]), atol=1e-6)
    assert unexplained(stream(rows), facts) < 1e-6
    assert unexplained(fitted(table)(table), facts) < 1e-6
    # Hashed values share slots, and here there are more ids than slots.
    encoded = hashed.encode(list(map(checked_row, rows)), "float32")
    assert unexplained(encoded, facts) < (0.7 if "an id" in kind else 0.1)


@pytest.mark.parametrize(
    "rows", [pd.DataFrame([[1, 2]], columns=["1", "1"]), [{1: 1, "1": 2}]], ids=["table", "dict"]
)
def test_two_columns_of_one_name_are_refused(rows):
    with pytest.raises(ValueError, match="the column '1' twice"):
        fitted(rows)


def test_a_text_that_comes_late_is_read_by_its_words():
    rows, facts = map(list, zip(*map(KINDS["a text"], range(400)), strict=True))
    pipeline = streamed([{"x": t % 3} for t in range(256)] + rows)
    assert unexplained(pipeline(rows), facts) < 1e-6


def test_a_time_has_its_whole_range_from_the_first_minutes():
    rows = [{"at": MONDAY + dt.timedelta(seconds=t)} for t in range(256)]
    day = [{"at": MONDAY.replace(hour=hour)} for hour in range(24)]
    hours = streamed(rows)(day)[:, 0]
    np.testing.assert_allclose(hours, (np.arange(24) - 12) / 48**0.5, atol=0.05)


def test_a_column_that_never_repeats_is_named():
    rows = [{"x": t % 3, "request": str(uuid.UUID(int=7919**t % 2**128))} for t in range(512)]
    with pytest.warns(UserWarning, match="left out 'request'") as warned:
        assert streamed(rows).late_width == 0
    assert len(warned) == 1


@pytest.mark.filterwarnings("ignore:left out")
def test_no_column_crowds_out_another_and_the_width_is_bounded():
    def row(t):
        crowd = {f"{name}_id": [f"u{t // 8}-{n}" for n in range(8)] for name in ("user", "shop")}
        crowd |= {"clicks": {f"page{t // 4}": 1.0 + t % 3}}
        return crowd | ({"plan": "fp"[t % 2], "age": t % 7} if t >= 1_024 else {})

    pipeline, last = streamed(list(map(row, range(1_100)))), range(2_000, 2_300)
    features = pipeline([{"plan": "fp"[t % 2], "age": t % 7} for t in last])
    assert pipeline.late_width <= 512
    assert unexplained(features, [t % 2 + t % 7 for t in last]) < 1e-6


def test_ids_that_seldom_return_take_no_room():
    users = np.random.default_rng(0).integers(2_000, size=2_000)
    assert streamed([{"user_id": user} for user in users.tolist()]).late_width <= 16


MOVES = {
    "an hour in order": lambda t: (9 + t // 150) % 24,
    "an hour that is constant at first": lambda t: (9 + t // 300) % 24,
    "a unit that changes": lambda t: t * 7 % 24 * (1 if t > 400 else 1e-3),
}


@pytest.mark.parametrize(
    "form", [lambda xs: [{"x": x} for x in xs], lambda xs: np.array(xs, float)[:, None]]
)
@pytest.mark.parametrize("move", MOVES)
def test_the_values_of_a_column_that_moves_stay_apart_and_in_order(move, form):
    rounds = 7_200 if "constant" in move else 3_600 if "hour" in move else 600
    rows, every = form(list(map(MOVES[move], range(rounds)))), form(range(24))
    pipeline = streamed(rows, kernel_maps(), Preparation())
    features = pipeline(every).numpy()
    np.testing.assert_allclose(pipeline.arrays(every), features, atol=1e-5)
    for column in pipeline.layout()[0].index[:, 0]:
        assert np.diff(features[:, column]).min() > 0.02
        assert np.abs(features[:, column]).max() < 8


def test_a_review_leaves_the_pipeline_and_the_usual_values_as_they_were():
    usual = np.random.default_rng(0).uniform(size=(256, 2))
    first = streamed(usual, kernel_maps(), Preparation())
    before, far = first.arrays(usual), first.arrays(50 * usual)
    assert first.reviewed(usual[:32]) is None
    second = first.reviewed(50 * usual[:32])
    assert second.revision > first.revision
    np.testing.assert_array_equal(first.arrays(50 * usual), far)
    np.testing.assert_allclose(second.arrays(usual), before, atol=1e-6)
    assert not np.allclose(second.arrays(50 * usual), far)


def test_a_stored_pipeline_holds_no_value_and_its_copies_go_on_alike():
    def row(t):
        words = {"ask": "secret " + " ".join(some_words(t, 4)), "tags": [f"secret{t % 40}"]}
        return words | {"user": {"id": f"secret{t // 3}"}, "x": t**2}

    rows = list(map(row, range(480)))
    pipeline = streamed(rows[:416], linear_maps(), Preparation())
    stored = pipeline.stored()
    assert {key.split("/")[0] for key in stored} == {"map", "column"}
    assert "map/linear/scale.0/shift" in stored
    held = pickle.dumps(pipeline) + b"".join(each.numpy().tobytes() for each in stored.values())
    assert b"secret" not in held
    restored = Pipeline(linear_maps(), Preparation())
    restored.restore(stored)
    restored(rows[:1])
    copies = restored, pickle.loads(pickle.dumps(pipeline)), copy.deepcopy(pipeline)
    expected = pipeline.reviewed(rows[416:]).arrays(rows[::5])
    for other in copies:
        np.testing.assert_array_equal(other.reviewed(rows[416:]).arrays(rows[::5]), expected)


def test_changed_defaults_do_not_change_a_stored_pipeline(monkeypatch):
    x = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))

    def features(recipe):
        pipeline = Pipeline(with_defaults(None, "numbers", 0, recipe), Preparation(), recipe=recipe)
        pipeline.fit(x)
        return pipeline(3 * x)

    expected, kept = features(recipe := Recipe()), json.dumps(recipe.sections)
    changed = replace(steps.StepConstants(), rescale_clip=2.0, relu_bias=1.0)
    monkeypatch.setattr(steps, "StepConstants", lambda: changed)
    assert not features(Recipe()).allclose(expected)
    narrow = families.DefaultMaps(width=8, scales=(3,))
    monkeypatch.setattr(families, "DefaultMaps", lambda: narrow)
    assert features(Recipe()).shape != expected.shape
    assert features(Recipe(json.loads(kept))).equal(expected)


def test_a_checked_row_is_a_copy_of_what_was_given():
    aware = MONDAY.replace(tzinfo=dt.UTC)
    given = {"at": aware, "on": MONDAY.date(), "user": {"tags": ["a", 2], "x": 0.5}, "no": None}
    checked = checked_row(given)
    assert checked == given
    given["user"]["tags"].append("later")
    assert checked["user"]["tags"] == ["a", 2]
    odd = [np.datetime64(MONDAY, "ns"), pd.Timestamp(MONDAY), pd.NaT, pd.NA, np.nan, Decimal("1.5")]
    odd += [{"b", "a"}, np.arange(2), dt.timedelta(minutes=1), np.str_("s"), np.float32(2)]
    plain = [MONDAY, MONDAY, None, None, None, 1.5, ["a", "b"], [0, 1], 60.0, "s", 2.0]
    found = list(checked_row(dict(enumerate(odd))).values())
    assert (found, list(map(type, found))) == (plain, list(map(type, plain)))


def endless():
    cell = []
    cell.append(cell)
    return cell


@pytest.mark.parametrize(
    ("cell", "named"),
    [
        (endless(), "8 levels"),
        (list(range(1_001)), "1,000 tags"),
        ([[[[0] * 100] * 100] * 100] * 100, "10,000 values"),
        (range(10**12), "10,000 values"),
        (["x" * 10**6] * 3, "2,000,000 characters"),
        (10**400, "300 digits"),
        ({"price": -np.inf}, "infinity"),
        (b"bytes", "cannot hold a bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_row_past_a_limit_is_refused(cell, named):
    with pytest.raises(ValueError, match=named):
        checked_row({"cell": cell})
    with pytest.raises(ValueError, match=named):
        fitted([{"cell": cell}, {"cell": 1}])
