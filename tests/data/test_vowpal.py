"""Vowpal Wabbit's logs are read as it reads them."""

import json

import pytest

from torchbandits.data import read_log
from torchbandits.evaluation import ips, snips


@pytest.fixture
def read(tmp_path):
    def read(lines):
        lines = (line if isinstance(line, str) else json.dumps(line) for line in lines)
        (path := tmp_path / "log").write_text("\n".join(lines))
        return read_log(path)

    return read


def event(items, place, cost, shared=(), **more):
    label = {"_label_cost": cost, "_label_probability": 0.5, "_label_Action": place}
    actions = [{"_tag": item, "j": [{"size": ord(item)}, {"_note": 1}]} for item in items]
    return label | {"a": [place, 3 - place], "c": {"_multi": actions, **dict(shared)}} | more


def played(log):
    return [log.arms[arm] for arm in log.arm]


def test_an_arm_is_the_item_at_the_labelled_place(read):
    shared = {"User": [{"day": "mon", "_age": 3}, {"visits": 2}], "_synthetic": False}
    log = read(
        [
            event("ab", 1, -1, shared, Timestamp="2021-02-04T16:31:29.2460000Z"),
            event("ca", 1, 0, {"User": {"day": "tue"}}, _labelIndex=1, Timestamp="2021-02-04"),
        ]
    )
    assert (played(log), log.reward.tolist(), log.arms) == (["a", "a"], [1, 0], ("a", "b", "c"))
    assert log.available.tolist() == [[True, True, False], [True, False, True]]
    assert log.given_contexts() == [
        {"User.day": "mon", "User.visits": 2},
        {"User.day": "tue", "User.visits": 0},
    ]
    assert log.arm_features["b"] == {"j": {"size": 98}}
    assert log.time[0] - log.time[1] == pytest.approx(59_489.246)


def test_actions_with_no_features_are_their_numbers(read):
    log = read([event("", 1, -1), event("", 2, 0, a=[2, 3])])
    assert (played(log), log.available.sum(0).tolist()) == (["1", "2"], [1, 2, 1])


def test_an_item_in_two_places_has_the_chance_of_both(read):
    log = read([event("aba", 1, 0, a=[1, 2, 3], p=[0.5, 0.3, 0.2])])
    assert log.propensity.tolist() == [0.7]


def test_what_it_passes_over_is_left_out(read):
    skipped = [
        event("ab", 1, 0, **more) for more in ({"_skipLearn": True}, {"pdrop": 1}, {"a": []})
    ]
    log = read(["[checkpoint]", *skipped, {"RewardValue": 1}, event("ab", 2, -3, _skipLearn=False)])
    assert log.reward.tolist() == [3]


def test_an_event_stands_for_those_that_were_dropped(read):
    kept = [event("ab", 1, -1)] * 100 + [event("ab", 1, 0, pdrop=0.75)] * 100
    log = read(kept + [event("ab", 2, 0)] * 500)
    assert (snips(log, "a").value, ips(log, "a").value) == pytest.approx((0.2, 0.2))
    even = log.unweighted()
    assert even.reward[even.arm == 0].mean() == pytest.approx(0.2, abs=0.08)


def test_the_text_format_of_cb(read):
    log = read(["1:2:0.4 | a b:2 |user:3 age:10 city=Oslo", "| no label", "3:-1:0.2 2 'id7 | c"])
    assert (played(log), log.reward.tolist()) == (["1", "3"], [-2, 1])
    assert (log.propensity.tolist(), log.available.sum(1).tolist()) == ([0.4, 0.2], [3, 2])
    first, second = log.given_contexts()
    assert first == {"_tags": ["a"], "b": 2, "user.age": 30, "user.city": "Oslo"}
    assert (second["_tags"], second["b"]) == (["c"], 0)


def test_the_text_format_of_cb_adf(read):
    first = ["shared |User name=Tom", "|Action article=sports", "0:-1:0.25 |Action article=food"]
    second = ["shared |User name=Ann", "0:0:0.5 |Action article=food", "music|Action x:1", " "]
    log = read([*first, "", *second, "|Action article=unlabelled"])
    assert (played(log), log.reward.tolist()) == (["food", "food"], [1, 0])
    assert (log.arms, log.propensity.tolist()) == (("food", "music", "sports"), [0.25, 0.5])
    assert log.given_contexts() == [{"User.name": "Tom"}, {"User.name": "Ann"}]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["1 | a:2", "-1 | b"], "Vowpal Wabbit's format, but has no event"),
        (["0:1:0.5 | a", "0:0:0.5 | b"], "line 2 of log is the second action"),
        ([event("ab", 1, 0), event("ab", 0, 0)], "line 2 of log is no dsjson event"),
        ([{"_outcomes": [], "c": {}}], "line 1 of log has slots"),
        ([event("ab", 1, 0, pdrop=2)], "row 1 .*pdrop"),
    ],
)
def test_what_cannot_be_read_is_refused_for_what_it_is(read, lines, message):
    with pytest.raises(ValueError, match=message):
        read(lines)
