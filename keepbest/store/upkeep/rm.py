"""`keepbest rm`: one checkpoint, or the runs that a name or a pattern matches."""

import contextlib
import functools

from keepbest.errors import InputError, KeepbestError
from keepbest.store import resolution
from keepbest.store.deletion import last_entry_if_removed
from keepbest.store.finding import find_runs, is_pattern
from keepbest.store.links import is_link, link_on_the_way, link_to_run, real
from keepbest.store.location import Location
from keepbest.store.names import step_folder
from keepbest.store.pool import Pool
from keepbest.store.pruning import Pruner
from keepbest.store.records import Pin, RunState
from keepbest.store.recovery import refuse_half_copied
from keepbest.store.references import Reference, parse_reference
from keepbest.store.runs import StoredCheckpoint, StoredRun, read_run, run_folder
from keepbest.store.upkeep.idle import present_time
from keepbest.store.upkeep.plan import Removal, RemovalPlan, change_unless_held, freed, with_removed
from keepbest.store.upkeep.protection import Protection


def plan_removal(ref: str, storage: Location) -> RemovalPlan:
    reference = parse_reference(ref)
    if not isinstance(reference, Reference) or "@" in ref:
        return _of_checkpoint(_find(ref, storage))
    if "/" not in ref.strip():
        raise InputError(
            f'"{ref}" is a whole experiment. Name a run, as in {ref}/RUN; every run, as in "{ref}/*"; '
            f"or a checkpoint, as in {ref}/RUN@step=120."
        )
    folder = storage / reference.experiment / "runs" / reference.runs
    if is_link(folder) and not link_on_the_way(storage, f"{reference.experiment}/runs"):
        return _of_link(folder, storage)
    is_own = not (is_pattern(reference.runs) or link_to_run(folder))
    if is_own and read_run(folder) is None and last_entry_if_removed(folder):
        return RemovalPlan([half_removed(folder)])
    return _of_runs(find_runs(storage, reference.experiment, reference.runs), storage)


def half_removed(folder: Location) -> Removal:
    return Removal(f"{folder.parent.parent.name}/{folder.name}", "run", freed(folder.files()), lambda: None, folder)


def add_runs(plan: RemovalPlan, runs: list[StoredRun], protection: Protection) -> list[StoredRun]:
    """Returns those that may go. One that has saved nothing is judged first, since its parent waits for it."""
    going: dict[Location, StoredRun] = {}
    for run in sorted(runs, key=lambda run: bool(run.state.kept)):
        if why := protection.why(run, run.state.kept, going) or protection.why_linked(run):
            plan.kept[str(run)] = why
        else:
            going[run.folder] = run
            plan.add_run(run, protection.promotions.inherited(run))
    return list(going.values())


def _of_link(link: Location, storage: Location) -> RemovalPlan:
    """Only the link goes."""
    name = f"{link.parent.parent.name}/{link.name}"
    if (run := read_run(link)) and (why := Protection(storage, present_time(storage)).why_named(run, run.state.kept)):
        raise InputError(f"{name} cannot be removed: {why}.")
    removal = Removal(f"the link {name}", "link", 0, link.delete, version=real(link).uri)
    return RemovalPlan([removal], {str(real(link)): "it was only linked to"} if run else {})


def _of_runs(runs: list[StoredRun], storage: Location) -> RemovalPlan:
    plan = RemovalPlan()
    if not (going := add_runs(plan, runs, Protection(storage, present_time(storage)))):
        raise InputError("\n".join(f"{what} cannot be removed: {why}." for what, why in plan.kept.items()))
    used = {path for run in going for path in run.state.borrowed}
    plan.add_shared(Pool.of_run(going[0].folder), used, {run.folder for run in going})
    return plan


def _find(ref: str, storage: Location) -> StoredCheckpoint:
    """A damaged checkpoint too, which `resolve` refuses."""
    reference = parse_reference(ref)
    if reference.step is not None:
        is_named = isinstance(reference, Reference)
        run = read_run(run_folder(storage, reference.experiment, reference.runs) if is_named else reference.run)  # type: ignore[union-attr]
        for mark in run.state.damaged if run and not run.newest_at(reference.step) else ():
            if (
                run
                and mark.checkpoint.step == reference.step
                and mark.checkpoint.id.startswith(reference.id_prefix or "")
            ):
                return StoredCheckpoint(run, mark.checkpoint)
    return resolution.resolve(ref, storage.uri, as_listed=True).checkpoint


def _of_checkpoint(checkpoint: StoredCheckpoint) -> RemovalPlan:
    run, saved = checkpoint.run, checkpoint.saved
    if run.folder.parent.name != "runs":
        raise InputError(f"{run.folder} is not inside a store. Move it into one, or delete the folder yourself.")
    protection = Protection(run.storage, present_time(run.storage))
    if why := protection.why(run, [saved]) or protection.why_linked(run, saved):
        raise InputError(f"{checkpoint} cannot be removed: {why}.")
    refuse_half_copied(run.folder, run.state)
    files, pruner, after = run.folder.files(), Pruner(run.folder), with_removed([saved], run.state)
    paths = _unlisted(checkpoint, [file.path for file in files], after)
    size = freed(file for file in files if file.path in paths)
    remove = functools.partial(_remove, checkpoint, protection.promotions.inherited(run))
    plan = RemovalPlan([Removal(str(checkpoint), "checkpoint", size, remove, run.folder, saved.id)])
    if link := link_on_the_way(run.folder, step_folder(saved.step)):
        plan.kept[str(real(run.folder / step_folder(saved.step)))] = f"the run only links to it, at {link}"
    plan.add_shared(Pool.of_run(run.folder), pruner.unneeded(set(after.borrowed), after), [run.folder])
    return plan


def _remove(checkpoint: StoredCheckpoint, void: list[Pin]) -> None:
    state = change_unless_held(checkpoint.run, "remove checkpoint", lambda state: [checkpoint.saved], void).state
    pruner = Pruner(checkpoint.run.folder)
    pruner.delete(_unlisted(checkpoint, checkpoint.run.folder.walk(), state))
    pruner.give_back(state)


def _unlisted(checkpoint: StoredCheckpoint, paths: list[str], after: RunState) -> set[str]:
    """A copied run has files that none of its own attempts wrote."""
    pruner, own = Pruner(checkpoint.run.folder), set[str]()
    with contextlib.suppress(KeepbestError):
        own = set(checkpoint.manifest.files)
    return pruner.leftovers(paths, after, after.attempt) | pruner.unneeded(own, after)
