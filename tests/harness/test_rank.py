import json
from pathlib import Path

import pytest

from tests.evaluation.simulated import logged
from torchbandits.harness import rank

COLUMNS = ["log.path=clicks.csv", "log.arm=item", "log.reward=click", "log.propensity=p"]


def save(rows):
    names = {"arm": "item", "reward": "click", "propensity": "p"}
    logged(rows).rename(columns=names).to_csv("clicks.csv", index=False)


def test_it_prints_a_table_and_writes_its_files(shell):
    save(1500)
    finished = shell.call(rank.main, *COLUMNS, "features=linear", "hydra.run.dir=ranked")
    assert finished.code == 0, finished.err
    assert "linear" in finished.out
    assert {path.suffix for path in Path("ranked").iterdir()} >= {".json", ".png", ".csv"}
    assert json.loads(next(Path("ranked").glob("*.json")).read_text())["format"] == 1
    lift = json.loads(Path("ranked/lift.json").read_text())
    assert lift["low"] < 0.425 - 1.1 / 3 < lift["high"]
    assert f"{lift['value']:+.3g}" in finished.out
    assert [each["rows"] for each in lift["over_time"]] == list(range(60, 1501, 60))


def test_a_log_with_no_context_still_shows_its_lift(shell):
    save(1500)
    finished = shell.call(rank.main, *COLUMNS, "log.context=[]", "baseline=2")
    assert finished.code == 0, finished.err
    assert "earned more than the baseline 2" in finished.out


def test_a_thin_log_is_called_thin(shell):
    save(30)
    assert "too thin" in shell.call(rank.main, *COLUMNS, "features=linear", "baseline=null").out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [([], "log.path="), (COLUMNS[:1], "log.arm"), (["log.path=no"], "no file")],
)
def test_a_mistake_gives_one_line(shell, arguments, cause):
    save(30)
    assert cause in shell.refusal(*arguments, main=rank.main)


def test_a_policy_is_replayed_against_a_log(shell):
    save(1500)
    options = [column.replace("log.", "env.") for column in COLUMNS]
    finished = shell.run("env=replay", *options, "features=linear", "horizon=20", "policy=uniform")
    assert finished.code == 0, finished.err
    assert "shortfall" in finished.out
