"""A training run in MLflow. The same code follows a live run and rebuilds an old one."""

import functools
import json
import math
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mlflow.entities import LoggedModelInput, Metric

from keepbest.store import curves
from keepbest.store.data_files import files_in
from keepbest.store.differences import in_brief
from keepbest.store.journal import Entry, RunJournal
from keepbest.store.location import Location
from keepbest.store.media import Media
from keepbest.store.names import is_unasked, split_of, validation_splits
from keepbest.store.records import Link, RunState, Saved, Start, as_json, shown, stored_path
from keepbest.store.runs import StoredCheckpoint, StoredRun
from keepbest.system.secrets import hide, holds_secret
from keepbest.tracking import markdown
from keepbest.tracking.mlflow import models as mlflow_models
from keepbest.tracking.mlflow import names as mlflow_names
from keepbest.tracking.mlflow.client import URI_TAG, Mlflow, dataset_digest, milliseconds
from keepbest.tracking.mlflow.media import MediaMirror
from keepbest.tracking.mlflow.sweeps import parent_of

ID_TAG, REMOVED_TAG, LINEAGE_TAG = "keepbest.run", "keepbest.removed", "keepbest.lineage"
_LABEL = "tag."
STATUSES = {"running": "RUNNING", "finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED", "lost": "KILLED"}


