"""Whether a config describes the same run as the one that already has its name."""

import difflib
import logging
from pathlib import Path
from typing import Any

from keepbest.config.schema import Config
from keepbest.data.feeds import open_feed
from keepbest.data.fetching import open_dataset, opens_validation_first
from keepbest.errors import DamagedCheckpointError, InputError, listing
from keepbest.planning.spec import TrainJob
from keepbest.recipe.base import Recipe, Run
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.inspection import build, find_items, uses_ray_data
from keepbest.recipe.relocation import relocated
from keepbest.recipe.source import as_they_are_now, essence, means_the_same
from keepbest.state.authors import OwnCode
from keepbest.state.initial import FirstState
from keepbest.state.rng import seed_all
from keepbest.store.data_files import changed_files
from keepbest.store.differences import accepting, differences, in_lines, refuse_differences
from keepbest.store.records import DataSample, Difference, as_json, opened_path, stored_path
from keepbest.store.runs import StoredCheckpoint, StoredRun
from keepbest.system.secrets import alike, hide
from keepbest.training.resume import data_change, edited_data_files

log = logging.getLogger(__name__)

_DIFF_LINES = 24


def changes_since(checkpoint: StoredCheckpoint, job: TrainJob) -> dict[str, Difference]:
    """The keys are those of `accept`. The job's parameters must be settled. The workers compare the data."""
    start, config, bundle = checkpoint.start, job.config, job.bundle
    if start.code is None:
        raise InputError(f"{checkpoint.run} was not trained from a config. Choose another run name.")
    then = {
        "seed": start.seed,
        "params": relocated(hide(checkpoint.params, "params"), start, job.project),
        "batch_size": start.config.get("batch_size"),
    }
    now = config.model_dump(mode="json", include=set(then)) | ({"seed": start.seed} if config.seed is None else {})
    found = differences(then, now)
    if not means_the_same(checkpoint.run.folder, start.code, bundle) or _edited_files(checkpoint, job):
        found["code"] = Difference(then=start.code.digest[:16], now=bundle.code.digest[:16])
    if config.date not in (None, start.as_of) and (config.accepts("data") or not job.is_now):
        found["data"] = Difference(then={"as_of": as_json(start.as_of)}, now={"as_of": as_json(config.date)})
    return found


def is_repeat(last: StoredCheckpoint, job: TrainJob, snapshot: Any) -> bool:
    """Whether the job differs from the checkpoint's run in nothing but its date and name."""
    start, apart = last.start, dict.fromkeys(("as_of", "run", "skip_unchanged", "params", "recipe", "storage"))
    if start.code is None or changes_since(last, job.but(is_now=True)).keys() - {"data"}:
        return False
    then = relocated([start.config | apart, start.snapshot], start, job.project)
    return alike(then, [hide(job.config.as_given()) | apart, snapshot])


def refuse_changed_files(run: StoredRun, snapshot: Any, config: Config) -> None:
    if changed := changed_files(snapshot):
        raise InputError(
            f"{run} was trained on data files that have since changed or gone: {listing(changed, 5)}. So continuing "
            f"would not be the same run. Choose another run name, or add {accepting([*config.accept, 'data'])} to go "
            "on with today's files, which is then recorded."
        )


def accepted_changes(last: StoredCheckpoint, job: TrainJob) -> dict[str, Difference]:
    """Since a run's last checkpoint. Any other change is refused, since the run would no longer be what it says."""
    run, config, found = last.run, job.config, changes_since(last, job)
    then = {key: last.start.config.get(key) for key in ("init_from", "fork_from")}
    then["checkpoint"] = {"metric": run.state.metric, "mode": run.state.mode}
    now = config.model_dump(mode="json", include={"init_from": True, "checkpoint": {"metric", "mode"}})
    now["fork_from"] = config.fork_from or then["fork_from"]
    fixed = differences(then, now)
    refused = {key: found[key] for key in found if not config.accepts(key)}
    lines = in_lines({key: value for key, value in (refused | fixed).items() if key != "code"})
    lines += _code_differences(last, job) if "code" in refused else []
    advice = f"\nAdd {accepting([*config.accept, *refused])} to go on with the change, which is then recorded."
    fork = f"\nUnder another name, fork_from={run}@latest goes on with all its state." if config.recipe else ""
    refuse_differences(run, lines, fork if fixed else advice)
    return found


def _edited_files(checkpoint: StoredCheckpoint, job: TrainJob) -> list[str]:
    """A file that is gone may be a cache. The job's own config file is left out, since it is compared key by key."""
    try:
        opened = checkpoint.manifest.opened
    except DamagedCheckpointError:  # The workers will say so.
        return []
    now = as_they_are_now(job.bundle, [path for path, file in opened.items() if not file.is_data])
    edited = [path for path, checksum in now.opened.items() if checksum != opened[path].checksum]
    edited = [path for path in edited if not _is_the_config(job, path)]
    return [path for path in edited if not _was_only_tidied(checkpoint, path, now.files[path])]


