"""From what a user asked for to a job. Whatever can be checked without torch or Ray is checked here."""

import contextlib
import logging
import os
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from keepbest.config import dates
from keepbest.config.dates import AsOf
from keepbest.config.loading import Loaded, Source, load_config, stale_direction, with_overrides
from keepbest.config.origins import Origin, Origins, blaming, origin_of, validate
from keepbest.config.schema import Cluster, Config, Evaluating, Promotion, Scoring, Sliced
from keepbest.config.values import Block, Parameters, TableFormat
from keepbest.errors import InputError
from keepbest.planning.code import code_for, find_named
from keepbest.planning.spec import EvaluateJob, Job, PredictJob, TrainJob
from keepbest.recipe.relocation import project_folder, refuse_if_in_clone, relocated
from keepbest.recipe.source import including
from keepbest.store import resolution
from keepbest.store.location import Location, absolute_uri
from keepbest.store.ownership import check_writable
from keepbest.store.records import Link, as_json
from keepbest.store.runs import StoredCheckpoint, read_run, run_folder
from keepbest.system.provenance import git_state, user_name

log = logging.getLogger(__name__)

Overrides = Mapping[str, Any] | None
J = TypeVar("J", bound=Job)

_handed_over: ContextVar[Job | None] = ContextVar("handed_over", default=None)


def unique_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:6]}"


def plan_training(config: Source, overrides: Overrides) -> TrainJob:
    """A config that names no run gives a job that has yet to be `named`."""
    loaded = load_config(config, overrides)
    if as_trial := _settings_as_a_trial(loaded.config):
        loaded = load_config(config, as_trial | dict(overrides or {}))
        varied = trial_origins(loaded.origins, as_trial.keys() - dict(overrides or {}))
        loaded = replace(loaded, origins={**loaded.origins, **varied})
    return TrainJob(**config_job_fields(config, loaded))


def config_job_fields(config: Source, loaded: Loaded) -> dict[str, Any]:
    """Find the recipe's code, and try the store. A run and a sweep need the same."""
    settings = loaded.config
    origin = origin_of(loaded.origins, "recipe" if settings.recipe else "function")
    bundle = find_named(str(settings.recipe or settings.function), origin)
    if settings.include:
        named = origin_of(loaded.origins, "include")
        with blaming(named):
            bundle = including(bundle, settings.include, Path(named.folder))
    refuse_if_in_clone(storage := Location(str(settings.storage)), "storage")
    check_writable(storage)
    return {
        "config": settings,
        "config_file": None if isinstance(config, Mapping) else _absolute(config),
        "project": project_folder(loaded.origins[""].folder),
        "is_now": loaded.is_now,
        "bundle": bundle,
        "origins": dict(loaded.origins),
        "cluster": settings.cluster,
        "git": git_state(bundle.code.root or origin.folder, bundle.to_share().contents),
        "user": user_name(),
    }


@contextlib.contextmanager
def handing_over(job: Job) -> Iterator[None]:
    """A command gives its plan to the flow that it calls, so that the job that runs is the job that was checked.

    The plan cannot be a parameter of the flow, since Prefect would record the plan's code and secrets.
    """
    token = _handed_over.set(job)
    try:
        yield
    finally:
        _handed_over.reset(token)


def handed_over(kind: type[J]) -> J | None:
    """None in a flow that a deployment or a program has started, which plans its own job."""
    job = _handed_over.get()
    return job if isinstance(job, kind) else None


def _settings_as_a_trial(config: Config) -> dict[str, Any]:
    """The settings that the config's sweep gave the run, so that a trial's name is enough to resume the trial."""
    run = (
        config.sweep
        and config.run
        and read_run(run_folder(Location(str(config.storage)), config.experiment, config.run))
    )
    if not (run and (trial := run.state.trial)):
        return {}
    length = ("epochs", "steps") if trial.values.keys() & {"epochs", "steps"} else ()
    return {key: run.start.config.get(key) for key in ("seed", "cpus_per_worker", *length)} | trial.values


def trial_origins(origins: Origins, keys: Iterable[str]) -> dict[str, Origin]:
    """A trial's values come from the sweep's entries, each of which may be in another file."""
    found = {}
    for key in keys:
        block = "sweep.repeat" if f"sweep.repeat.{key}" in origins else "sweep.space"
        origin = origin_of(origins, f"{block}.{key}")
        found[key] = origin.model_copy(update={"label": f"{origin.label}: {block}", "removes": False})
    return found


