"""Training batches from Ray Data. A resume reads the epoch from its start, and skips the batches already taken."""

import itertools
from collections.abc import Generator, Mapping
from typing import Any

from keepbest.data.batches import Layout, copies_of, layout_of
from keepbest.data.feed import CountedFeed, declared_sample
from keepbest.errors import InputError
from keepbest.recipe.base import Recipe
from keepbest.recipe.context import Stream, WorkerContext
from keepbest.state import rng
from keepbest.store.records import DataSample


class RowFeed(CountedFeed):
    def __init__(self, recipe: Recipe, context: WorkerContext, batch_size: int, seed: int, stream: Stream) -> None:
        super().__init__(recipe, context, batch_size, seed)
        assert stream.total is not None
        self._stream, self._length = stream, stream.total
        self._per_epoch = self.steps_in(1)
        self._example: Any = None

    def batches(self) -> Generator[Any, None, None]:
        while True:
            if self.ends_epoch:
                self.epoch, self._taken, self.ends_epoch = self.epoch + 1, 0, False
            rows = self._stream.rows(self.size)
            for examples in itertools.islice(rows, self._taken // self._batch_size, self._per_epoch):
                if len(examples) == self.size:
                    self._taken = (self._taken // self._batch_size + 1) * self._batch_size
                    self.ends_epoch = self._taken + self._batch_size > self._length
                    yield self._collate(examples)
            if not self.ends_epoch:
                raise InputError(f'ray_dataset("train") had {self._length} rows when counted, and now has fewer.')
            for _ in rows:  # The short last batch; a pass must end before the next begins.
                pass

    def layout(self) -> Layout:
        return layout_of(self._recipe.collate, self._example)

    def sample(self, like: DataSample | None, place: Mapping[str, Any]) -> DataSample:
        return declared_sample(self._recipe, self._length) or DataSample(length=self._length, sampled=0, digest="")

    def _collate(self, examples: list[Any]) -> Any:
        self._example = self._example or copies_of(examples[0])
        step = (self.epoch - 1) * self._per_epoch + self._taken // self._batch_size
        with rng.preserved():
            rng.seed_all(rng.derive_seed(self._seed, "collate", step, self._context.peers.rank))
            return self._recipe.collate(examples)
