"""A job's rounds under Lightning. Each step plays many, as a step costs more than a round."""

import itertools
import logging
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from tqdm import tqdm

from torchbandits.harness.boards.charts import Charts
from torchbandits.harness.jobs.checkpoints import save_checkpoint
from torchbandits.harness.jobs.interrupts import Interrupts
from torchbandits.harness.jobs.recorder import Recorder

STEP_SECONDS = 0.5
SHARE_FOR_CHECKPOINTS = SHARE_FOR_PICTURES = 0.01  # of the loop's time, at most
SHARE_FOR_LIVE_CHARTS = 0.02
LIVE_SECONDS, PICTURE_SECONDS = 2.0, 30.0
SLOWING, LONGEST_WAIT = 0.01, 60.0


class Rounds(LightningModule):
    """Policies learn in closed form, so there is no loss and no optimiser."""

    def __init__(self, recorder: Recorder, interrupts: Interrupts) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.simulation = recorder.simulation
        self.recorder, self.interrupts = recorder, interrupts

    def train_dataloader(self) -> Iterator[int]:
        return itertools.count()

    def configure_optimizers(self) -> None:
        return None

    def on_train_start(self) -> None:
        self.interrupts.listen()
        self.recorder.start_clock()

    def training_step(self, *_: Any) -> None:
        self.recorder.play(STEP_SECONDS, self.interrupts.pending)
        self.trainer.should_stop = self.recorder.finished or self.interrupts.pending()


class Periodic(Callback):
    """Does `work` every `seconds`, or more rarely if it would take over `share` of the time.

    With `slowing`, the wait grows to that share of the time so far, up to `LONGEST_WAIT`. That
    keeps the pictures of a job of hours from filling the disk.
    """

    def __init__(
        self, work: Callable[[], None], seconds: float, share: float, slowing: float = 0.0
    ) -> None:
        self.work, self.seconds, self.share, self.slowing = work, seconds, share, slowing
        self.began = time.perf_counter()
        self.due = self.began + seconds

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        start = time.perf_counter()
        if start >= self.due and not trainer.should_stop:
            self.work()
            slowed = min(self.slowing * (start - self.began), LONGEST_WAIT)
            self.due = start + max(self.seconds, slowed, (time.perf_counter() - start) / self.share)


class Progress(Callback):
    """A bar that counts rounds, on terminals only."""

    def __init__(self, recorder: Recorder, name: str) -> None:
        self.recorder = recorder
        size = {"initial": recorder.played, "total": recorder.horizon}
        self.bar = tqdm(desc=name, unit=" rounds", leave=False, disable=None, **size)

    def on_train_batch_end(self, *_: Any) -> None:
        regret = float(self.recorder.simulation.regret.mean())
        self.bar.set_postfix(regret=f"{regret:.4g}", refresh=False)
        self.bar.update(self.recorder.played - self.bar.n)


def play_to_horizon(
    recorder: Recorder, charts: Charts, checkpoint: Path, checkpoint_seconds: float, name: str
) -> None:
    """Play the remaining rounds. A signal takes effect once a checkpoint has been written."""
    device = recorder.simulation.regret.device
    save = partial(save_checkpoint, checkpoint, recorder)
    while not recorder.finished:
        progress = Progress(recorder, name)
        callbacks = [
            progress,
            Periodic(save, checkpoint_seconds, SHARE_FOR_CHECKPOINTS),
            Periodic(charts.write_scalars, seconds=0, share=1),
            Periodic(charts.write_present, LIVE_SECONDS, SHARE_FOR_LIVE_CHARTS),
            Periodic(charts.write_weights, LIVE_SECONDS, SHARE_FOR_LIVE_CHARTS, SLOWING),
            Periodic(charts.write_pictures, PICTURE_SECONDS, SHARE_FOR_PICTURES),
        ]
        with Interrupts() as interrupts, progress.bar, quiet_lightning():
            plain_trainer(device, callbacks).fit(Rounds(recorder, interrupts))
            recorder.simulation.to(device)  # Lightning leaves its module on the CPU
            save()
            charts.write_scalars()


def plain_trainer(device: torch.device, callbacks: list[Callback]) -> Trainer:
    return Trainer(
        accelerator=device.type,
        devices=1 if device.index is None else [device.index],
        max_epochs=1,
        callbacks=callbacks,
        plugins=[LightningEnvironment()],  # under Slurm, requeueing is the launcher's work
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Silence Lightning's advice on hardware, optimisers and data loaders, which does not apply."""
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    logging.getLogger("lightning.fabric").setLevel(logging.WARNING)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"lightning\.")
        yield
