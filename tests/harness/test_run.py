"""`torchbandits.run`, as a notebook calls it."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from torchbandits import run
from torchbandits.environments import Labelled
from torchbandits.policies.selection import Evidence

pytestmark = pytest.mark.usefixtures("without_pictures")

TABLE = ["env=table", "env.path=rows.csv", "env.label=side", "policy=evidence", "runs=2"]


def test_modules_as_objects_give_what_the_command_gives_from_a_config(shell):
    named = [f"+features.{name}._target_=torch.nn.{name}" for name in ("Tanh", "Identity")]
    assert shell.run(*TABLE, "horizon=20", "features=none", *named, "hydra.run.dir=a").code == 0
    result = run(*TABLE, "horizon=20", features={"Tanh": nn.Tanh(), "Identity": nn.Identity()})
    shell.assert_same_figures("a", result.folder)
    assert result.folder.parents[1] == Path("outputs").absolute()
    kinds = [{path.name[:6] for path in each.iterdir()} for each in (Path("a"), result.folder)]
    assert kinds[0] == kinds[1]
    summary = shell.summary("a")
    assert result.regret.shape == (20, 2)
    assert result.regret.loc[20].tolist() == summary["regret"]
    final = dict(zip(summary["models"], summary["q"], strict=True))
    assert result.q.loc[20].to_dict() == pytest.approx(final)
    assert "20/20" in shell.capsys.readouterr().err


def test_calls_leave_the_process_and_each_other_alone(shell):
    small = partial(run, *shell.small, "policy=uniform", progress=False)
    state = torch.get_rng_state()
    first = small("threads=2")
    with ThreadPoolExecutor(1) as thread:
        second = thread.submit(small).result()
    assert first.folder != second.folder
    assert first.regret.equals(second.regret)
    assert first.q.empty
    assert torch.get_rng_state().equal(state) and torch.get_num_threads() == 1
    assert shell.capsys.readouterr() == ("", "")


def test_a_job_of_objects_resumes_with_the_same_objects_only(shell):
    contexts = torch.randn(30, 2, generator=torch.Generator().manual_seed(0))
    layer, rows = nn.Linear(2, 3), partial(Labelled, contexts, (contexts[:, 0] > 0).long())
    play = partial(run, env=rows, policy=Evidence, features={"mine": layer}, progress=False)
    play("horizon=9", "hydra.run.dir=job")
    assert "was a Python object" in shell.refusal("resume=job", "horizon=20")
    with pytest.raises(ValueError, match=r"features\.mine names has changed"):
        play("resume=job", features={"mine": nn.Linear(2, 3)})
    np.testing.assert_array_equal(
        play("resume=job", "horizon=20").regret, play("horizon=20").regret
    )


@pytest.mark.parametrize(
    ("overrides", "objects", "message"),
    [
        (["horizn=3"], {}, "did you mean horizon. The keys are .*delay, .*seed"),
        (["env.gird=3"], {}, "The keys are degree, grid, noise"),
        (["policy=alex"], {}, "Available options in 'policy': alexp"),
        (["policy=alexp,naive"], {}, "one job"),
        (["experiment=demo"], {}, "one job"),
        ([["horizon=3"]], {}, "is a string"),
        (TABLE, {"features": nn.Identity()}, "must name each map"),
        (["policy=ucb"], {"policy": Evidence}, "leave policy=ucb out"),
        ([], {"features": {"mine": nn.Identity()}}, "brings its own feature maps"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(shell, overrides, objects, message):
    before = shell.files()
    with pytest.raises(ValueError, match=message):
        run(*overrides, **objects)
    assert shell.files() == before