def storage_of(storage: str | None, config: str | None) -> str | None:
    return storage or (load_config(config).config.storage if config else None)


def find_checkpoint(ref: str, storage: str | None, config: str | None = None) -> StoredCheckpoint:
    choice = resolution.resolve(ref, storage_of(storage, config))
    for note in choice.notes:
        log.warning("%s", note)
    return choice.checkpoint


def plan_evaluation(
    checkpoint: StoredCheckpoint, config: str | None, overrides: Overrides, *, needs_data: bool = True
) -> EvaluateJob:
    """Unless it `needs_data` as it was, stored code reads today's version of the data files that its run withheld."""
    request, origins = _request(Use, "evaluate", checkpoint, config, overrides)
    return EvaluateJob(**_job_fields(checkpoint, request, origins, needs_data=needs_data))


def splits_of(checkpoint: StoredCheckpoint, config: str | None, overrides: Overrides) -> tuple[list[str], bool]:
    """Those to evaluate, and whether they were given as a list."""
    split = _request(_Suite, "evaluate", checkpoint, config, overrides)[0].split
    return ([split], False) if isinstance(split, str) else (list(dict.fromkeys(split)), True)


def plan_prediction(
    checkpoint: StoredCheckpoint,
    out: str,
    source: str | None,
    config: str | None,
    overrides: Overrides,
    format: TableFormat = "parquet",
) -> PredictJob:
    if source and "split" in (overrides or {}):
        raise InputError("Predict over a split or over --input, not both.")
    request, origins = _request(Use, "predict", checkpoint, config, overrides)
    # People predict for the present, so a dated run's own date is no default here.
    if as_of := dates.resolved(
        request.as_of or ("now" if checkpoint.start.as_of or dates.PLACEHOLDER in out + (source or "") else None)
    ):
        if dates.is_scheduled() and dates.PLACEHOLDER not in out:  # Or every night but the first would find it full.
            out = f"{out.rstrip('/')}/{dates.stamp(as_of)}"
        out, source = dates.filled_in(out, as_of), source and dates.filled_in(source, as_of)
        request = request.model_copy(update={"as_of": as_of})
    fields, folder = _job_fields(checkpoint, request, origins, needs_data=not source), Location(absolute_uri(out))
    refuse_if_in_clone(folder, "out")
    job = PredictJob(out=folder.uri, input=source and absolute_uri(source), format=format, **fields)
    # On a cluster, parts may be those of this flow's own job, which a retry reattaches to. A new driver checks again.
    if not (job.is_submitted and all(name.startswith("part-") for name in folder.first_names())):
        job.refuse_used_folder()
    check_writable(folder)
    return job


def find_checkpoints(ref: str, storage: str | None, config: str | None = None) -> list[StoredCheckpoint]:
    found, notes = resolution.resolve_all(ref, storage_of(storage, config))
    for note in notes:
        log.warning("%s", note)
    return found


def plan_use(checkpoint: StoredCheckpoint, config: str | None, overrides: Overrides) -> dict[str, Any]:
    """The fields of a job that scores the checkpoint."""
    return _job_fields(checkpoint, *_request(Use, "evaluate", checkpoint, config, overrides))


def with_latest_date(
    checkpoints: Sequence[StoredCheckpoint], config: str | None, overrides: Overrides
) -> dict[str, Any]:
    """Checkpoints that are set side by side are scored as of one time: the one asked for, or else the latest of all."""
    changes = dict(overrides or {})
    asked = _request(_Suite, "evaluate", checkpoints[0], config, changes)[0].as_of
    times = [dates.resolved(asked), *(() if changes.get("as_of") else (one.start.as_of for one in checkpoints))]
    return changes | {"as_of": as_json(max(filter(None, times), default=None))}


class _Code(Block):
    params: Parameters = {}
    cluster: Cluster | None = None
    as_of: AsOf | None = None


class Use(Sliced, _Code):
    """What may be overridden when a checkpoint is used."""


class _Suite(Evaluating, _Code):
    pass


class UseOfAlias(Promotion, _Code):
    pass


