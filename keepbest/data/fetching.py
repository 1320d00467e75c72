"""A split's examples: opening it, and fetching batches whose randomness is fixed per example."""

import contextlib
import itertools
import multiprocessing
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from keepbest.checkpoint.stateful import GENERATORS
from keepbest.data import draws
from keepbest.data.batches import pinnable
from keepbest.data.blame import blame, examples_of
from keepbest.data.collate import is_default
from keepbest.data.fingerprint import example_hash
from keepbest.errors import InputError, RecipeError
from keepbest.recipe import opened
from keepbest.recipe.base import Recipe
from keepbest.recipe.inspection import find_items
from keepbest.state import rng
from keepbest.state.attributes import set_attribute
from keepbest.state.authors import OwnCode
from keepbest.state.datasets import note_dataset, note_stream
from keepbest.state.rng import OwnGenerators
from keepbest.state.snapshot import Snapshot, scope_of
from keepbest.system import devices
from keepbest.system.descriptors import drop_connections


def open_dataset(recipe: Recipe, split: str) -> Any:
    # One fixed seed for all splits, ranks and runs: `random_split` then cuts the same way everywhere.
    recipe.run._first_state.ready(find_items(recipe), OwnCode(type(recipe)))
    with rng.preserved(), opened.Reading("data"):
        rng.seed_all(0)
        try:
            dataset = recipe.dataset(split)
        except KeyError as error:
            if error.args != (split,):
                raise
            dataset = None
    what = f'{type(recipe).__name__}.dataset("{split}")'
    if dataset is None:
        raise InputError(f'{what} has no such split. Name one that it has, or add "{split}" to the recipe.')
    batched = isinstance(dataset, DataLoader) and dataset.batch_sampler is not None
    if batched or not (is_stream(dataset) or (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))):
        raise InputError(
            f"{what} returned a {type(dataset).__name__}. Return a map-style data set, with __len__ and __getitem__, "
            "or an iterable of single examples; keepbest makes the loader and the batches."
        )
    if is_stream(dataset):
        note_stream(dataset)
    elif len(dataset) == 0:
        raise InputError(f"{what} is empty.")
    note_dataset(dataset)
    if recipe.run._trains and not is_stream(dataset) and type(dataset) is not TensorDataset:
        _note_caches(recipe, dataset, split)
    return dataset


def is_stream(dataset: Any) -> bool:
    indexed = hasattr(type(dataset), "__len__") and hasattr(type(dataset), "__getitem__")
    return isinstance(dataset, IterableDataset) or (isinstance(dataset, Iterable) and not indexed)


def opens_validation_first(items: Mapping[str, Any]) -> bool:
    """`dataset("train")` may fit what the other splits need. But with a saved generator, the order decides the data."""
    return any(isinstance(item, GENERATORS) for item in items.values())


def generators_of(recipe: Recipe, dataset: Any, split: str) -> OwnGenerators:
    """The generators that fetching could draw from: the data set's, and with a `collate` of its own the recipe's."""
    roots = {"dataset": dataset} | ({} if is_default(recipe.collate) else {"self": recipe})
    return generators_among(Snapshot(roots, scope_of(recipe, hashes=lambda value: False)), split)


def generators_among(snapshot: Snapshot, split: str = "") -> OwnGenerators:
    found = [node for node in snapshot.nodes.values() if node.role == "stateful" and isinstance(node.value, GENERATORS)]
    return OwnGenerators({snapshot.paths[node.id]: node.value for node in found if node.id in snapshot.paths}, split)


def _note_caches(recipe: Recipe, dataset: Any, split: str) -> None:
    """A cache is whatever fetching changes, if fetching an example again changes neither the cache nor the example."""
    generators, scope = generators_of(recipe, dataset, split), scope_of(recipe)
    fetcher = Fetcher(dataset, lambda examples: None, split, hashed="if possible", generators=generators)
    snapshots, results = [Snapshot({"dataset": dataset}, scope)], []
    for indices in ([0], [len(dataset) - 1], [len(dataset) - 1]):
        with contextlib.suppress(Exception):  # Training may never ask for these examples, and reports it if it does.
            results.append(fetcher[BatchRequest(indices, "")].hashes)
        snapshots.append(Snapshot({"dataset": dataset}, scope))
    first, second, again = (after.changes_since(before) for before, after in itertools.pairwise(snapshots))
    for key, name in dict.fromkeys([*first, *second]):
        node = snapshots[0].nodes.get(key) or snapshots[1].nodes[key]
        if len(results) == 3 and results[1] == results[2] and (key, name) not in again:
            recipe.run._caches[key, name] = node.value
        elif name and type(count := node.attributes.get(name, getattr(type(node.value), name, None))) in (int, float):
            set_attribute(node.value, name, count)  # These fetches must not count.


class BatchRequest(NamedTuple):
    indices: Sequence[int]
    salt: str  # With the index, it decides an example's random numbers.


class Fetched(NamedTuple):
    indices: Sequence[int]
    batch: Any
    hashes: list[int] | None
    random_collate: bool


class Ways(NamedTuple):
    """By default a data set is fetched by example, and every generator is seeded once it has drawn from any."""

    seeded: frozenset[str] = frozenset()  # From the start.
    sparing: bool = False  # Seed only the generators that it draws from.
    in_one_go: bool = False  # Through `__getitems__`, while it draws from none.


