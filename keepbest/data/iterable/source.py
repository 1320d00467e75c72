"""The recipe's iterable, with the means to put it back as it was at some moment."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from keepbest.checkpoint.digest import digest
from keepbest.checkpoint.merging import copied
from keepbest.checkpoint.stateful import get_state, is_stateful, state_if_ready
from keepbest.data.fetching import open_dataset
from keepbest.data.iterable.attributes import Attributes
from keepbest.data.iterable.epochs import own_epochs
from keepbest.errors import InputError
from keepbest.recipe.base import Recipe
from keepbest.state import rng


class Source:
    def __init__(self, recipe: Recipe, split: str, dataset: Any, seed: int) -> None:
        """`seed` is for any generator of the data set's that has none."""
        self.recipe, self.split, self._seed = recipe, split, seed
        self.name = f'dataset("{split}")'
        self.attributes = Attributes(recipe, dataset)
        self.is_stateful = is_stateful(dataset)
        is_own = self.attributes.is_own
        self.reopens = isinstance(dataset, Iterator) and not (self.is_stateful or is_own)  # For each pass.
        self._is_mosaic, self._is_used = is_mosaic(dataset), False
        self._unseeded = self._find_unseeded()
        self._seed_generators()
        own_epochs(recipe, dataset)
        self.attributes.note_first()
        self.first_state = self.state_between_passes()
        if self.is_stateful and not (is_own or isinstance(dataset, IterableDataset)):
            # Asked for its state, a torchdata loader makes the iterator of its next pass, which ignores any later load.
            iter(dataset)
            if hasattr(dataset, "restart_on_stop_iteration"):  # After such a restart, it gives a stale state.
                dataset.restart_on_stop_iteration = False
            self._is_used = True

    @property
    def dataset(self) -> Any:
        return self.attributes.dataset

    def declared_length(self) -> int | None:
        """A wrapper may have a `__len__` that fails because what it wraps has none."""
        try:
            return len(self.dataset)
        except (TypeError, NotImplementedError):
            return None

    def cut_short(self, read: int, due: int) -> InputError:
        return InputError(
            f"{self.name} ended after {read} examples, and its __len__ is {due}. A StopIteration from within an "
            "example, as next() raises on something empty, ends a stream early. If the length is only an estimate, "
            "remove __len__."
        )

    def state(self, read: int) -> Any:
        """After this many examples of all its readers. None if it has none to give."""
        if self._is_mosaic:
            return self.dataset.state_dict(read, from_beginning=True)
        return copied(state_if_ready(self.dataset)) if self.is_stateful else None

    def state_between_passes(self) -> Any:
        return None if self._is_mosaic else self.state(0)

    def start(self, epoch: int, state: Any, *, in_the_middle: bool = False) -> Iterator[Any]:
        """`epoch` counts from 1. A state from between two passes must not undo it, nor it a state from within one."""
        if state is not None and not in_the_middle and (self._is_used or state is not self.first_state):
            self.dataset.load_state_dict(copied(state))
        if self._is_mosaic:
            self.dataset.next_epoch = epoch - 1
        elif callable(set_epoch := getattr(self.dataset, "set_epoch", None)):
            set_epoch(epoch - 1)
        if in_the_middle:
            self.dataset.load_state_dict(copied(state))
        self._is_used = True
        examples: Iterator[Any] = iter(self.dataset)
        return examples

    def renew(self) -> None:
        """Before a pass. What can be read only once is asked for again."""
        if self.reopens:
            changed = self.attributes.changed()
            self.attributes.dataset, self._is_used = open_dataset(self.recipe, self.split), False
            self._seed_generators()
            self.attributes.put(changed)

    def rewind(self) -> None:
        """As `dataset` returned it."""
        if self._is_used and self.first_state is not None:
            self.dataset.load_state_dict(copied(self.first_state))
        self.attributes.put({})

    def _find_unseeded(self) -> set[str]:
        """They differ when the data set is made again."""
        generators = {path: found for path, found in self.attributes.generators().items() if path.startswith("dataset")}
        again = Attributes(self.recipe, open_another(self.recipe, self.split)).generators() if generators else {}
        states = {path: digest(get_state(again[path])) for path in generators if path in again}
        return {path for path, state in states.items() if state != digest(get_state(generators[path]))}

    def _seed_generators(self) -> None:
        if self._unseeded:
            unseeded = {path: found for path, found in self.attributes.generators().items() if path in self._unseeded}
            rng.OwnGenerators(unseeded, self.split).seed(self._seed)


def open_another(recipe: Recipe, split: str) -> Any:
    """For keepbest's own ends. A recipe that keeps what its `dataset` returns goes on holding the one in use."""
    tables = [vars(recipe), *(value for value in vars(recipe).values() if type(value) is dict)]
    before = [dict(table) for table in tables]
    try:
        return open_dataset(recipe, split)
    finally:
        for table, was in zip(tables, before, strict=True):
            table.update(was)


def is_mosaic(dataset: Any) -> bool:
    """Mosaic's StreamingDataset must be told how much it has given, and keeps its epoch in `next_epoch`."""
    return is_stateful(dataset) and "num_samples" in inspect.signature(dataset.state_dict).parameters
