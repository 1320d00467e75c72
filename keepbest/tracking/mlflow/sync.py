"""Bringing MLflow level with the store."""

import contextlib

from keepbest.errors import KeepbestError
from keepbest.store.aliases import aliases_of
from keepbest.store.evaluations import evaluations_of
from keepbest.store.location import Location
from keepbest.store.runs import find_runs, read_run
from keepbest.tracking.mlflow.client import Mlflow
from keepbest.tracking.mlflow.evaluations import publish_evaluation
from keepbest.tracking.mlflow.registry import publish_alias
from keepbest.tracking.mlflow.runs import URI_TAG, RunMirror


def mirror_of(mlflow: Mlflow, folder: Location) -> RunMirror:
    mirror = RunMirror(mlflow, folder)
    mirror.update(final=True)
    return mirror


def sync_experiment(mlflow: Mlflow, storage: Location, experiment: str) -> dict[str, int]:
    """Returns how many runs, evaluations and aliases it has."""
    counts = {"runs": 0, "evaluations": 0, "aliases": 0}
    for run in find_runs(storage, experiment):
        mirror = mirror_of(mlflow, run.folder)
        counts["runs"] += 1
        for evaluation in evaluations_of(run):
            publish_evaluation(mlflow, mirror, evaluation)
            counts["evaluations"] += 1
    for alias in aliases_of(storage, experiment):
        publish_alias(mlflow, alias, lambda folder: mirror_of(mlflow, folder))
        counts["aliases"] += 1
    return counts


def notice_dead_runs(mlflow: Mlflow, experiment: str) -> None:
    """A run that was killed with its publisher cannot say so itself."""
    if found := mlflow.client.get_experiment_by_name(experiment):
        for shown in mlflow.client.search_runs([found.experiment_id], "attributes.status = 'RUNNING'"):
            with contextlib.suppress(KeepbestError):  # Its store may be one that this machine cannot read.
                run = read_run(Location(shown.data.tags[URI_TAG])) if URI_TAG in shown.data.tags else None
                if run and run.status != "running":
                    mirror_of(mlflow, run.folder)
