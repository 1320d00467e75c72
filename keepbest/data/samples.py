"""What a fixed choice of a data set's examples shows: whether it is another's, and whether two splits overlap."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.data import TensorDataset

from keepbest.data.batches import leaves
from keepbest.data.fetching import BatchRequest, Fetcher, fetch_all
from keepbest.data.fields import RowTypes
from keepbest.data.fingerprint import example_hash, rough_hash, row_hashes
from keepbest.data.sampler import shuffled
from keepbest.distributed.peers import Peers
from keepbest.errors import InputError
from keepbest.state.rng import OwnGenerators
from keepbest.store.records import Overlap

T = TypeVar("T")
Marks = dict[int, tuple[int, ...]]  # By position, the hashes by which an example is known again in another split.
Fields = dict[Any, int]  # The hash of each field of one example.

SAMPLED = 1024
_SAMPLED_IN_MEMORY = 65_536  # Fetching from a list or from tensors runs none of the user's code, and is quick.
_GLANCED = 32


class Examples:
    """A map-style data set, fetched as scoring fetches it. With `processes`, this process never touches it."""

    def __init__(self, dataset: Any, split: str, generators: OwnGenerators | None = None, processes: int = 0) -> None:
        self.dataset, self._split, self._generators, self._processes = dataset, split, generators, processes

    def each(self, function: Callable[[Any], T], positions: Sequence[int]) -> list[T]:
        fetcher = Fetcher(self.dataset, lambda some: [*map(function, some)], self._split, generators=self._generators)
        requests = (BatchRequest(some, "") for some in _batches(positions))
        fetched = fetch_all(fetcher, requests, self._processes, torch.device("cpu"))
        return [result for some in fetched for result in some.batch]

    def sampled(self, count: int | None = None) -> list[int]:
        """Positions that are spread over the data, and the same in every process."""
        most = _SAMPLED_IN_MEMORY if type(self.dataset) in (list, tuple, TensorDataset) else SAMPLED
        positions: list[int] = shuffled(len(self.dataset), 0, 0, count or most).tolist()
        return positions

    def marks(self) -> Marks:
        positions = self.sampled()
        found = self._of_tensors(positions, marked=True) or self.each(marks_of, positions)
        return dict(zip(positions, found, strict=True))

    def hashes(self, positions: Sequence[int], types: RowTypes, *, marked: bool) -> list[tuple[int, ...]]:
        """Each example's hash, which is its first mark, and if `marked` its others. `types` notes what dicts hold."""

        def hashes_of(example: Any) -> tuple[int, ...]:
            types.note(example)
            return example_hash(example), *(_marks_of_arrays(example) if marked else ())

        return self._of_tensors(positions, marked=marked) or self.each(hashes_of, positions)

    def _of_tensors(self, positions: Sequence[int], *, marked: bool) -> list[tuple[int, ...]] | None:
        """What `hashes` gives, for a TensorDataset of ordinary tensors, which can be hashed a batch at a time."""
        if type(self.dataset) is not TensorDataset or not all(map(_is_ordinary, self.dataset.tensors)):
            return None
        found = list[tuple[int, ...]]()
        for indices in map(torch.tensor, _batches(positions)):
            columns = [tensor[indices] for tensor in self.dataset.tensors]
            arrays = [column for column in columns if marked and column.numel() > len(indices)]
            found += zip(*map(row_hashes, filter(None, (columns, arrays))), strict=True)
        return found

    @functools.cached_property
    def glance(self) -> tuple[list[Fields], set[Any]]:
        """A few examples, and the fields that differ when those are fetched again, which the examples leave out."""
        positions = range(0, len(self.dataset), len(self.dataset) // _GLANCED + 1)
        first, again = self.each(_fields_of, positions), self.each(_fields_of, positions)
        unsteady = {key for one, other in zip(first, again, strict=True) for key, _ in one.items() ^ other.items()}
        return [{key: found for key, found in one.items() if key not in unsteady} for one in first], unsteady


def steady_hash(unsteady: Collection[Any], example: Any) -> int:
    """Of the fields that repeat. Where augmentation cannot be seeded, the labels still tell one split from another."""
    return example_hash({key: found for key, found in _fields_of(example).items() if key not in unsteady})


def marks_of(example: Any) -> tuple[int, ...]:
    """The whole, and then its arrays alone, since an index or a name beside them would make two copies differ."""
    return rough_hash(example), *_marks_of_arrays(example)


def overlap(training: Marks, other: Marks) -> Overlap | None:
    known = {mark for marks in training.values() for mark in marks}
    shared = sorted(position for position, marks in other.items() if not known.isdisjoint(marks))
    found = Overlap(examples=len(shared), of=len(other), training=len(training), positions=tuple(shared[:5]))
    return found if training and other else None


def refuse_other_than_the_others(examples: Examples, split: str, fingerprint: str | None, peers: Peers) -> None:
    """keepbest divides a map-style data set, so a worker with a share of its own would use only a part of that."""
    if peers.size == 1:
        return
    glanced, unsteady = examples.glance if fingerprint is None else ([], set())
    found = peers.gather((len(examples.dataset), glanced, unsteady))
    unsteady = unsteady.union(*(theirs for _, _, theirs in found))
    first, *others = (
        (length, [{key: value for key, value in one.items() if key not in unsteady} for one in glanced])
        for length, glanced, _ in found
    )
    if any(other != first for other in others):
        raise InputError(
            f'dataset("{split}") differs between the workers, so some examples would be left out. Return the whole '
            "data set on each, whatever its rank, and keepbest divides it. Sort any order that comes from a set or "
            "from listing a folder. If the examples differ only in what does not matter, define fingerprint(split)."
        )


def _marks_of_arrays(example: Any) -> list[int]:
    arrays = [one for one in leaves(example).values() if hasattr(one, "shape") and torch.Size(one.shape).numel() > 1]
    return [rough_hash(arrays)] if arrays else []


def _is_ordinary(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested


def _batches(positions: Sequence[int]) -> Iterator[Sequence[int]]:
    return (positions[at : at + 32] for at in range(0, len(positions), 32))


def _fields_of(example: Any) -> Fields:
    is_sequence = isinstance(example, list | tuple)
    fields = example.items() if isinstance(example, Mapping) else enumerate(example if is_sequence else [example])
    found = {}
    for key, value in fields:
        with contextlib.suppress(InputError):
            found[key] = example_hash(value)
    return found
