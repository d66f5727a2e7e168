"""Holding signals back until a round has ended and a checkpoint is on disk."""

import signal
from typing import Any, Self

# Submitit warns of pre-emption with SIGUSR2, which Windows lacks.
_NAMES = ("SIGINT", "SIGTERM", "SIGUSR2")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class Interrupts:
    """Records the signals that arrive inside a `with` block, and raises them again after it.

    Their usual handlers then end the command or requeue a Slurm job. Ignored signals stay ignored.
    """

    def __enter__(self) -> Self:
        self._received: list[int] = []
        self._handlers = {number: signal.getsignal(number) for number in _SIGNALS}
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
