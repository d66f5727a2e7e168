"""Logs as other systems export them."""

import json

import numpy as np
import pandas as pd
import pytest

from torchbandits.data import read_log


@pytest.fixture
def saved(tmp_path):
    def save(lines, name="log.txt"):
        (tmp_path / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        return tmp_path / name

    return save


def test_json_lines_name_nested_fields_by_their_path(saved):
    rows = [
        {"user": {"age": 20 + n, "sizes": [n % 2, n % 3]}, "act": {"id": "ab"[n % 2]}, "reward": n}
        for n in range(6)
    ]
    log = read_log(saved(["", *map(json.dumps, rows)]), arm="act.id", propensity=0.5)
    assert log.context_names == ["user.age", "user.sizes"]
    assert log.contexts.iloc[5].tolist() == [25, [1, 2]]
    assert (log.arms, log.reward.tolist()) == (("a", "b"), list(range(6)))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (['{"arm": 1}', '{"arm": 2'], "line 2 of log.txt is not a JSON object"),
        (['[{"arm": 1},', '{"arm": 2}]'], "line 1 of log.txt is not a JSON object"),
        (['{"a.b": 1, "a": {"b": 2}}'], "two fields with the same path"),
    ],
)
def test_faulty_json_is_refused_by_its_line(saved, lines, message):
    with pytest.raises(ValueError, match=message):
        read_log(saved(lines))


def test_any_column_can_be_marked_as_a_cost(saved):
    path, keys = saved(["arm,loss", "a,2", "b,0"]), {"reward": "loss", "propensity": None}
    assert read_log(path, **keys, reward_is_cost=True).reward.tolist() == [-2, 0]
    with pytest.warns(UserWarning, match="reward_is_cost"):
        assert read_log(path, **keys).reward.tolist() == [2, 0]


def with_stray_quotes(separator, *opened):
    texts = [f'"Hello {n}' if n in opened else f"message {n}" for n in range(60)]
    rows = [("text", "arm", "reward"), *((t, "ab"[n % 2], f"{n % 3}") for n, t in enumerate(texts))]
    return texts, map(separator.join, rows)


@pytest.mark.parametrize("opened", [(5, 40), (5, 6), (59,)])
def test_stray_quotes_between_tabs_are_text(saved, opened):
    texts, lines = with_stray_quotes("\t", *opened)
    assert read_log(saved(lines), propensity=None, text="text").texts == texts


@pytest.mark.parametrize("opened", [(5, 40), (5, 6)])
def test_stray_quotes_between_commas_are_refused_by_their_line(saved, opened):
    with pytest.raises(ValueError, match=r"line 7 of log\.txt opens a quote"):
        read_log(saved(with_stray_quotes(",", *opened)[1]), propensity=None, text="text")


def test_a_quoted_text_may_hold_lines_and_commas(saved):
    path = saved(["text,arm,reward", '"Hi, Bo, ok\nbye, now",a,1', "plain,b,0"])
    assert read_log(path, propensity=None, text="text").texts == ["Hi, Bo, ok\nbye, now", "plain"]


@pytest.mark.parametrize(
    "form", ["${}", "{} USD", "₹{}", "R$ {}", "{} kr", "EUR {}", "{}円", "{} kg"]
)
def test_an_amount_with_any_unit_is_refused_with_advice(saved, form):
    rows = (f"{form.format(n * 37 % 101)},{'ab'[n % 2]},{n % 3}" for n in range(60))
    with pytest.raises(ValueError, match=r"row 2 of the column 'price'.*remove any unit"):
        read_log(saved(["price,arm,reward", *rows]), propensity=None)


