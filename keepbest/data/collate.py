"""Whether `collate` keeps its examples in order. One that sorts them by length would pair results with wrong ids.

Nothing is read from the batch. The step is taken again on some of the examples in another arrangement, and each
example's results must come along with the example.
"""

import math
import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from keepbest.data.batches import as_array, copies_of
from keepbest.data.fingerprint import rough_hash
from keepbest.errors import InputError
from keepbest.recipe.base import Recipe
from keepbest.state import rng

Collate = Callable[[list[Any]], Any]
Results = dict[tuple[Any, ...], np.ndarray]  # By their place in the step's output, each with a row per example.

FEWEST_TO_TELL = 4  # With fewer examples, a collate's own rearrangement could cancel the check's.
_EXAMPLES_TO_MOVE = 24  # A smaller batch is rearranged several times, or a wrong order could pass by chance.
_NEARER = 10  # How many times nearer to its own row than to any other a result must be.
_MOST_NUMBERS = 2**17  # Of one example's output, that are all compared.
_ROUNDING = 0.01  # As a share of how far the examples' results lie from each other.


def is_default(collate: Collate) -> bool:
    return getattr(collate, "__func__", None) is Recipe.collate


class Uncombined:
    """A `collate` that leaves the examples as they are, on the CPU and in their order, for the step to combine."""

    def __init__(self, examples: list[Any]) -> None:
        self.examples = examples


class Uncollated:
    """A batch's examples, and the random state in which they were collated."""

    def __init__(self, examples: list[Any], generators: rng.OwnGenerators, *, travels: bool = False) -> None:
        """Examples that travel from a loader process go as bytes, since each tensor would take a file descriptor."""
        self._random = _pickled((rng.get_states(), generators.get_states()))
        self._examples = _pickled(copies_of(examples)) if travels else examples

    def collate(
        self, collate: Collate, generators: rng.OwnGenerators, positions: Sequence[int], seed: int | None = None
    ) -> Any:
        """A batch of the examples at these positions. Without a `seed`, `collate` draws what it drew before."""
        if isinstance(self._examples, bytes):
            self._examples = pickle.loads(self._examples)
        examples, own_before = self._examples, generators.get_states()
        with rng.preserved():
            if seed is None:
                shared, own = pickle.loads(self._random)
                rng.set_states(shared)
                generators.set_states(own)
            else:
                rng.seed_all(seed)
                generators.seed(seed)
            batch = collate([copies_of(examples[position]) for position in positions])
        generators.set_states(own_before)
        return batch


def collate_and_keep(
    collate: Collate, generators: rng.OwnGenerators, examples: list[Any], *, travels: bool = False
) -> tuple[Any, Uncollated]:
    kept = Uncollated(examples, generators, travels=travels)
    return collate(copies_of(examples)), kept  # `collate` may change what it is given.


