"""Jobs that version 0.1.0 stored resume to the figures that it would have reached."""

import pytest

from tests.release import cases

pytestmark = pytest.mark.usefixtures("without_pictures")


@pytest.mark.parametrize("name", cases.FIRST_JOBS)
def test_a_job_resumes(shell, unpack, name):
    unpack("0.1.0/log")
    expected = unpack(f"0.1.0/{name}")
    finished = shell.run("resume=job", f"horizon={cases.HORIZON}")
    assert finished.code == 0, finished.err
    summary = shell.summary("job")
    assert summary.get("models") == expected.get("models")
    for key in expected.keys() - {"models"}:
        assert summary[key] == pytest.approx(expected[key], rel=2e-3, abs=2e-3), key


@pytest.mark.parametrize("name", ["table_evidence", "learned"])
def test_a_job_resumes_by_the_command_that_began_it_and_again_after_that(shell, unpack, name):
    expected = unpack(f"0.1.0/{name}")
    command = [*cases.FIRST_JOBS[name], "runs=2", "resume=job"]
    for horizon in (cases.SAVED_HORIZON + 5, cases.HORIZON):
        finished = shell.run(*command, f"horizon={horizon}")
        assert finished.code == 0, finished.err
    assert shell.summary("job")["q"] == pytest.approx(expected["q"], rel=2e-3, abs=2e-3)


def test_a_finished_job_is_reported(shell, unpack):
    unpack("0.1.0/legendre")
    finished = shell.report("job")
    assert finished.code == 0, finished.err
    assert "alexp" in finished.out
