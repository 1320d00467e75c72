"""The global random generators of Python, NumPy and torch: seeding, saving, and leaving them as they were."""

import contextlib
import random
from collections.abc import Container, ItemsView, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from keepbest.checkpoint.digest import digest
from keepbest.checkpoint.stateful import get_state, set_state
from keepbest.system import devices


def derive_seed(*parts: object) -> int:
    """A 32-bit seed that depends on all parts, and is the same on every machine and version."""
    return xxhash.xxh32_intdigest("/".join(map(str, parts)).encode())


def seed_all(seed: int, device: torch.device = devices.CPU) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    devices.seed(device, seed)


def get_states(device: torch.device = devices.CPU) -> dict[str, Any]:
    states = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    return states | devices.get_rng_states(device)


def set_states(states: Mapping[str, Any], device: torch.device = devices.CPU) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    devices.set_rng_states(device, states)


def moved_since(before: Mapping[str, Any], device: torch.device = devices.CPU) -> bool:
    """Whether anything has drawn a random number since these states were taken."""
    now = get_states(device)
    (_, keys, *position), (_, old_keys, *old_position) = now["numpy"], before["numpy"]
    same = now["python"] == before["python"] and position == old_position and np.array_equal(keys, old_keys)
    return not (same and all(torch.equal(now[name], before[name]) for name in now.keys() - {"python", "numpy"}))


@contextlib.contextmanager
def preserved(device: torch.device = devices.CPU) -> Iterator[None]:
    states = get_states(device)
    try:
        yield
    finally:
        set_states(states, device)


class OwnGenerators:
    """Generators that a data set holds, by path. While it fetches, they are handled as the global ones are."""

    def __init__(self, generators: Mapping[str, Any] | None = None, label: str = "") -> None:
        """`label` keeps splits apart that draw their whole examples from such a generator."""
        self._generators, self._label = dict(generators or {}), label

    def __bool__(self) -> bool:
        return bool(self._generators)

    def items(self) -> ItemsView[str, Any]:
        return self._generators.items()

    def without(self, paths: Container[str]) -> "OwnGenerators":
        return OwnGenerators({path: one for path, one in self.items() if path not in paths}, self._label)

    def seed(self, seed: int) -> None:
        for path, generator in self._generators.items():
            own = derive_seed(seed, self._label, path)
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own).state
            else:
                (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(own)

    def get_states(self) -> list[Any]:
        return [get_state(generator) for generator in self._generators.values()]

    def set_states(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators.values(), states, strict=True):
            set_state(generator, state)

    def moved_since(self, states: list[Any]) -> bool:
        return not all(map(_is_same, states, self.get_states()))

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        states = self.get_states()
        try:
            yield
        finally:
            self.set_states(states)


def _is_same(first: Any, second: Any) -> bool:
    """Of two states of one generator. This is asked for every batch, and hashing them is the slow way."""
    try:
        return bool(first.equal(second) if isinstance(first, torch.Tensor) else first == second)
    except ValueError:  # They hold arrays.
        return digest(first) == digest(second)
