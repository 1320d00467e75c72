"""A prediction job. Its output folder ends up with one attempt's parts and a summary, or with nothing."""

import functools
import json
import logging
import uuid
from collections.abc import Collection, Sequence
from typing import Any

from keepbest.data.tables import survey
from keepbest.errors import InputError, KeepbestError
from keepbest.evaluation.predict import predict_checkpoint
from keepbest.jobs.evaluate import task_of
from keepbest.jobs.executor import Executor, RayData
from keepbest.planning.spec import PredictJob
from keepbest.recipe.inspection import load_recipe, uses_ray_data
from keepbest.store import resolution
from keepbest.store.location import Location
from keepbest.store.records import as_json
from keepbest.system.provenance import warn_of_other_versions

log = logging.getLogger(__name__)

SUMMARY = "_keepbest.json"  # Written last. Readers of tables skip names that start with an underscore.


def predict(job: PredictJob, executor: Executor) -> dict[str, Any]:
    code, out, mine = executor.code(job.bundle), Location(job.out), f"part-{uuid.uuid4().hex[:8]}"
    with code.entered():
        recipe = load_recipe(code, job.needs)
        task = task_of(job, recipe)
        job.refuse_used_folder()
        checkpoint = resolution.follow(job.checkpoint)
        table = survey(Location(job.input), checkpoint.manifest.fields) if job.input else None
        executor.check(job.resources)
        warn_of_other_versions(checkpoint.start.packages, str(checkpoint))
        rows = RayData(task.params, [task.split], task.batch_size) if uses_ray_data(recipe) and not table else None
        new_folders = out.absent_folders()
        try:
            workers = executor.run(
                functools.partial(predict_checkpoint, task, table, out, mine, job.format), code, job.resources, rows
            )
            with executor.stops.ignored():
                return _sum_up(job, workers, mine)
        except BaseException:
            with executor.stops.ignored():
                try:
                    _clear_up(out, mine, new_folders)
                except KeepbestError as error:
                    log.warning("Parts of the failed prediction may be left in %s. %s", out, error)
            raise


def _sum_up(job: PredictJob, workers: list[dict[str, Any]], prefix: str) -> dict[str, Any]:
    out, parts = Location(job.out), [name for found in workers for name in found.pop("files")]
    _remove_parts(out, prefix, parts)
    if not set(parts) <= set(out.names()):
        raise InputError(f"The workers wrote to another {out} than the driver sees. Use a bucket, or a shared mount.")
    result: dict[str, Any] = {"input": job.input} if job.input else {"split": job.resources.split}
    result |= {"as_of": as_json(job.as_of), "code": job.code_used, "code_digest": job.bundle.code.digest}
    result |= {"out": job.out, "format": job.format}
    result |= {"rows": sum(found["examples"] for found in workers), "files": parts, "workers": workers}
    if not (out / SUMMARY).create(json.dumps({"checkpoint": dict(job.checkpoint)} | result).encode()):
        raise InputError(f"Another prediction has finished into {out} meanwhile. Choose another folder.")
    return result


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
