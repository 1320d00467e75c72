"""One process's pass over a stream, in chunks, from any place that an earlier pass has reached."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from keepbest.checkpoint.stateful import get_state, set_state
from keepbest.data.blame import blame
from keepbest.data.fingerprint import rough_hash
from keepbest.data.iterable.attributes import Values
from keepbest.data.iterable.epochs import own_epochs
from keepbest.data.iterable.source import Source
from keepbest.recipe import opened
from keepbest.state import rng

_CHECKED = 32  # Examples whose hashes prove a place.
_CHEAP_SECONDS, _MOST_SHARE = 0.002, 0.05  # A state that costs more is not taken at every chunk.

# "read" counts the examples before it. "mark" is at or before that, with the hashes of the examples that followed and,
# for a stateful source, all that is needed to go on from there.
Cursor = dict[str, Any]


@dataclass
class Pass:
    """How a pass began, which is all that a replay needs."""

    epoch: int
    seed: int
    attributes: Values = field(default_factory=dict)
    state: Any = None
    told: list[tuple[int, Values]] = field(default_factory=list)  # The recipe's changes, by the examples read.


@dataclass
class Chunk:
    cursor: Cursor  # Before it.
    examples: list[Any]
    is_last: bool  # The last is short, and may be empty.
    trouble: str = ""  # In finding the place: "replayed" although the source has a state, or "differs".
    due: int | None = None  # The stream's length, if it declared one as the pass began.
    batch: Any = None  # Where a loader process has collated the examples in their place.

    @property
    def end(self) -> int:
        """Of the last chunk: how many examples the pass had."""
        return int(self.cursor["read"]) + len(self.examples)


class Reader:
    """The stream has global generators of its own, so that it neither feels nor moves those of training."""

    def __init__(self, source: Source, this: Pass, cursor: Cursor | None = None, *, shares: int = 1) -> None:
        self._source, self._pass, self._cursor, self._shares = source, this, cursor, shares
        self.read = 0
        self._mark: dict[str, Any] = {}
        self._random: dict[str, Any] | None = None
        self._examples: Iterator[Any] = iter(())
        self._ahead: deque[Any] = deque()
        self._told = deque(this.told)
        self._generators: dict[str, Any] = {}
        self._next_state = 0.0
        self._at_start: dict[str, Any] = {}  # The counters that have not moved since `__iter__` set them up.

    def chunks(self, size: int, *, marked: bool = True, measured: bool = False) -> Iterator[Chunk]:
        """With `measured`, the stream is asked for its length, which may cost as much as reading it."""
        own_epochs(self._source.recipe, self._source.dataset)
        with self._reading():
            trouble = self._find_place() if self._cursor and self._cursor["read"] else self._begin()
            due = self._source.declared_length() if measured else None
        while True:
            with self._reading() as states:
                mark = self._new_mark(states, min(size, _CHECKED)) if marked else None
                read, examples = self.read, self._take(size)
            if mark is not None:
                self._mark = mark | {"hashes": [*map(rough_hash, examples[:_CHECKED])]}
            yield Chunk({"read": read, "mark": self._mark}, examples, len(examples) < size, trouble, due)
            if len(examples) < size:
                return
            trouble = ""

    def _begin(self) -> str:
        source, this = self._source, self._pass
        # An empty pass may be that of a source which was at its end. Some stay there until given their first state.
        for state in [this.state] if this.state is source.first_state else [this.state, None, source.first_state]:
            source.attributes.put(this.attributes)
            rng.seed_all(this.seed)
            self._examples, self._ahead, self.read = source.start(this.epoch, state), deque(), 0
            self._told, self._generators = deque(this.told), source.attributes.generators()
            if self._look(1) or state is source.first_state:
                break
        self._at_start = source.attributes.counters()
        return ""

    def _find_place(self) -> str:
        assert self._cursor is not None
        source, mark, trouble = self._source, self._cursor["mark"], ""
        if mark.get("state") is not None:
            source.attributes.put(self._pass.attributes)
            self.read, self._generators = mark["read"], source.attributes.generators()
            self._hear_what_was_told()
            for path, state in mark["generators"].items():
                if path in self._generators:
                    set_state(self._generators[path], state)
            for name, value in mark["counters"].items():
                setattr(source.dataset, name, value)
            rng.set_states(mark["random"])
            self._examples = source.start(self._pass.epoch, mark["state"], in_the_middle=True)
            trouble = "" if self._is_at(mark) else "replayed"
            self._at_start = {k: v for k, v in source.attributes.counters().items() if k not in mark["counters"]}
        if trouble or mark.get("state") is None:
            self._begin()
            self._skip_to(mark["read"])
            trouble = trouble if self._is_at(mark) else "differs"
        self._mark = mark
        self._skip_to(self._cursor["read"])
        return trouble

    def _new_mark(self, states: dict[str, Any], checked: int) -> dict[str, Any] | None:
        """None where the one before must serve."""
        mark = {"read": self.read, "checked": checked}
        if not (self._source.is_stateful and self.read):
            return mark
        if self._ahead or time.monotonic() < self._next_state:
            return None
        self._hear_what_was_told()
        began = time.thread_time()
        state = self._source.state(self.read * self._shares)
        if (cost := time.thread_time() - began) > _CHEAP_SECONDS:
            self._next_state = time.monotonic() + cost / _MOST_SHARE
        generators = {path: get_state(generator) for path, generator in self._generators.items()}
        counters = self._source.attributes.counters()
        self._at_start = {name: value for name, value in self._at_start.items() if counters.get(name) == value}
        moving = {name: value for name, value in counters.items() if name not in self._at_start}
        return mark | {"state": state, "random": states, "generators": generators, "counters": moving}

    def _is_at(self, mark: dict[str, Any]) -> bool:
        self._hear_what_was_told()
        return (self.read, [*map(rough_hash, self._look(mark["checked"]))]) == (mark["read"], mark["hashes"])

    def _look(self, count: int) -> list[Any]:
        self._fill(self._ahead, count)
        return list(self._ahead)[:count]

    def _take(self, count: int) -> list[Any]:
        self._hear_what_was_told()
        examples = [self._ahead.popleft() for _ in range(min(count, len(self._ahead)))]
        self._fill(examples, count)
        self.read += len(examples)
        return examples

    def _fill(self, examples: list[Any] | deque[Any], count: int) -> None:
        """`examples` are those that follow the ones read."""
        try:
            examples.extend(itertools.islice(self._examples, max(count - len(examples), 0)))
        except Exception as error:
            blame(error, f"by example {self.read + len(examples)} of this process's pass over {self._source.name}")
            raise

    def _skip_to(self, place: int) -> None:
        while self.read < place:
            self._hear_what_was_told()
            if not self._take(min(place, self.read + _CHECKED, self._told[0][0] if self._told else place) - self.read):
                return

    def _hear_what_was_told(self) -> None:
        while self._told and self._told[0][0] <= self.read:
            self._source.attributes.put(self._told.popleft()[1])

    @contextlib.contextmanager
    def _reading(self) -> Iterator[dict[str, Any]]:
        outer, run = rng.get_states(), self._source.recipe.run
        epoch = run.epoch
        try:
            run.epoch = self._pass.epoch if self._source.split == "train" else epoch  # The loop is a step behind.
            if self._random is not None:
                rng.set_states(self._random)
            with opened.Reading("examples"):
                yield self._random or outer
            self._random = rng.get_states()
        finally:
            rng.set_states(outer)
            run.epoch = epoch
