"""From a reference to its checkpoint, or to the several that `@all` and `@top=N` name."""

import os
import re
import socket
from collections.abc import Sequence

from keepbest.errors import InputError, KeepbestError, listing
from keepbest.store.aliases import Alias, aliases_of
from keepbest.store.finding import look_for_runs
from keepbest.store.leaderboards import Preference
from keepbest.store.location import Location, open_storage
from keepbest.store.preferences import read_preference
from keepbest.store.ranking import cost
from keepbest.store.records import Link, Mode, Saved
from keepbest.store.recovery import is_mended, mended
from keepbest.store.references import Address, Reference, parse_reference
from keepbest.store.runs import StoredCheckpoint, StoredRun, read_run, repair_advice
from keepbest.store.selection import Choice, Ranking, rank_runs, required_ranking

MOST_CHECKPOINTS = 500


def resolve(text: str, storage: str | os.PathLike[str] | None = None, *, as_listed: bool = False) -> Choice:
    """`@best` passes over a checkpoint that was deleted by hand, unless it is wanted `as_listed` in the journal."""
    reference = parse_reference(text)
    if isinstance(reference, Address):
        run = read_run(reference.run)
        if run is None:
            raise InputError(
                f"There is no run at {reference.run}: it has no journal. "
                "Check the URI. To move a checkpoint, copy its whole run folder."
            )
        return Choice(_at_address(run, reference))

    root = open_storage(storage)
    if reference.alias is not None:
        return Choice(Alias(root, reference.experiment, reference.alias).resolve())
    found = look_for_runs(root, reference.experiment, reference.runs)
    runs, notes = [mended(run) for run in found.runs], found.notes
    scope = reference.experiment if reference.runs == "*" else f"{reference.experiment}/{reference.runs}"
    if reference.step is not None:
        return Choice(_at_step(runs[0], reference.step, reference.id_prefix))
    if reference.kind == "best":
        preference = preference_among(runs)
        if not as_listed:
            runs, gone = without_deleted(runs, preference, reference.metric, reference.mode)
            notes += gone
        try:
            ranking = required_ranking(runs, preference, scope, reference.metric, reference.mode)
        except InputError as error:
            raise InputError(" ".join([str(error), *notes])) from None
        return Choice(ranking.entries[0], (*notes, *ranking.notes))
    latest = [checkpoint for run in runs if (checkpoint := run.latest)]
    if not latest:
        raise InputError(f'"{scope}" has no checkpoints yet. See "keepbest show {runs[-1]}".')
    return Choice(max(latest, key=lambda checkpoint: checkpoint.saved.time), tuple(notes))


def preference_among(runs: Sequence[StoredRun]) -> Preference | None:
    """That of their experiment. A single run needs none, which saves a request."""
    return read_preference(runs[0].home) if len(runs) > 1 else None


def without_deleted(
    runs: Sequence[StoredRun],
    preference: Preference | None,
    metric: str | None = None,
    mode: Mode | None = None,
    top: int = 1,
) -> tuple[list[StoredRun], list[str]]:
    """The runs, less any checkpoint that would be among the best and whose manifest is gone; and a note of those."""
    present, checked, gone = {run.folder: run for run in runs}, set[tuple[Location, str]](), list[StoredCheckpoint]()

    def is_there(checkpoint: StoredCheckpoint) -> bool:
        if (key := (checkpoint.run.folder, checkpoint.saved.id)) in checked or (
            key[0] / checkpoint.saved.manifest
        ).exists():
            checked.add(key)
        return key in checked

    while ranking := rank_runs(list(present.values()), preference, metric, mode):
        lacking, whole = [], 0
        for entry in ranking.entries:
            whole += (found := is_there(entry))
            lacking += [] if found else [entry.run.folder]
            if whole == top:
                break
        if not lacking:
            break
        for folder in lacking:  # Read again, since it may have been pruned a moment ago for one that is better.
            if (now := read_run(folder)) is None:
                del present[folder]
                continue
            gone += (absent := [checkpoint for checkpoint in now.checkpoints if not is_there(checkpoint)])
            ids = {checkpoint.saved.id for checkpoint in absent}
            present[folder] = StoredRun(
                folder, now.state.but(checkpoints=tuple(one for one in now.state.checkpoints if one.id not in ids))
            )
    if not gone:
        return list(present.values()), []
    is_one = len({checkpoint.run.folder for checkpoint in gone}) == 1
    advice = repair_advice(gone[0].run.folder) if is_one else f"To mend them: keepbest repair {gone[0].run.experiment}"
    return list(present.values()), [f"Left out, since their files were deleted: {listing(gone, 5)}. {advice}"]


