"""A job's rounds under Lightning. Each step plays many, as a step costs more than a round."""

import itertools
import logging
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tqdm import tqdm

from torchbandits.harness.charts import Charts
from torchbandits.harness.recorder import Recorder

# Submitit warns of pre-emption with SIGUSR2, which Windows lacks.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

STEP_SECONDS = 0.5
SHARE_FOR_CHECKPOINTS = SHARE_FOR_PICTURES = 0.01  # of the loop's time, at most
SHARE_FOR_LIVE_CHARTS = 0.02
LIVE_SECONDS, PICTURE_SECONDS = 2.0, 30.0
SLOWING, LONGEST_WAIT = 0.01, 60.0


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Lists the signals that arrive inside the block, and raises them again unless it fails.

    Their usual handlers then end the command or requeue a Slurm job. Ignored signals stay ignored.
    """
    received: list[int] = []
    mine = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    with ExitStack() as usual:
        for number in (each for each in mine if signal.getsignal(each) is not signal.SIG_IGN):
            handler = signal.signal(number, lambda number, _frame: received.append(number))
            usual.callback(signal.signal, number, handler)
        yield received
    for number in dict.fromkeys(received):
        signal.raise_signal(number)


class Rounds(LightningModule):
    """Policies learn in closed form, so there is no loss and no optimiser."""

    def __init__(self, recorder: Recorder, signals: list[int], bar: tqdm) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.simulation = recorder.simulation
        self.recorder, self.signals, self.bar = recorder, signals, bar

    def configure_optimizers(self) -> None:
        return None

    def training_step(self, *_: Any) -> None:
        self.recorder.play(STEP_SECONDS, self.signals)
        self.trainer.should_stop = self.recorder.finished or bool(self.signals)
        self.bar.set_postfix(regret=f"{self.simulation.regret.mean():.4g}", refresh=False)
        self.bar.update(self.recorder.played - self.bar.n)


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


def play_to_horizon(
    recorder: Recorder, charts: Charts, save: Callable[[], None], save_seconds: float, bar: tqdm
) -> None:
    """Play the remaining rounds. A signal takes effect once a checkpoint has been written."""
    callbacks: list[Callback] = [
        Periodic(save, save_seconds, SHARE_FOR_CHECKPOINTS),
        Periodic(charts.write_scalars, LIVE_SECONDS, SHARE_FOR_LIVE_CHARTS),
        Periodic(charts.write_weights, LIVE_SECONDS, SHARE_FOR_LIVE_CHARTS, SLOWING),
        Periodic(charts.write_pictures, PICTURE_SECONDS, SHARE_FOR_PICTURES),
    ]
    while not recorder.finished:
        with deferred_signals() as signals:
            _fit(Rounds(recorder, signals, bar), callbacks.copy())
            save()
            charts.write_scalars()


def _fit(rounds: Rounds, callbacks: list[Callback]) -> None:
    """Without Lightning's advice on hardware, optimisers and data loaders, which does not apply."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    device = rounds.simulation.regret.device
    with warnings.catch_warnings(), suppress(SIGTERMException):  # Lightning hears that one too
        warnings.filterwarnings("ignore", module=r"lightning\.")
        Trainer(
            accelerator=device.type,
            devices=1 if device.index is None else [device.index],
            max_epochs=1,
            callbacks=callbacks,
            plugins=[LightningEnvironment()],  # under Slurm, requeueing is the launcher's work
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(rounds, itertools.count())
    rounds.to(device)  # Lightning leaves its module on the CPU