class RunMirror:
    """Reads each journal entry and curve segment once. After an error, make a new one."""

    _artifacts: MediaMirror  # Once it is attached.

    def __init__(self, mlflow: Mlflow, folder: Location) -> None:
        self._mlflow, self._folder, self._journal = mlflow, folder, RunJournal(folder)
        self.run: StoredRun | None = None
        self.mlflow_run: Any = None
        self.models: dict[str, Any] = {}
        self._identity = ""
        self._last: Entry[RunState] | None = None
        self._next_segment: dict[int, int] = defaultdict(int)
        self._removed: set[str] = set()
        self._unpublished: dict[str, Saved] = {}
        self._late: set[str] = set()  # Those whose scores came after them, and so perhaps after their models.
        self._reached: dict[str, int] = {}  # The last step that MLflow has of each curve.
        self._scored: dict[str, dict[int, int]] = {}  # The timestamp of each step that it has of each score.
        self._media: dict[tuple[str, int, int], Media] = {}  # All that was read, by name, step and attempt.

    @property
    def url(self) -> str | None:
        info = self.mlflow_run and self.mlflow_run.info
        return mlflow_names.run_url(info.experiment_id, info.run_id) if info else None

    def update(self, *, final: bool = False) -> None:
        changed = final
        for entry in self._journal.after(self._last):
            before = self._last.state.kept if self._last else ()
            if entry.event == "commit" and self._last and self._last.number + 1 == entry.number:
                self._unpublished[entry.state.checkpoints[-1].id] = entry.state.checkpoints[-1]
            elif entry.state.kept != before:  # Also the first entry, and one after a gap.
                self._unpublished |= {saved.id: saved for saved in entry.state.kept if saved.id not in self.models}
            if entry.event == "score":
                late = {saved.id: saved for saved in entry.state.checkpoints if saved not in before}
                self._unpublished, self._late = self._unpublished | late, self._late | late.keys()
            if entry.event in ("remove", "remove checkpoint", "repair"):
                self._removed |= {saved.id for saved in before} - {saved.id for saved in entry.state.kept}
            self.run, self._last, changed = StoredRun(self._folder, entry.state), entry, True
        if self.run is None or self.run.state.status == "removed":
            return
        if self.run.state.status == "running" and not self.run.state.attempts:  # It may yet be withdrawn.
            return
        run = StoredRun(self._folder, self.run.state)  # Anew, since its status is cached.
        with self._mlflow.lock(run.state.id):
            if changed:
                self._attach(run)
            if self.mlflow_run.info.lifecycle_stage != "active":
                return
            self._log_curves(run, listing=final, is_changed=changed)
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
        self.mlflow_run = self._mlflow.run_for(run.home, identity, run.name, run.state.created)
        self._reached, self._scored = {}, {}
        self._artifacts = MediaMirror(self._mlflow, self.mlflow_run, self._folder)
        for name in self.mlflow_run.data.metrics:
            points = self._mlflow.client.get_metric_history(self.mlflow_run.info.run_id, name)
            self._reached[name] = max((point.step for point in points), default=-1)
            if not _is_curve(name):
                self._scored[name] = {point.step: point.timestamp for point in points}
        self.models = mlflow_models.find_models(self._mlflow, self.mlflow_run)
        self._identity = identity

    def _describe(self, run: StoredRun) -> None:
        start, state, git = run.start, run.state, run.start.git or {}
        lineage = self.mlflow_run.data.tags.get(LINEAGE_TAG, "")
        if self.mlflow_run.data.tags.get("keepbest.start") != state.start and start.config:
            lineage = self._publish_lineage(run)
            self._mlflow.client.log_dict(self.mlflow_run.info.run_id, hide(start.config), "config.yaml")
        changeable = {name: start.config.get(name) for name in ("epochs", "steps", "workers", "device", "strategy")}
        tags = {name: str(value) for name, value in changeable.items() if value is not None} | {
            URI_TAG: run.folder.uri,
            ID_TAG: state.id,
            LINEAGE_TAG: lineage,
            "as_of": start.as_of and shown(start.as_of),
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
            "mlflow.note.content": _note(run, lineage),
        }
        if state.trial and "mlflow.parentRunId" not in self.mlflow_run.data.tags:
            tags["mlflow.parentRunId"] = parent_of(self._mlflow, run).info.run_id
        if state.ingredients and not self.mlflow_run.inputs.model_inputs:
            self._name_ingredients(run)
        labels = {mlflow_names.key(_LABEL + key): value for key, value in state.tags.items()}
        self._mlflow.describe(self.mlflow_run, params_of(run), tags | labels)  # type: ignore[arg-type]
        for key in self.mlflow_run.data.tags:
            if key == REMOVED_TAG or (key.startswith(_LABEL) and key not in labels):
                self._mlflow.client.delete_tag(self.mlflow_run.info.run_id, key)
                self._mlflow.changes += 1
        if data := state.training_data:
            self._mlflow.log_dataset(self.mlflow_run, "train", data.digest, data.length, "training")
        splits = validation_splits(run.start.config)
        scored = (saved.data_by_split or {splits[0]: saved.data} for saved in state.checkpoints if saved.data)
        for split, fingerprint in {(split, str(data)) for some in scored for split, data in some.items()}:
            self._mlflow.log_dataset(
                self.mlflow_run, split, fingerprint, int(fingerprint.partition("-")[0]), "validation"
            )

    def _model_of(self, link: Link) -> Any:
        experiment = self._mlflow.find_experiment(Location(link.uri).parent.parent.parent.parent)
        return mlflow_models.find_model(self._mlflow, [experiment] if experiment else [], link.id)

    def _publish_lineage(self, run: StoredRun) -> str:
        """Its code and its list of data files become artifacts. Returns links to those and its parent, one a line."""
        start, client, info = run.start, self._mlflow.client, self.mlflow_run.info
        lines, page = [], functools.partial(mlflow_names.run_url, info.experiment_id, info.run_id)
        if start.code and (shared := _code_to_share(run)):
            with tempfile.TemporaryDirectory() as folder:
                for path, data in shared.items():
                    Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
                    Path(folder, path).write_bytes(data)
                client.log_artifacts(info.run_id, folder, "code")
            main = f"/{quote(str(start.code.file))}" if start.code.file in shared else ""
            commit = f" at commit {start.git['commit'][:12]}" if start.git else ""
            lines.append(markdown.link(f"Code of {start.code.name}{commit}", page(f"/artifacts/code{main}")))
        if start.as_of or (start.project and start.snapshot is not None):
            client.log_dict(info.run_id, {"as_of": as_json(start.as_of), "snapshot": start.snapshot}, "data.json")
            lines.append(markdown.link(_data_label(start)[:300], page("/artifacts/data.json")))
        if start.parent and (parent := self._model_of(start.parent)):
            url = mlflow_names.run_url(parent.experiment_id, parent.source_run_id)
            lines.append(markdown.link(f"Parent {parent.name}", url))
        return "\n".join(lines)

    def _name_ingredients(self, run: StoredRun) -> None:
        """As its input models, where MLflow has them."""
        models = list(filter(None, map(self._model_of, run.state.ingredients)))
        if models:
            self._mlflow.client.log_inputs(
                self.mlflow_run.info.run_id, models=[LoggedModelInput(one.model_id) for one in models]
            )
            self._mlflow.changes += 1

    def _log_curves(self, run: StoredRun, *, listing: bool, is_changed: bool) -> None:
        """Scores are left to their checkpoints, so that each is logged once, with its model."""
        there = curves.segments_of(self._folder) if listing else []  # The first ones may have expired.
        known = dict(self._media)
        for attempt in (attempt.number for attempt in run.state.attempts if self._next_segment[attempt.number] >= 0):
            read = functools.partial(curves.read_segment, self._folder, run.state, attempt)
            last = max((number for of, number in there if of == attempt), default=-1)
            while (segment := read(self._next_segment[attempt])) is not None or self._next_segment[attempt] < last:
                logged = curves.merge([segment] if segment else [])
                self._log_segment(logged.curves)
                self._media |= {(one.name, one.step, attempt): one for one in logged.media}
                self._next_segment[attempt] += 1
            if attempt != run.state.attempt:
                self._next_segment[attempt] = -1  # It is over.
        if self._media != known or (is_changed and (self._media or run.state.attempt > 1)):
            self._log_media(run.state)

    def _log_media(self, state: RunState) -> None:
        """Unlike a point of a curve, an artifact can be taken back when a resume supersedes it."""
        last = {attempt.number: curves.last_step_of(attempt.number, state) for attempt in state.attempts}
        current = {(name, step): one for (name, step, attempt), one in self._media.items() if step <= last[attempt]}
        self._artifacts.keep_only(current.values())
        self._artifacts.add(current.values())

    def _log_segment(self, segment: curves.Curves) -> None:
        """Only what goes beyond MLflow's curve, so that a replayed step appears once."""
        fresh: list[Metric] = []
        for name in filter(_is_curve, segment):
            key, reached = mlflow_names.key(name), self._reached.get(mlflow_names.key(name), -1)
            points = _corners(segment[name]) if name.startswith("lr/") else segment[name]
            fresh += [_metric(key, point, milliseconds(point.time)) for point in points if point.step > reached]
            self._reached[key] = max(reached, points[-1].step)
        self._mlflow.log_metrics(self.mlflow_run.info.run_id, fresh)

    def _publish_checkpoints(self, run: StoredRun) -> None:
        kept = {saved.id for saved in run.state.kept}
        if run.state.trial:  # A model takes a tenth of a second, and a sweep has pruned thousands by now.
            pruned = [self._unpublished.pop(one) for one in list(self._unpublished) if one not in kept]
            self._log_scores([saved for saved in pruned if not self._has_scores_at(saved)], None)
        for saved in list(self._unpublished.values()):
            checkpoint = StoredCheckpoint(run, saved)
            model = self.models.get(saved.id) or mlflow_models.find_models(self._mlflow, self.mlflow_run, saved.id).get(
                saved.id
            )
            model = model or mlflow_models.create_model(
                self._mlflow, self.mlflow_run, checkpoint, _params(checkpoint.start, checkpoint.params)
            )
            if str(model.status) != "READY":
                self._log_scores([saved], model.model_id)
                model = mlflow_models.complete_model(self._mlflow, self.mlflow_run, checkpoint, model)
            elif saved.id in self._late and not self._has_scores_at(saved):
                self._log_scores([saved], model.model_id)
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
                self._mlflow,
                self.models[gone],
                "damaged" if gone in damaged else "removed" if gone in self._removed else "pruned",
            )

    def _has_scores_at(self, saved: Saved) -> bool:
        return all(saved.step in self._scored.get(mlflow_names.key(name), ()) for name in saved.metrics)

    def _log_scores(self, checkpoints: list[Saved], model_id: str | None) -> None:
        metrics, splits = [], validation_splits(self.run.start.config if self.run else {})
        for saved, name, value in ((one, *score) for one in checkpoints for score in one.metrics.items()):
            split, data = split_of(name, saved.data_by_split) or splits[0], saved.data_of(name)
            dataset = {"dataset_name": split, "dataset_digest": dataset_digest(data)} if data else {}
            # On a model MLflow stores NaN as 0, which would make a diverged checkpoint sort first by loss.
            owner = {"model_id": model_id, **dataset} if model_id and math.isfinite(value) else {}
            # A replayed step keeps its first timestamp, by which MLflow knows an equal value for a repeat.
            key = mlflow_names.key(name)
            timestamp = self._scored.setdefault(key, {}).setdefault(saved.step, milliseconds(saved.time))
            metrics.append(_metric(key, curves.Point(saved.step, value, saved.time), timestamp, **owner))
        self._mlflow.log_metrics(self.mlflow_run.info.run_id, metrics)


