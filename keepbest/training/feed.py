"""Training data. The position in it is a function of the step, so resuming needs no loader state."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from keepbest.errors import InputError
from keepbest.recipes import randomness
from keepbest.recipes.data import Fetcher, Request, Stream, fetch_all, open_dataset
from keepbest.recipes.hashing import example_hash, fingerprint_of
from keepbest.recipes.recipe import Place, Recipe
from keepbest.store.records import DataSample

SHUFFLE_VERSION = 1
_SAMPLE_SECONDS = 1.0


def shuffled(length: int, seed: int, epoch: int) -> np.ndarray:
    """Indices sorted by their SplitMix64 hash. Unlike a library's shuffle, this never changes with a release."""
    mixed = (
        np.arange(1, length + 1, dtype=np.uint64) + np.uint64(randomness.derive_seed(seed, epoch) << 32)
    ) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return np.argsort(mixed ^ (mixed >> np.uint64(31)), kind="stable")


def _steps_per_epoch(examples: int, batch_size: int) -> int:
    if examples < batch_size:
        raise InputError(f"An epoch has {examples} examples, fewer than batch_size {batch_size}. Lower batch_size.")
    return examples // batch_size


def _declared(recipe: Recipe, length: int | None) -> DataSample | None:
    text = recipe.fingerprint("train")
    return None if text is None else DataSample(length=length, sampled=0, digest=f"{example_hash(text):016x}")


class IndexedFeed:
    """A map-style data set. Global batches are the same at any number of workers."""

    def __init__(self, recipe: Recipe, place: Place, batch_size: int, seed: int) -> None:
        self._recipe, self._place, self._batch_size, self._seed = recipe, place, batch_size, seed
        self._dataset = open_dataset(recipe, "train")
        self._epoch_length = len(self._order(1))
        self.steps_per_epoch = _steps_per_epoch(self._epoch_length, batch_size)

    def batches(self, done: int, total: int) -> Iterator[Any]:
        fetcher = Fetcher(self._dataset, self._recipe.collate)
        requests = self._requests(done, total)
        return (found.batch for found in fetch_all(fetcher, requests, self._place.loader_workers, self._place.device))

    def sample(self, like: DataSample | None) -> DataSample:
        """Hash as many examples as a second allows, spread over the data; or as many as `like` did."""
        length = len(self._dataset)
        if declared := _declared(self._recipe, length):
            return declared
        fetcher = Fetcher(self._dataset, lambda examples: None, hashed=True)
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
        peers = self._place.peers
        mine = self._batch_size // peers.size
        order = None
        for step in range(done, total):
            epoch, position = divmod(step, self.steps_per_epoch)
            if order is None or position == 0:
                order = self._order(epoch + 1)
                if len(order) != self._epoch_length:
                    raise InputError(
                        f"sample_order gave {len(order)} indices for epoch {epoch + 1} and {self._epoch_length} for "
                        "the first. Every epoch must be as long, since a resume finds its place from the step."
                    )
            start = position * self._batch_size + peers.rank * mine
            yield Request(order[start : start + mine].tolist(), f"{self._seed}/{epoch + 1}")

    def _order(self, epoch: int) -> np.ndarray:
        seed = randomness.derive_seed(self._seed, "order", epoch)
        with randomness.preserved():
            randomness.seed_all(seed)
            given = self._recipe.sample_order(epoch, torch.Generator().manual_seed(seed))
            if given is None:
                return shuffled(len(self._dataset), self._seed, epoch)
            order = np.asarray(given if isinstance(given, torch.Tensor | np.ndarray) else list(given))
        if order.ndim != 1 or order.dtype.kind not in "iu" or order.min() < 0 or order.max() >= len(self._dataset):
            raise InputError(f"sample_order must return whole numbers from 0 to {len(self._dataset) - 1}.")
        return order


class StreamedFeed:
    """Rows from a stream. A resume reads the epoch from its start, and skips the batches already taken."""

    def __init__(self, recipe: Recipe, place: Place, batch_size: int, seed: int, stream: Stream) -> None:
        assert stream.total is not None
        self._recipe, self._seed, self._stream, self._rank = recipe, seed, stream, place.peers.rank
        self._mine = batch_size // place.peers.size
        self.steps_per_epoch = _steps_per_epoch(stream.total, batch_size)

    def batches(self, done: int, total: int) -> Iterator[Any]:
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

    def sample(self, like: DataSample | None) -> DataSample:
        total = self._stream.total
        return _declared(self._recipe, total) or DataSample(length=total, sampled=0, digest="")

    def _collate(self, examples: list[Any], step: int) -> Any:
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
