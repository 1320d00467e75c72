"""The one commit point: numbered, create-if-absent entries, each holding the state.

Entries stay while their run does: a writer that wakes from a long pause must find its number taken.
"""

import re
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from keepbest.errors import InvalidFileError, MissingFileError, StoreError
from keepbest.store.documents import Document, Record
from keepbest.store.location import Location

State = TypeVar("State", bound=Record)

_LAST = 9_999_999_999  # Names count down from here, so that the newest entry lists first.
_NAME = r"[0-9]{10}\.json"
_MAX_CONFLICTS = 1000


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
        names = self.folder.first_names(_NAME)
        return self.entry(_LAST - int(names[0][:10])) if names else None

    def numbers(self) -> list[int]:
        """Of the entries that are there, oldest first. A bucket's lifecycle rule may have removed some."""
        return sorted(_LAST - int(name[:10]) for name in self.folder.names() if re.fullmatch(_NAME, name))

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
