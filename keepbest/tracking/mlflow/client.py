"""A connection to MLflow, with the few operations that make publishing repeatable."""

import itertools
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import mlflow
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag, ViewType
from mlflow.exceptions import MlflowException

from keepbest.errors import KeepbestError
from keepbest.store.documents import checksum
from keepbest.store.links import real
from keepbest.store.location import Location
from keepbest.system.home import home_folder
from keepbest.system.secrets import hide
from keepbest.tracking.mlflow import database
from keepbest.tracking.servers import addresses

log = logging.getLogger(__name__)

T = TypeVar("T")

STORE_TAG, URI_TAG = "keepbest.store", "keepbest.uri"


def milliseconds(seconds: float) -> int:
    return int(seconds * 1000)


def store_of(home: Location) -> str:
    """The store that has an experiment's folder, by whichever link it was reached."""
    return real(home.parent).uri


class Mlflow:
    """Each method changes only what differs, and `changes` counts what it changed."""

    def __init__(self, tell: Callable[[str], object] = log.warning, *, takes_over: bool = False) -> None:
        # By default one call to a server that is down blocks for four minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        addresses.forget_mlflow_of_up()
        self.uri = addresses.mlflow_uri()
        if self.uri.partition(":")[0] in ("databricks", "databricks-uc"):
            raise KeepbestError(
                "Databricks' MLflow is not supported: it has other rules for the names of experiments and models. "
                "Point MLFLOW_TRACKING_URI at an open-source server, or unset it to use the embedded one."
            )
        self.changes = 0
        self.takes_over, self.tell = takes_over, tell
        self._names: dict[Location, str] = {}
        self._experiments: dict[Location, str] = {}
        if self.uri == addresses.embedded_mlflow_uri():
            database.create_if_absent()
        _set_global_uri(self.uri)
        with self.lock("start"):  # Processes that create the SQLite tables together trip over each other.
            self.client: Any = MlflowClient(self.uri)

    def lock(self, name: str) -> FileLock:
        """MLflow has no create-if-absent, so publishers on this machine take turns."""
        return FileLock(home_folder("mlflow/locks") / checksum([name.encode()])[:2])

    def name_of(self, home: Location) -> str:
        """Of the experiment and the registered model for a store's experiment. Each belongs to one store.

        The first store to use a name has it, and any other gets the name with a hash of its own address.
        """
        if home not in self._names:
            found, store = self.client.get_experiment_by_name(home.name), store_of(home)
            if found is None:
                return home.name
            owner = store if self.takes_over else found.tags.get(STORE_TAG) or self._first_store(found) or store
            if found.tags.get(STORE_TAG) != owner and found.lifecycle_stage == "active":
                self.client.set_experiment_tag(found.experiment_id, STORE_TAG, owner)
                self.changes += 1
            self._names[home] = home.name if owner == store else f"{home.name}-{checksum([store.encode()])[:6]}"
            if owner != store:
                self.tell(
                    f'In MLflow, "{home.name}" belongs to the store {owner}, so that of {store} is called '
                    f'"{self._names[home]}". If the store has moved: keepbest sync {home.name} --take-over'
                )
        return self._names[home]

    def find_experiment(self, home: Location) -> str | None:
        found = self.client.get_experiment_by_name(self.name_of(home))
        return found.experiment_id if found else None

    def experiment_id(self, home: Location) -> str:
        while home not in self._experiments:
            found = self.client.get_experiment_by_name(name := self.name_of(home))
            if found is None:
                self._create_experiment(name, store_of(home))
            elif found.lifecycle_stage != "active":
                raise KeepbestError(
                    f'The MLflow experiment "{name}" was deleted. Restore it, or purge it with "mlflow gc".'
                )
            elif home in self._names:  # Otherwise another store may have just made it.
                self._experiments[home] = found.experiment_id
        return self._experiments[home]

    def _first_store(self, experiment: Any) -> str | None:
        """An earlier release did not tag its experiments, but each of their runs has its URI."""
        query, order = f"tags.`{URI_TAG}` LIKE '%'", ["attributes.start_time ASC"]
        first = self.client.search_runs([experiment.experiment_id], query, max_results=1, order_by=order)
        return store_of(Location(first[0].data.tags[URI_TAG]).parent.parent) if first else None

    def _create_experiment(self, name: str, store: str) -> None:
        embedded = self.uri == addresses.embedded_mlflow_uri()
        artifacts = str(home_folder("mlflow/artifacts") / name) if embedded else None  # Else they go to ./mlruns.
        self.changes += 1
        try:
            tags = {"mlflow.experimentKind": "custom_model_development", STORE_TAG: store}
            self.client.create_experiment(name, artifacts, tags)
        except MlflowException:
            if not self.client.get_experiment_by_name(name):  # Otherwise another process was quicker.
                raise

    def run_for(self, home: Location, identity: str, name: str, started: float) -> Any:
        """The run with this identity, created if need be. One that a user deleted is returned, and left alone."""
        experiment_id, identity = self.experiment_id(home), checksum([identity.encode()])
        query = f"tags.`keepbest.id` = '{identity}'"
        found = self.client.search_runs([experiment_id], query, ViewType.ALL, order_by=["attributes.run_id"])
        if found:
            return self.client.get_run(found[0].info.run_id)
        self.changes += 1
        return self.client.create_run(experiment_id, milliseconds(started), {"keepbest.id": identity}, name)

    def runs_of(self, experiment_id: str, query: str) -> list[Any]:
        found, token = [], None
        while True:
            found += (page := self.client.search_runs([experiment_id], query, page_token=token))
            if not (token := page.token):
                return found

    def describe(self, run: Any, params: Mapping[str, str], tags: Mapping[str, str | None]) -> None:
        params, tags = hide(params, "params"), hide(tags, by_name=False)  # An earlier release stored them as they were.
        new_params = [Param(name, value) for name, value in params.items() if name not in run.data.params]
        new_tags = [RunTag(name, value) for name, value in tags.items() if value and run.data.tags.get(name) != value]
        for kind, entries in (("params", new_params), ("tags", new_tags)):
            for batch in _batched(entries, 100):
                self.client.log_batch(run.info.run_id, **{kind: batch})
                self.changes += 1

    def log_metrics(self, run_id: str, metrics: Iterable[Metric]) -> None:
        for batch in _batched(metrics, 1000):
            self.client.log_batch(run_id, metrics=batch)
            self.changes += 1

    def log_dataset(self, run: Any, name: str, fingerprint: str, examples: int | None, context: str) -> None:
        digest = dataset_digest(fingerprint)
        if all((found.dataset.name, found.dataset.digest) != (name, digest) for found in run.inputs.dataset_inputs):
            source = json.dumps({"tags": {"fingerprint": fingerprint}})
            dataset = Dataset(name, digest, "code", source, profile=json.dumps({"num_rows": examples}))
            self.client.log_inputs(run.info.run_id, [DatasetInput(dataset, [InputTag("mlflow.data.context", context)])])
            self.changes += 1

    def set_status(self, run: Any, status: str, ended: float | None) -> None:
        if run.info.status != status:
            self.changes += 1
            if status == "RUNNING":
                self.client.update_run(run.info.run_id, status)
            else:
                self.client.set_terminated(run.info.run_id, status, milliseconds(ended) if ended else None)


def _set_global_uri(uri: str) -> None:
    """The registry finds logged models through it. MLflow also exports it, where it would pass for the user's."""
    before = os.environ.get("MLFLOW_TRACKING_URI")
    mlflow.set_tracking_uri(uri)
    if before is None:
        os.environ.pop("MLFLOW_TRACKING_URI", None)


def explain(error: Exception) -> str:
    text = addresses.without_password(str(error)) or type(error).__name__
    return (
        "it does not answer" if "Max retries" in text or "timed out" in text else text.splitlines()[0][:200].rstrip(".")
    )


def dataset_digest(fingerprint: str) -> str:
    return fingerprint[-8:] or "unknown"


def _batched(entries: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(entries)
    while batch := list(itertools.islice(remaining, size)):
        yield batch
