"""A stream that is scored: each of its examples reaches one worker, once, and every pass has the same."""

import contextlib
import itertools
from array import array
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Subset

from keepbest.data.fetching import BatchRequest, Fetched, Fetcher
from keepbest.data.fingerprint import rough_hash
from keepbest.data.iterable.loaders import Loaders
from keepbest.data.iterable.reader import Pass, Reader
from keepbest.data.iterable.source import Source, is_mosaic
from keepbest.data.iterable.survey import survey
from keepbest.errors import InputError
from keepbest.recipe.base import Recipe
from keepbest.recipe.context import WorkerContext


def for_scoring(dataset: Any) -> Any:
    """Mosaic's stream repeats examples to make its shares equal, so it is read by index."""
    by_index = is_mosaic(dataset) and hasattr(dataset, "size")
    return Subset(dataset, range(dataset.size)) if by_index else dataset


class _Tally(NamedTuple):
    """One reader's pass."""

    hashes: "array[int]"  # Where there are several shares.
    read: int
    due: int | None


class ScoredStream:
    def __init__(self, recipe: Recipe, split: str, dataset: Any, context: WorkerContext, *, in_order: bool) -> None:
        """With `in_order`, an example's position must not depend on the number of loader processes."""
        self._source, self._peers = Source(recipe, split, dataset, 0), context.peers
        loaders = min(context.loader_workers, 1) if in_order else context.loader_workers
        found = survey(self._source, context.peers, loaders)
        self.division = division = found.division
        self.heads = found.shares
        self._processes = division.readers if division.readers > 1 else min(loaders, 1)
        self._tallies: list[_Tally] = []  # Of each of this worker's shares, in the last pass.
        if not division.repeatable and context.peers.size > 1:
            raise self._undivided()
        self._refuse_equal([sum(head) for head in found.shares])
        for short, long in itertools.permutations(found.shares, 2):  # They would pass for different shares.
            if len(set(short)) > 1 and len(short) < len(long) and short == long[: len(short)]:
                raise self._uneven(len(short))

    def check_pass(self) -> None:
        """After a whole one. A collective."""
        by_rank, source = self._peers.gather(self._tallies), self._source
        shares = [tally for tallies in by_rank[: self.division.workers] for tally in tallies]
        self._refuse_equal([sum(tally.hashes) for tally in shares])
        counts = [sum(tally.read for tally in tallies) for tallies in by_rank]
        if self.division.workers == 1 and len(set(counts)) > 1:  # Each kept its part of what it took for the whole.
            raise self._uneven(min(counts))
        # A length may be of the whole stream or of one share. Together the shares must reach it either way.
        read, due = sum(tally.read for tally in shares), min(tally.due or 0 for tally in shares)
        if read < due:
            raise source.cut_short(read, due)
        if self.division.workers > 1 and len(set(counts)) == 1 and read != due:
            self._refuse_padding([np.array(tally.hashes, np.uint64) for tally in shares if tally.hashes])

    def _refuse_padding(self, shares: list[np.ndarray]) -> None:
        """Equal shares of which one ends on a repeat. A twin in the data looks the same, so it is refused too."""
        every = np.concatenate([np.empty(0, np.uint64), *shares])
        if any((every == share[-1]).sum() > 1 for share in shares):
            raise InputError(
                f"{self._source.name} gives the workers equal shares, and one ends with an example that came before, "
                "as where a DistributedSampler pads them. That would be scored twice. Give every worker the whole "
                "stream, and keepbest divides it. If the data has such twins, give the stream a __len__ of all shares."
            )

    def _refuse_equal(self, sums: list[int]) -> None:
        if len(sums) > 1 and len(set(sums)) == 1:
            raise self._undivided()

    def _uneven(self, read: int) -> InputError:
        return InputError(
            f"{self._source.name} ended after {read} examples in one process and went on in another, so its examples "
            "cannot be counted once each. Look for a StopIteration from within an example, or for data that changes."
        )

    def _undivided(self) -> InputError:
        return InputError(
            f"{self._source.name} comes in another order for each worker or loader process, so its examples cannot "
            "be counted once each. Do not shuffle it, and sort any list of files."
        )

    def fetch(
        self, fetcher: Callable[[Any], Fetcher], size: int, limit: int | None, *, alike: bool
    ) -> Iterator[Fetched]:
        """`fetcher` is given examples by their positions, which `limit` bounds. With `alike`, they are not dealt."""
        source, division, peers = self._source, self.division, self._peers
        dealt = 1 if alike else peers.size // division.workers

        def read(number: int) -> Iterator[Any]:
            share = number * division.workers + peers.rank % division.workers
            reader = Reader(source, Pass(1, 0, attributes, source.first_state))
            hashes = array("Q")
            for chunk in reader.chunks(size * dealt, marked=False, measured=limit is None):
                hashes.extend(map(rough_hash, chunk.examples if division.shares > 1 else ()))
                first, examples = chunk.cursor["read"], chunk.examples
                found = {(first + at) * division.shares + share: example for at, example in enumerate(examples)}
                within = [position for position in found if limit is None or position < limit]
                if mine := within[peers.rank % dealt :: dealt]:
                    yield fetcher(found)[BatchRequest(mine, "")]
                if len(within) < len(found):
                    break
            yield _Tally(hashes, reader.read, chunk.due)

        source.renew()
        attributes = source.attributes.changed()
        try:
            with contextlib.closing(Loaders(read, self._processes, source.dataset, 0)) as readers:
                live = list(range(readers.count))
                while live := [number for number in live if not isinstance(readers.next_of(number), _Tally)]:
                    yield from map(readers.take, live)
                self._tallies = [*map(readers.take, range(readers.count))]
        finally:
            source.rewind()
            source.attributes.put(attributes)
