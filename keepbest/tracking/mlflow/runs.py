"""A training run in MLflow. The same code follows a live run and rebuilds an old one."""

import functools
import json
import math
from collections import defaultdict
from typing import Any

from mlflow.entities import Metric

from keepbest.store import curves
from keepbest.store.differences import in_brief
from keepbest.store.location import Location
from keepbest.store.records import Saved, Start
from keepbest.store.runs import StoredCheckpoint, StoredRun, run_journal
from keepbest.tracking import markdown
from keepbest.tracking.mlflow import models as mlflow_models
from keepbest.tracking.mlflow import names as mlflow_names
from keepbest.tracking.mlflow.client import Mlflow, dataset_digest, milliseconds

URI_TAG = "keepbest.uri"
STATUSES = {"running": "RUNNING", "finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED", "lost": "KILLED"}


class RunMirror:
    """Reads each journal entry and curve segment once. After an error, make a new one."""

    def __init__(self, mlflow: Mlflow, folder: Location) -> None:
        self._mlflow, self._folder, self._journal = mlflow, folder, run_journal(folder)
        self.run: StoredRun | None = None
        self.mlflow_run: Any = None
        self.models: dict[str, Any] = {}
        self._identity = ""
        self._next_entry = 0
        self._next_segment: dict[int, int] = defaultdict(int)
        self._unpublished: dict[str, Saved] = {}
        self._logged: dict[str, dict[int, int]] = {}  # The timestamp of each step that MLflow has, by metric.

    @property
    def url(self) -> str | None:
        info = self.mlflow_run and self.mlflow_run.info
        return mlflow_names.run_url(info.experiment_id, info.run_id) if info else None

    def update(self, *, final: bool = False) -> None:
        changed = final
        for entry in self._journal.since(self._next_entry):
            self.run, self._next_entry, changed = StoredRun(self._folder, entry.state), entry.number + 1, True
            if entry.event == "commit":
                self._unpublished[entry.state.checkpoints[-1].id] = entry.state.checkpoints[-1]
        if self.run is None or not self.run.state.attempts:  # Until then the run may yet be withdrawn.
            return
        run = StoredRun(self._folder, self.run.state)  # Anew, since its status is cached.
        with self._mlflow.lock(run.state.id):
            if changed:
                self._attach(run)
            if self.mlflow_run.info.lifecycle_stage != "active":
                return
            self._log_curves(run)
            if changed:
                self._describe(run)
                self._publish_checkpoints(run)
                self._mlflow.set_status(self.mlflow_run, STATUSES[run.status], run.state.ended)

    def _attach(self, run: StoredRun) -> None:
        # A run that never saved may start again with other parameters, and MLflow's cannot change.
        identity = json.dumps([run.state.id, run.name, params_of(run)], sort_keys=True)
        if identity == self._identity:
            self.mlflow_run = self._mlflow.client.get_run(self.mlflow_run.info.run_id)
            return
        self.mlflow_run = self._mlflow.run_for(run.experiment, identity, run.name, run.state.created)
        history = self._mlflow.client.get_metric_history
        self._logged = {
            name: {point.step: point.timestamp for point in history(self.mlflow_run.info.run_id, name)}
            for name in self.mlflow_run.data.metrics
        }
        self.models = mlflow_models.find_models(self._mlflow, self.mlflow_run)
        self._identity = identity

    def _describe(self, run: StoredRun) -> None:
        start, state, git = run.start, run.state, run.start.git or {}
        if self.mlflow_run.data.tags.get("keepbest.start") != state.start and start.config:
            self._mlflow.client.log_dict(self.mlflow_run.info.run_id, start.config, "config.yaml")
        changeable = {name: start.config.get(name) for name in ("epochs", "steps", "workers", "device", "strategy")}
        tags = {name: str(value) for name, value in changeable.items() if value is not None} | {
            URI_TAG: run.folder.uri,
            "keepbest.start": state.start,
            "keepbest.best": run.best and run.best.uri,
            "keepbest.latest": run.latest and run.latest.uri,
            "keepbest.parent": start.parent and start.parent.uri,
            "keepbest.changes": "; ".join(_changes(run))[:4900] or None,
            "prefect.flow_run": start.flow_run and start.flow_run.id,
            "mlflow.user": start.user,
            "mlflow.source.name": start.code and str(start.code),
            "mlflow.source.git.commit": git.get("commit"),
            "mlflow.source.git.dirty": "true" if git.get("dirty") else None,
            "mlflow.note.content": _note(run),
        }
        self._mlflow.describe(self.mlflow_run, params_of(run), tags)  # type: ignore[arg-type]
        if data := state.training_data:
            self._mlflow.log_dataset(self.mlflow_run, "train", data.digest, data.length, "training")
        for fingerprint in {saved.data for saved in state.checkpoints if saved.data}:
            self._mlflow.log_dataset(
                self.mlflow_run, "val", fingerprint, int(fingerprint.partition("-")[0]), "validation"
            )

    def _log_curves(self, run: StoredRun) -> None:
        """Scores are left to their checkpoints, so that each is logged once, with its model."""
        for attempt in (attempt.number for attempt in run.state.attempts if self._next_segment[attempt.number] >= 0):
            read = functools.partial(curves.read_segment, self._folder, run.state.id, attempt)
            while (segment := read(self._next_segment[attempt])) is not None:
                current = curves.merge([curves.current(segment, attempt, run.state)])
                points = ((name, point) for name in current if name.startswith("train_") for point in current[name])
                fresh = [self._metric(name, point) for name, point in points if not self._has(name, point.step)]
                self._mlflow.log_metrics(self.mlflow_run.info.run_id, fresh)
                self._next_segment[attempt] += 1
            if attempt != run.state.attempt:
                self._next_segment[attempt] = -1  # It is over.

    def _publish_checkpoints(self, run: StoredRun) -> None:
        for saved in list(self._unpublished.values()):
            checkpoint = StoredCheckpoint(run, saved)
            model = self.models.get(saved.id) or mlflow_models.find_models(self._mlflow, self.mlflow_run, saved.id).get(
                saved.id
            )
            model = model or mlflow_models.create_model(
                self._mlflow, self.mlflow_run, checkpoint, _params(checkpoint.start, checkpoint.params)
            )
            if str(model.status) != "READY":
                self._log_scores(saved, model.model_id)
                model = mlflow_models.complete_model(self._mlflow, self.mlflow_run, checkpoint, model)
            self.models[saved.id] = model
            del self._unpublished[saved.id]
        for saved in run.state.checkpoints:
            if saved.id in self.models:
                self.models[saved.id] = mlflow_models.mark_listed(
                    self._mlflow, self.models[saved.id], StoredCheckpoint(run, saved)
                )
        damaged = {entry.checkpoint.id for entry in run.state.damaged}
        for gone in set(self.models) - {saved.id for saved in run.state.checkpoints}:
            self.models[gone] = mlflow_models.mark_gone(
                self._mlflow, self.models[gone], "damaged" if gone in damaged else "pruned"
            )

    def _log_scores(self, saved: Saved, model_id: str) -> None:
        dataset = {"dataset_name": "val", "dataset_digest": dataset_digest(saved.data)} if saved.data else {}
        metrics = []
        for name, value in saved.metrics.items():
            # On a model MLflow stores NaN as 0, which would make a diverged checkpoint sort first by loss.
            owner = {"model_id": model_id, **dataset} if math.isfinite(value) else {}
            metrics.append(self._metric(name, curves.Point(saved.step, value, saved.time), **owner))
        self._mlflow.log_metrics(self.mlflow_run.info.run_id, metrics)

    def _has(self, name: str, step: int) -> bool:
        return step in self._logged.get(mlflow_names.key(name), ())

    def _metric(self, name: str, point: curves.Point, **owner: str) -> Metric:
        """A replayed step keeps its first timestamp, by which MLflow knows an equal value for a repeat."""
        key = mlflow_names.key(name)
        timestamp = self._logged.setdefault(key, {}).setdefault(point.step, milliseconds(point.time))
        return Metric(key, point.value if math.isfinite(point.value) else math.nan, timestamp, point.step, **owner)