def _is_curve(name: str) -> bool:
    return name.startswith("train_") or is_unasked(name)


def _corners(points: list[curves.Point]) -> list[curves.Point]:
    """The line through these is the same. MLflow is slow to take points, and most learning rates stand still."""
    inner = zip(points, points[1:], points[2:], strict=False)
    return [points[0], *(b for a, b, c in inner if not a.value == b.value == c.value), *points[1:][-1:]]


def _metric(key: str, point: curves.Point, timestamp: int, **owner: str) -> Metric:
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


def _code_to_share(run: StoredRun) -> dict[str, bytes]:
    """An earlier release recorded no project. It also stored private files, which must not spread."""
    if not (run.start.project and (code := run.start.code)):
        return {}
    copies = {path: (run.folder / stored_path(code, path)).read_if_present() for path in code.files}
    return {path: data for path, data in copies.items() if data is not None and not holds_secret(data)}


def _data_label(start: Start) -> str:
    label = f"Data as of {shown(start.as_of)}" if start.as_of else "Data"
    names = sorted(Location(file["path"]).name for file in files_in(start.snapshot))
    if len(names) > 1:
        return f"{label}: {len(names):,} files, {names[0]} to {names[-1]}"
    return ": ".join([label, *names])


def _note(run: StoredRun, lineage: str) -> str:
    start = run.start
    lines = (
        [markdown.link(f"Prefect flow run {start.flow_run.name}", start.flow_run.url or "")] if start.flow_run else []
    )
    lines += lineage.splitlines()
    places = {"Best": run.best, "Latest": run.latest, "Forked from" if run.state.fork else "Started from": start.parent}
    lines += [f"{label}: {markdown.code(place.uri)}" for label, place in places.items() if place]
    lines += [f"Averaged: {markdown.code(one.uri)}" for one in run.state.ingredients[:20]]
    lines += [markdown.text(f"Changed {change}") for change in _changes(run)]
    lines += [markdown.text(line) for line in run.state.note.splitlines() if line.strip()]
    if run.state.message:
        lines.append(markdown.text(run.state.message.splitlines()[-1][:300]))
    return "\n\n".join(lines)[:7900]
