"""A job's checkpoint: tensors and numbers only, so that opening one runs no code."""

from pathlib import Path

import torch

from torchbandits.files import replacing
from torchbandits.harness.jobs.recorder import Recorder
from torchbandits.harness.jobs.records import require_format

FORMAT = 2  # `Agents` reads format 1, which had a single block of them


def save_checkpoint(path: Path, recorder: Recorder) -> None:
    """If this fails or is killed, the checkpoint that was there stays whole."""
    try:
        with replacing(path) as scratch, scratch.open("wb") as file:
            torch.save({"format": FORMAT, **recorder.state_dict()}, file)
    except (OSError, RuntimeError) as error:
        # torch meets a failed write again as it closes its archive, and raises that instead.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(f"could not write {path}, so the last one stays: {cause}") from error


def load_checkpoint(path: Path, recorder: Recorder) -> None:
    """Whichever device wrote it, the state lands on the device of `recorder`'s simulation."""
    with path.open("rb") as file:
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # the unpickler's errors are of many kinds
            raise ValueError(f"{path} is damaged, or holds more than tensors") from error
    require_format(path, state, ("played", "seconds", "simulation", "curves"), FORMAT)
    if state["played"] > recorder.horizon:
        raise ValueError(f"horizon must be at least {state['played']}, the rounds in {path}")
    try:
        recorder.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"{path} does not fit this job: {error}") from error
