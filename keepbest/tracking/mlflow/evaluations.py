"""An evaluation in MLflow: a run whose input is the checkpoint's model."""

import math

from mlflow.entities import LoggedModelInput, Metric

from keepbest.results.columns import MISSING
from keepbest.results.report import render_report
from keepbest.store.documents import checksum
from keepbest.store.evaluations import StoredEvaluation
from keepbest.store.records import shown
from keepbest.tracking import markdown
from keepbest.tracking.mlflow import names as mlflow_names
from keepbest.tracking.mlflow.client import Mlflow, dataset_digest, milliseconds
from keepbest.tracking.mlflow.models import describe_input
from keepbest.tracking.mlflow.runs import RunMirror

EVALUATION_TAG, _REPORT_TAG = "keepbest.evaluation", "keepbest.report_checksum"


def publish_evaluation(mlflow: Mlflow, training: RunMirror, evaluation: StoredEvaluation) -> dict[str, str]:
    """Returns links to the run and its report. `training` is up to date."""
    record, checkpoint = evaluation.record, evaluation.checkpoint
    model = training.models.get(record.checkpoint.id)
    with mlflow.lock(record.id):
        run = mlflow.run_for(
            evaluation.run.home, f"{evaluation.run.name}/{record.id}", _name(evaluation), record.time - record.seconds
        )
        experiment_id, run_id = run.info.experiment_id, run.info.run_id
        links = {
            "run": mlflow_names.run_url(experiment_id, run_id),
            "report": mlflow_names.run_url(experiment_id, run_id, "/artifacts/report.html"),
        }
        if run.info.lifecycle_stage != "active":
            return links
        report = evaluation.report_file.read_if_present()
        if report and run.data.tags.get(_REPORT_TAG) != checksum([report]):  # A decision rewrites the report.
            page = render_report(evaluation) if record.shows_examples is None else report.decode()
            mlflow.client.log_text(run_id, page, "report.html")
            mlflow.describe(run, {}, {"keepbest.report": evaluation.report_file.uri, _REPORT_TAG: checksum([report])})
        if model:
            training.models[record.checkpoint.id] = describe_input(mlflow, evaluation, model)
        if run.info.status == "FINISHED":
            return links

        note = (
            [markdown.link(f"Checkpoint {checkpoint}", mlflow_names.model_url(experiment_id, model.model_id))]
            if model
            else []
        )
        note.append(markdown.link(f"Training run {checkpoint.run.name}", training.url or ""))
        note.append(markdown.link("Report", links["report"]))
        if record.flow_run:
            note.append(markdown.link(f"Prefect flow run {record.flow_run.name}", record.flow_run.url or ""))
        facts = {"checkpoint_uri": checkpoint.uri, "checkpoint_id": record.checkpoint.id, "split": record.split}
        tags = {
            EVALUATION_TAG: evaluation.folder.uri,
            "as_of": shown(record.as_of) if record.as_of else None,
            "mlflow.user": record.user,
            "mlflow.source.name": str(record.code),
        }
        mlflow.describe(
            run, mlflow_names.flat(record.params) | facts, tags | {"mlflow.note.content": "\n\n".join(note)}
        )
        mlflow.log_dataset(run, record.split, record.data, record.examples, "evaluation")
        if model and not run.inputs.model_inputs:
            mlflow.client.log_inputs(run_id, models=[LoggedModelInput(model.model_id)])

        when, step = milliseconds(record.time), record.checkpoint.step
        dataset = {"dataset_name": record.split, "dataset_digest": dataset_digest(record.data)}
        metrics = []
        for metric, value in record.metrics.items():
            finite = math.isfinite(value)
            owner = {"model_id": model.model_id, **dataset} if model and finite else {}
            metrics.append(Metric(mlflow_names.key(metric), value if finite else math.nan, when, step, **owner))
            for end, bound in zip(("low", "high"), record.intervals.get(metric) or (), strict=False):
                metrics.append(Metric(mlflow_names.key(f"{metric}.{end}"), bound, when, step))
        for key, label, scores in ((key, *one) for key, some in record.slices.items() for one in some.items()):
            values = {"examples": scores.examples, **scores.metrics} | {
                f"{metric}.{end}": bound
                for metric, bounds in scores.intervals.items()
                for end, bound in zip(("low", "high"), bounds or (), strict=False)
            }
            prefix = f"{key}/{'missing' if label == MISSING and 'missing' not in record.slices[key] else label}"
            metrics += [
                Metric(mlflow_names.key(f"{prefix}/{name}"), value if math.isfinite(value) else math.nan, when, step)
                for name, value in values.items()
            ]
        mlflow.log_metrics(run_id, metrics)
        mlflow.set_status(run, "FINISHED", record.time)
        return links


def _name(evaluation: StoredEvaluation) -> str:
    """One checkpoint is scored on one split many times, so the name says on which data and with whose code."""
    record, own = evaluation.record, evaluation.checkpoint.recipe
    date = f" as of {shown(record.as_of)}" if record.as_of else ""
    is_own = own is not None and (own.meaning or own.digest) == (record.code.meaning or record.code.digest)
    what = f"{evaluation.run.name}@step={record.checkpoint.step} on {record.split}{date}"
    return f"evaluate {what}{'' if is_own else ' with other code'} ({record.id[-4:]})"
