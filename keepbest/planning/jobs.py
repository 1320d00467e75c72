"""From what a user asked for to a job. Whatever can be checked without torch or Ray is checked here."""

import contextlib
import logging
import time
import uuid
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from keepbest.config.loading import Source, load_config, stale_direction, with_overrides
from keepbest.config.origins import Origin, origin_of, validate
from keepbest.config.schema import Cluster, Config, Evaluating, Promotion, Scoring, Sliced
from keepbest.config.values import Block, Parameters
from keepbest.errors import InputError, listing
from keepbest.planning.spec import EvaluateJob, Job, PredictJob, TrainJob
from keepbest.recipe.source import (
    Bundle,
    as_they_are_now,
    find_again,
    find_code,
    including,
    means_the_same,
    stored_copy,
)
from keepbest.store import resolution
from keepbest.store.location import Location, absolute_uri
from keepbest.store.ownership import check_writable
from keepbest.store.records import Link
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
    return TrainJob(**config_job_fields(config, overrides))


def config_job_fields(config: Source, overrides: Overrides) -> dict[str, Any]:
    """Read the config, find the recipe's code, and try the store. A run and a sweep need the same."""
    loaded = load_config(config, overrides)
    if as_trial := _settings_as_a_trial(loaded.config):
        loaded = load_config(config, as_trial | dict(overrides or {}))
    settings = loaded.config
    origin = origin_of(loaded.origins, "recipe" if settings.recipe else "function")
    bundle = _find(str(settings.recipe or settings.function), origin)
    if settings.include:
        named = origin_of(loaded.origins, "include")
        with _blaming(named):
            bundle = including(bundle, settings.include, Path(named.folder))
    check_writable(Location(str(settings.storage)))
    return {
        "config": settings,
        "config_file": None if isinstance(config, Mapping) else str(Path(config).expanduser().absolute()),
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
    request, origins = _request(_Use, ["evaluate"], checkpoint, config, overrides)
    return EvaluateJob(**_job_fields(checkpoint, request, origins, needs_data=needs_data))


def splits_of(checkpoint: StoredCheckpoint, config: str | None, overrides: Overrides) -> tuple[list[str], bool]:
    """Those to evaluate, and whether they were given as a list."""
    split = _request(_Suite, ["evaluate"], checkpoint, config, overrides)[0].split
    return ([split], False) if isinstance(split, str) else (list(dict.fromkeys(split)), True)


def plan_prediction(
    checkpoint: StoredCheckpoint, out: str, source: str | None, config: str | None, overrides: Overrides
) -> PredictJob:
    if source and "split" in (overrides or {}):
        raise InputError("Predict over a split or over Parquet input, not both.")
    request, origins = _request(_Use, ["predict"], checkpoint, config, overrides)
    fields, folder = _job_fields(checkpoint, request, origins, needs_data=not source), Location(absolute_uri(out))
    job = PredictJob(out=folder.uri, input=source and absolute_uri(source), **fields)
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
    return _job_fields(checkpoint, *_request(_Use, ["evaluate"], checkpoint, config, overrides))


def plan_promotion(
    checkpoint: StoredCheckpoint, config: str | None, overrides: Overrides
) -> tuple[Promotion, dict[str, Any]]:
    """The settings, and the overrides with which to evaluate both challenger and champion."""
    request, _ = _request(_Promote, ["evaluate", "promote"], checkpoint, config, overrides)
    if request.metric is None:
        state = checkpoint.run.state
        if state.metric is None:
            raise InputError(f"{checkpoint.run} has no metric to judge by. Give one: metric=test_loss mode=min.")
        request = request.model_copy(
            update={"metric": f"{request.split}_{state.metric.removeprefix('val_')}", "mode": state.mode}
        )
    # In full, so that the champion's own config has no say in how it is scored.
    shared = request.model_dump(mode="json", include={*Scoring.model_fields, "cluster", "show_examples"})
    reported = _request(_Use, ["evaluate"], checkpoint, config, None)[0].slices
    shared["slices"] = list(dict.fromkeys([*reported, *request.slices]))
    return request, shared | {key: value for key, value in (overrides or {}).items() if key.split(".")[0] == "params"}


class _Code(Block):
    params: Parameters = {}
    cluster: Cluster | None = None


class _Use(Sliced, _Code):
    """What may be overridden when a checkpoint is used."""


class _Suite(Evaluating, _Code):
    pass


class _Promote(Promotion, _Code):
    pass


def _request(
    model: type[Block], blocks: list[str], checkpoint: StoredCheckpoint, config: str | None, overrides: Overrides
) -> tuple[Any, dict[str, Origin]]:
    origins = {"": Origin(label=f"the config of {checkpoint.run}", folder=str(Path.cwd()))}
    source = checkpoint.run.start.config
    if config:
        loaded = load_config(config)
        source, origins = loaded.config.as_given(), {"": loaded.origins[""]}
    values = {key: value for block in blocks for key, value in (source.get(block) or {}).items()}
    if model is not _Suite and isinstance(values.get("split"), list):  # What takes one split takes the first.
        values["split"] = values["split"][0]
    guarded = (source.get("promote") or {}).get("slices", ())
    # Slices that are only reported guard nothing. Those that guard are reported too, so one evaluation serves both.
    values["slices"] = guarded if model is _Promote else list(dict.fromkeys([*values.get("slices", ()), *guarded]))
    values |= {"cluster": source.get("cluster"), "params": checkpoint.params or {}}
    changed, origins = with_overrides(values, origins, overrides or {})
    if doubt := stale_direction(values, changed, origins, ""):
        raise InputError(doubt)
    return validate(model, changed, origins), origins


def _job_fields(
    checkpoint: StoredCheckpoint, request: _Use, origins: dict[str, Origin], *, needs_data: bool = True
) -> dict[str, Any]:
    resources = Scoring(**{name: getattr(request, name) for name in Scoring.model_fields})
    if resources.batch_size is None:  # What one training worker took is known to fit.
        batch, workers = checkpoint.start.config.get("batch_size"), checkpoint.start.config.get("workers", 1)
        each = batch // (workers if isinstance(workers, int) else checkpoint.manifest.workers) if batch else 32
        resources = resources.model_copy(update={"batch_size": each * resources.sizes[0]})
    bundle = _recipe_for(checkpoint, request.recipe, origin_of(origins, "recipe"), needs_data)
    own = checkpoint.start.recipe
    overridden = {key.split(".")[1] for key in origins if key.startswith("params.")}
    inherited = set() if own and own.name == bundle.code.name else set(request.params) - overridden
    return {
        "inherited": sorted(inherited),
        "slices": request.slices,
        "show_examples": request.show_examples,
        "checkpoint": Link(uri=checkpoint.uri, id=checkpoint.saved.id),
        "bundle": bundle,
        "resources": resources,
        "cluster": request.cluster,
        "params": request.params,
        "origins": origins,
        "user": user_name(),
    }


def is_own_code(checkpoint: StoredCheckpoint, bundle: Bundle) -> bool:
    """Whether this is the code that trained the checkpoint, with the files that it read as they were."""
    recorded, opened = checkpoint.start.recipe, checkpoint.manifest.opened
    same_files = bundle.opened == {path: file.checksum for path, file in opened.items()}
    return recorded is not None and same_files and means_the_same(checkpoint.run.folder, recorded, bundle)


def _recipe_for(checkpoint: StoredCheckpoint, spec: str | None, origin: Origin, needs_data: bool) -> Bundle:
    run, recorded = checkpoint.run, checkpoint.start.recipe
    if spec not in (None, "stored"):
        bundle = _find(str(spec), origin)
        if recorded and (recorded.file, recorded.name) == (bundle.code.file, bundle.code.name):
            bundle = find_again(recorded.but(root=bundle.code.root)) or bundle  # With what it includes.
    elif recorded is None:
        raise InputError(f"{run} has no recipe of its own. Name one that builds its model: recipe=file.py:ClassName.")
    elif spec == "stored" and recorded.files:
        return stored_copy(run.folder, recorded, checkpoint.manifest.opened, needs_data=needs_data)
    elif found := find_again(recorded):
        bundle = found
    else:
        copy = "Add recipe=stored to run the copy kept with the run, or" if recorded.files else "Install it, or"
        raise InputError(
            f"The recipe of {run}, {recorded}, cannot be read here. {copy} name it: recipe=file.py:{recorded.name}."
        )
    bundle = as_they_are_now(bundle, checkpoint.manifest.opened)
    if recorded and recorded.name == bundle.code.name and not is_own_code(checkpoint, bundle):
        edited = [path for path, file in checkpoint.manifest.opened.items() if bundle.opened.get(path) != file.checksum]
        what = (
            bundle.code
            if not means_the_same(run.folder, recorded, bundle)
            else f"{listing(edited)}, which the recipe reads,"
        )
        advice = " Add recipe=stored to run the code as it was." if recorded.files else ""
        log.warning("%s has changed since %s was trained.%s", what, run, advice)
    return bundle


def _find(spec: str, origin: Origin) -> Bundle:
    with _blaming(origin):
        return find_code(spec, Path(origin.folder))


@contextlib.contextmanager
def _blaming(origin: Origin) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{origin.label}: {error}") from None