@pytest.mark.parametrize(
    ("reward", "left_out"),
    [("visit", {"conversion", "spend"}), ("conversion", {"visit", "spend"})],
)
def test_other_outcomes_of_the_decision_are_left_out(reward, left_out):
    random, count = np.random.default_rng(0), 2_000
    frame = pd.DataFrame({"age": random.random(count), "arm": random.integers(3, size=count)})
    frame["coupon"] = 1 * (random.random(count) < 0.02)  # rare, and no outcome
    frame["visit"] = 1 * (random.random(count) < 0.15)
    frame["conversion"] = frame.visit * (random.random(count) < 0.3)
    frame["spend"] = frame.conversion * random.gamma(2, 50, count)
    log = read_log(frame, reward=reward, propensity=1 / 3)
    assert (log.context_names, set(log.left_out)) == (["age", "coupon"], left_out)


def test_a_log_in_the_open_bandit_layout_has_positions_and_items(saved):
    header = ",timestamp,item_id,position,click,propensity_score,user_feature_0"
    rows = [
        f"{n},2019-11-24 00:03:1{n}+00:00,{n % 2},{3 - n % 3},0,0.5,u{n // 3}" for n in range(6)
    ]
    items = saved([",item_id,price,brand", "0,1,0.5,x", "1,0,-0.5,y", "2,7,0,z"], "items.csv")
    keys = {"arm": "item_id", "reward": "click", "propensity": "propensity_score"}
    log = read_log(saved([header, *rows]), **keys, slot="position", arm_features=items)
    assert (log.slot.tolist(), log.propensity_kind) == ([2, 1, 0] * 2, "marginal")
    assert log.context_names == ["timestamp", "user_feature_0"]
    assert log.arm_features == {
        "0": {"price": -0.5, "brand": "y"},
        "1": {"price": 0.5, "brand": "x"},
    }


def test_arms_that_look_alike_are_one_and_those_in_another_case_are_refused(saved):
    lines = ["arm,reward", "café,1", "café,1", "cafe\u0301,0"]
    assert read_log(saved(lines), propensity=None).arms == ("café",)
    path = saved([*lines[:3], "CAFÉ,0"])
    with pytest.raises(ValueError, match=r"row 4 has 'CAFÉ'.*`categories`"):
        read_log(path, propensity=None)
    assert read_log(path, propensity=None, categories="arm").arms == ("CAFÉ", "café")


def test_a_folder_of_parquet_files_keeps_its_partitions_and_nested_columns(tmp_path):
    for day, more in (1, {}), (2, {"late": [0.5, 1.5]}):
        users = [{"age": 30 + day, "tags": ["a", "b"]}, {"age": 40, "tags": []}]
        (folder := tmp_path / f"day={day}").mkdir()
        frame = pd.DataFrame({"user": users, "arm": ["a", "b"], "reward": [1, 0], **more})
        frame.set_axis([7, 5]).to_parquet(folder / "part-0.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert read_log(tmp_path, propensity=0.5).given_contexts()[2:] == [
        {"user.age": 32, "user.tags": ["a", "b"], "day": 2, "late": 0.5},
        {"user.age": 40, "user.tags": [], "day": 2, "late": 1.5},
    ]


@pytest.mark.parametrize("times", [["2026-01-02", "2026-01-01T23:00+02:00"], [1.8e12, 1.7e12]])
def test_a_table_keeps_its_order_and_knows_that_of_its_times(times):
    frame = pd.DataFrame({"timestamp": times, "arm": ["late", "early"], "reward": [0, 1]})
    log = read_log(frame, propensity=None)
    assert (log.reward.tolist(), log.in_order().reward.tolist()) == ([0, 1], [1, 0])
    assert 1.7e9 <= log.time[1] < log.time[0] <= 1.8e9
    assert read_log(frame.drop(columns="timestamp"), propensity=None).time is None


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["arm,reward", "a,1", "b\0,0"], "line 3 of log.txt holds a NUL"),
        (["Torchbandits Log,Arm,Reward", "2,'07,1"], "respelled"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(saved, lines, message):
    with pytest.raises(ValueError, match=message):
        read_log(saved(lines), propensity=None)
