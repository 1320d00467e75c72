"""The order of one epoch: a shuffle, or what `sample_order` gives. Exact resumes rest on it, so it never changes."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from keepbest.errors import InputError
from keepbest.recipe.base import Recipe
from keepbest.state import rng

SHUFFLE_VERSION = 1
_ROUNDS = ((0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31))  # A factor, then a shift.
_BLOCK = 32_768


@dataclass(frozen=True)
class Order:
    indices: np.ndarray
    ends: np.ndarray | None = None  # Of the batches, where the recipe has made them.

    def end_of_batch(self, start: int, batch_size: int) -> int | None:
        """None if there is no further batch."""
        if self.ends is None:
            return start + batch_size if start + batch_size <= len(self.indices) else None
        at = int(np.searchsorted(self.ends, start, "right"))
        return int(self.ends[at]) if at < len(self.ends) else None


def order_of(recipe: Recipe, length: int, run_seed: int, epoch: int) -> Order:
    return own_order_of(recipe, length, run_seed, epoch) or Order(shuffled(length, run_seed, epoch))


def own_order_of(recipe: Recipe, length: int, run_seed: int, epoch: int) -> Order | None:
    """What `sample_order` gives, unless it leaves the epoch to be shuffled."""
    seed = rng.derive_seed(run_seed, "order", epoch)
    with rng.preserved():
        rng.seed_all(seed)
        given: Any = recipe.sample_order(epoch, torch.Generator().manual_seed(seed))
        if given is None:
            return None
        if not isinstance(given, torch.Tensor | np.ndarray):  # A generator may fill one list again and again.
            given = [list(entry) if isinstance(entry, list) else entry for entry in given]
    advice = f"sample_order must return whole numbers from 0 to {length - 1}, or a list of them for each batch."
    try:
        if len(given) and _is_batch(given[0]):
            batches = [np.asarray(batch) for batch in given if len(batch)]
            order = Order(np.concatenate(batches), np.cumsum([*map(len, batches)]))
        else:
            order = Order(np.asarray(given))
    except (TypeError, ValueError):
        raise InputError(advice) from None
    found = order.indices
    if found.ndim != 1 or found.dtype.kind not in "iu" or not found.size or found.min() < 0 or found.max() >= length:
        raise InputError(advice)
    return order


def _is_batch(entry: Any) -> bool:
    return isinstance(entry, Sized) and getattr(entry, "ndim", 1) > 0


def shuffled(length: int, seed: int, epoch: int, count: int | None = None) -> np.ndarray:
    """Indices sorted by their SplitMix64 hash, or the first `count`. Unlike a library's shuffle, this never changes.

    The hash is one to one. So the hashes themselves are sorted and then undone, which is much quicker than `argsort`.
    """
    first = (rng.derive_seed(seed, epoch) << 32) + 1
    hashes = np.arange(first, first + length, dtype=np.uint64)
    for block in _blocks(hashes):
        for factor, shift in _ROUNDS:
            block *= np.uint64(factor)
            block ^= block >> np.uint64(shift)
    if count is not None and count < length:
        hashes.partition(count)
        hashes = hashes[:count].copy()
    hashes.sort()
    for block in _blocks(hashes):
        for factor, shift in reversed(_ROUNDS):
            block ^= (block >> np.uint64(shift)) ^ (block >> np.uint64(2 * shift))
            block *= np.uint64(pow(factor, -1, 2**64))
        block -= np.uint64(first)
    return hashes.view(np.int64)


def _blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Views that fit in the processor's cache."""
    return (array[at : at + _BLOCK] for at in range(0, len(array), _BLOCK))
