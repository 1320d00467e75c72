"""Deleting the files of a run whose journal says that it is removed. Anyone may finish what another began."""

from keepbest.store.finding import CONCURRENT_REQUESTS, each
from keepbest.store.journal import Entry, RunJournal
from keepbest.store.links import linked_folders
from keepbest.store.location import Location
from keepbest.store.names import is_of_a_run
from keepbest.store.records import RunState


def last_entry_if_removed(folder: Location) -> Entry[RunState] | None:
    entry = RunJournal(folder).newest()
    return entry if entry and entry.state.status == "removed" else None


def erase(folder: Location) -> None:
    """The entry that says so goes last. Once it has gone, the folder may be a new run's, so each step looks for it."""
    if (last := last_entry_if_removed(folder)) is None:
        return
    journal = RunJournal(folder)
    paths, numbers = [path for path in folder.walk() if is_of_a_run(path)], journal.numbers()

    def delete(file: Location) -> None:
        if journal.stands(last):
            file.delete()

    entries = [journal.file(number) for number in numbers if number <= last.number]
    left = list({folder / path for path in paths} - set(entries))
    # One look covers no more files than `each` would have under way at once.
    while left and journal.stands(last) and folder.delete_together(left[:CONCURRENT_REQUESTS]):
        del left[:CONCURRENT_REQUESTS]
    each(folder, delete, left)
    each(folder, delete, linked_folders(folder))  # Only the links. They would put old checkpoints in the next run.
    remove_empty_folders(folder, paths)
    for file in entries:  # Oldest first: a writer who finds its number free must find the entry before it gone.
        delete(file)
    remove_empty_folders(folder, paths)


def remove_empty_folders(top: Location, paths: list[str]) -> None:
    """Those that these files were in, with `top` and those that a run always has."""
    inner = {path[:at] for path in paths for at, character in enumerate(path) if character == "/"}
    for path in sorted(inner | {"checkpoints", "shared", "heartbeats", "journal"}, reverse=True):
        (top / path).remove_if_empty()
    top.remove_if_empty()
