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


def test_a_thin_log_is_called_thin(shell):
    save(30)
    assert "too thin" in shell.call(rank.main, *COLUMNS, "features=linear").out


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
    finished = shell.run("env=replay", *options, "features=linear", "horizon=20", "policy=ucb")
    assert finished.code == 0, finished.err
    assert "shortfall" in finished.out
