"""From what a user asked for to a job. Whatever can be checked without torch or Ray is checked here."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from keepbest.config.loading import load_config, with_overrides
from keepbest.config.origins import Origin, origin_of, validate
from keepbest.config.schema import Cluster, Scoring, Text
from keepbest.errors import InputError
from keepbest.jobs.spec import EvaluateJob, TrainJob
from keepbest.provenance import git_state, user_name
from keepbest.recipes.source import Bundle, find_again, find_code, stored_copy
from keepbest.store import resolution
from keepbest.store.location import Location
from keepbest.store.ownership import check_writable
from keepbest.store.records import Link
from keepbest.store.runs import StoredCheckpoint

log = logging.getLogger(__name__)

Overrides = Mapping[str, Any] | None


def plan_training(config: str | os.PathLike[str], overrides: Overrides, default_name: str) -> TrainJob:
    loaded = load_config(config, overrides)
    settings = loaded.config.model_copy(update={"run": loaded.config.run or default_name})
    origin = origin_of(loaded.origins, "recipe")
    bundle = _find(settings.recipe, origin)
    check_writable(Location(str(settings.storage)))
    git = git_state(bundle.code.root or origin.folder)
    return TrainJob(
        config=settings,
        bundle=bundle,
        origins=dict(loaded.origins),
        git=git,
        user=user_name(),
        cluster=settings.cluster,
    )


def find_checkpoint(ref: str, storage: str | None, config: str | None = None) -> StoredCheckpoint:
    choice = resolution.resolve(ref, storage or (load_config(config).config.storage if config else None))
    for note in choice.notes:
        log.warning("%s", note)
    return choice.checkpoint


class _Request(Scoring):
    """What may be overridden when a checkpoint is used."""

    recipe: Text | None = None
    params: dict[str, Any] = {}
    cluster: Cluster | None = None


def plan_evaluation(checkpoint: StoredCheckpoint, config: str | None, overrides: Overrides) -> EvaluateJob:
    start = checkpoint.run.start
    origins = {"": Origin(label=f"the config of {checkpoint.run}", folder=str(Path.cwd()))}
    source = start.config
    if config is not None:
        loaded = load_config(config)
        source, origins = loaded.config.model_dump(exclude_unset=True), {"": loaded.origins[""]}
    values = {
        **(source.get("evaluate") or {}),
        "cluster": source.get("cluster"),
        "params": checkpoint.run.state.params or {},
    }
    values, origins = with_overrides(values, origins, overrides or {})
    request = validate(_Request, values, origins)
    resources = Scoring(**{name: getattr(request, name) for name in Scoring.model_fields})
    if resources.batch_size is None:  # What one training worker took is known to fit.
        each = start.config.get("batch_size", 32) // start.config.get("workers", 1)
        resources = resources.model_copy(update={"batch_size": each * resources.workers})
    return EvaluateJob(
        checkpoint=Link(uri=checkpoint.uri, id=checkpoint.saved.id),
        bundle=_recipe_for(checkpoint, request.recipe, origin_of(origins, "recipe")),
        resources=resources,
        cluster=request.cluster,
        params=request.params,
        origins=origins,
        user=user_name(),
    )


def _recipe_for(checkpoint: StoredCheckpoint, spec: str | None, origin: Origin) -> Bundle:
    run, recorded = checkpoint.run, checkpoint.run.start.code
    if spec not in (None, "stored"):
        bundle = _find(str(spec), origin)
    elif recorded is None:
        raise InputError(f"{run} has no recipe of its own. Name one that builds its model: recipe=file.py:ClassName.")
    elif spec == "stored" and recorded.files:
        return stored_copy(run.folder, recorded)
    elif found := find_again(recorded):
        bundle = found
    else:
        copy = (
            "Add recipe=stored to run the copy kept with the run, or" if recorded.files else "Install its package, or"
        )
        raise InputError(
            f"The recipe of {run}, {recorded}, cannot be read here. {copy} name it: recipe=file.py:{recorded.name}."
        )
    if recorded and recorded.name == bundle.code.name and recorded.digest != bundle.code.digest:
        advice = " Add recipe=stored to run the code as it was." if recorded.files else ""
        log.warning("%s has changed since %s was trained.%s", bundle.code, run, advice)
    return bundle


def _find(spec: str, origin: Origin) -> Bundle:
    try:
        return find_code(spec, Path(origin.folder))
    except InputError as error:
        raise InputError(f"{origin.label}: {error}") from None
