"""Bringing MLflow level with the store."""

import contextlib
import logging
import time

from keepbest.errors import InvalidFileError, KeepbestError, NewerFormatError
from keepbest.store.aliases import aliases_of
from keepbest.store.evaluations import evaluations_of
from keepbest.store.finding import Survey, look_for_runs, survey
from keepbest.store.location import Location
from keepbest.store.recovery import is_half_copied
from keepbest.store.runs import StoredRun, read_run
from keepbest.system.home import noted_runs
from keepbest.tracking.mlflow import models
from keepbest.tracking.mlflow.client import URI_TAG, Mlflow
from keepbest.tracking.mlflow.evaluations import publish_evaluation
from keepbest.tracking.mlflow.registry import publish_alias
from keepbest.tracking.mlflow.runs import ID_TAG, REMOVED_TAG, RunMirror
from keepbest.tracking.mlflow.sweeps import publish_sweeps

log = logging.getLogger(__name__)

_CATCH_UP_SECONDS = 20


def mirror_of(mlflow: Mlflow, folder: Location) -> RunMirror:
    mirror = RunMirror(mlflow, folder)
    mirror.update(final=True)
    return mirror


def sync_experiment(mlflow: Mlflow, storage: Location, experiment: str) -> dict[str, int]:
    """Returns how many runs, evaluations and aliases it has."""
    found = survey(storage / experiment / "runs")
    is_mounted = bool(storage.first_names())
    if not (is_mounted and mark_removed(mlflow, storage / experiment / "runs", found)) and not found.runs:
        look_for_runs(storage, experiment)  # Says what there is instead.
    for note in found.notes:
        log.warning("%s", note)
    counts = {"runs": len(found.runs), "evaluations": sum(_sync_run(mlflow, run) for run in found.runs)}
    publish_sweeps(mlflow, found.runs)
    return counts | {"aliases": _sync_aliases(mlflow, storage, experiment)}


def catch_up(mlflow: Mlflow, runs: Location) -> None:
    """With what was done in this folder of runs outside any flow. What takes too long is left for the next."""
    deadline, found, has_looked = time.monotonic() + _CATCH_UP_SECONDS, False, False
    sweeps = set[str]()
    for uri in noted_runs(f"{runs.uri}/"):
        if time.monotonic() > deadline:
            break
        with contextlib.suppress(InvalidFileError, NewerFormatError):
            if run := read_run(Location(uri)):
                _sync_run(mlflow, run)
                found = True
                sweeps |= {run.state.trial.sweep} if run.state.trial else set()
            elif not has_looked:
                mark_removed(mlflow, runs, survey(runs))
                has_looked = True
    for name in sweeps:
        publish_sweeps(
            mlflow, [run for run in survey(runs, f"{name}-*").runs if run.state.trial and run.state.trial.sweep == name]
        )
    if found:
        _sync_aliases(mlflow, runs.parent.parent, runs.parent.name)


def mark_removed(mlflow: Mlflow, runs: Location, found: Survey) -> int:
    """MLflow keeps the record of a run that has left the store, and says so. Returns how many such it has."""
    experiment = mlflow.find_experiment(runs.parent)
    ids = {run.folder.uri: run.state.id for run in found.runs}
    count, unknown = 0, {*found.unreadable, *filter(is_half_copied, found.vacant)}
    for shown in mlflow.runs_of(experiment, f"tags.`{URI_TAG}` LIKE '%'") if experiment else ():
        tags, folder = shown.data.tags, Location(shown.data.tags[URI_TAG])
        if folder.parent != runs or folder in unknown:
            continue
        if folder.uri in ids and tags.get(ID_TAG, ids[folder.uri]) == ids[folder.uri]:
            continue
        if REMOVED_TAG not in tags:
            if (now := read_run(folder)) and tags.get(ID_TAG, now.state.id) == now.state.id:  # Newer than the survey.
                continue
            for model in models.find_models(mlflow, shown).values():
                models.mark_gone(mlflow, model, "removed")
            if shown.info.status == "RUNNING":
                mlflow.set_status(shown, "KILLED", None)
            note = f"**This run was removed from the store.**\n\n{tags.get('mlflow.note.content', '')}"[:7900]
            mlflow.describe(shown, {}, {"mlflow.note.content": note, REMOVED_TAG: "true"})
        count += 1
    return count


def _sync_run(mlflow: Mlflow, run: StoredRun) -> int:
    mirror = mirror_of(mlflow, run.folder)
    return len([publish_evaluation(mlflow, mirror, evaluation) for evaluation in evaluations_of(run)])


def _sync_aliases(mlflow: Mlflow, storage: Location, experiment: str) -> int:
    aliases = aliases_of(storage, experiment)
    return len([publish_alias(mlflow, alias, lambda folder: mirror_of(mlflow, folder)) for alias in aliases])


def notice_dead_runs(mlflow: Mlflow, home: Location) -> None:
    """A run that was killed with its publisher cannot say so itself."""
    if found := mlflow.find_experiment(home):
        for shown in mlflow.client.search_runs([found], "attributes.status = 'RUNNING'"):
            with contextlib.suppress(KeepbestError):  # Its store may be one that this machine cannot read.
                run = read_run(Location(shown.data.tags[URI_TAG])) if URI_TAG in shown.data.tags else None
                if run and run.status != "running":
                    mirror_of(mlflow, run.folder)
