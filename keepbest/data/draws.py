"""Which global generators a data set draws from. Seeding all of them costs more than fetching a small example."""

import ctypes
import random
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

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
    """The states before a batch is fetched. NumPy takes as long to give its state as ten small examples take."""

    def __init__(self) -> None:
        self._states: dict[str, Any] = {}
        self._twister: bytes | None = None

    def note(self) -> None:
        numpy = self._states["numpy"] if self._numpy_is_surely_the_same() else np.random.get_state()
        self._states = {"python": random.getstate(), "numpy": numpy, "torch": torch.get_rng_state()}
        self._twister = _twister()

    def undo(self) -> set[str]:
        """Put back those that have moved, and name them."""
        before, moved = self._states, set()
        if random.getstate() != before["python"]:
            moved.add("python")
            random.setstate(before["python"])
        if torch.get_rng_state().numpy().tobytes() != before["torch"].numpy().tobytes():
            moved.add("torch")
            torch.set_rng_state(before["torch"])
        if not self._numpy_is_surely_the_same() and (_twister() != self._twister or rng.moved_since(before)):
            moved.add("numpy")
            np.random.set_state(before["numpy"])
        return moved

    def _numpy_is_surely_the_same(self) -> bool:
        """A normal number that NumPy holds in reserve can be drawn without moving its twister."""
        return self._twister is not None and _twister() == self._twister and not self._states["numpy"][3]


def _twister() -> bytes | None:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    is_usual = isinstance(generator, np.random.MT19937)
    return ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES) if is_usual else None
