"""Training batches from Ray Data, whose rows come in another order each time. A resume passes over those it has had."""

import itertools
from array import array
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any, cast

import numpy as np

from keepbest.data.batches import Layout, copies_of, layout_of
from keepbest.data.feed import CountedFeed, declared_sample
from keepbest.data.fingerprint import rough_hash
from keepbest.errors import InputError
from keepbest.recipe.base import Recipe
from keepbest.recipe.context import TrainingStream, WorkerContext
from keepbest.state import rng
from keepbest.store.records import DataSample

Row = dict[str, Any]

_WHOLE_ROW = ""  # Among the columns' sums. It shows an exchange of two rows' labels.


def column_sums(rows: Iterable[Row]) -> dict[str, int]:
    """They add up over any parts of the data, in any order. With an id, each value counts together with it."""
    sums = Counter[str]()
    for row in rows:
        sums.update({name: rough_hash([row.get("id"), value]) for name, value in row.items()})
        sums[_WHOLE_ROW] += rough_hash(row)
    return {name: total % 2**64 for name, total in sums.items()}


class RowFeed(CountedFeed):
    def __init__(self, recipe: Recipe, context: WorkerContext, batch_size: int, seed: int) -> None:
        super().__init__(recipe, context, batch_size, seed)
        self._stream = cast(TrainingStream, context.streams["train"])
        self._length = self._stream.total or 0
        self._per_epoch = self.steps_in(1)
        self._example: Any = None
        self._trained = array("Q")  # Of this epoch's rows on this worker: each one's hash, and then its id's or 0.
        self._is_recorded = False  # Whether those are all of them. Format 2 names none.

    def remedy(self) -> str:
        return "They come from Ray Data, which has no use for loader_workers. Give it more CPUs, or less to do."

    def batches(self) -> Generator[Any, None, None]:
        while True:
            if is_new := self.ends_epoch:
                self.epoch, self._taken, self.ends_epoch, self._trained = self.epoch + 1, 0, False, array("Q")
                self._is_recorded = True
            rows = self._stream.rows(self.size)
            for examples in rows if is_new else self._rest_of(rows):
                if len(examples) == self.size:
                    self._taken += self._batch_size
                    self.ends_epoch = self._taken + self._batch_size > self._length
                    self._trained.extend(key for row in examples for key in _keys_of(row))
                    yield self._collate(examples)
                if self.ends_epoch:
                    break
            if is_new and not self.ends_epoch:
                raise InputError(f'ray_dataset("train") had {self._length} rows when counted, and now has fewer.')
            self.ends_epoch = True
            for _ in rows:  # The short last batch; a pass must end before the next begins.
                pass

    def details(self) -> Any:
        """Rank 0 keeps all workers' rows, since a resume may have another number of workers."""
        if self.ends_epoch or not self._is_recorded:
            return None
        peers = self._context.peers
        every = np.concatenate(peers.gather(np.array(self._trained, np.uint64)))
        return every[: 0 if peers.rank else None].view(np.int64)

    def go_on_with(self, details: Any) -> None:
        if isinstance(details, np.ndarray):
            self._is_recorded = True
            self._trained = array("Q", b"" if self._context.peers.rank else details.tobytes())

    def layout(self) -> Layout:
        return layout_of(self._recipe.collate, self._example)

    def sample(self, like: DataSample | None, place: Mapping[str, Any]) -> DataSample:
        """All rows count. A column that differs between two passes, as an augmented one does, cannot."""
        if declared := declared_sample(self._recipe, self._length):
            return declared
        now = self._sums(0)
        if like and like.length == self._length and not like.digest:
            differing = {name for name, _ in like.columns.items() ^ now.items()} if like.columns else set()
            if not differing or all(now.get(name) != self._sums(1).get(name) for name in differing):
                return like
        return DataSample(length=self._length, sampled=0, digest="", columns=now)

    def _sums(self, number: int) -> dict[str, str]:
        found = self._context.peers.on_first(lambda: self._stream.column_sums(number))
        return {name: f"{total:016x}" for name, total in found.items()}

    def _rest_of(self, rows: Iterator[list[Row]]) -> Iterator[list[Row]]:
        peers = self._context.peers
        keys = np.array(peers.share(self._trained), np.uint64).reshape(-1, 2)
        self._is_recorded = peers.share(self._is_recorded)
        if self._is_recorded:
            has_ids = bool(keys[:, 1].any())
            if has_ids and len(np.unique(keys[:, 1])) == len(keys):
                return self._without(rows, Counter(keys[:, 1].tolist()), by=1)
            if self._sums(0)[_WHOLE_ROW] == self._sums(1)[_WHOLE_ROW]:
                return self._without(rows, Counter(keys[:, 0].tolist()), by=0)
            self.refuse_inexact(
                'The rows of ray_dataset("train") differ each time that they are read, and have no "id" column of '
                "their own, so those that this epoch has trained on cannot be told from the rest. Add such a column, "
                "or augment in collate."
            )
        return itertools.islice(rows, self._taken // self._batch_size, None)

    def _without(self, rows: Iterator[list[Row]], trained: Counter[int], *, by: int) -> Iterator[list[Row]]:
        """Every worker counts off the same keys in the same order, so of two equal rows only one is passed over."""
        peers, size = self._context.peers, self.size
        mine, counts = list[Row](), [0] * peers.size
        while True:
            some = next(rows, [])
            if not any(every := peers.gather([_keys_of(row)[by] for row in some])):
                break
            for rank, keys in enumerate(every):
                for at, key in enumerate(keys):
                    if trained[key]:
                        trained[key] -= 1
                    else:
                        counts[rank] += 1
                        mine += [some[at]] if rank == peers.rank else []
            while min(counts) >= size:
                yield mine[:size]
                mine, counts = mine[size:], [count - size for count in counts]
        left = [row for some in peers.gather(copies_of(mine)) for row in some]
        for start in range(peers.rank * size, len(left) // self._batch_size * self._batch_size, self._batch_size):
            yield left[start : start + size]

    def _collate(self, examples: list[Any]) -> Any:
        self._example = self._example or copies_of(examples[0])
        self.types.note_some(examples)
        step = (self.epoch - 1) * self._per_epoch + self._taken // self._batch_size
        with rng.preserved():
            rng.seed_all(rng.derive_seed(self._seed, "collate", step, self._context.peers.rank))
            return self._recipe.collate(examples)


def _keys_of(row: Row) -> tuple[int, int]:
    return rough_hash(row), rough_hash(row["id"]) if "id" in row else 0