def settings_of(
    checkpoint: StoredCheckpoint, config: str | None, *blocks: str
) -> tuple[dict[str, Any], dict[str, Origin]]:
    """The config that says how a checkpoint is used: the given one, or else its run's, whose date says nothing here.

    Of the `blocks` that will be used, only `recipe` has yet to be looked up, so its origin goes along.
    """
    if not config:
        origin = Origin(label=f"the config of {checkpoint.run}", folder=str(Path.cwd()))
        start = checkpoint.run.start
        return relocated(start.config, start, origin.folder) | {"as_of": None}, {"": origin}
    if (job := handed_over(TrainJob)) and job.config_file == _absolute(config):
        # A night's later steps go by the config as it was trained with, overrides included.
        settings, origins = job.config, dict(job.origins)
    else:
        settings, origins = (loaded := load_config(config)).config, dict(loaded.origins)
    named = [origins[key] for block in blocks if (key := f"{block}.recipe") in origins]
    return settings.as_given(), {"": origins[""]} | ({"recipe": named[-1]} if named else {})


def checked_request(
    model: type[Block],
    values: Mapping[str, Any],
    checkpoint: StoredCheckpoint,
    source: Mapping[str, Any],
    origins: dict[str, Origin],
    overrides: Overrides,
) -> tuple[Any, dict[str, Origin]]:
    """A block's `values`, with the overrides laid over them and over the checkpoint's parameters."""
    values = {**values, "cluster": source.get("cluster"), "as_of": source.get("as_of"), "params": _params(checkpoint)}
    changed, origins = with_overrides(values, origins, overrides or {})
    if doubt := stale_direction(values, changed, origins, ""):
        raise InputError(doubt)
    return validate(model, changed, origins), origins


def _request(
    model: type[Block], block: str, checkpoint: StoredCheckpoint, config: str | None, overrides: Overrides
) -> tuple[Any, dict[str, Origin]]:
    source, origins = settings_of(checkpoint, config, block)
    values = dict(source.get(block) or {})
    if model is not _Suite and isinstance(values.get("split"), list):  # What takes one split takes the first.
        values["split"] = values["split"][0]
    # The slices that guard a promotion are reported too, so that one evaluation serves both.
    values["slices"] = list(
        dict.fromkeys([*values.get("slices", ()), *(source.get("promote") or {}).get("slices", ())])
    )
    values["group_by"] = values.get("group_by") or (source.get("promote") or {}).get("group_by")
    return checked_request(model, values, checkpoint, source, origins, overrides)


def _job_fields(
    checkpoint: StoredCheckpoint, request: Use, origins: dict[str, Origin], *, needs_data: bool = True
) -> dict[str, Any]:
    resources = Scoring(**{name: getattr(request, name) for name in Scoring.model_fields})
    if resources.batch_size is None:  # What one training worker took is known to fit.
        batch, workers = checkpoint.start.config.get("batch_size"), checkpoint.start.config.get("workers", 1)
        each = batch // (workers if isinstance(workers, int) else checkpoint.manifest.workers) if batch else 32
        resources = resources.model_copy(update={"batch_size": each * resources.sizes[0]})
    bundle = code_for(checkpoint, request.recipe, origin_of(origins, "recipe"), needs_data=needs_data)
    own = checkpoint.recipe
    overridden = {key.split(".")[1] for key in origins if key.startswith("params.")}
    inherited = set() if own and own.name == bundle.code.name else set(request.params) - overridden
    return {
        "inherited": sorted(inherited),
        "slices": request.slices,
        "group_by": request.group_by,
        "show_examples": request.show_examples,
        "checkpoint": Link(uri=checkpoint.uri, id=checkpoint.saved.id),
        "bundle": bundle,
        "resources": resources,
        "cluster": request.cluster,
        "params": request.params,
        "own_params": _params(checkpoint),
        "as_of": dates.resolved(request.as_of) or checkpoint.start.as_of,
        "origins": origins,
        "user": user_name(),
    }


def _params(checkpoint: StoredCheckpoint) -> dict[str, Any]:
    return relocated(checkpoint.params or {}, checkpoint.start, str(Path.cwd()))


def _absolute(config: str | os.PathLike[str]) -> str:
    return str(Path(config).expanduser().absolute())
