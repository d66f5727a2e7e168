"""Learned maps from the command line."""

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

pytestmark = pytest.mark.usefixtures("without_pictures")

TABLE = ["env=table", "env.path=rows.csv", "env.label=side", "runs=2", "features=learned"]
QUICK = [f"features.learned.{option}" for option in ("first_refresh=12", "growth=2", "max_steps=5")]
BESIDE_ONE = ["features.auto=null", "+features.plain._target_=torch.nn.Identity"]


@pytest.mark.parametrize("policy", ["alexp", "stacking"])
def test_a_job_charts_the_losses_and_resumes_to_the_same_figures(shell, policy):
    command = [*TABLE, *QUICK, *BESIDE_ONE, f"policy={policy}"]
    shell.play("whole", *command, "horizon=30")
    shell.play("parts", *command, "horizon=17")
    assert shell.run("resume=parts", "horizon=30").code == 0
    whole, parts = shell.summary("whole"), shell.summary("parts")
    assert whole["models"][:2] == ["plain", "learned"]
    assert (whole["q"], whole["regret"]) == (parts["q"], parts["regret"])
    events = EventAccumulator("parts").Reload()
    for loss in ("training_loss", "validation_loss"):
        (tag,) = (tag for tag in events.Tags()["scalars"] if tag.endswith(f"learned/{loss}"))
        points = events.Scalars(tag)
        assert (points[0].step, points[-1].step) == (12, 30)
        assert len(np.unique([point.value for point in points])) == 2


def test_one_override_swaps_the_network_of_a_map_that_plays_alone(shell):
    mine = "features.learned.network._target_=torch.nn.BatchNorm1d"
    finished = shell.run(
        *TABLE, *QUICK, mine, "features.auto=null", "policy=thompson", "horizon=14"
    )
    assert finished.code == 0, finished.err
    assert "width is not an option" in shell.refusal(
        *TABLE, mine, "features.learned.network.width=8"
    )
