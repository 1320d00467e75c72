"""Telling a run whose journal has not all arrived, as in a copy that is under way, from one whose writer died."""

import re

from keepbest.errors import InputError, listing
from keepbest.store.location import Location
from keepbest.store.names import author_of, is_manifest
from keepbest.store.records import RunState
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
