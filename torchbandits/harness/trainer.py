"""A job's rounds under Lightning. Each step plays many, as a step costs more than a round."""

import itertools
import logging
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from tqdm import tqdm

from torchbandits.harness.charts import Charts
from torchbandits.harness.recorder import Recorder
from torchbandits.policies.training import optimiser_for

# Submitit warns of pre-emption with SIGUSR2, which Windows lacks.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]

STEP_SECONDS = 0.5
SHARE_FOR_CHECKPOINTS = SHARE_FOR_PICTURES = 0.01  # of the loop's time, at most
SHARE_FOR_LIVE_CHARTS = 0.02
LIVE_SECONDS, PICTURE_SECONDS = 2.0, 30.0
SLOWING, LONGEST_WAIT = 0.01, 60.0


class Interrupts:
    """Records the signals that arrive inside a `with` block, and raises them again after it.

    Their usual handlers then end the command or requeue a Slurm job. Ignored signals stay ignored.
    """

    def __enter__(self) -> Self:
        self._received: list[int] = []
        mine = _SIGNALS if threading.current_thread() is threading.main_thread() else []
        self._handlers = {number: signal.getsignal(number) for number in mine}
        self.listen()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if kind is None or issubclass(kind, SystemExit):  # a signal must not hide an error
            for number in dict.fromkeys(self._received):
                signal.raise_signal(number)

    def listen(self) -> None:
        """Take the signals over, again if a library has put in handlers of its own."""
        for number, handler in self._handlers.items():
            if handler is not signal.SIG_IGN:
                signal.signal(number, lambda number, _frame: self._received.append(number))

    def pending(self) -> bool:
        return bool(self._received)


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
    """A bar that counts rounds. With None for `shown`, only a terminal gets it."""

    def __init__(self, recorder: Recorder, name: str, shown: bool | None) -> None:
        self.recorder = recorder
        size = {"initial": recorder.played, "total": recorder.horizon}
        hidden = None if shown is None else not shown
        self.bar = tqdm(desc=name, unit=" rounds", leave=bool(shown), disable=hidden, **size)

    def on_train_batch_end(self, *_: Any) -> None:
        regret = float(self.recorder.simulation.regret.mean())
        self.bar.set_postfix(regret=f"{regret:.4g}", refresh=False)
        self.bar.update(self.recorder.played - self.bar.n)


def play_to_horizon(
    recorder: Recorder,
    charts: Charts,
    save: Callable[[], None],
    checkpoint_seconds: float,
    name: str,
    shown: bool | None = None,
) -> None:
    """Play the remaining rounds. A signal takes effect once a checkpoint has been written."""
    device = recorder.simulation.regret.device
    while not recorder.finished:
        progress = Progress(recorder, name, shown)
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


class NetworkTraining(LightningModule):
    """One training of a learned map's networks, in the middle of a job's rounds."""

    def __init__(self, loss: nn.Module, steps: int, learning_rate: float) -> None:
        super().__init__()
        self.loss, self.steps, self.learning_rate = loss, steps, learning_rate

    def training_step(self, batch: tuple[Tensor, ...], _index: int) -> Tensor:
        return self.loss(*batch)

    def configure_optimizers(self) -> Any:
        optimizer, schedule = optimiser_for(self.loss, self.steps, self.learning_rate)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def train(
    loss: nn.Module, batches: Iterable[tuple[Tensor, ...]], steps: int, learning_rate: float
) -> None:
    """Minimise `loss(*batch)` over the `steps` batches."""
    device = next(loss.parameters()).device
    refresh = NetworkTraining(loss, steps, learning_rate)
    # Off the main thread, gradients are on, and Lightning leaves the job's signal handlers alone.
    with quiet_lightning(), ThreadPoolExecutor(1) as thread:
        thread.submit(plain_trainer(device, []).fit, refresh, batches).result()
    loss.zero_grad()
    loss.to(device)  # Lightning leaves its module on the CPU
