"""The one commit point: numbered, create-if-absent entries, each holding the whole small state.

Entries are never deleted: a writer that wakes from a long pause must find its number taken.
"""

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
        names = self.folder.first_names(r"[0-9]{10}\.json")
        return self.entry(_LAST - int(names[0][:10])) if names else None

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
        head = self._known if self._known and self._stands(self._known) else self.newest()
        for _ in range(_MAX_CONFLICTS):
            entry = self._entry_type(
                number=head.number + 1 if head else 0,
                event=event,
                time=time.time(),
                nonce=nonce,
                state=change(head.state if head else None),
            )
            file = self._file(entry.number)
            if file.create(entry.readable_bytes(f"an entry of {self.folder}")) or self._stands(entry):
                if head is None or self._stands(head):
                    self._known = entry
                    return entry.state
                if self._stands(entry):  # The journal was removed meanwhile, and this landed in another, or in none.
                    file.delete()
            head = self.newest()
        raise StoreError(f"Cannot append to {self.folder}: other writers won {_MAX_CONFLICTS} times in a row.")

    def take_back_first(self) -> None:
        """Undo the append that began this journal, if that is still all that it holds."""
        if self._known and self._known.number == 0 and self.entry(1) is None and self._stands(self._known):
            self._file(0).delete()

    def _stands(self, entry: Entry[State]) -> bool:
        found = self.entry(entry.number)
        return found is not None and found.nonce == entry.nonce

    def _file(self, number: int) -> Location:
        return self.folder / f"{_LAST - number:010d}.json"
