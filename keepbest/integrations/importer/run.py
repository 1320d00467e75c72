"""Another tool's checkpoints, as a new run."""

import contextlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast

from keepbest.checkpoint.items import capture, refuse_unreadable
from keepbest.checkpoint.reading import PARALLEL_FILES
from keepbest.errors import InputError, MissingFileError, did_you_mean, listing
from keepbest.integrations.importer.contents import Contents
from keepbest.integrations.importer.sources import Reader, find_checkpoints
from keepbest.integrations.own_loop.run_writer import folder_of, open_run
from keepbest.store.journal import RunJournal
from keepbest.store.location import Location, absolute_uri
from keepbest.store.names import check_metric_name
from keepbest.store.records import Mode, RunState
from keepbest.store.runs import StoredRun, read_run

log = logging.getLogger(__name__)


def import_run(path: str, name: str, storage: str | None, metric: str | None, mode: Mode | None) -> StoredRun:
    folder = folder_of(name, storage)
    if (existing := read_run(folder)) and existing.state.checkpoints:
        raise InputError(f"{existing} exists already. Import into a new run.")
    with _on_this_machine(Location(absolute_uri(path))) as source:
        try:
            readers = find_checkpoints(source)
            # Everything is read once before anything is written, so that a bad checkpoint leaves no half a run.
            steps, params = _survey(readers, source, path, metric)
        except OSError as error:
            raise InputError(f"Cannot read {error.filename or path}: {error.strerror or error}.") from None
        keep_all = {"keep_best": None, "keep_last": None, "background": False}
        with open_run(name, storage=storage, metric=metric, mode=mode, params=params, **keep_all) as run:  # type: ignore[arg-type]
            RunJournal(folder).append("import", lambda state: cast(RunState, state).but(is_import=True))
            for step, read in zip(steps, readers, strict=True):
                found = read()
                run.save_items(step, found.items, found.scores(metric), found.epoch)
    imported = read_run(folder)
    assert imported is not None
    return imported


def _survey(
    readers: list[Reader], source: Path, path: str, metric: str | None
) -> tuple[list[int], dict[str, object] | None]:
    steps, params, recorded = [], None, set[str]()
    for read in readers:
        found = read()
        if not found.has_weights:
            raise InputError(f"{path} holds no model weights: nothing in it is a dict of tensors by name.")
        _check_storable(found, path, metric)
        if found.left_out:
            names = listing(sorted(file.relative_to(source) for file in found.left_out))
            log.warning("Left out, as no part of this checkpoint that keepbest can read: %s.", names)
        steps.append(found.step)
        params, recorded = found.params or params, recorded | {*found.numbers, *(found.scores(metric) or found.metrics)}
    if metric is not None and metric not in recorded:
        raise InputError(
            f'{path} records no "{metric}".{did_you_mean(metric, recorded)} It records: {listing(sorted(recorded))}.'
        )
    known = [step for step in steps if step is not None]
    if len(known) == len(steps) and known == sorted(set(known)):
        return known, params
    if len(steps) > 1:
        log.warning("The source has no rising step numbers, so its checkpoints are numbered from 1 in order.")
    return (list(range(1, len(steps) + 1)) if len(steps) > 1 else [0]), params


def _check_storable(found: Contents, path: str, metric: str | None) -> None:
    for name in found.scores(metric) or ():
        check_metric_name(name)
    try:
        refuse_unreadable(capture(found.items))
    except InputError as error:
        raise InputError(f"{path} cannot be imported. {error}") from None


@contextlib.contextmanager
def _on_this_machine(source: Location) -> Iterator[Path]:
    if source.is_local:
        if not os.path.exists(source.uri):
            raise InputError(f"There is no file or folder {source}.")
        yield Path(source.uri)
        return
    paths = source.walk()  # Also explains a wrong bucket or credentials.
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, source.name)
        files = {copy / path: source / path for path in paths if not {"..", ""} & set(path.split("/"))} or {
            copy: source
        }
        folders = {parent for local in files for parent in local.parents}
        wanted = [local for local in files if local not in folders]  # Some tools mark a folder with an empty file.
        with ThreadPoolExecutor(PARALLEL_FILES) as pool:
            list(pool.map(_download, [files[local] for local in wanted], wanted))
        yield copy


def _download(remote: Location, local: Path) -> None:
    local.parent.mkdir(parents=True, exist_ok=True)
    try:
        with remote.open() as theirs, local.open("wb") as ours:
            shutil.copyfileobj(theirs, ours, 2**23)
    except MissingFileError:
        raise InputError(f"There is no file or folder {remote}.") from None
