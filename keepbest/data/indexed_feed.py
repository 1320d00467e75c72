"""Training batches from a map-style data set. Global batches are the same at any number of workers."""

import logging
import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import numpy as np

from keepbest.data.batches import Layout, layout_of
from keepbest.data.epoch_order import Order, order_of
from keepbest.data.feed import CountedFeed, declared_sample
from keepbest.data.fetching import Fetcher, Request, Ways, fetch_all, generators_of
from keepbest.data.hashing import example_hash, fingerprint_of
from keepbest.data.shortcuts import quickest_ways
from keepbest.data.shuffling import shuffled
from keepbest.data.splits import share_of
from keepbest.data.told import Told
from keepbest.errors import InputError, listing
from keepbest.recipes.context import WorkerContext
from keepbest.recipes.inspection import overrides
from keepbest.recipes.randomness import OwnGenerators
from keepbest.recipes.recipe import Recipe
from keepbest.store.records import DataSample

log = logging.getLogger(__name__)

_SAMPLE_SECONDS = 1.0
_LONGEST_SAVED_ORDER = 2**22
_MOST_RESTARTS = 3  # Of the loader processes, on steps in a row.

Planned = tuple[int, int, int, bool]  # A batch's epoch, start and end, and whether it is the last.


class IndexedFeed(CountedFeed):
    def __init__(self, recipe: Recipe, context: WorkerContext, batch_size: int, seed: int, dataset: Any) -> None:
        super().__init__(recipe, context, batch_size, seed)
        self.dataset, self._loaders = dataset, context.loader_workers
        self._own_order = overrides(type(recipe), "sample_order")
        first = order_of(recipe, len(dataset), seed, 1)
        self._length, self.is_uneven = len(first.indices), first.ends is not None
        self._counts = {1: len(first.ends)} if first.ends is not None else {}  # Of the recipe's batches, by epoch.
        self._present: tuple[int, Order] | None = None
        self._ways: Ways | None = None
        self.steps_in(1)

    def fetch_quickly(self) -> None:
        generators = generators_of(self._recipe, self.dataset, "train")
        self._ways = quickest_ways(self.dataset, self._recipe.collate, generators)

    def steps_in(self, epochs: int) -> int:
        if not self.is_uneven:
            return super().steps_in(epochs)
        for epoch in (unknown := [epoch for epoch in range(1, epochs + 1) if epoch not in self._counts]):
            self._counts[epoch] = len(self._checked_order(epoch).ends)  # type: ignore[arg-type]
        if unknown and self._present:  # For what it tells the data set.
            self._checked_order(self._present[0])
        return sum(self._counts[epoch] for epoch in range(1, epochs + 1))

    def steps_left(self, epochs: int, done: int) -> int | None:
        if not self.is_uneven:
            return super().steps_left(epochs, done)
        return max(self.steps_in(epochs) - done, 1) if len(self._counts) >= epochs else None

    def batches(self) -> Generator[Any, None, None]:
        told, restarts = Told(self._recipe, self.dataset), 0
        fetcher = self._fetcher(warn=self._context.peers.rank == 0)
        while True:
            # `sample_order` may tell the data set its epoch, so it is called neither early nor after the fork.
            epoch, start = (self.epoch + 1, 0) if self.ends_epoch else (self.epoch, self._taken)
            self._order_of(epoch)
            if self._loaders:
                fetcher = self._fetcher()  # A generator may have been replaced.
                told.note()
            planned, steps, is_stale = deque[Planned](), 0, False
            for found in fetch_all(fetcher, self._requests(epoch, start, planned), self._loaders, self._context.device):
                self._move_to(*planned.popleft())
                self.examples = found.indices
                yield found.batch
                steps += 1
                closely, self.validated = self.validated or self.ends_epoch, False
                goes_on = not (self.ends_epoch and self._own_order)
                if is_stale := bool(self._loaders) and goes_on and told.has_changed(closely=closely):
                    break
            self.ends_epoch |= not is_stale
            restarts = restarts + 1 if is_stale and steps == 1 else 0
            if restarts == _MOST_RESTARTS:
                self._loaders = 0
                log.warning(
                    "The recipe changes what its data set or collate reads at every step, which loader processes "
                    "would miss. So loader_workers has no effect; make that change in train_step to have them back."
                )

    def _move_to(self, epoch: int, start: int, end: int, is_last: bool) -> None:
        peers, examples = self._context.peers, end - start
        low, high = share_of(examples, peers.rank, peers.size)
        self.epoch, self._taken, self.ends_epoch = epoch, end, is_last
        self.size, self.fewest = max(high - low, 1), max(examples // peers.size, 1)
        self.weight = (high - low) * peers.size / examples

    def _fetcher(self, *, warn: bool = False) -> Fetcher:
        """A generator that the recipe saves or seeds runs on from step to step, but cannot in several processes."""
        generators = generators_of(self._recipe, self.dataset, "train", saved_too=False)
        if self._context.loader_workers:
            alone, generators = generators, generators_of(self._recipe, self.dataset, "train")
            if warn and (shared := sorted(p for p in generators.paths - alone.paths if p.startswith("dataset"))):
                log.warning(
                    "Loader processes cannot share %s, which the recipe seeds or saves, so it is seeded for each "
                    "example instead. To have it run on from its own seed, set loader_workers to 0.",
                    listing(shared, 3),
                )
        if self._ways is None:
            return Fetcher(self.dataset, self._recipe.collate, "train", generators=generators)
        running = generators_of(self._recipe, self.dataset, "train")
        return Fetcher(
            self.dataset, self._recipe.collate, "train", generators=generators, ways=self._ways, running=running
        )

    def go_on_from(self, step: int, epoch: int, place: Mapping[str, Any]) -> None:
        if self.is_uneven:
            self.epoch, self._taken, self.ends_epoch = epoch, place.get("taken", 0), place.get("ends_epoch", True)
        else:
            super().go_on_from(step, epoch, place)

    def details(self) -> Any:
        """The rest of the epoch: `sample_order` might not give the same order again."""
        if self.ends_epoch or not (self._own_order and self._present) or self._length > _LONGEST_SAVED_ORDER:
            return None
        order = self._present[1]
        rest = order.indices[self._taken :].astype(np.min_scalar_type(len(self.dataset)))
        return rest if order.ends is None else (rest, order.ends)

    def go_on_with(self, details: Any) -> None:
        """`sample_order` is still called, for what it tells the data set."""
        if self.ends_epoch or not isinstance(details, tuple | np.ndarray):
            return
        rest, ends = details if isinstance(details, tuple) else (details, None)
        self._order_of(self.epoch)
        if self.is_uneven == (ends is not None) and rest.max() < len(self.dataset):  # Unless the data has changed.
            self._present = (self.epoch, Order(np.concatenate([np.zeros(self._taken, int), rest.astype(int)]), ends))

    def layout(self) -> Layout:
        fetcher = Fetcher(self.dataset, list, "train", generators=generators_of(self._recipe, self.dataset, "train"))
        return layout_of(self._recipe.collate, fetcher[Request([0], "")].batch[0])

    def glance(self) -> list[int] | None:
        generators = generators_of(self._recipe, self.dataset, "train")
        fetcher = Fetcher(self.dataset, lambda examples: None, "train", hashed="if possible", generators=generators)
        return fetcher[Request(range(0, len(self.dataset), len(self.dataset) // 16 + 1), "")].hashes

    def sample(self, like: DataSample | None, place: Mapping[str, Any]) -> DataSample:
        """Rank 0 hashes as many examples as a second allows, spread over the data; or as many as `like` did."""
        return self._context.peers.on_first(lambda: self._sample_here(like))

    def _sample_here(self, like: DataSample | None) -> DataSample:
        if declared := declared_sample(self._recipe, len(self.dataset)):
            return declared
        generators = generators_of(self._recipe, self.dataset, "train", saved_too=False)
        found = self._sample(like, generators)
        # A run of format 1 may have sampled with the data set's generators running on.
        return self._sample(like, OwnGenerators()) if generators and like and like != found else found

    def _sample(self, like: DataSample | None, generators: OwnGenerators) -> DataSample:
        length = len(self.dataset)
        fetcher = Fetcher(self.dataset, lambda examples: None, "train", hashed=True, generators=generators)
        order = shuffled(length, 0, 0)[: like.sampled if like and like.sampled else None]
        hashes: list[int] = []
        deadline = time.monotonic() + _SAMPLE_SECONDS
        for start in range(0, len(order), 32):
            indices = order[start : start + 32].tolist()
            found = fetcher[Request(indices, "")].hashes or []
            hashes += [example_hash(pair) for pair in zip(indices, found, strict=True)]
            if not (like and like.sampled) and time.monotonic() > deadline:
                break
        return DataSample(length=length, sampled=len(hashes), digest=fingerprint_of(np.array(hashes, np.uint64)))

    def _requests(self, epoch: int, start: int, planned: deque[Planned]) -> Iterator[Request]:
        """Loader processes ask ahead, so what each request means is left in `planned`."""
        peers = self._context.peers
        while True:
            order = self._order_of(epoch)
            end = order.end_of_batch(start, self._batch_size)
            while end is not None:
                low, high = share_of(end - start, peers.rank, peers.size)
                # A worker for which a batch has nothing must still take the step. Its example weighs nothing.
                mine = order.indices[start + low : start + high].tolist() or [int(order.indices[start])]
                following = order.end_of_batch(end, self._batch_size)
                planned.append((epoch, start, end, following is None))
                yield Request(mine, f"{self._seed}/{epoch}")
                start, end = end, following
            if self._own_order:
                return
            epoch, start = epoch + 1, 0

    def _order_of(self, epoch: int) -> Order:
        if self._present is None or self._present[0] != epoch:
            self._present = (epoch, self._checked_order(epoch))
        return self._present[1]

    def _checked_order(self, epoch: int) -> Order:
        order = order_of(self._recipe, len(self.dataset), self._seed, epoch)
        if self.is_uneven != (order.ends is not None):
            raise InputError("sample_order gives batches for some epochs and indices for others. Give batches for all.")
        if not self.is_uneven and len(order.indices) != self._length:
            raise InputError(
                f"sample_order gave {len(order.indices)} indices for epoch {epoch} and {self._length} for the first. "
                "Every epoch must be as long, unless it is given as a list of batches."
            )
        return order
