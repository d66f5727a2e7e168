"""Modules that hold all of their state, and that state as the tensors of a file."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import torch
from numpy import ndarray
from torch import Tensor, nn


class Composite(nn.Module):
    """A module whose submodules are plain attributes too.

    Torch finds one only after the usual look-up has failed, and a round reads dozens.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in vars(self).get("_modules", ()):
            vars(self)[name] = self._modules[name]

    def __delattr__(self, name: str) -> None:
        if name in self._modules:
            vars(self).pop(name, None)
        super().__delattr__(name)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        vars(self)[name] = self._modules[name]


class Stateful(Composite):
    """A module whose buffers may change shape, and whose host counters are saved too.

    `counters` names integer attributes. They stay on the host, so a round can branch on them
    without waiting for the device. `precise` names buffers that stay float64 under `.to(dtype)`.

    A subclass keeps what its kernels read in a cached property named `views`, made with `array`.
    That is dropped whenever one of its own buffers may have been replaced, and is never copied.
    """

    counters: ClassVar[tuple[str, ...]] = ()
    precise: ClassVar[tuple[str, ...]] = ()

    def array(self, name: str) -> ndarray:
        """A contiguous NumPy view of a buffer on the CPU."""
        buffer = self._buffers[name] = self.get_buffer(name).contiguous()
        return buffer.numpy()

    def drop_views(self) -> None:
        vars(self).pop("views", None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.counters:  # a module's own checks would take longer than a kernel
            object.__setattr__(self, name, value)
            return
        if isinstance(value, Tensor) and value is not self._buffers.get(name):
            self.drop_views()
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "views"}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self.counters:
            destination[prefix + name] = torch.tensor(getattr(self, name), device="cpu")

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        _metadata, _strict, missing_keys, *_ = args
        for name in self.counters:
            if prefix + name in state_dict:
                setattr(self, name, int(state_dict.pop(prefix + name)))
            else:
                missing_keys.append(prefix + name)
        for name, buffer in self._buffers.items():
            saved = state_dict.get(prefix + name)
            if buffer is not None and saved is not None and saved.shape != buffer.shape:
                self._buffers[name] = buffer.new_empty(saved.shape)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.drop_views()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        originals = {name: getattr(self, name) for name in self.precise}
        super()._apply(fn, recurse)
        self.drop_views()
        for name, original in originals.items():
            self._buffers[name] = original.to(getattr(self, name).device)
        return self


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until the block has ended, so that no state is left half changed."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    heard: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: heard.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if heard:
            handler(*heard[0])


Tensors = dict[str, Tensor]


def stored(module: nn.Module) -> Tensors:
    """The tensors that a file holds of a module: its own `stored()`, or else `stored_by_name`."""
    own: Any = getattr(type(module), "stored", None)
    return stored_by_name(module) if own is None else own(module)


def restore(module: nn.Module, tensors: Tensors) -> None:
    """Put what `stored` gave into a fresh module, or raise `ValueError` if it does not fit."""
    own: Any = getattr(type(module), "restore", None)
    if own is None:
        restore_by_name(module, tensors)
    else:
        own(module, tensors)


def stored_by_name(module: nn.Module) -> Tensors:
    """Counters, buffers and parameters by their names, and each submodule's under its name."""
    tensors: Tensors = {}
    module._save_to_state_dict(tensors, "", False)
    for name, child in module.named_children():
        tensors |= prefixed(f"{name}/", stored(child))
    return tensors


def restore_by_name(module: nn.Module, tensors: Tensors) -> None:
    children = dict(module.named_children())
    own = {key: value for key, value in tensors.items() if key.partition("/")[0] not in children}
    missing, unknown, errors = list[str](), list[str](), list[str]()
    module._load_from_state_dict(own, "", {}, True, missing, unknown, errors)
    if faults := [*errors, *(f"no {k}" for k in missing), *(f"an unknown {k}" for k in unknown)]:
        raise ValueError(f"the state of {type(module).__name__} has {', '.join(faults):.300}")
    for name, child in children.items():
        restore(child, under(f"{name}/", tensors))


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    """The inverse of `prefixed`, which leaves the other tensors out."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
