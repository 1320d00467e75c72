"""Training batches as one worker sees them, whatever they come from."""

import abc
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import Any

from keepbest.data.batches import Layout
from keepbest.data.fields import RowTypes
from keepbest.data.fingerprint import example_hash
from keepbest.data.samples import Marks
from keepbest.errors import InputError
from keepbest.recipe.base import Recipe
from keepbest.recipe.context import WorkerContext
from keepbest.store.records import DataSample


class Feed(abc.ABC):
    """Its attributes describe the last batch that it gave. All workers call its methods together."""

    dataset: Any = None  # The recipe's own object, unless the feed looks after its state.
    examples: Sequence[int] = ()  # This worker's, where they have indices.
    epoch = 0
    ends_epoch = True
    weight = 1.0  # This worker's examples, over the workers' mean.
    is_uneven = False  # Whether that can be other than 1.
    validated = False  # Since the last batch.
    may_differ = False  # Whether other data than a checkpoint's would be accepted.
    may_be_inexact = False  # Whether a resume that cannot find its place would be.
    is_elastic = False  # Whether the config has asked for a number of workers that changes.
    counts_epochs = False  # Whether the run's length is given in them.

    def __init__(self, recipe: Recipe, context: WorkerContext, batch_size: int, seed: int) -> None:
        self._recipe, self._context, self._batch_size, self._seed = recipe, context, batch_size, seed
        self.size = batch_size // context.peers.size  # This worker's examples.
        self.fewest = self.size  # Any worker's.
        self.types = RowTypes()  # On rank 0.

    def choose_ways(self) -> None:  # noqa: B027
        """Finds the quickest way to fetch. That may fetch examples, so call it before any state is restored."""

    @abc.abstractmethod
    def batches(self) -> Generator[Any, None, None]:
        """This worker's part of each further step, without end. Closing it ends any loader processes."""

    @abc.abstractmethod
    def steps_in(self, epochs: int) -> int:
        """From the start, whatever it takes to find that out."""

    @abc.abstractmethod
    def steps_left(self, epochs: int, done: int) -> int | None:
        """Up to the end of that epoch, if it is known."""

    @abc.abstractmethod
    def sample(self, like: DataSample | None, place: Mapping[str, Any]) -> DataSample:
        """What shows that the data is the same as at an earlier start, which had reached this `place`."""

    @abc.abstractmethod
    def layout(self) -> Layout: ...

    @abc.abstractmethod
    def go_on_from(self, step: int, epoch: int, place: Mapping[str, Any]) -> None:
        """Given a checkpoint's. One that has no `place` had the present batch size and length."""

    @abc.abstractmethod
    def remedy(self) -> str:
        """What would make the batches come sooner, given the way that they were fetched."""

    def place(self) -> dict[str, Any]:
        """Plain values, the same on all workers."""
        return {"ends_epoch": self.ends_epoch}

    def details(self) -> Any:
        """Whatever else this worker needs for `go_on_with`."""
        return None

    def go_on_with(self, details: Any) -> None:
        """As the loop starts."""
        return None

    def marks(self) -> Marks:
        """On rank 0, after `sample`: a fixed choice of the examples, to look for in other splits."""
        return {}

    def files(self) -> Collection[str]:
        """After `sample`: those that were opened for the first examples, unless each example may have its own."""
        return ()

    def refuse_inexact(self, cause: str) -> None:
        if not self.may_be_inexact:
            raise InputError(f"{cause}\nAdd accept=state to go on, and train on some of this epoch's examples twice.")


class CountedFeed(Feed):
    """One whose epochs are of a known length."""

    _length: int  # In examples.
    _taken = 0  # Of the present epoch's.

    def steps_in(self, epochs: int) -> int:
        if self._length < self._batch_size:
            raise InputError(
                f"An epoch has {self._length} examples, fewer than batch_size {self._batch_size}. Lower batch_size."
            )
        return epochs * (self._length // self._batch_size)

    def steps_left(self, epochs: int, done: int) -> int | None:
        rest = 0 if self.ends_epoch else (self._length - self._taken) // self._batch_size
        return max(rest + self.steps_in(epochs - self.epoch), 0)

    def place(self) -> dict[str, Any]:
        return super().place() | {"taken": self._taken}

    def go_on_from(self, step: int, epoch: int, place: Mapping[str, Any]) -> None:
        self.epoch = epoch
        self._taken = place.get("taken", ((step - 1) % self.steps_in(1) + 1) * self._batch_size)
        self.ends_epoch = place.get("ends_epoch", False) or self._taken + self._batch_size > self._length


def declared_sample(recipe: Recipe, length: int | None) -> DataSample | None:
    text = recipe.fingerprint("train")
    return None if text is None else DataSample(length=length, sampled=0, digest=f"{example_hash(text):016x}")
