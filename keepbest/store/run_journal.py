"""A run's journal. While a run with many checkpoints goes on, most entries hold only the changes to their list."""

from concurrent.futures import ThreadPoolExecutor

from keepbest.errors import InvalidFileError
from keepbest.store.documents import FORMAT
from keepbest.store.journal import Edits, Entry, Journal
from keepbest.store.location import Location
from keepbest.store.records import RunState, Saved

# The whole list is written again after a sixteenth as many entries as it has checkpoints. So an entry holds
# sixteen on average, however long the run, and a reader fetches one entry for every sixteen.
_CHECKPOINTS_PER_ENTRY = 16
_READERS_EVENTS = ("pin", "unpin")  # These leave a run in its format, so that reading it locks no older release out.


class RunJournal(Journal[RunState]):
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
        entry = entry.but(format=head.format if head and entry.event in _READERS_EVENTS else FORMAT)
        if head is None or head.format < FORMAT or entry.state.status != "running":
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
