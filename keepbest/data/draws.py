"""Which global generators a data set draws from. Seeding all of them costs more than fetching a small example."""

import ctypes
import random
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from keepbest.internals.python import reader_of_random
from keepbest.state import rng

EVERY_GENERATOR = frozenset({"python", "numpy", "torch"})

_TWISTER_BYTES = 4 * 625  # Its words, and its place among them.


def seed(generators: Collection[str], value: int) -> None:
    """Each as `randomness.seed_all` does it. Always torch's, whose `initial_seed` data sets make their own from."""
    torch.default_generator.manual_seed(value)
    if "python" in generators:
        random.seed(value)
    if "numpy" in generators:
        np.random.seed(value)


class Watch:
    """The states before a batch is fetched.

    Asking Python and NumPy for theirs takes as long as twenty small examples do. So their memory is read instead, and
    they are asked only when that has changed.
    """

    def __init__(self) -> None:
        self._read_python = reader_of_random()
        self._python: object = None
        self._twister: bytes | None = None
        self._generator: object = None
        self._memory: Any = None  # Of that generator, if it is NumPy's usual one.
        self._states: dict[str, Any] = {}

    def note(self) -> None:
        states = self._states
        if (python := self._read_python()) != self._python:
            self._python, states["python"] = python, random.getstate()
        if not self._numpy_is_surely_the_same():
            self._twister, states["numpy"] = self._read_twister(), np.random.get_state()
        states["torch"] = torch.default_generator.get_state()

    def undo(self) -> set[str]:
        """Put back those that have moved, and name them."""
        before, moved = self._states, set()
        if self._read_python() != self._python:
            moved.add("python")
            random.setstate(before["python"])
        if torch.default_generator.get_state().numpy().tobytes() != before["torch"].numpy().tobytes():
            moved.add("torch")
            torch.set_rng_state(before["torch"])
        if not self._numpy_is_surely_the_same() and (self._read_twister() != self._twister or rng.moved_since(before)):
            moved.add("numpy")
            np.random.set_state(before["numpy"])
        return moved

    def _numpy_is_surely_the_same(self) -> bool:
        """A normal number that NumPy holds in reserve can be drawn without moving its twister."""
        return self._twister is not None and self._read_twister() == self._twister and not self._states["numpy"][3]

    def _read_twister(self) -> bytes | None:
        if (generator := np.random.get_bit_generator()) is not self._generator:  # type: ignore[attr-defined]
            is_usual = isinstance(generator, np.random.MT19937)
            memory = (ctypes.c_char * _TWISTER_BYTES).from_address(generator.ctypes.state_address) if is_usual else None
            self._generator, self._memory = generator, memory
        return None if self._memory is None else self._memory.raw