def follow(link: Link) -> StoredCheckpoint:
    """The very checkpoint that was linked to. Its step alone could by now be another's."""
    address = parse_reference(link.uri)
    assert isinstance(address, Address)
    run = read_run(address.run)
    if run is None:
        raise InputError(
            f"{socket.gethostname()} cannot see the run at {address.run}. "
            "On a cluster, use a bucket as the storage, or a folder that every node mounts at the same path."
        )
    for saved in run.state.kept:  # Reading one that is marked as damaged shows whether it still is.
        if saved.id == link.id:
            return StoredCheckpoint(run, saved)
    raise KeepbestError(
        f"{run}@step={address.step} has been pruned, or deleted with an earlier run of that name. "
        "Resolve the reference again."
    )


def _at_address(run: StoredRun, address: Address) -> StoredCheckpoint:
    if address.id_prefix:
        return _at_step(run, address.step, address.id_prefix)
    if first := run.first_at(address.step):
        return _unless_damaged(run, first)
    again = _at_step(run, address.step)
    raise InputError(
        f"The checkpoint with this URI was replaced when {run} saved step {address.step} again. "
        f"The new one is {again.uri}."
    )


def _at_step(run: StoredRun, step: int, id_prefix: str | None = None) -> StoredCheckpoint:
    """The newest save of the step, unless the start of an id says which."""
    marked = (damaged.checkpoint for damaged in reversed(run.state.damaged))
    for saved in (*reversed(run.state.checkpoints), *marked):
        if saved.step == step and saved.id.startswith(id_prefix or ""):
            return _unless_damaged(run, saved)
    which = f"checkpoint {id_prefix}" if id_prefix else "checkpoint"
    raise InputError(f"{run} has no {which} at step {step}: it was pruned or never saved. {_steps_kept(run)}")


def _unless_damaged(run: StoredRun, saved: Saved) -> StoredCheckpoint:
    for damaged in run.state.damaged:
        if damaged.checkpoint.id == saved.id and not is_mended(run, damaged):
            raise InputError(f"{damaged.reason} {_steps_kept(run)}")
    return StoredCheckpoint(run, saved)


def _steps_kept(run: StoredRun) -> str:
    return f"Steps kept: {listing(dict.fromkeys(saved.step for saved in run.state.checkpoints), 30)}."


def is_plural(text: str) -> bool:
    return "://" not in text and bool(re.search(r"@(all|top=.*)$", text.strip()))


def resolve_all(text: str, storage: str | os.PathLike[str] | None) -> tuple[list[StoredCheckpoint], list[str]]:
    """Of any reference. With what a person should know about how they were chosen."""
    (scope, _, selector), root = text.strip().rpartition("@"), open_storage(storage)
    reference = parse_reference(scope) if is_plural(text) else None
    if not isinstance(reference, Reference) or (
        "/" not in scope and any(alias.name == selector for alias in aliases_of(root, scope))  # One called "all".
    ):
        choice = resolve(text, storage)
        return [choice.checkpoint], list(choice.notes)
    there = look_for_runs(root, reference.experiment, reference.runs)
    runs, notes = [mended(run) for run in there.runs], there.notes
    if selector == "all":
        found = [checkpoint for run in runs for checkpoint in run.checkpoints]
    elif re.fullmatch(r"top=[1-9]\d{0,8}", selector):
        runs, gone = without_deleted(runs, preference := preference_among(runs), top=(count := int(selector[4:])))
        ranking = required_ranking(runs, preference, scope, None, None)
        notes += [*gone, *ranking.notes]
        found = _top(ranking, count)
        notes += [f"{scope} has only {len(found)} checkpoints that can be ranked."] * (len(found) < count)
    else:
        raise InputError(f'"{text[:300]}" needs a count from 1 up, as in {scope}@top=3.')
    if not 0 < len(found) <= MOST_CHECKPOINTS:
        advice = f"and the limit is {MOST_CHECKPOINTS}. Use @top=N, or name fewer runs" if found else "so far"
        raise InputError(f'"{text}" names {len(found) or "no"} checkpoints {advice}.')
    return found, notes


def _top(ranking: Ranking, count: int) -> list[StoredCheckpoint]:
    """The best of each run, and where the runs are too few, their next best. Best first."""
    board, chosen = ranking.board, ranking.entries[:count]

    def order(checkpoint: StoredCheckpoint) -> float:
        return cost(checkpoint.saved.metrics[board.metric], board.mode)

    others = [StoredCheckpoint(best.run, saved) for best in chosen for saved in board.ranked(best.run)[1:]]
    return sorted([*chosen, *sorted(others, key=order)[: count - len(chosen)]], key=order)