class Fetcher:
    """Turns a request into a batch, and leaves the random state as it was."""

    def __init__(
        self,
        dataset: Any,
        collate: Callable[[list[Any]], Any],
        split: str = "",
        *,
        hashed: bool | Literal["if possible"] = False,
        generators: OwnGenerators | None = None,
        ways: Ways = Ways(),  # noqa: B008
        running: OwnGenerators | None = None,
        hash_of: Callable[[Any], int] = example_hash,
    ) -> None:
        """`running` are generators that run on, and are put back only for a batch that is fetched again."""
        self._dataset, self._collate, self._hashed, self._ways = dataset, collate, hashed, ways
        self._hash_of = hash_of
        self._own, self._running = generators or OwnGenerators(), running or OwnGenerators()
        self._watch, self.seeded, self.split = draws.Watch(), ways.seeded, split
        # Data in memory is where steps are short enough for the cost of fetching to show.
        self._in_memory = type(dataset) is TensorDataset and is_default(collate)

    def __getitem__(self, request: BatchRequest) -> Fetched:
        if self._in_memory and not self._hashed:  # It can draw no random number, and gives a batch in one go.
            indices = torch.from_numpy(np.array(request.indices, np.int64))  # Quicker than `torch.tensor` of a list.
            batch = [tensor.index_select(0, indices.to(tensor.device)) for tensor in self._dataset.tensors]
            return Fetched(request.indices, batch, None, False)
        running = self._running.get_states()
        while True:  # Again, if it turns out to draw from a generator that was not seeded.
            self._watch.note()
            own = self._own.get_states()
            try:
                fetched = self._assemble(request)
            finally:
                drawn = self._watch.undo()
                if own and ("own" in self.seeded or self._own.moved_since(own)):
                    drawn.add("own")
                    self._own.set_states(own)
            if drawn <= self.seeded:
                return fetched
            self.seeded |= drawn | {"torch", "own"} | (set() if self._ways.sparing else draws.EVERY_GENERATOR)
            self._running.set_states(running)

    def _seed(self, *parts: object) -> None:
        draws.seed(self.seeded, seed := rng.derive_seed(*parts))
        if self._own:
            self._own.seed(seed)

    def _assemble(self, request: BatchRequest) -> Fetched:
        with opened.Reading("examples"):
            examples = self._in_one_go(request) if self._ways.in_one_go and not self.seeded else self._singly(request)
        try:
            return self._batch_of(request, examples)
        except Exception as error:
            blame(error, f"while collating {examples_of(self.split, request.indices)}")
            raise

    def _singly(self, request: BatchRequest) -> list[Any]:
        examples, dataset, is_seeded = [], self._dataset, bool(self.seeded)
        try:
            for index in request.indices:
                if is_seeded:
                    self._seed(request.salt, index)
                examples.append(dataset[index])
        except Exception as error:
            blame(error, f"by {examples_of(self.split, [index])}")
            raise
        return examples

    def _in_one_go(self, request: BatchRequest) -> list[Any]:
        try:
            examples: list[Any] = self._dataset.__getitems__(list(request.indices))
            if len(examples) == len(request.indices):
                return examples
            failure: Exception = ValueError(f"__getitems__ gave {len(examples)} of {len(request.indices)} examples.")
        except Exception as error:
            failure = error
        self._singly(request)  # It names the example, if one alone is at fault.
        blame(failure, f"while fetching {examples_of(self.split, request.indices)}")
        raise failure

    def _batch_of(self, request: BatchRequest, examples: list[Any]) -> Fetched:
        hashes = self._hashes(examples) if self._hashed else None
        if self.seeded:
            self._seed(request.salt, "collate", request.indices[0])
        if self._ways.sparing or not self.seeded:
            return Fetched(request.indices, self._collate(examples), hashes, False)
        before, own = rng.get_states(), self._own.get_states()
        batch = self._collate(examples)
        return Fetched(request.indices, batch, hashes, rng.moved_since(before) or self._own.moved_since(own))

    def _hashes(self, examples: list[Any]) -> list[int] | None:
        with contextlib.suppress(InputError) if self._hashed == "if possible" else contextlib.nullcontext():
            return [*map(self._hash_of, examples)]
        return None


def fetch_all(
    fetcher: Fetcher, requests: Iterable[BatchRequest], processes: int, device: torch.device
) -> Iterator[Fetched]:
    """A batch for every request, or an error."""
    if not processes:
        yield from (fetcher[request] for request in requests)
        return
    due = deque[BatchRequest]()

    def noted() -> Iterator[BatchRequest]:
        for request in requests:
            due.append(request)
            yield request

    loader: DataLoader[Any] = DataLoader(
        fetcher,  # type: ignore[arg-type]
        sampler=noted(),
        batch_size=None,
        collate_fn=_pinnable if devices.is_gpu(device) else _unchanged,
        num_workers=processes,
        # Examples have been fetched here already. Loaders that shared a connection would get each other's answers.
        worker_init_fn=(lambda number: drop_connections()) if processes > 1 else None,
        pin_memory=devices.is_gpu(device),
        generator=torch.Generator(),  # Without its own, starting a loader draws from the global one.
        multiprocessing_context=multiprocessing.get_context("fork"),  # The recipe holds what cannot be pickled.
    )
    try:
        for fetched in loader:
            due.popleft()
            yield fetched
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # They hold the loader, whose processes would last as long.
        raise
    if due:  # A loader takes any StopIteration for its end, such as one from unpickling or pinning a batch.
        missing = examples_of(fetcher.split, due[0].indices)
        raise RecipeError(f"A StopIteration ended the loader processes before they had delivered {missing}.")


def _pinnable(fetched: Any) -> Any:
    """The loader pins a batch before keepbest sees it again."""
    return fetched._replace(batch=pinnable(fetched.batch))


def _unchanged(fetched: Any) -> Any:
    return fetched
