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
from torch.utils._python_dispatch import TorchDispatchMode

from torchbandits.policies.learned.training import Train, Trained, Training


class InBackground:
    """Starts `training` at once. Calling it waits for the outcome, and dropping it ends the work."""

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


class _OwnGenerator(TorchDispatchMode):
    """In this thread, random numbers come from `generator`: all threads share torch's own."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator, self.has_drawn = generator, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags and kwargs.get("generator") is None:
            for form in (func, getattr(func.overloadpacket, "generator", func)):
                if any(argument.name == "generator" for argument in form._schema.arguments):
                    self.has_drawn = True
                    return form(*args, **kwargs | {"generator": self.generator})
        return func(*args, **kwargs)


def _drawing_for(training: Training) -> Any:
    """`_OwnGenerator` slows every operation, so it is only for networks that draw, as in dropout."""

    def drawing(generator: torch.Generator, device: torch.device) -> AbstractContextManager[Any]:
        if device.type != "cpu":
            return nullcontext()
        networks = copy.deepcopy(training.networks).train()
        with _OwnGenerator(torch.Generator("cpu")) as trial:
            networks(*training.rows.at(torch.tensor([0, -1], device="cpu")))
        return _OwnGenerator(generator) if trial.has_drawn else nullcontext()

    return drawing
