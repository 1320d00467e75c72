"""Putting a whole copy of a shared file in the place of a damaged one."""

import contextlib
from collections.abc import Iterator

from keepbest.errors import DamagedCheckpointError, MissingFileError
from keepbest.store.location import Location
from keepbest.store.manifest import File
from keepbest.store.runs import StoredCheckpoint, StoredRun, fault_in


def restore_shared(run: StoredRun, *, dry_run: bool) -> Iterator[str]:
    """From the run's folder, the pool or another run of the experiment. Says what it replaces."""
    files: dict[str, File] = {}
    for saved in run.state.kept:
        with contextlib.suppress(DamagedCheckpointError):
            files |= {path: file for path, file in StoredCheckpoint(run, saved).manifest.files.items() if file.pooled}
    runs = run.folder.parent
    for path, file in files.items():
        data = memoryview(bytearray(file.size))
        own = [run.folder / path, runs.parent / path]
        there = [place for place in own if place.exists()]
        if not (damaged := [place for place in there if not _is_whole(place, file, data)] if there else own[:1]):
            continue
        copies = (*own, *(runs / name / path for name in runs.folders()))
        if whole := next((place for place in copies if _is_whole(place, file, data)), None):
            for place in damaged:
                if not dry_run:
                    place.replace(bytes(data))
                yield f"Restored {place} from its whole copy at {whole}."


def _is_whole(place: Location, file: File, data: memoryview) -> bool:
    with contextlib.suppress(MissingFileError):
        return fault_in(place, file, [data]) is None
    return False
