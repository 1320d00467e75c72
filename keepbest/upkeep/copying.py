"""`keepbest copy`: a run into another store, with the files that it shares, so that its folder works alone."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

from keepbest.errors import InputError, StoreError, is_full
from keepbest.store.erasing import erase
from keepbest.store.location import Location
from keepbest.store.names import author_of, is_of_a_run, is_temporary
from keepbest.store.ownership import check_writable
from keepbest.store.pins import pinned
from keepbest.store.run_journal import RunJournal
from keepbest.store.runs import StoredCheckpoint, StoredRun, run_folder
from keepbest.upkeep.idle import is_live, present_time


def copy_run(run: StoredRun, storage: Location) -> StoredRun:
    """Every checkpoint is verified on its way. The journal comes last, so a copy that is cut short is no run."""
    target = run_folder(storage, run.experiment, run.name)
    if is_live(run, present_time(run.storage)):
        raise InputError(f"{run} is being trained. Copy it when it has ended, or stop it first.")
    erase(target)
    if RunJournal(target).numbers():
        raise InputError(f"{storage} already has a run {run}. Remove that, or copy to another store.")
    check_writable(target)
    holders = {path: found for found in run.checkpoints for path in found.manifest.files}
    passed_over = ("journal/", "heartbeats/")
    own = [
        p
        for p in run.folder.walk()
        if is_of_a_run(p) and not (author_of(p) or is_temporary(p) or p.startswith(passed_over))
    ]
    paths = [*holders, *own, *(saved.manifest for saved in run.state.checkpoints)]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        try:
            stack.enter_context(pinned(*run.checkpoints))
        except StoreError as error:
            if not is_full(error):  # Copying a run away is how people make room.
                raise
        list(pool.map(functools.partial(_copy, run.folder, target, holders), paths))
    state = run.state.but(pins=(), borrowed=(), damaged=())
    RunJournal(target).start_afresh("copy", state, 0)
    return StoredRun(target, state)


def _copy(source: Location, target: Location, holders: dict[str, StoredCheckpoint], path: str) -> None:
    if path in holders:
        data = memoryview(bytearray(holders[path].file(path).size))
        holders[path].read_into(path, [data])
    else:
        data = memoryview((source / path).read_start(2**40))
    (target / path).delete()  # An earlier copy may have been cut short in it.
    (target / path).write([data])