def _is_the_config(job: TrainJob, path: str) -> bool:
    file = Path(str(job.bundle.code.root), path)
    return job.config_file is not None and file.resolve() == Path(job.config_file).resolve()


def _was_only_tidied(checkpoint: StoredCheckpoint, path: str, data: bytes) -> bool:
    copy = checkpoint.run.folder / opened_path(path, checkpoint.manifest.opened[path].checksum)
    return path.endswith(".py") and essence(path, copy.read_if_present() or b"") == essence(path, data)


def has_nothing_to_do(run: StoredRun, config: Config) -> bool:
    """Whether a finished run is asked for no more than it has done."""
    before, now = run.start.config, config.model_dump(mode="json")
    if run.state.status != "finished" or run.state.unscored or before.get("early_stopping") != now["early_stopping"]:
        return False
    if config.steps:
        return config.steps <= max(run.state.step, before.get("steps") or 0)
    return (config.epochs or 0) <= (before.get("epochs") or 0)


def check_training_data(run: StoredRun, recipe: type[Recipe], job: TrainJob, *, whatever_it_takes: bool) -> None:
    """Compare the data here, with no worker. Unless `whatever_it_takes`, a `dataset` that needs the model is left
    for the workers to compare."""
    config, before = job.config, run.last_saved.training_data if run.last_saved else None
    if before is None or before.length is None or uses_ray_data(recipe) or config.accepts("data"):
        return  # A stream's place is the workers' to find.
    if whatever_it_takes and run.last_saved:
        root = job.bundle.code.root
        data_change(str(run), before, before, config, edited_data_files(run.last_saved, Path(root) if root else None))
    try:
        try:
            if _sample(run, recipe, job, before, set_up=False) == before:
                return
        except AttributeError:
            if not whatever_it_takes:
                return
        now = _sample(run, recipe, job, before, set_up=True)  # It may be that `setup` makes the difference.
    except Exception as error:  # The data may be only where the workers are.
        log.warning("Could not check from here that the training data is unchanged: %s", error)
        return
    data_change(str(run), before, now, config)


def _sample(run: StoredRun, recipe_type: type[Recipe], job: TrainJob, like: DataSample, *, set_up: bool) -> DataSample:
    context, config, snapshot = WorkerContext(), job.config, relocated(run.start.snapshot, run.start, job.project)
    view = Run(context, snapshot, total_steps=run.state.total_steps or run.state.step, as_of=run.start.as_of)
    view._first_state = FirstState.of_run(run.checkpoints, 0)
    recipe = build(recipe_type, config.params, view)
    if set_up:
        seed_all(run.start.seed or 0)
        for method in (recipe.setup, recipe.setup_training):
            method(view)
            view._first_state.ready(find_items(recipe), OwnCode(recipe_type))
        for split in config.validated if opens_validation_first(find_items(recipe)) else ():
            open_dataset(recipe, split)
    view.world_size = run.latest.manifest.workers if run.latest else 1
    return open_feed(recipe, context, 1, 0).sample(like, {})


def _code_differences(checkpoint: StoredCheckpoint, job: TrainJob) -> list[str]:
    folder, code, bundle = checkpoint.run.folder, checkpoint.start.code, job.bundle
    assert code is not None
    lines = [f"{path}, which the recipe reads, has changed" for path in _edited_files(checkpoint, job)]
    if means_the_same(folder, code, bundle):
        return lines
    same_name = (code.module, code.name) == (bundle.code.module, bundle.code.name)
    lines.append(
        f"recipe: the code of {bundle.code} has changed" if same_name else f"recipe: {code} then, {bundle.code} now"
    )
    old = {path: (folder / stored_path(code, path)).read_if_present() for path in code.files}
    new, withheld, diff = bundle.files, bundle.withheld, list[str]()
    for path in sorted({*old, *new}):
        if path in withheld or old.get(path, b"") is None:  # This message is logged, and stored.
            diff += [f"{path} differs, and is private"] * (code.files.get(path) != bundle.code.files.get(path))
            continue
        texts = ((files.get(path) or b"").decode(errors="replace").splitlines() for files in (old, new))
        diff += difflib.unified_diff(next(texts), next(texts), f"{path} (then)", f"{path} (now)", n=0, lineterm="")
    return lines + [f"  {line}" for line in diff[:_DIFF_LINES]] + (["  ..."] if len(diff) > _DIFF_LINES else [])
