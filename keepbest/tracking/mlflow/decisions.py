"""An alias's record in MLflow: a run for each decision, and one with its holder's scores by day."""

import math
from typing import Any

from mlflow.entities import Metric

from keepbest.results.wording import health_table
from keepbest.store.aliases import Alias, Decision, Holder
from keepbest.store.health import health_history
from keepbest.store.records import shown
from keepbest.tracking import markdown
from keepbest.tracking.mlflow import names as mlflow_names
from keepbest.tracking.mlflow.client import Mlflow, milliseconds
from keepbest.tracking.mlflow.evaluations import EVALUATION_TAG
from keepbest.tracking.mlflow.models import find_model

_DECISION_TAG = "keepbest.decision"
_WORDS = {"promote": "promoted", "force": "forced", "reject": "rejected", "rollback": "rolled back to"}


def publish_decisions(mlflow: Mlflow, alias: Alias, history: list[Decision]) -> list[str]:
    """Returns a link to each."""
    experiment_id = mlflow.experiment_id(alias.home)
    known = mlflow.runs_of(
        experiment_id, f"tags.`{_DECISION_TAG}` LIKE '{alias.name} %' AND attributes.status = 'FINISHED'"
    )
    ids = {run.data.tags[_DECISION_TAG]: run.info.run_id for run in known}
    return [
        mlflow_names.run_url(experiment_id, ids.get(_key(alias, one)) or _publish(mlflow, alias, one))
        for one in history
    ]


def headline(alias: Alias, decision: Decision) -> str:
    return f"{alias.name}: {_WORDS[decision.action]} {decision.candidate}"


def publish_health(mlflow: Mlflow, alias: Alias) -> str | None:
    """A score's step is its day, counted from 1970."""
    if not (days := health_history(alias)):
        return None
    with mlflow.lock(f"{alias.home}/{alias.name}"):
        run = mlflow.run_for(
            alias.home, f"health of {alias.name}", f"{alias.name}: scores by day", days[0].as_of.timestamp()
        )
        if run.info.lifecycle_stage == "active":
            points = {
                (mlflow_names.key(name), milliseconds(day.as_of.timestamp()), value)
                for day in days
                for name, value in {**day.metrics, "healthy": float(not day.missed_floors)}.items()
                if math.isfinite(value)
            }
            logged = (mlflow.client.get_metric_history(run.info.run_id, name) for name in run.data.metrics)
            points -= {(point.key, point.timestamp, point.value) for curve in logged for point in curve}
            mlflow.log_metrics(
                run.info.run_id, [Metric(key, value, when, when // 86_400_000) for key, when, value in sorted(points)]
            )
            header, rows = health_table([day.to_json() for day in days])
            lines = ["; ".join(filter(None, row)) for row in (header, *reversed(rows))]
            mlflow.describe(run, {}, {"mlflow.note.content": "\n\n".join(map(markdown.text, lines))[:7900]})
            mlflow.set_status(run, "FINISHED", None)
    return mlflow_names.run_url(run.info.experiment_id, run.info.run_id)


def _key(alias: Alias, decision: Decision) -> str:
    return f"{alias.name} {decision.time!r}"


def _publish(mlflow: Mlflow, alias: Alias, decision: Decision) -> str:
    verdict, key = decision.verdict, _key(alias, decision)
    with mlflow.lock(key):
        run = mlflow.run_for(alias.home, key, headline(alias, decision), decision.time)
        if run.info.lifecycle_stage == "active" and run.info.status != "FINISHED":
            params = {"alias": alias.name, "action": decision.action, "candidate": str(decision.candidate)}
            params |= {"against": str(decision.against)} if decision.against else {}
            params |= {"as_of": shown(decision.as_of)} if decision.as_of else {}
            tags = {"mlflow.note.content": _note(mlflow, alias, decision), "mlflow.user": decision.user}
            mlflow.describe(
                run,
                params | mlflow_names.flat({"rule": decision.rule} if decision.rule else {}),
                tags | {_DECISION_TAG: key},
            )
            scores = {
                f"champion/{name}": value
                for name, value in (verdict.champion.metrics if verdict.champion else {}).items()
            }
            scores |= {} if verdict.difference is None else {"difference": verdict.difference}
            when = milliseconds(decision.time)
            mlflow.log_metrics(
                run.info.run_id,
                [
                    Metric(mlflow_names.key(name), value, when, 0)
                    for name, value in scores.items()
                    if math.isfinite(value)
                ],
            )
            mlflow.set_status(run, "FINISHED", decision.time)
    return str(run.info.run_id)


def _note(mlflow: Mlflow, alias: Alias, decision: Decision) -> str:
    experiment_id = mlflow.experiment_id(alias.home)

    def training_run(role: str, holder: Holder | None) -> list[str]:
        model: Any = holder and find_model(mlflow, [experiment_id], holder.checkpoint.id)
        return (
            [markdown.link(f"{role} {holder}", mlflow_names.run_url(experiment_id, model.source_run_id))]
            if model
            else []
        )

    lines = [markdown.text(decision.explanation)]
    lines += training_run("Candidate", decision.candidate) + training_run("Holder until then", decision.against)
    for evaluation in (one for one in decision.evaluations if one.replace("-", "").isalnum()):
        for run in mlflow.runs_of(experiment_id, f"tags.`{EVALUATION_TAG}` LIKE '%/{evaluation}'"):
            lines.append(markdown.link(run.info.run_name, mlflow_names.run_url(experiment_id, run.info.run_id)))
    if flow_run := decision.flow_run:
        lines.append(markdown.link(f"Prefect flow run {flow_run.name}", flow_run.url or ""))
    return "\n\n".join(lines)[:7900]
