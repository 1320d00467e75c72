"""Training data. The position in it is a function of the step, so resuming needs no loader state."""

import abc
import itertools
import logging
import time
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import torch

from keepbest.data.batches import Layout, copies_of, layout_of
from keepbest.data.fetching import Fetcher, Request, fetch_all, generators_of, open_dataset
from keepbest.data.hashing import example_hash, fingerprint_of
from keepbest.data.shuffling import shuffled
from keepbest.data.told import Told
from keepbest.errors import InputError, listing
from keepbest.recipes import randomness
from keepbest.recipes.context import Stream, WorkerContext
from keepbest.recipes.inspection import overrides
from keepbest.recipes.randomness import OwnGenerators
from keepbest.recipes.recipe import Recipe
from keepbest.store.records import DataSample

log = logging.getLogger(__name__)

_SAMPLE_SECONDS = 1.0
_LONGEST_SAVED_ORDER = 2**22
_MOST_RESTARTS = 3  # Of the loader processes, on steps in a row.


def _steps_per_epoch(examples: int, batch_size: int) -> int:
    if examples < batch_size:
        raise InputError(f"An epoch has {examples} examples, fewer than batch_size {batch_size}. Lower batch_size.")
    return examples // batch_size


def _declared(recipe: Recipe, length: int | None) -> DataSample | None:
    text = recipe.fingerprint("train")
    return None if text is None else DataSample(length=length, sampled=0, digest=f"{example_hash(text):016x}")


class Feed(abc.ABC):
    """A source of training batches, as one worker sees it."""

    steps_per_epoch: int
    dataset: Any = None  # The recipe's own object, where it gave one.
    validated = False  # Since the last batch.

    @abc.abstractmethod
    def batches(self, done: int, total: int) -> Generator[Any, None, None]:
        """This worker's part of the steps after `done`. Closing it ends any loader processes."""

    @abc.abstractmethod
    def sample(self, like: DataSample | None) -> DataSample:
        """What shows that the data is the same as at an earlier start."""

    @abc.abstractmethod
    def layout(self) -> Layout: ...

    def glance(self) -> list[int] | None:
        """The hashes of a few examples, where all workers should see the same."""
        return None

    def rest_of_epoch(self, done: int) -> np.ndarray | None:
        """What a checkpoint in mid-epoch must keep for `go_on_with`."""
        return None

    def go_on_with(self, done: int, rest: np.ndarray) -> None:
        return None


def open_feed(recipe: Recipe, context: WorkerContext, batch_size: int, seed: int) -> Feed:
    if (stream := context.streams.get("train")) is not None:
        return StreamedFeed(recipe, context, batch_size, seed, stream)
    return IndexedFeed(recipe, context, batch_size, seed)