def params_of(run: StoredRun) -> dict[str, str]:
    """What the run began with, since MLflow's cannot change. Each logged model has those of its own checkpoint."""
    first = next((change for change in run.state.changes if change.start), None)
    return (
        _params(run.start_at(first.start), first.params)
        if first and first.start
        else _params(run.start, run.state.params)
    )


def _changes(run: StoredRun) -> list[str]:
    return [f"after step {change.step}: {in_brief(change.what)}" for change in run.state.changes]


def _params(start: Start, given: dict[str, Any] | None) -> dict[str, str]:
    """The recipe's own parameters keep their plain names."""
    params = mlflow_names.flat(given or {})
    fixed = {"batch_size": start.config.get("batch_size"), "seed": start.seed, "recipe": start.code and start.code.name}
    return params | {
        f"config.{name}" if name in params else name: str(value) for name, value in fixed.items() if value is not None
    }


def _note(run: StoredRun) -> str:
    start = run.start
    lines = (
        [markdown.link(f"Prefect flow run {start.flow_run.name}", start.flow_run.url or "")] if start.flow_run else []
    )
    places = {"Best": run.best, "Latest": run.latest, "Forked from" if run.state.fork else "Started from": start.parent}
    lines += [f"{label}: {markdown.code(place.uri)}" for label, place in places.items() if place]
    lines += [markdown.text(f"Changed {change}") for change in _changes(run)]
    if run.state.message:
        lines.append(markdown.text(run.state.message.splitlines()[-1][:300]))
    return "\n\n".join(lines)[:7900]
