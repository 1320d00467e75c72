"""Bringing MLflow level with the store."""

import contextlib
import time

from keepbest.errors import KeepbestError
from keepbest.store.aliases import aliases_of
from keepbest.store.evaluations import evaluations_of
from keepbest.store.location import Location
from keepbest.store.runs import StoredRun, find_runs, read_run
from keepbest.system.backlog import noted_runs
from keepbest.tracking.mlflow.client import Mlflow
from keepbest.tracking.mlflow.evaluations import publish_evaluation
from keepbest.tracking.mlflow.registry import publish_alias
from keepbest.tracking.mlflow.runs import URI_TAG, RunMirror

_CATCH_UP_SECONDS = 20


def mirror_of(mlflow: Mlflow, folder: Location) -> RunMirror:
    mirror = RunMirror(mlflow, folder)
    mirror.update(final=True)
    return mirror


def sync_experiment(mlflow: Mlflow, storage: Location, experiment: str) -> dict[str, int]:
    """Returns how many runs, evaluations and aliases it has."""
    counts = {"runs": 0, "evaluations": 0, "aliases": 0}
    for run in find_runs(storage, experiment):
        counts["runs"] += 1
        counts["evaluations"] += _sync_run(mlflow, run)
    return counts | {"aliases": _sync_aliases(mlflow, storage, experiment)}


def catch_up(mlflow: Mlflow, runs: Location) -> None:
    """With what inline jobs have done in this folder of runs. What takes too long is left for the next flow."""
    deadline, found = time.monotonic() + _CATCH_UP_SECONDS, False
    for uri in noted_runs(f"{runs.uri}/"):
        if time.monotonic() > deadline:
            break
        if run := read_run(Location(uri)):
            _sync_run(mlflow, run)
            found = True
    if found:
        _sync_aliases(mlflow, runs.parent.parent, runs.parent.name)


def _sync_run(mlflow: Mlflow, run: StoredRun) -> int:
    mirror = mirror_of(mlflow, run.folder)
    return len([publish_evaluation(mlflow, mirror, evaluation) for evaluation in evaluations_of(run)])


def _sync_aliases(mlflow: Mlflow, storage: Location, experiment: str) -> int:
    aliases = aliases_of(storage, experiment)
    return len([publish_alias(mlflow, alias, lambda folder: mirror_of(mlflow, folder)) for alias in aliases])


def notice_dead_runs(mlflow: Mlflow, experiment: str) -> None:
    """A run that was killed with its publisher cannot say so itself."""
    if found := mlflow.client.get_experiment_by_name(experiment):
        for shown in mlflow.client.search_runs([found.experiment_id], "attributes.status = 'RUNNING'"):
            with contextlib.suppress(KeepbestError):  # Its store may be one that this machine cannot read.
                run = read_run(Location(shown.data.tags[URI_TAG])) if URI_TAG in shown.data.tags else None
                if run and run.status != "running":
                    mirror_of(mlflow, run.folder)
