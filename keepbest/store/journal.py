"""The one commit point: numbered, create-if-absent entries, each holding the state of a run or an alias.

Entries stay while their run does: a writer that wakes from a long pause must find its number taken.
"""

import re
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from keepbest.errors import InvalidFileError, MissingFileError, StoreError
from keepbest.store.documents import Document, Record
from keepbest.store.location import Location
from keepbest.store.records import RunState, Saved

State = TypeVar("State", bound=Record)

_LAST = 9_999_999_999  # Names count down from here, so that the newest entry lists first.
ENTRY_NAME = r"[0-9]{10}\.json"
_MAX_CONFLICTS = 1000

# The whole list is written again after a sixteenth as many entries as it has checkpoints. So an entry holds
# sixteen on average, however long the run, and a reader fetches one entry for every sixteen.
_CHECKPOINTS_PER_ENTRY = 16


def number_of(path: str) -> int:
    return _LAST - int(path.rpartition("/")[2].removesuffix(".json"))


class Edits(Record):
    """Marks an entry whose state lists only the checkpoints that it adds to those of the entry before."""

    whole: int  # The newest entry that lists them all.
    dropped: tuple[str, ...] = ()


class Entry(Document, Generic[State]):
    number: int
    event: str
    time: float
    nonce: str
    edits: Edits | None = None
    state: State


class Journal(Generic[State]):
    def __init__(self, folder: Location, state_type: type[State]) -> None:
        self.folder = folder
        self._entry_type = Entry[state_type]  # type: ignore[valid-type]
        self._known: Entry[State] | None = None

    def newest(self) -> Entry[State] | None:
        """As a rule, one listing and one read."""
        names = self.folder.first_names(ENTRY_NAME)
        return self.entry(number_of(names[0])) if names else None

    def numbers(self) -> list[int]:
        """Of the entries that are there, oldest first. A bucket's lifecycle rule may have removed some."""
        return sorted(number_of(name) for name in self.folder.names() if re.fullmatch(ENTRY_NAME, name))

    def entry(self, number: int, before: Entry[State] | None = None) -> Entry[State] | None:
        """`before` is an entry that the caller has already, and may save reads."""
        file = self.file(number)
        data = file.read_if_present()
        return None if data is None else self._entry_type.parse(data, file)

    def entries(self) -> Iterator[Entry[State]]:
        """All that can be read, oldest first."""
        last = None
        for number in self.numbers():
            try:
                last = self.entry(number, last)
            except InvalidFileError:
                continue
            if last is not None:
                yield last

    def newest_readable(self) -> Entry[State] | None:
        return max(self.entries(), key=lambda entry: entry.number, default=None)

    def after(self, last: Entry[State] | None) -> Iterator[Entry[State]]:
        """The entries that follow one, with no listing. All of them, if there is none."""
        if last is None:
            yield from self.entries()
        while last is not None and (last := self.entry(last.number + 1, last)) is not None:
            yield last

    def append(self, event: str, change: Callable[[State | None], State]) -> State:
        """Append `change(newest state)`. After a lost race, `change` is called again on the winner's.

        `change` may raise to give up. The state that it is given may be stale; the append then loses.
        """
        nonce = uuid.uuid4().hex
        head = self._known if self._known and self.stands(self._known) else self.newest()
        for _ in range(_MAX_CONFLICTS):
            state = change(head.state if head else None)
            number = head.number + 1 if head else 0
            entry = self._entry_type(number=number, event=event, time=time.time(), nonce=nonce, state=state)
            if self._create(stored := self._as_stored(entry, head)):
                if head is None or self.stands(head):
                    self._known = stored.but(state=state)
                    return state
                if self.stands(entry):  # The journal was removed meanwhile, and this landed in another, or in none.
                    self.file(number).delete()
            head = self.newest()
        raise StoreError(f"Cannot append to {self.folder}: other writers won {_MAX_CONFLICTS} times in a row.")

    def start_afresh(self, event: str, state: State, number: int) -> None:
        """An entry that does not build on the one before, which may be unreadable or absent."""
        entry = self._entry_type(number=number, event=event, time=time.time(), nonce=uuid.uuid4().hex, state=state)
        if not self._create(self._as_stored(entry, None)):
            raise StoreError(f"Another process has written to {self.folder} meanwhile. Try again.")

    def take_back_first(self) -> None:
        """Undo the append that began this journal, if that is still all that it holds."""
        if self._known and self._known.number == 0 and self.entry(1) is None and self.stands(self._known):
            self.file(0).delete()

    def stands(self, entry: Entry[State]) -> bool:
        try:
            return entry.nonce.encode() in self.file(entry.number).read_start(512)
        except MissingFileError:
            return False

    def file(self, number: int) -> Location:
        return self.folder / f"{_LAST - number:010d}.json"

    def _as_stored(self, entry: Entry[State], head: Entry[State] | None) -> Entry[State]:
        return entry

    def _create(self, entry: Entry[State]) -> bool:
        return self.file(entry.number).create(entry.readable_bytes(f"an entry of {self.folder}")) or self.stands(entry)


class RunJournal(Journal[RunState]):
    """While a run with many checkpoints goes on, most entries hold only the changes to their list."""

    def __init__(self, run: Location) -> None:
        super().__init__(run / "journal", RunState)

    def entry(self, number: int, before: Entry[RunState] | None = None) -> Entry[RunState] | None:
        entry = super().entry(number)
        if entry is None or entry.edits is None:
            return entry
        earlier: list[Entry[RunState] | None] = [before]
        if before is None or before.number != number - 1:
            with ThreadPoolExecutor(1 if self.folder.is_local else 16) as pool:
                earlier = list(pool.map(super().entry, range(entry.edits.whole, number)))
        if not (earlier and all(earlier)):
            raise InvalidFileError(f"{self.file(number)} builds on earlier entries, and one of them is missing.")
        listed: dict[str, Saved] = {}
        for part in filter(None, (*earlier, entry)):
            listed.update((saved.id, saved) for saved in part.state.checkpoints)
            for dropped in part.edits.dropped if part.edits and part is not before else ():
                listed.pop(dropped, None)
        return entry.but(state=entry.state.but(checkpoints=tuple(listed.values())))

    def _as_stored(self, entry: Entry[RunState], head: Entry[RunState] | None) -> Entry[RunState]:
        if head is None or entry.state.status != "running":
            return entry
        whole, before, after = (
            head.edits.whole if head.edits else head.number,
            head.state.checkpoints,
            entry.state.checkpoints,
        )
        ids = {saved.id for saved in after}
        stay = tuple(saved for saved in before if saved.id in ids)
        if (entry.number - whole) * _CHECKPOINTS_PER_ENTRY >= len(after) or after[: len(stay)] != stay:
            return entry
        edits = Edits(whole=whole, dropped=tuple(saved.id for saved in before if saved.id not in ids))
        return entry.but(edits=edits, state=entry.state.but(checkpoints=after[len(stay) :]))