class IndexedFeed(Feed):
    """A map-style data set. Global batches are the same at any number of workers."""

    def __init__(self, recipe: Recipe, context: WorkerContext, batch_size: int, seed: int) -> None:
        self._recipe, self._context, self._batch_size, self._seed = recipe, context, batch_size, seed
        self.dataset = open_dataset(recipe, "train")
        self._loaders = context.loader_workers
        self._own_order = overrides(type(recipe), "sample_order")
        self._epoch_length = len(self._order(1))
        self._present: tuple[int, np.ndarray] | None = None  # An epoch and its order.
        self.steps_per_epoch = _steps_per_epoch(self._epoch_length, batch_size)

    def batches(self, done: int, total: int) -> Generator[Any, None, None]:
        told, restarts = Told(self._recipe, self.dataset), 0
        fetcher = self._fetcher(warn=self._context.peers.rank == 0)
        while done < total:
            # `sample_order` may tell the data set its epoch, so it is called neither early nor after the fork.
            stop = min(total, (done // self.steps_per_epoch + 1) * self.steps_per_epoch) if self._own_order else total
            self._order_of(done // self.steps_per_epoch + 1)
            first = done
            if self._loaders:
                fetcher = self._fetcher()  # A generator may have been replaced.
                told.note()
            for found in fetch_all(fetcher, self._requests(done, stop), self._loaders, self._context.device):
                yield found.batch
                done += 1
                closely, self.validated = self.validated or done % self.steps_per_epoch == 0, False
                if self._loaders and done < stop and told.has_changed(closely=closely):
                    break
            restarts = restarts + 1 if done == first + 1 < stop else 0
            if restarts == _MOST_RESTARTS:
                self._loaders = 0
                log.warning(
                    "The recipe changes what its data set or collate reads at every step, which loader processes "
                    "would miss. So loader_workers has no effect; make that change in train_step to have them back."
                )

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
        return Fetcher(self.dataset, self._recipe.collate, generators=generators)

    def rest_of_epoch(self, done: int) -> np.ndarray | None:
        """For a checkpoint in mid-epoch: `sample_order` might not give the same order again."""
        start = done % self.steps_per_epoch * self._batch_size
        if not (self._own_order and start and self._present) or self._epoch_length > _LONGEST_SAVED_ORDER:
            return None
        return self._present[1][start:].astype(np.min_scalar_type(len(self.dataset)))

    def go_on_with(self, done: int, rest: np.ndarray) -> None:
        """`sample_order` is still called, for what it tells the data set."""
        order = self._order_of(epoch := done // self.steps_per_epoch + 1)
        self._present = (epoch, np.concatenate([order[: -len(rest)], rest.astype(order.dtype)]))

    def layout(self) -> Layout:
        fetcher = Fetcher(self.dataset, list, generators=generators_of(self._recipe, self.dataset, "train"))
        return layout_of(self._recipe.collate, fetcher[Request([0], "")].batch[0])

    def glance(self) -> list[int] | None:
        generators = generators_of(self._recipe, self.dataset, "train")
        fetcher = Fetcher(self.dataset, lambda examples: None, hashed="if possible", generators=generators)
        return fetcher[Request(range(0, len(self.dataset), len(self.dataset) // 16 + 1), "")].hashes

    def sample(self, like: DataSample | None) -> DataSample:
        """Hash as many examples as a second allows, spread over the data; or as many as `like` did."""
        if declared := _declared(self._recipe, len(self.dataset)):
            return declared
        generators = generators_of(self._recipe, self.dataset, "train", saved_too=False)
        found = self._sample(like, generators)
        # A run of format 1 may have sampled with the data set's generators running on.
        return self._sample(like, OwnGenerators()) if generators and like and like != found else found

    def _sample(self, like: DataSample | None, generators: OwnGenerators) -> DataSample:
        length = len(self.dataset)
        fetcher = Fetcher(self.dataset, lambda examples: None, hashed=True, generators=generators)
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

    def _requests(self, done: int, total: int) -> Iterator[Request]:
        peers = self._context.peers
        mine = self._batch_size // peers.size
        for step in range(done, total):
            epoch, position = divmod(step, self.steps_per_epoch)
            start = position * self._batch_size + peers.rank * mine
            yield Request(self._order_of(epoch + 1)[start : start + mine].tolist(), f"{self._seed}/{epoch + 1}")

    def _order_of(self, epoch: int) -> np.ndarray:
        if self._present is None or self._present[0] != epoch:
            self._present = (epoch, self._order(epoch))
            if len(self._present[1]) != self._epoch_length:
                raise InputError(
                    f"sample_order gave {len(self._present[1])} indices for epoch {epoch} and {self._epoch_length} "
                    "for the first. Every epoch must be as long, since a resume finds its place from the step."
                )
        return self._present[1]

    def _order(self, epoch: int) -> np.ndarray:
        seed = randomness.derive_seed(self._seed, "order", epoch)
        with randomness.preserved():
            randomness.seed_all(seed)
            given = self._recipe.sample_order(epoch, torch.Generator().manual_seed(seed))
            if given is None:
                return shuffled(len(self.dataset), self._seed, epoch)
            order = np.asarray(given if isinstance(given, torch.Tensor | np.ndarray) else list(given))
        if order.ndim != 1 or order.dtype.kind not in "iu" or order.min() < 0 or order.max() >= len(self.dataset):
            raise InputError(f"sample_order must return whole numbers from 0 to {len(self.dataset) - 1}.")
        return order


class StreamedFeed(Feed):
    """Rows from a stream. A resume reads the epoch from its start, and skips the batches already taken."""

    def __init__(self, recipe: Recipe, context: WorkerContext, batch_size: int, seed: int, stream: Stream) -> None:
        assert stream.total is not None
        self._recipe, self._seed, self._stream, self._rank = recipe, seed, stream, context.peers.rank
        self._mine = batch_size // context.peers.size
        self.steps_per_epoch = _steps_per_epoch(stream.total, batch_size)
        self._example: Any = None

    def batches(self, done: int, total: int) -> Generator[Any, None, None]:
        while done < total:
            rows = self._stream.rows(self._mine)
            skip = done % self.steps_per_epoch
            wanted = min(self.steps_per_epoch - skip, total - done)
            target = done + wanted
            for examples in itertools.islice(rows, skip, skip + wanted):
                if len(examples) == self._mine:
                    done += 1
                    yield self._collate(examples, done)
            if done < target:
                raise InputError(f'ray_dataset("train") had {self._stream.total} rows when counted, and now has fewer.')
            for _ in rows if done < total else ():  # The short last batch; a pass must end before the next begins.
                pass

    def layout(self) -> Layout:
        return layout_of(self._recipe.collate, self._example)

    def sample(self, like: DataSample | None) -> DataSample:
        total = self._stream.total
        return _declared(self._recipe, total) or DataSample(length=total, sampled=0, digest="")

    def _collate(self, examples: list[Any], step: int) -> Any:
        self._example = self._example or copies_of(examples[0])
        with randomness.preserved():
            randomness.seed_all(randomness.derive_seed(self._seed, "collate", step, self._rank))
            return self._recipe.collate(examples)


def refuse_changed_data(run: str, before: DataSample | None, now: DataSample) -> None:
    if before is None or before == now:
        return
    how = f"{before.length} examples then, {now.length} now" if before.length != now.length else "its content differs"
    raise InputError(
        f"{run} was trained on other data ({how}), so continuing would not be the same run. "
        f"Choose another run name, with init_from={run}@latest to start from its weights."
    )
