"""Telling a run whose journal has not all arrived, as in a copy that is under way, from one whose writer died."""

import contextlib
import re

from keepbest.errors import InputError, InvalidFileError, MissingFileError, listing
from keepbest.store.documents import checksum
from keepbest.store.location import Location
from keepbest.store.manifest import Manifest
from keepbest.store.names import author_of, is_manifest
from keepbest.store.records import RunState, Saved
from keepbest.store.run_journal import RunJournal


def refuse_half_copied(folder: Location, state: RunState | None) -> None:
    """Writing on from part of a journal would fork it, and clear the later checkpoints as leftovers."""
    if unknown := ahead_of_journal(manifests_in(folder), state):
        journal = "a journal that ends before them" if state else "no journal"
        raise InputError(
            f"{folder} has checkpoints, and {journal}: {listing(sorted(unknown), 3)}. If the store is being copied, "
            "try again when that has ended. Otherwise choose another run name, or rebuild the journal: "
            f"keepbest repair {folder.parent.parent.name}/{folder.name}"
        )


def is_half_copied(folder: Location) -> bool:
    """For a folder that holds no run: whether it has checkpoints, and they are not being removed."""
    return not RunJournal(folder).numbers() and bool(manifests_in(folder))


def manifests_in(folder: Location) -> list[str]:
    paths = (f"checkpoints/{path}" for path in (folder / "checkpoints").walk())
    return list(filter(is_manifest, paths))


def read_manifests(folder: Location, state: RunState | None) -> list[tuple[Manifest, Saved]]:
    """Those that can be read, and that the state neither lists nor records as removed or withdrawn. Oldest first."""
    listed = {saved.manifest for saved in state.kept} if state else ()
    withdrawn = {(past.number, past.mark) for past in state.attempts if past.withdrawn and past.mark} if state else ()
    found = []
    for path in manifests_in(folder):
        if path not in listed and author_of(path) not in withdrawn:
            with contextlib.suppress(InvalidFileError, MissingFileError):
                manifest = Manifest.parse(data := (folder / path).read(Manifest.max_bytes), folder / path)
                found.append((manifest, manifest.as_saved(checksum([data]), path)))
    found.sort(key=lambda pair: (pair[0].step, pair[0].time))
    return [(manifest, saved) for manifest, saved in found if not (state and saved.id in state.removed)]


def ahead_of_journal(manifests: list[str], state: RunState | None) -> list[str]:
    authors = {path: author for path in manifests if (author := author_of(path))}
    if state is None:
        return list(authors)
    later = [path for path, (attempt, _) in authors.items() if attempt > state.attempt]
    if later or state.status != "running" or not state.attempts:
        return later
    last, known = state.attempts[-1], {saved.manifest for saved in state.kept}
    unlisted = [path for path, author in authors.items() if author == (last.number, last.mark) and path not in known]
    ahead = [path for path in unlisted if int(re.findall(r"\d+", path)[0]) > state.step]
    return ahead if len(ahead) > 1 else []  # A writer that dies while it commits leaves one.
