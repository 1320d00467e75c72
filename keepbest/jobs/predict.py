"""A prediction job. Its output folder ends up with one attempt's parts and a summary, or with nothing."""

import functools
import json
import uuid
from collections.abc import Collection, Sequence
from typing import Any

from keepbest.data.parquet import ParquetRows, list_parquet
from keepbest.errors import InputError
from keepbest.evaluation.prediction import predict_checkpoint
from keepbest.evaluation.task import Task
from keepbest.executors.ray import cluster, worker
from keepbest.executors.ray.streams import Sources, Streams, of_rank, uses_ray_data
from keepbest.executors.ray.trainer import Work, run_on_workers
from keepbest.jobs.spec import PredictJob
from keepbest.launch.control import Control
from keepbest.recipes.inspection import load_recipe
from keepbest.recipes.recipe import WorkerContext
from keepbest.store.location import Location
from keepbest.system.events import Channel

SUMMARY = "_keepbest.json"  # Written last. Parquet readers skip names that start with an underscore.


def predict(job: PredictJob, control: Control) -> dict[str, Any]:
    recipe = load_recipe(job.bundle, ["predict_step", *([] if job.input else ["dataset"])])
    task, out = Task.of(job, recipe), Location(job.out)
    job.refuse_used_folder()
    files = list_parquet(Location(job.input)) if job.input else None
    mine = f"part-{uuid.uuid4().hex[:8]}"
    new_folders = out.absent_folders()
    control.on_failure = lambda error: _clear_up(out, mine, new_folders)

    resources = cluster.connect(job, control, uses_ray_data=uses_ray_data(recipe) and not files)
    sources = Sources(recipe, task.code, task.params, [] if files else [task.split])
    ranks = resources.workers

    def prepare() -> Work[list[dict[str, Any]]]:
        given = {task.split: [ParquetRows(files, rank, ranks) for rank in range(ranks)]} if files else None
        streams = given or sources.for_scoring(ranks, task.batch_size)
        return functools.partial(_predict_on_worker, job, task, streams, f"{mine}{uuid.uuid4().hex[:4]}")

    workers = run_on_workers(prepare, resources, control)
    parts = [name for found in workers for name in found.pop("files")]
    _remove_parts(out, mine, parts)
    if not set(parts) <= set(out.names()):
        raise InputError(f"The workers wrote to another {out} than the driver sees. Use S3, or a shared mount.")
    source = {"input": job.input} if job.input else {"split": task.split}
    result = {"out": job.out, "rows": sum(found["examples"] for found in workers), "files": parts, "workers": workers}
    with control.finishing():
        if not (out / SUMMARY).create(json.dumps({"checkpoint": dict(job.checkpoint)} | source | result).encode()):
            raise InputError(f"Another prediction has finished into {out} meanwhile. Choose another folder.")
        control.exit_with(source | result)


def _predict_on_worker(
    job: PredictJob, task: Task, streams: Streams, prefix: str, context: WorkerContext, channel: Channel
) -> list[dict[str, Any]]:
    recipe = worker.import_for_worker(job.bundle, channel)
    rows = of_rank(streams, context.peers.rank).get(task.split)
    progress = functools.partial(channel.send, "progress")
    return predict_checkpoint(recipe, task, Location(job.out), prefix, context, progress, rows)


def _remove_parts(out: Location, prefix: str, keep: Collection[str]) -> None:
    for name in set(out.names()) - set(keep):
        if name.startswith(prefix):
            (out / name).delete()


def _clear_up(out: Location, prefix: str, new_folders: Sequence[Location]) -> None:
    """A summary may have arrived although writing it seemed to fail. The prediction is then finished, and stays."""
    if prefix.encode() not in ((out / SUMMARY).read_if_present() or b""):
        _remove_parts(out, prefix, ())
        for folder in new_folders:
            folder.remove_if_empty()
