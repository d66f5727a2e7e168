"""Jobs that the releases stored open whole, go on by today's rules, and are reported."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.release import cases

pytestmark = pytest.mark.usefixtures("without_pictures")

JOBS = cases.each_of(cases.JOBS)


def unpack_job(unpack, name):
    unpack("0.1.0/log")
    return unpack(name.replace("0.2.0/", "0.2.0/job_"))


@pytest.mark.parametrize("name", JOBS)
def test_a_job_opens_whole_and_goes_on(shell, unpack, name):
    expected = unpack_job(unpack, name)
    before, early = shell.summary("job"), dict(np.load("job/curves.npz"))
    assert before["policy"] in shell.report("job").out

    opened = shell.run("resume=job")
    assert opened.code == 0, opened.err
    summary = shell.summary("job")
    assert (summary["regret"], summary.get("models")) == (before["regret"], before.get("models"))
    assert summary.get("q") == pytest.approx(before.get("q"), abs=2e-3)
    assert torch.load("job/last.ckpt", weights_only=True)["format"] == 3
    assert "edition" not in json.loads(Path("job/job.json").read_text())["config"]

    longer = shell.run("resume=job", f"horizon={cases.HORIZON}")
    assert longer.code == 0, longer.err
    regret = np.load("job/curves.npz")["regret"]
    np.testing.assert_array_equal(regret[:, : cases.SAVED_HORIZON], early["regret"])
    assert regret.shape == (2, cases.HORIZON)
    assert regret[:, -1].mean() <= 1.5 * np.mean(expected["regret"]) + 0.5


def test_a_job_resumes_by_the_command_that_began_it_and_again_after_that(shell, unpack):
    unpack("0.1.0/learned")
    command = [*JOBS["0.1.0/learned"], "runs=2", "resume=job"]
    for horizon in (15, 16):
        finished = shell.run(*command, f"horizon={horizon}")
        assert finished.code == 0, finished.err
    assert "policy/exploration" in shell.refusal(*command, "policy/exploration=ucb").replace(
        ".", "/"
    )
    assert "first_refresh=8" in shell.refusal(*command, "features.learned.first_refresh=9")


def test_an_old_job_is_paired_with_a_new_one_of_the_same_command(shell, unpack):
    unpack("0.2.0/job_table_alexp")
    shell.play("new", *cases.TABLE, "policy=uniform", "runs=2", "horizon=14", "device=cpu")
    assert "to alexp" in shell.report(".", "--baseline", "alexp").out
