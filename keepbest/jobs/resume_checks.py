"""Whether a config describes the same run as the one that already has its name."""

import difflib
import logging
import re
from typing import Any

from keepbest.config.schema import Config
from keepbest.data.feed import open_feed, refuse_changed_data
from keepbest.data.fetching import open_dataset, opens_validation_first
from keepbest.errors import DamagedCheckpointError, InputError, KeepbestError
from keepbest.recipes.context import WorkerContext
from keepbest.recipes.first_state import FirstState
from keepbest.recipes.inspection import build, items_so_far, uses_ray_data
from keepbest.recipes.randomness import seed_all
from keepbest.recipes.recipe import Recipe, Run
from keepbest.recipes.source import Bundle, as_they_are_now, stored_copy
from keepbest.store.differences import differences, refuse_differences
from keepbest.store.records import DataSample
from keepbest.store.runs import StoredRun

log = logging.getLogger(__name__)

_DIFF_LINES = 24


def refuse_changes(run: StoredRun, config: Config, bundle: Bundle) -> None:
    """A run that has saved anything stays the run that it was. `config` has its parameters settled."""
    before, now = run.start.config, config.model_dump(mode="json")
    if run.start.code is None:
        raise InputError(f"{run} was not trained from a config. Choose another run name.")
    then: dict[str, Any] = {"seed": run.start.seed, "params": run.state.params}
    then |= {key: before.get(key) for key in ("batch_size", "init_from")}
    then["checkpoint"] = {"metric": run.state.metric, "mode": run.state.mode}
    now["checkpoint"] = {key: now["checkpoint"][key] for key in ("metric", "mode")}
    now["seed"] = run.start.seed if config.seed is None else config.seed
    lines = list(differences(then, {key: now[key] for key in then}, ""))
    if run.start.code.digest != bundle.code.digest:
        lines += _code_differences(run, bundle)
    refuse_differences(
        run, lines + [f"{path}, which the recipe reads, has changed" for path in _edited_files(run, bundle)]
    )


def _edited_files(run: StoredRun, bundle: Bundle) -> list[str]:
    """One that is gone may be a cache. One with "experiment:" in it is the config, which is compared key by key."""
    try:
        opened = run.latest.manifest.opened if run.latest else {}
    except DamagedCheckpointError:  # The workers will say so.
        return []
    now = as_they_are_now(bundle, [path for path, file in opened.items() if not file.is_data])
    edited = [path for path, checksum in now.opened.items() if checksum != opened[path].checksum]
    return [path for path in edited if not re.search(rb"(?m)^\W*experiment\W*:", now.files[path])]


def has_nothing_to_do(run: StoredRun, config: Config) -> bool:
    """Whether a finished run is asked for no more than it has done."""
    before, now = run.start.config, config.model_dump(mode="json")
    if run.state.status != "finished" or before.get("early_stopping") != now["early_stopping"]:
        return False
    if config.steps:
        return config.steps <= max(run.state.step, before.get("steps") or 0)
    return (config.epochs or 0) <= (before.get("epochs") or 0)


def check_training_data(run: StoredRun, recipe: type[Recipe], config: Config, *, whatever_it_takes: bool) -> None:
    """Compare the data here, with no worker. Unless `whatever_it_takes`, a `dataset` that needs the model is left
    for the workers to compare."""
    before = run.state.training_data
    if before is None or uses_ray_data(recipe):
        return
    try:
        try:
            if _sample(run, recipe, config, before, set_up=False) == before:
                return
        except AttributeError:
            if not whatever_it_takes:
                return
        now = _sample(run, recipe, config, before, set_up=True)  # It may be that `setup` makes the difference.
    except Exception as error:  # The data may be only where the workers are.
        log.warning("Could not check from here that the training data is unchanged: %s", error)
        return
    refuse_changed_data(str(run), before, now)


def _sample(run: StoredRun, recipe_type: type[Recipe], config: Config, like: DataSample, *, set_up: bool) -> DataSample:
    context = WorkerContext()
    view = Run(context, run.start.snapshot, total_steps=run.state.total_steps or run.state.step)
    view._first_state = FirstState.of_run(run.checkpoints, 0)
    recipe = build(recipe_type, config.params, view)
    if set_up:
        seed_all(run.start.seed or 0)
        for method in (recipe.setup, recipe.setup_training):
            method(view)
            view._first_state.ready(items_so_far(recipe))
        if config.validates and opens_validation_first(items_so_far(recipe)):
            open_dataset(recipe, "val")
    view.world_size = run.latest.manifest.workers if run.latest else 1
    return open_feed(recipe, context, 1, 0).sample(like)


def _code_differences(run: StoredRun, bundle: Bundle) -> list[str]:
    code = run.start.code
    assert code is not None
    same_name = (code.module, code.name) == (bundle.code.module, bundle.code.name)
    lines = [
        f"recipe: the code of {bundle.code} has changed" if same_name else f"recipe: {code} then, {bundle.code} now"
    ]
    try:
        old, new = stored_copy(run.folder, code).files, bundle.files
    except KeepbestError:
        return lines
    diff: list[str] = []
    for path in sorted({*old, *new}):
        texts = (files.get(path, b"").decode(errors="replace").splitlines() for files in (old, new))
        diff += difflib.unified_diff(next(texts), next(texts), f"{path} (then)", f"{path} (now)", n=0, lineterm="")
    return lines + [f"  {line}" for line in diff[:_DIFF_LINES]] + (["  ..."] if len(diff) > _DIFF_LINES else [])
