"""A sweep in MLflow: a parent run, with its trials as children."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from mlflow.entities import Metric

from keepbest.config.sweep import Sweep
from keepbest.planning.sweeps.standings import summary, table_of
from keepbest.planning.sweeps.study import Study, trial_of
from keepbest.store.runs import StoredRun
from keepbest.tracking import markdown
from keepbest.tracking.mlflow import names as mlflow_names
from keepbest.tracking.mlflow.client import Mlflow, milliseconds

_SHOWN = 20


def parent_of(mlflow: Mlflow, trial: StoredRun) -> Any:
    name, design = trial_of(trial).sweep, trial_of(trial).design
    identity = f"{trial.folder.parent}/{name}: {design['space']} {design['seeds']}{design.get('repeat') or ''}"
    return mlflow.run_for(trial.home, identity, f"sweep {name}", trial.state.created)


def publish_sweeps(mlflow: Mlflow, runs: Iterable[StoredRun]) -> dict[str, str]:
    """Those that these runs are trials of. Returns a link to each, by name."""
    trials: dict[str, dict[int, StoredRun]] = defaultdict(dict)
    for run in (run for run in runs if run.state.trial):
        trials[trial_of(run).sweep][trial_of(run).number] = run
    return {name: _publish(mlflow, own) for name, own in trials.items()}


def _publish(mlflow: Mlflow, trials: dict[int, StoredRun]) -> str:
    newest = max(trials.values(), key=lambda run: run.state.owner.since)
    study = Study(Sweep(**trial_of(newest).design), newest.state.mode or "min", trials)
    with mlflow.lock("sweeps"):
        parent, result = parent_of(mlflow, newest), summary(study)
    if parent.info.lifecycle_stage == "active":
        (header, rows), best, flow_run = table_of(result), result["best"], newest.start.flow_run
        note = [
            markdown.text(line)
            for line in ("; ".join(header), *("; ".join(row) for row in rows[:_SHOWN]), *result["notes"])
        ]
        note += [markdown.link(f"Prefect flow run {flow_run.name}", flow_run.url or "")] if flow_run else []
        tags = {
            "keepbest.best": best and best["uri"],
            "mlflow.user": newest.start.user,
            "mlflow.note.content": "\n\n".join(note)[:7900],
        }
        space = {mlflow_names.key(key): mlflow_names.value(given) for key, given in study.design.space.items()}
        mlflow.describe(parent, space, tags)
        ended = max(run.state.ended or run.state.created for run in trials.values())
        if best and parent.data.metrics.get(key := mlflow_names.key(f"best {result['metric']}")) != (
            score := result["settings"][0]["score"]
        ):
            mlflow.log_metrics(parent.info.run_id, [Metric(key, score, milliseconds(ended), len(trials))])
        is_running = any(run.status == "running" for run in trials.values())
        status = (
            "RUNNING" if is_running else "FAILED" if not best else "KILLED" if study.next_pieces()[0] else "FINISHED"
        )
        mlflow.set_status(parent, status, ended)
    return mlflow_names.run_url(parent.info.experiment_id, parent.info.run_id)
