"""Whether a config describes the same run as the one that already has its name."""

import difflib
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

from keepbest.config.schema import Checkpointing, Config
from keepbest.data.feed import IndexedFeed, refuse_changed_data
from keepbest.errors import DamagedCheckpointError, InputError, KeepbestError
from keepbest.recipes.first_state import FirstState
from keepbest.recipes.inspection import build, overrides
from keepbest.recipes.randomness import seed_all
from keepbest.recipes.recipe import Recipe, Run, WorkerContext
from keepbest.recipes.source import Bundle, as_they_are_now, stored_copy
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
    lines = list(_differences(then, {key: now[key] for key in then}, ""))
    if run.start.code.digest != bundle.code.digest:
        lines += _code_differences(run, bundle)
    _refuse(run, lines + [f"{path}, which the recipe reads, has changed" for path in _edited_files(run, bundle)])


def _edited_files(run: StoredRun, bundle: Bundle) -> list[str]:
    """One that is gone may be a cache. One with "experiment:" in it is the config, which is compared key by key."""
    try:
        opened = run.latest.manifest.opened if run.latest else {}
    except DamagedCheckpointError:  # The workers will say so.
        return []
    now = as_they_are_now(bundle, [path for path, file in opened.items() if not file.is_data])
    edited = [path for path, checksum in now.opened.items() if checksum != opened[path].checksum]
    return [path for path in edited if not re.search(rb"(?m)^\W*experiment\W*:", now.files[path])]


def refuse_other_settings(run: StoredRun, params: Mapping[str, Any] | None, settings: Checkpointing) -> None:
    """The same, for a loop of the user's own, of which less is known."""
    if run.start.code is not None:
        raise InputError(f"{run} belongs to the train flow. Resume it with keepbest train, or choose another run name.")
    then = {"params": run.state.params, "metric": run.state.metric, "mode": run.state.mode}
    _refuse(run, list(_differences(then, {"params": params, "metric": settings.metric, "mode": settings.mode}, "")))


def _refuse(run: StoredRun, lines: list[str]) -> None:
    if lines:
        raise InputError(
            f"{run} exists, and was trained with other settings:\n"
            + "\n".join(f"  {line}" for line in lines)
            + "\nPut them back to continue it, or choose another run name; "
            + f"init_from={run}@latest starts from its weights."
        )


def has_nothing_to_do(run: StoredRun, config: Config) -> bool:
    """Whether a finished run is asked for no more than it has done."""
    before, now = run.start.config, config.model_dump(mode="json")
    if run.state.status != "finished" or before.get("early_stopping") != now["early_stopping"]:
        return False
    if config.steps:
        return config.steps <= max(run.state.step, before.get("steps") or 0)
    return (config.epochs or 0) <= (before.get("epochs") or 0)


def check_finished_data(run: StoredRun, recipe_type: type[Recipe], config: Config) -> None:
    """Compare the training data here, since no worker will start. The model is built only if `dataset` needs it."""
    before = run.state.training_data
    if before is None or overrides(recipe_type, "ray_dataset"):
        return
    context = WorkerContext()
    recipe = build(recipe_type, config.params, Run(context, run.start.snapshot, total_steps=run.state.step))
    recipe.run._first_state = FirstState.of_run(run.checkpoints, 0)
    try:
        try:
            now = IndexedFeed(recipe, context, 1, 0).sample(before)
        except AttributeError:
            seed_all(run.start.seed or 0)
            recipe.setup(recipe.run)
            now = IndexedFeed(recipe, context, 1, 0).sample(before)
    except Exception as error:  # The data may be only where the workers are.
        log.warning("Could not check from here that the training data is unchanged: %s", error)
        return
    refuse_changed_data(str(run), before, now)


def _differences(then: Any, now: Any, key: str) -> Iterator[str]:
    if isinstance(then, Mapping) and isinstance(now, Mapping):
        for name in dict.fromkeys([*then, *now]):
            yield from _differences(then.get(name), now.get(name), f"{key}.{name}".lstrip("."))
    elif then != now:
        yield f"{key}: {then!r:.200} then, {now!r:.200} now"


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
