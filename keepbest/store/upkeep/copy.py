"""`keepbest copy`: a run into another store, with the files that it shares, so that its folder works alone."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

from keepbest.errors import DamagedCheckpointError, InputError, StoreError, is_full
from keepbest.store.deletion import erase
from keepbest.store.journal import RunJournal
from keepbest.store.location import Location
from keepbest.store.names import is_of_a_run, is_temporary
from keepbest.store.ownership import check_writable
from keepbest.store.pins import pinned
from keepbest.store.records import Owner, RunState, opened_path, stored_path
from keepbest.store.recovery import as_found, is_mended, refuse_half_copied
from keepbest.store.runs import StoredCheckpoint, StoredRun, repair_advice, run_folder
from keepbest.store.upkeep.idle import is_live, present_time

_RECORDS = ("starts", "code", "curves", "media", "scores", "evaluations")


def copy_run(run: StoredRun, storage: Location) -> StoredRun:
    """Every checkpoint is verified on its way. The journal comes last, so a copy that is cut short is no run."""
    target = run_folder(storage, run.experiment, run.name)
    if is_live(run, present_time(run.storage)):
        raise InputError(f"{run} is being trained. Copy it when it has ended, or stop it first.")
    refuse_half_copied(run.folder, run.state)
    erase(target)
    _refuse_taken(target)
    check_writable(target)
    draft = as_found(run)
    waiting = tuple(mark for mark in draft.state.damaged if is_mended(draft, mark))  # Damaged files are not copied.
    state = draft.state.but(damaged=waiting, pins=(), borrowed=())
    checkpoints = [StoredCheckpoint(StoredRun(run.folder, state, is_draft=True), saved) for saved in state.kept]
    recorded = {saved.id for saved in run.state.kept}
    records = [f"{top}/{path}" for top in _RECORDS for path in (run.folder / top).walk()]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        try:
            stack.enter_context(pinned(*(found for found in checkpoints if found.saved.id in recorded)))
        except StoreError as error:
            if not is_full(error):  # Copying a run away is how people make room.
                raise
        try:
            holders = {path: found for found in checkpoints for path in found.manifest.files}
            copy = functools.partial(_copy, run.folder, target, holders)
            list(
                pool.map(copy, [*holders, *(path for path in records if is_of_a_run(path) and not is_temporary(path))])
            )
        except DamagedCheckpointError as error:
            raise DamagedCheckpointError(f"{error} {repair_advice(run.folder)}") from None
        _refuse_taken(target)  # Manifests that another copy's journal does not list would make that look unfinished.
        list(pool.map(copy, (saved.manifest for saved in state.kept)))
    RunJournal(target).start_afresh("copy", state, 0)
    return StoredRun(target, state)


def copy_for_serving(checkpoint: StoredCheckpoint, target: Location) -> None:
    """A run of this checkpoint alone, with its code. Optimizers, data and the run's history stay behind."""
    manifest, start, state = checkpoint.manifest, checkpoint.start, checkpoint.run.state
    items = (item for item in manifest.items.values() if item.kind not in ("optimizer", "scheduler"))
    holders = {path: checkpoint for item in items for path in item.files}
    code = [stored_path(start.code, path) for path in start.code.files] if start.code else []
    code += [opened_path(path, file.checksum) for path, file in manifest.opened.items() if not file.is_data]
    source = checkpoint.run.folder
    for path in [*holders, *(path for path in code if (source / path).exists()), checkpoint.saved.manifest]:
        _copy(source, target, holders, path)
    config = {key: start.config.get(key) for key in ("recipe", "as_of")}
    (target / state.start).create(start.but(config=config, git=None, user=None, flow_run=None, parent=None).to_bytes())
    kept = state.model_dump(include={"id", "experiment", "run", "created", "start", "total_steps"})
    nobody = Owner(token="", since=state.created, host="", machine="", pid=0, process_start=0)
    alone = RunState(**kept, status="finished", owner=nobody, params=checkpoint.params, checkpoints=(checkpoint.saved,))
    RunJournal(target).start_afresh("copy", alone, 0)


def _refuse_taken(target: Location) -> None:
    if RunJournal(target).numbers():
        raise InputError(
            f"{target.parent.parent.parent} already has a run {target.parent.parent.name}/{target.name}. "
            "Remove that, or copy to another store."
        )


def _copy(source: Location, target: Location, holders: dict[str, StoredCheckpoint], path: str) -> None:
    """No file is ever absent or partial once it was there, since another copy may have finished with it."""
    if path in holders:
        holders[path].read_into(path, [buffer := memoryview(bytearray(holders[path].file(path).size))])
        data = bytes(buffer)
    else:
        data = (source / path).read_start(2**40)
    if not (target / path).create(data) and (target / path).read_start(len(data) + 1) != data:
        _refuse_taken(target)
        (target / path).replace(data)  # It is what another tool, or a copy of another run, has left.
