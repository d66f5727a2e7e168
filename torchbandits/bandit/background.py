"""Training a learned map in a thread, with an outcome that depends on nothing beside it."""

import copy
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from torchbandits.policies.training import Drawing, OwnGenerator, Train, Trained, Training


class InBackground:
    """Starts `training` at once. A call waits for the outcome, and dropping it ends the work."""

    def __init__(self, training: Training, train: Train) -> None:
        self.training, self.train, self.process = training, train, os.getpid()
        self.outcome: Future[Trained] = Future()
        self.unwanted = threading.Event()
        arguments = training, train, self.unwanted, self.outcome
        threading.Thread(target=_work, args=arguments, name="torchbandits training").start()
        weakref.finalize(self, self.unwanted.set)

    def __call__(self) -> Trained:
        if os.getpid() == self.process:
            with suppress(_AbandonedError):
                return self.outcome.result()
        # No thread did the work: this process is a fork, or its main thread has ended.
        return self.training.run(self.train, _drawing_for(self.training))


class _AbandonedError(Exception):
    pass


def _work(
    training: Training, train: Train, unwanted: threading.Event, outcome: Future[Trained]
) -> None:
    def while_wanted(batches: Iterable[tuple[Tensor, ...]]) -> Iterator[tuple[Tensor, ...]]:
        for batch in batches:
            if unwanted.is_set() or not threading.main_thread().is_alive():
                raise _AbandonedError
            yield batch

    def stoppable(loss: nn.Module, batches: Iterable[Any], steps: int, rate: float) -> None:
        train(loss, while_wanted(batches), steps, rate)

    try:
        outcome.set_result(training.run(stoppable, _drawing_for(training)))
    except BaseException as error:  # the thread that waits must not wait for ever
        outcome.set_exception(error)


def _drawing_for(training: Training) -> Drawing:
    """`OwnGenerator` slows every operation, so it is only for networks that draw."""

    def drawing(generator: torch.Generator, device: torch.device) -> AbstractContextManager[Any]:
        if device.type != "cpu":
            return nullcontext()
        networks = copy.deepcopy(training.networks).train()
        with OwnGenerator(torch.Generator("cpu")) as trial:
            networks(*training.rows.at(torch.tensor([0, -1], device="cpu")))
        return OwnGenerator(generator) if trial.has_drawn else nullcontext()

    return drawing
