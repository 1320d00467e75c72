"""Training batches from a map-style data set. Global batches are the same at any number of workers."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import StackDataset, Subset

from keepbest.checkpoint.digest import digest
from keepbest.data.batches import Layout, layout_of, leaves
from keepbest.data.collate import is_default
from keepbest.data.dependencies import Dependencies
from keepbest.data.feed import CountedFeed, declared_sample
from keepbest.data.fetching import BatchRequest, Fetcher, Ways, fetch_all, generators_of
from keepbest.data.fingerprint import fingerprint_of, rough_hash, row_hashes
from keepbest.data.sampler import Order, order_of, own_order_of
from keepbest.data.samples import Examples, Marks, refuse_other_than_the_others
from keepbest.data.splits import share_of
from keepbest.errors import InputError, listing
from keepbest.recipe.base import Recipe
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.inspection import find_items, overrides
from keepbest.state.rng import OwnGenerators
from keepbest.state.snapshot import Node, Scope, Snapshot, scope_of
from keepbest.store.records import DataSample
from keepbest.system.logs import Warnings

_MOST_RESTARTS = 3  # Of the loader processes, on steps in a row.

Planned = tuple[int, int, int, bool]  # A batch's epoch, start and end, and whether it is the last.

_COMPARED = 16
_TYPED = 128  # How many examples show their types, where a fingerprint spares the run its sample.


class IndexedFeed(CountedFeed):
    def __init__(self, recipe: Recipe, context: WorkerContext, batch_size: int, seed: int, dataset: Any) -> None:
        super().__init__(recipe, context, batch_size, seed)
        self.dataset, self._loaders = dataset, context.loader_workers
        self._own_order = overrides(type(recipe), "sample_order")
        self._warnings = Warnings(speaks=context.peers.rank == 0)
        self._running = _Running(recipe, dataset, seed)
        first = own_order_of(recipe, len(dataset), seed, 1)
        self._length, ends = (len(first.indices), first.ends) if first else (len(dataset), None)
        self.is_uneven = ends is not None
        self._counts = {} if ends is None else {1: len(ends)}  # Of the recipe's batches, by epoch.
        self._present: tuple[int, Order] | None = None
        self._ways = Ways()
        self._marks: Marks = {}
        self.steps_in(1)

    def choose_ways(self) -> None:
        generators = self._running.generators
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
        restarts = 0
        while True:
            # `sample_order` may tell the data set its epoch, so it is called neither early nor after the fork.
            epoch, start = (self.epoch + 1, 0) if self.ends_epoch else (self.epoch, self._taken)
            self._order_of(epoch)
            fetcher = self._fetcher()
            if dependencies := Dependencies(self._recipe, self.dataset) if self._loaders else None:
                dependencies.note()
            planned, steps, is_stale = deque[Planned](), 0, False
            for found in fetch_all(fetcher, self._requests(epoch, start, planned), self._loaders, self._context.device):
                self._move_to(*planned.popleft())
                self.examples = found.indices
                yield found.batch
                steps += 1
                closely, self.validated = self.validated or self.ends_epoch, False
                if self.ends_epoch and self._own_order:
                    continue
                is_stale = bool(dependencies and dependencies.has_changed(closely=closely)) or self._running.has_grown()
                if is_stale:
                    break
            self.ends_epoch |= not is_stale
            restarts = restarts + 1 if dependencies and is_stale and steps == 1 else 0
            if restarts == _MOST_RESTARTS:
                self._loaders = 0
                self._warnings.once(
                    "The recipe changes what its data set or collate reads at every step, which loader processes "
                    "would miss. So loader_workers has no effect; make that change in train_step to have them back."
                )

    def remedy(self) -> str:
        if self._loaders < self._context.loader_workers:
            return "The loaders were given up, since the recipe changes its data set at every step."
        return f"Raise loader_workers, which is {self._loaders}, or decode and tokenize ahead of time."

    def _move_to(self, epoch: int, start: int, end: int, is_last: bool) -> None:
        peers, examples = self._context.peers, end - start
        low, high = share_of(examples, peers.rank, peers.size)
        self.epoch, self._taken, self.ends_epoch = epoch, end, is_last
        self.size, self.fewest = max(high - low, 1), max(examples // peers.size, 1)
        self.weight = (high - low) * peers.size / examples

    def _fetcher(self) -> Fetcher:
        """A generator that the recipe saves or seeds runs on from step to step, but cannot in several processes."""
        self._running.has_grown()
        every, running = self._running.generators, self._running.paths
        if self._context.loader_workers and (shared := sorted(path for path in running if path.startswith("dataset"))):
            self._warnings.once(
                f"Loader processes cannot share {listing(shared, 3)}, which the recipe seeds or saves, so it is seeded "
                "for each example instead. To have it run on from its own seed, set loader_workers to 0."
            )
        seeded = every if self._context.loader_workers else every.without(running)
        return Fetcher(self.dataset, self._recipe.collate, "train", generators=seeded, ways=self._ways, running=every)

    def go_on_from(self, step: int, epoch: int, place: Mapping[str, Any]) -> None:
        if self.is_uneven:
            self.epoch, self._taken, self.ends_epoch = epoch, place.get("taken", 0), place.get("ends_epoch", True)
        else:
            super().go_on_from(step, epoch, place)

    def details(self) -> Any:
        """The rest of the epoch: `sample_order` might not give the same order again."""
        if self.ends_epoch or not (self._own_order and self._present):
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
        fetcher = Fetcher(self.dataset, list, "train", generators=self._running.generators)
        return layout_of(self._recipe.collate, fetcher[BatchRequest([0], "")].batch[0])

    def sample(self, like: DataSample | None, place: Mapping[str, Any]) -> DataSample:
        """Rank 0 hashes a fixed number of examples, spread over the data; or as many as `like` did."""
        peers, examples = self._context.peers, Examples(self.dataset, "train", self._running.generators)
        refuse_other_than_the_others(examples, "train", self._recipe.fingerprint("train"), peers)
        return peers.on_first(lambda: self._sample(like))

    def marks(self) -> Marks:
        with self._examples() as examples:
            return self._marks or examples.marks()

    def _sample(self, like: DataSample | None) -> DataSample:
        """A new run notes the marks too, so that data which is slow to fetch is fetched once."""
        with self._examples() as examples:
            if declared := declared_sample(self._recipe, len(self.dataset)):
                first, *others = examples.sampled(_TYPED)
                examples.each(self.types.note, [first])
                examples.each(self.types.note, others if self.types.fields() else [])
                return declared
            positions = examples.sampled(like.sampled if like else None)
            found = examples.hashes(positions, self.types, marked=not like)
        self._marks = {} if like else dict(zip(positions, found, strict=True))
        pairs = row_hashes([torch.tensor(positions), torch.tensor([one[0] for one in found], dtype=torch.uint64)])
        hashes = np.array(pairs, np.uint64)
        return DataSample(length=len(self.dataset), sampled=len(hashes), digest=fingerprint_of(hashes))

    @contextlib.contextmanager
    def _examples(self) -> Iterator[Examples]:
        every = self._running.generators
        with every.preserved():  # How many examples were sampled must not decide where a generator stands.
            yield Examples(self.dataset, "train", every.without(self._running.paths))

    def _requests(self, epoch: int, start: int, planned: deque[Planned]) -> Iterator[BatchRequest]:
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
                yield BatchRequest(mine, f"{self._seed}/{epoch}")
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


class _Running:
    """Which generators run on from example to example. Fetching leaves every other one as it found it.

    Those are the recipe's own, and those of the data set's that the recipe has seeded, drawn from or replaced.
    """

    def __init__(self, recipe: Recipe, dataset: Any, seed: int) -> None:
        self._recipe, self._dataset = recipe, dataset
        self.generators = generators_of(recipe, dataset, "train")
        items = set(map(id, find_items(recipe).values()))
        in_data = Snapshot({"dataset": dataset}, self._scope()).nodes if self.generators else {}
        self.paths = {path for path, one in self.generators.items() if id(one) in items or id(one) not in in_data}
        if self.generators and overrides(type(recipe), "sample_order"):
            # From other states, a seed that happens to be the generator's first one shows too.
            states = self.generators.get_states()
            self.generators.seed(seed)
            self._note()
            own_order_of(recipe, len(dataset), seed, 1)
            self.paths |= self._touched()
            self.generators.set_states(states)
            self.generators = generators_of(recipe, dataset, "train")  # `sample_order` may have replaced one.
        self._note()

    def has_grown(self) -> bool:
        if not (self._resting and (touched := self._touched())):
            return False
        self.paths |= touched
        self.generators = generators_of(self._recipe, self._dataset, "train")
        self._note()
        return True

    def _note(self) -> None:
        held = {path: one for path, one in self.generators.items() if path.startswith("dataset")}
        nodes = Snapshot({"dataset": self._dataset}, self._scope()).nodes if held else {}
        self._resting = {path: (nodes[id(one)], digest(one)) for path, one in held.items()}

    def _touched(self) -> set[str]:
        def is_replaced(node: Node) -> bool:
            holder = node.parent
            while holder is not None:
                if getattr(holder.value, "__dict__", {}).get(node.name, node.value) is not node.value:
                    return True
                node, holder = holder, holder.parent
            return False

        return {
            path
            for path, (node, state) in self._resting.items()
            if is_replaced(node) or (path not in self.paths and digest(node.value) != state)
        }

    def _scope(self) -> Scope:
        return scope_of(self._recipe, hashes=lambda value: False)


def quickest_ways(dataset: Any, collate: Callable[[list[Any]], Any], generators: OwnGenerators) -> Ways:
    """The examples that decide are the same on every worker and at every resume, so the decision is too."""
    request = BatchRequest(range(0, len(dataset), len(dataset) // _COMPARED + 1), "")

    def tried(ways: Ways) -> tuple[object, frozenset[str]]:
        fetcher = Fetcher(dataset, lambda examples: examples, generators=generators, ways=ways)
        return _described(fetcher[request].batch), fetcher.seeded

    try:
        plain, seeded = tried(Ways())
        if not seeded:
            return Ways(in_one_go=_has_its_own_getitems(dataset) and tried(Ways(in_one_go=True)) == (plain, seeded))
        # A data set may put a generator back after drawing from it, as to transform an image and its mask alike.
        sparing, drawn_from = tried(Ways(sparing=True))
        return Ways(drawn_from, sparing=True) if sparing == plain and is_default(collate) else Ways(seeded)
    except Exception:  # Training may never ask for these examples, and tells of it if it does.
        return Ways()


def _has_its_own_getitems(dataset: Any) -> bool:
    """One that is inherited or forwarded knows nothing of what a later `__getitem__` does."""
    nearest = next(vars(kind) for kind in type(dataset).__mro__ if {"__getitem__", "__getitems__"} & vars(kind).keys())
    if "__getitems__" not in nearest or isinstance(dataset, StackDataset):
        return False
    return not isinstance(dataset, Subset) or _has_its_own_getitems(dataset.dataset)


def _described(examples: Any) -> object:
    """A hash alone takes a tensor and an array for the same, and `collate` may not."""
    return type(examples), [
        (type(one), rough_hash(one), [(type(leaf), getattr(leaf, "dtype", None)) for leaf in leaves(one).values()])
        for one in examples
    ]
