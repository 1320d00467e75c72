"""Another trainer's passes over its training data, made so that any of them can be repeated up to any batch."""

import contextlib
import logging
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from keepbest.checkpoint.digest import digest
from keepbest.data.batches import leaves
from keepbest.data.fingerprint import rough_hash
from keepbest.integrations.loaders import generators_in
from keepbest.internals.torch import forget_persistent_workers
from keepbest.state import rng

log = logging.getLogger(__name__)

_END = object()


class Passes:
    """The data has global generators of its own, seeded for each epoch from the states that the fit began with."""

    def __init__(self, saved: Mapping[str, Any], refuse: Callable[[], None]) -> None:
        """`saved` is a checkpoint's `state`. `refuse` is called where its place cannot be found."""
        self.epoch: int = saved.get("epoch", -1)
        self.is_steady = False  # Whether a batch must repeat in every part, and not only in some.
        self._seeds: dict[str, str] = dict(saved.get("seeds") or {k: digest(v) for k, v in rng.get_states().items()})
        self._first: list[int] = list(saved.get("first", ()))  # The hashes of the parts of the pass's first batch.
        self._draws: bool = saved.get("draws", True)  # Whether any later batch may have drawn random numbers.
        self._refuse = refuse
        self._loaders: Sequence[Any] = ()
        self._generators = rng.OwnGenerators()
        self._random: dict[str, Any] = {}

    @property
    def only_shuffles(self) -> bool:
        """Whether the batches so far depend on nothing but their order, so that they need not be read to skip them."""
        return not self._draws

    def state(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "seeds": self._seeds, "first": self._first, "draws": self._draws}

    def open(
        self, start: Callable[[], Iterator[Any]], loaders: Sequence[Any], epoch: int, skip: int = 0, *, skipped: int = 0
    ) -> Iterator[Any]:
        """`start` is called at once. Its first `skip` batches are passed over, unless it has `skipped` them itself."""
        if [*map(id, loaders)] != [*map(id, self._loaders)]:
            self._loaders, self._generators = loaders, generators_in(list(loaders))
        for loader in loaders:  # Processes that lasted would have random states that no resume could bring back.
            forget_persistent_workers(loader)
        self.epoch, self._random = epoch, {}
        with self._as_the_data():
            self._seed()
            batches = start()
        if not (skip or skipped):
            self._draws = any(getattr(loader, "num_workers", 0) for loader in loaders)
        return self._batches(batches, skip, skipped)

    def _batches(self, batches: Iterator[Any], skip: int, skipped: int) -> Iterator[Any]:
        if skip:
            log.info("Reading %d batches of this epoch again, to find the checkpoint's place.", skip)
        count = skipped
        while True:
            own = None if self._draws else self._generators.get_states()
            with self._as_the_data():
                before, batch = self._random, next(batches, _END)
                if own is not None and count > skipped:
                    self._draws = rng.moved_since(before) or self._generators.moved_since(own)
            if batch is _END:
                if count < skip:
                    self._refuse()
                return
            if count == 0:
                self._note_first(batch, is_again=skip > 0)
            if (count := count + 1) > skip:
                yield batch

    def _note_first(self, batch: Any, *, is_again: bool) -> None:
        parts = [rough_hash(leaf) for leaf in leaves(batch).values() if hasattr(leaf, "shape")]
        same = [now == then for now, then in zip(parts, self._first, strict=False)]
        if is_again and same and not (all(same) if self.is_steady else any(same)):
            self._refuse()
        self._first = parts

    def _seed(self) -> None:
        """Each from its own first state, so that a script which seeds only some still repeats in those."""

        def seed_of(name: str) -> int:
            return rng.derive_seed(self._seeds[name], self.epoch)

        random.seed(seed_of("python"))
        np.random.seed(seed_of("numpy"))
        torch.default_generator.manual_seed(seed_of("torch"))
        for path, generator in self._generators.items():
            self._seeds.setdefault(path, digest(generator))
            rng.OwnGenerators({path: generator}).seed(seed_of(path))

    @contextlib.contextmanager
    def _as_the_data(self) -> Iterator[None]:
        with rng.preserved():
            if self._random:
                rng.set_states(self._random)
            yield
            self._random = rng.get_states()
