"""Whether `collate` keeps its examples in order. One that sorts them by length would pair results with wrong ids.

The examples are collated backwards too. If their order is kept, what comes of them turns round.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from keepbest.data.batches import copies_of, leaves
from keepbest.recipes import randomness
from keepbest.recipes.recipe import Recipe

Collate = Callable[[list[Any]], Any]
Parts = dict[Any, np.ndarray]

_COMPARED_COLUMNS = 256
_OTHER_SEEDS = 3


def is_default(collate: Collate) -> bool:
    return getattr(collate, "__func__", None) is Recipe.collate


def collate_in_order(collate: Collate, examples: list[Any]) -> list[Any]:
    """One batch whose rows are in the order of the examples, or else a batch for each example."""
    if len(examples) == 1 or is_default(collate):
        return [collate(examples)]
    size, before = len(examples), randomness.get_states()

    def parts_of(some: list[Any], seed: int = 0) -> Parts:
        randomness.seed_all(seed)
        return _parts(collate(copies_of(some)), size)  # It may change what it is given.

    batch = collate(copies_of(examples))
    is_random, forwards = randomness.moved_since(before), _parts(batch, size)
    with randomness.preserved():
        backwards = parts_of(examples[::-1])
        if is_random:  # As masking is. So is shuffling, which other seeds show.
            again = (parts_of(examples, seed + 1) for seed in range(_OTHER_SEEDS))
            kept = _rows_match(forwards, backwards, size, -1) and all(_rows_match(forwards, a, size, 1) for a in again)
        else:
            kept = _turns_round(forwards, backwards, size, lambda: parts_of([examples[0]] * size))
    return [batch] if kept else [collate([example]) for example in examples]


def _turns_round(forwards: Parts, backwards: Parts, size: int, alike: Callable[[], Parts]) -> bool:
    turned, mixed, stayed, differs = False, False, [], False
    for path, leaf in forwards.items():
        other, axes = backwards.get(path, leaf), _axes(leaf, size)
        reversals = [np.flip(leaf, along) for along in {axes, *((axis,) for axis in axes)} if along]
        if _same(leaf, other):
            stayed += [path] if axes and not any(_same(leaf, reverse) for reverse in reversals) else []
            continue
        differs = True
        if any(_same(reverse, other) for reverse in reversals):
            turned = True
        elif axes:
            mixed = True
    # Positions, say, stay as they are because they depend on no example.
    if stayed and (same := alike()) and any(not _same(forwards[path], same.get(path, np.empty(0))) for path in stayed):
        return False
    # Examples that are joined end to end have no axis to turn round, but must at least come out differently.
    return turned or not forwards or (differs and not mixed)


def _rows_match(first: Parts, second: Parts, size: int, direction: int) -> bool:
    """Whether, in some part, each example's row is the nearest to its counterpart, and not all rows are alike."""
    for path, leaf in first.items():
        for axis in (
            _axes(leaf, size) if leaf.dtype.kind in "biuf" and second.get(path, leaf[:0]).shape == leaf.shape else ()
        ):
            ours, theirs = (np.moveaxis(one, axis, 0).reshape(size, -1) for one in (leaf, second[path]))
            every = ours.shape[1] // _COMPARED_COLUMNS + 1
            ours, theirs = ours[:, ::every], theirs[::direction, ::every]
            same = np.stack([(row == theirs).sum(1) for row in ours])
            near = np.stack([np.abs(row.astype(float) - theirs).sum(1) for row in ours])
            for apart in (-same, near):
                if (apart.diagonal() == apart.min(1)).all() and (apart.diagonal() < apart.max(1)).any():
                    return True
    return False


def _parts(batch: Any, size: int) -> Parts:
    """The leaves; and for a list with an entry for each example, one more, of those entries' hashes."""
    parts = {path: _as_array(leaf) for path, leaf in leaves(batch).items()}
    lists: dict[Any, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for path, leaf in parts.items():
        for depth, key in enumerate(path):
            if isinstance(key, int):
                lists[path[:depth]][key] += hash(leaf.tobytes()) % 2**40
    return parts | {(*path, "all"): np.array([*found.values()]) for path, found in lists.items() if len(found) == size}


def _axes(leaf: np.ndarray, size: int) -> tuple[int, ...]:
    return tuple(axis for axis, length in enumerate(leaf.shape) if length == size)


def _as_array(leaf: Any) -> np.ndarray:
    if isinstance(leaf, torch.Tensor):
        return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).to_dense().numpy(force=True)
    return np.asarray(leaf)


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape != b.shape:
        return False
    return bool(np.array_equal(a, b) or (a.dtype.kind in "fc" and np.allclose(a, b, 1e-4, 1e-6, equal_nan=True)))