def _pickled(value: Any) -> bytes:
    try:
        return pickle.dumps(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(
            f"The examples cannot leave their loader process ({error}), which checking the order of collate needs. "
            "Add loader_workers=0."
        ) from None


def keeps_order(output: Any, size: int, output_for: Callable[[Sequence[int]], Any]) -> bool:
    """Whether the rows of a step's `output` are shown to be in the order of the batch's examples.

    `output_for` collates the examples at some positions and takes the step on them, with the same random numbers.
    The cheapest proof is tried first.
    """
    found = _results(output, size)
    if all((rows == rows[0]).all() for rows in found.values()):  # Equal results are right in any order.
        return True
    chance = np.random.default_rng(rough_hash([rows[0] for rows in found.values()]))

    def again(positions: Any) -> Results:
        return _results(output_for([*map(int, positions)]), len(positions))

    if _a_few_follow(found, size, int(chance.integers(1, max(size - 1, 2))), again):
        return True
    if size < FEWEST_TO_TELL:
        return False
    shuffles = [chance.permutation(size) for _ in range(math.ceil(_EXAMPLES_TO_MOVE / size))]
    return all(_all_follow(found, shuffled, again) for shuffled in shuffles) or all(
        _only_the_moved_change(found, size, half, again) for shuffled in shuffles for half in _halves(shuffled)
    )


def _a_few_follow(found: Results, size: int, middle: int, again: Callable[[Any], Results]) -> bool:
    """In a small batch, each example's results are far nearer to the example's own row than to any other.

    The last example goes before the first, which any sort undoes unless the whole batch is tied. The first is
    given twice, so that a reversal shows too.
    """
    positions = [size - 1, 0, 0, middle][: max(size, 3)]
    small = again(positions)
    for at, position in enumerate(positions):
        distances = _distances(found, {place: rows[at : at + 1] for place, rows in small.items()}, size)
        if (distances <= distances[position] * _NEARER).sum() > 1:
            return False
    return True


def _all_follow(found: Results, shuffled: np.ndarray, again: Callable[[Any], Results]) -> bool:
    """For results that several examples share, such as classes, or that depend on the batch's padding.

    Every example takes another's place. A wrong order can survive that by chance, so the example with the rarest
    results must also give them alone. Where padding changes those, an exchange of two examples decides instead.
    """
    size = len(shuffled)

    def follow(positions: Any) -> bool:
        expected = {place: rows[positions] for place, rows in found.items()}
        return bool((_distances(expected, again(positions), len(positions)) <= _ROUNDING).all())

    kinds = np.array([rough_hash([rows[at] for rows in found.values()]) for at in range(size)], np.uint64)
    _, firsts, counts = np.unique(kinds, return_index=True, return_counts=True)
    return follow(_moved_on(size, shuffled)) and (
        follow(firsts[[counts.argmin()]]) or (len(counts) > size / 2 and follow(_moved_on(size, shuffled[:2])))
    )


def _only_the_moved_change(found: Results, size: int, moved: np.ndarray, again: Callable[[Any], Results]) -> bool:
    """For results that depend on random numbers, such as masks, which go by the position in the batch."""
    distances = _distances(found, again(_moved_on(size, moved)), size)
    return bool(distances[moved].min() * _ROUNDING > np.delete(distances, moved).max())


def _halves(shuffled: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last position are in different halves, so that a reversal maps neither half onto itself."""
    last = len(shuffled) - 1
    first_half, second_half = np.array_split(shuffled[(shuffled > 0) & (shuffled < last)], 2)
    return np.append(first_half, 0), np.append(second_half, last)


def _moved_on(size: int, cycle: np.ndarray) -> np.ndarray:
    """All positions, of which each in `cycle` has taken the place of the next."""
    positions = np.arange(size)
    positions[cycle] = np.roll(cycle, 1)
    return positions


def _distances(found: Results, other: Results, size: int) -> np.ndarray:
    """From each row to its counterpart, in units of the rows' spread. `other` may have one row for all of them."""
    total = np.zeros(size)
    for place, rows in found.items():
        theirs = other.get(place)
        if theirs is None or theirs.ndim != rows.ndim:
            return np.full(size, np.inf)
        common = (slice(None), *map(slice, map(min, rows.shape[1:], theirs.shape[1:])))  # Padding may differ.
        rows, theirs = rows[common], theirs[common]
        if rows.dtype.kind != "f":
            total += (rows != theirs).reshape(size, -1).any(1)
        elif spread := np.abs(rows - rows.mean(0)).sum() / size + 1e-4 * np.abs(rows).sum() / size:
            total += np.abs(rows - theirs).reshape(size, -1).sum(1) / spread
    return total


def _results(output: Any, size: int, place: tuple[Any, ...] = ()) -> Results:
    """Whatever has no entry for each example is left out, for the step's caller to refuse."""
    is_several = isinstance(output, tuple) and all(_has_rows(part, size) for part in output)
    if isinstance(output, Mapping) or is_several:
        parts = enumerate(output) if is_several else output.items()
        return {at: rows for key, part in parts for at, rows in _results(part, size, (*place, key)).items()}
    return {place: _rows(output)} if _has_rows(output, size) else {}


def _has_rows(value: Any, size: int) -> bool:
    return (isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))) and len(value) == size


def _thinned(rows: torch.Tensor) -> torch.Tensor:
    """Fewer of a large output's numbers, if they still tell its rows apart. Padding does not move those chosen."""
    if rows.numel() <= _MOST_NUMBERS * len(rows):
        return rows
    some = rows
    for axis in sorted(range(1, rows.ndim), key=lambda axis: -rows.shape[axis]):
        positions = torch.arange(rows.shape[axis], device=rows.device)
        some = some.index_select(axis, positions[(positions < 64) | (positions % 64 == 0)])
    return some if len({rough_hash(as_array(row)) for row in some}) > min(len(rows) - 1, 2) else rows


def _rows(value: Any) -> np.ndarray:
    """Finite numbers; or a hash for each example, of text and of entries that differ in length."""
    if isinstance(value, list | tuple):
        value = [as_array(entry) if isinstance(entry, torch.Tensor) else entry for entry in value]
        if not all(isinstance(entry, float | np.floating | np.ndarray) for entry in value):
            return np.array([*map(rough_hash, value)], np.uint64)
        if any(np.ndim(entry) for entry in value):  # Padded to one length, so that rounding still counts as little.
            longest = max(entry.size for entry in map(np.asarray, value))
            value = [np.pad(np.ravel(entry), (0, longest - np.size(entry))) for entry in value]
    rows = as_array(_thinned(value)) if isinstance(value, torch.Tensor) else np.asarray(value)
    if rows.dtype.kind not in "biuf":
        return np.array([*map(rough_hash, rows)], np.uint64)
    return np.nan_to_num(rows.astype(float), posinf=0, neginf=0) if rows.dtype.kind == "f" else rows.copy()
