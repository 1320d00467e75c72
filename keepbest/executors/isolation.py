"""Leaving a process as it was: the caller of an inline job, and a worker that will be given another."""

import contextlib
import functools
import gc
import logging
import os
import signal
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from keepbest.internals.torch import has_compiled_anything, process_groups
from keepbest.state import rng
from keepbest.system import descriptors, devices


def _flag(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return (lambda: getattr(owner, name)), (lambda value: setattr(owner, name, value))


def _older(
    get: Callable[[], Any], put: Callable[[Any], Any], default: Any
) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """torch refuses to tell an older precision setting once a newer one contradicts it, and None stands for that."""

    def read() -> Any:
        with contextlib.suppress(RuntimeError):
            return get()

    return read, lambda value: put(default if value is None else value)


_backends: Any = torch.backends

# What scripts set at the top: how to read each, and how to put it back.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, lambda device: torch.set_default_device(None if device.type == "cpu" else device)),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    _flag(torch.backends.cudnn, "benchmark"),
    _flag(torch.backends.cudnn, "deterministic"),
    # Each of these precision settings also changes some that follow it.
    *(_flag(owner, "fp32_precision") for owner in (_backends, _backends.cudnn)),
    _older(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    _older(*_flag(_backends.cudnn, "allow_tf32"), True),
    *(_flag(owner, "fp32_precision") for owner in (_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn)),
    *(_flag(getattr(_backends.mkldnn, name), "fp32_precision") for name in ("matmul", "conv", "rnn")),
    _flag(sys, "excepthook"),
    _flag(sys, "stdout"),
    _flag(sys, "stderr"),
    (lambda: logging.root.level, logging.root.setLevel),
    (lambda: list(logging.root.handlers), lambda handlers: setattr(logging.root, "handlers", handlers)),
    (lambda: list(sys.path), lambda path: sys.path.__setitem__(slice(None), path)),
    (os.getcwd, os.chdir),
]


class _Forks:
    """A process that a job forks must not collect its parent's garbage, nor share its place in a file.

    Nor must it free an earlier job's process group, which would wait for ever for threads that the child does not
    have. A file may be open because keepbest has imported the recipe or read an example before it forks.
    """

    def __init__(self) -> None:
        self.jobs, self._paused, self._of_thread = 0, False, threading.local()
        self.old_groups, self._held = weakref.WeakSet[Any](), list[Any]()
        os.register_at_fork(before=self._pause, after_in_parent=self._go_on, after_in_child=self._disown)

    def _pause(self) -> None:
        self._of_thread.positions = descriptors.reading_positions() if self.jobs else {}
        self._paused = bool(self.jobs) and gc.isenabled()
        if self._paused:
            gc.disable()

    def _go_on(self) -> None:
        if self._paused:
            gc.enable()

    def _disown(self) -> None:
        if self.jobs:
            gc.freeze()
            self._held = list(self.old_groups)
            descriptors.read_apart(self._of_thread.positions)
        self._go_on()


@functools.cache
def _forks() -> _Forks:
    """Python cannot remove a fork hook, so the first job installs the hooks, which do nothing between jobs."""
    return _Forks()


@contextlib.contextmanager
def left_as_it_was() -> Iterator[None]:
    """Within it, torch is as a new process has it, whatever the caller has switched off. Libraries stay imported."""
    settings, environment = [(get, put, get()) for get, put in _SETTINGS], dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    _forks().jobs += 1
    try:
        with (
            rng.preserved(),
            devices.rngs_preserved(),
            warnings.catch_warnings(),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            torch.set_default_dtype(torch.float32)
            torch.set_default_device(None)
            with contextlib.ExitStack() as stack:
                # Within another autocast, even one that is off, a recipe's own would keep stale copies of its weights.
                for device in filter(torch.is_autocast_enabled, ("cpu", devices.GPU)):
                    stack.enter_context(torch.autocast(device, enabled=False, cache_enabled=False))
                yield
    finally:
        _forks().jobs -= 1
        for get, put, value in settings:
            if get is os.getcwd or get() != value:
                put(value)
        for name in set(os.environ) - set(environment):
            del os.environ[name]
        os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})
        for number, handler in handlers.items() if threading.current_thread() is threading.main_thread() else ():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def leave_process_groups() -> None:
    """A group lasts for as long as anything holds a model that used it."""
    if torch.distributed.is_initialized():  # A training function may have destroyed them itself.
        _forks().old_groups.update(process_groups())
        torch.distributed.destroy_process_group()


def free_memory() -> None:
    """A recipe and its run refer to each other, so its tensors wait for the collector."""
    gc.collect()
    devices.empty_cache()


def forget_compiled_code() -> None:
    """What was compiled earlier decides how `torch.compile` treats the next model, and so decides its bits."""
    if has_compiled_anything():
        torch.compiler.reset()
