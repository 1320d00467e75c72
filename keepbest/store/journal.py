"""The one commit point: numbered, create-if-absent entries, each holding the whole small state.

Entries are never deleted: a writer that wakes from a long pause must find its number taken.
"""

import re
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from keepbest.errors import StoreError
from keepbest.store.documents import Document, Record
from keepbest.store.location import Location

State = TypeVar("State", bound=Record)

_LAST = 9_999_999_999  # Names count down from here, so that the newest entry lists first.
_MAX_CONFLICTS = 1000


class Entry(Document, Generic[State]):
    number: int
    event: str
    time: float
    nonce: str
    state: State


class Journal(Generic[State]):
    def __init__(self, folder: Location, state_type: type[State]) -> None:
        self.folder = folder
        self._entry_type = Entry[state_type]  # type: ignore[valid-type]
        self._known: Entry[State] | None = None

    def newest(self) -> Entry[State] | None:
        """One listing and one read."""
        for name in self.folder.first_names():
            if re.fullmatch(r"\d{10}\.json", name):
                return self.entry(_LAST - int(name[:10]))
        return None

    def entry(self, number: int) -> Entry[State] | None:
        file = self._file(number)
        data = file.read_if_present()
        return None if data is None else self._entry_type.parse(data, file)

    def since(self, number: int) -> Iterator[Entry[State]]:
        """The entries from this number on, with no listing."""
        while (entry := self.entry(number)) is not None:
            yield entry
            number += 1

    def append(self, event: str, change: Callable[[State | None], State]) -> State:
        """Append `change(newest state)`. After a lost race, `change` is called again on the winner's.

        `change` may raise to give up. The state that it is given may be stale; the append then loses.
        """
        nonce = uuid.uuid4().hex
        head = self._known or self.newest()
        for _ in range(_MAX_CONFLICTS):
            entry = self._entry_type(
                number=head.number + 1 if head else 0,
                event=event,
                time=time.time(),
                nonce=nonce,
                state=change(head.state if head else None),
            )
            # A create that timed out and was retried reports a conflict with its own write.
            if self._file(entry.number).create(entry.to_bytes()) or self._holds(entry.number, nonce):
                self._known = entry
                return entry.state
            head = self.newest()
        raise StoreError(f"Cannot append to {self.folder}: other writers won {_MAX_CONFLICTS} times in a row.")

    def _holds(self, number: int, nonce: str) -> bool:
        entry = self.entry(number)
        return entry is not None and entry.nonce == nonce

    def _file(self, number: int) -> Location:
        return self.folder / f"{_LAST - number:010d}.json"
