"""From a reference to a checkpoint."""

import os
import socket

from keepbest.errors import InputError, KeepbestError, listing
from keepbest.store.aliases import Alias
from keepbest.store.location import open_storage
from keepbest.store.records import Link
from keepbest.store.references import Address, parse_reference
from keepbest.store.runs import StoredCheckpoint, StoredRun, find_runs, read_run
from keepbest.store.selection import Choice, choose_best


def resolve(text: str, storage: str | os.PathLike[str] | None = None) -> Choice:
    reference = parse_reference(text)
    if isinstance(reference, Address):
        run = read_run(reference.run)
        if run is None:
            raise InputError(
                f"There is no run at {reference.run}: it has no journal. "
                "Check the URI. To move a checkpoint, copy its whole run folder."
            )
        return Choice(_at_step(run, reference.step))

    root = open_storage(storage)
    if reference.alias is not None:
        return Choice(Alias(root, reference.experiment, reference.alias).resolve())
    runs = find_runs(root, reference.experiment, reference.runs)
    scope = reference.experiment if reference.runs == "*" else f"{reference.experiment}/{reference.runs}"
    if reference.step is not None:
        return Choice(_at_step(runs[0], reference.step))
    if reference.kind == "best":
        return choose_best(runs, scope, reference.metric, reference.mode)
    latest = [checkpoint for run in runs if (checkpoint := run.latest)]
    if not latest:
        raise InputError(f'"{scope}" has no checkpoints yet. See "keepbest show {runs[-1]}".')
    return Choice(max(latest, key=lambda checkpoint: checkpoint.saved.time))


def follow(link: Link) -> StoredCheckpoint:
    """The very checkpoint that was linked to. Its step alone could by now be another's."""
    address = parse_reference(link.uri)
    assert isinstance(address, Address)
    run = read_run(address.run)
    if run is None:
        raise InputError(
            f"{socket.gethostname()} cannot see the run at {address.run}. "
            "On a cluster, use S3 as the storage, or a folder that every node mounts at the same path."
        )
    for checkpoint in run.checkpoints:
        if checkpoint.saved.id == link.id:
            return checkpoint
    raise KeepbestError(f"{run}@step={address.step} has been pruned or marked as damaged. Resolve the reference again.")


def _at_step(run: StoredRun, step: int) -> StoredCheckpoint:
    for checkpoint in reversed(run.checkpoints):
        if checkpoint.saved.step == step:
            return checkpoint
    damaged = [entry.reason for entry in run.state.damaged if entry.checkpoint.step == step]
    why = damaged[-1] if damaged else f"{run} has no checkpoint at step {step}: it was pruned or never saved."
    raise InputError(f"{why} Steps kept: {listing((saved.step for saved in run.state.checkpoints), 30)}.")
