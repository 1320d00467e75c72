"""Jobs as calls in this process, with no Prefect or Ray. `--inline` runs these too."""

import contextlib
import logging
import os
import shlex
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from keepbest.config.loading import Source
from keepbest.config.mappings import plain_overrides, where_hydra_started
from keepbest.config.values import TableFormat
from keepbest.errors import InputError, StoppedError
from keepbest.planning import nights, outcomes
from keepbest.planning.jobs import (
    Overrides,
    find_checkpoint,
    find_checkpoints,
    handing_over,
    plan_prediction,
    plan_training,
    unique_run_name,
)
from keepbest.planning.spec import Job, TrainJob
from keepbest.planning.suites import plan_suite
from keepbest.store.evaluations import StoredEvaluation
from keepbest.store.location import survives_forks
from keepbest.store.runs import run_folder
from keepbest.system import logs
from keepbest.system.home import note_run
from keepbest.system.stopping import Stops

log = logging.getLogger(__name__)

_NO_LINKS = {"links": {"mlflow": None, "prefect": None}}
_one_at_a_time = threading.Lock()  # A job has the process's modules, generators and process group to itself.


def train(config: Source, overrides: Overrides = None) -> dict[str, Any]:
    """Train here, and return the run as `keepbest train --json` gives it.

    `config` is a YAML file or a mapping, such as Hydra's `DictConfig`.
    An error of your own code is the `__cause__` of the `KeepbestError`. Ctrl-C saves the step before it interrupts.
    """
    with _as_a_call(), where_hydra_started():
        return train_here(config, plain_overrides(overrides))


def evaluate(
    ref: str | os.PathLike[str], overrides: Overrides = None, storage: str | os.PathLike[str] | None = None
) -> dict[str, Any]:
    """Score a checkpoint here, and return the result as `keepbest evaluate --json` gives it."""
    with _as_a_call(), where_hydra_started():
        return evaluate_here(os.fspath(ref), os.fspath(storage) if storage else None, plain_overrides(overrides))


def train_here(config: Source, overrides: Overrides) -> dict[str, Any]:
    return _train(plan_training(config, overrides).named(unique_run_name()))


def retrain_here(config: str, overrides: Overrides, alias: str) -> dict[str, Any]:
    with nights.tonight(), handing_over(job := nights.plan_night(config, overrides, alias).named(unique_run_name())):
        same = nights.unchanged_run(job, run_here)
        run = same.to_json() | _NO_LINKS if same else _train(job)
        result = {"train": run, "evaluate": None, "promote": None, "skipped": same is not None}
        if step := nights.plan_judging(job, run, alias, skipped=same is not None, same_workers=False):
            result["evaluate"] = evaluate_here(step.ref, step.storage, step.evaluating, config)
            result["promote"] = promote_here(step.ref, step.storage, step.promoting, config, alias)
        return result


def backfill_here(config: str, first: str, last: str, overrides: Overrides) -> dict[str, Any]:
    return {"runs": [train_here(config, day) for day in nights.missing_days(config, first, last, overrides)]}


def monitor_here(ref: str, storage: str | None, overrides: Overrides, config: str | None) -> dict[str, Any]:
    from keepbest.planning.monitor import plan_watch, watch

    return watch(plan_watch(ref, storage, config, overrides), run_here, _reported) | _NO_LINKS


def _train(job: TrainJob) -> dict[str, Any]:
    log.info("Training %s/%s in %s", job.config.experiment, job.config.run, job.config.storage)
    try:
        return outcomes.trained(job, run_here).to_json() | _NO_LINKS
    finally:
        note_run(job.folder.uri)


def evaluate_here(
    ref: str, storage: str | None, overrides: Overrides, config: str | None = None, force: bool = False
) -> dict[str, Any]:
    suite = plan_suite(ref, find_checkpoints(ref, storage, config), config, overrides, force)
    return suite.answer([_reported(one) | _NO_LINKS | {"reused": reused} for one, reused in suite.scored(run_here)])


def predict_here(
    ref: str,
    out: str,
    storage: str | None,
    overrides: Overrides,
    config: str | None,
    source: str | None,
    format: TableFormat = "parquet",
) -> dict[str, Any]:
    checkpoint = find_checkpoint(ref, storage, config)
    return outcomes.predicted(checkpoint, plan_prediction(checkpoint, out, source, config, overrides, format), run_here)


def compare_here(a: str, b: str, storage: str | None, overrides: Overrides, config: str | None) -> dict[str, Any]:
    from keepbest.planning.compare import plan_comparison, score_side_by_side
    from keepbest.results.comparison import as_asked

    pair = [find_checkpoint(ref, storage, config) for ref in (a, b)]
    [(ours, theirs)] = score_side_by_side(pair, plan_comparison(pair, config, overrides), run_here)
    for evaluation in (*theirs.values(), *ours.values()):
        _reported(evaluation)
    return as_asked(ours, theirs).to_json()


def sweep_here(config: Source, overrides: Overrides) -> dict[str, Any]:
    from keepbest.planning.sweeps.standings import summary
    from keepbest.planning.sweeps.trials import plan_sweep, read_study

    job = plan_sweep(config, overrides)
    try:
        run_here(job)
    finally:
        for run in (study := read_study(job)).runs.values():
            note_run(run.folder.uri)
    return summary(study) | _NO_LINKS


def list_trials(config: Source, overrides: Overrides) -> dict[str, Any]:
    """With the recipe's own checks, unless it may be installed only on a cluster."""
    from keepbest.jobs.sweep import checked_study
    from keepbest.planning.sweeps.trials import listed_trials, plan_sweep
    from keepbest.recipe.importing import UsersCode

    if not (job := plan_sweep(config, overrides)).is_submitted:
        with contextlib.closing(UsersCode(job.bundle)) as code, code.entered():
            checked_study(job, code)
    return listed_trials(job)


def average_here(
    refs: Sequence[str], out: str, storage: str | None, overrides: Overrides, greedy: bool
) -> dict[str, Any]:
    from keepbest.planning.average import averaged, plan_average

    ingredients, job = plan_average(refs, out, storage, overrides, greedy)
    try:
        return averaged(ingredients, job, run_here) | _NO_LINKS
    finally:
        note_run(job.out)


def check_here(config: Source, overrides: Overrides) -> dict[str, Any]:
    job = plan_training(config, overrides).named("rehearsal")
    with tempfile.TemporaryDirectory(prefix="keepbest-check-") as store:
        return run_here(job.but(rehearse_in=store))


def promote_here(
    ref: str,
    storage: str | None,
    overrides: Overrides,
    config: str | None,
    name: str,
    force: bool = False,
    rollback: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """`serve` has only the command that tells MLflow of the decision, since MLflow's address is not known here."""
    from keepbest.planning import promote
    from keepbest.store.aliases import Alias
    from keepbest.system.provenance import user_name

    if rollback:
        alias = promote.alias_to_roll_back(ref, storage, config, name, force)
        decision = alias.roll_back(dry_run=dry_run, user=user_name())
    else:
        alias = Alias.beside(checkpoint := find_checkpoint(ref, storage, config), name)
        if force:
            decision = promote.force(checkpoint, alias, dry_run=dry_run)
        else:
            decision = promote.challenge(checkpoint, alias, config, overrides, run_here, _reported, dry_run=dry_run)
    result = promote.decision_json(alias, decision, dry_run=dry_run)
    note_run(run_folder(alias.storage, alias.experiment, result["checkpoint"]["run"]).uri)
    sync = shlex.join(["keepbest", "sync", alias.experiment, "--storage", alias.storage.uri])
    return result | {"links": {"mlflow": None}, "serve": [sync] if result["servable"] and not dry_run else []}


def _reported(evaluation: StoredEvaluation) -> dict[str, Any]:
    note_run(evaluation.run.folder.uri)
    return outcomes.reported(evaluation)


def run_here(job: Job) -> dict[str, Any]:
    """Any job. The caller's process is left as it was."""
    if not _one_at_a_time.acquire(blocking=False):
        raise InputError(
            "Another keepbest job is running in this process. Use a process for each. If the recipe's own file makes "
            'this call, put it under `if __name__ == "__main__":`.'
        )
    try:
        return _run_here(job)
    finally:
        _one_at_a_time.release()


def _run_here(job: Job) -> dict[str, Any]:
    environment = set(os.environ)
    from keepbest.executors.inline.executor import InlineExecutor
    from keepbest.executors.isolation import left_as_it_was
    from keepbest.jobs.dispatch import needs_ray_data, perform

    for name in set(os.environ) - environment:  # Importing torch sets some.
        del os.environ[name]
    if job.cluster:
        log.info("Running on this machine, not on the cluster that the config names.")
    stops = Stops()
    with left_as_it_was(), InlineExecutor(stops, may_fork=survives_forks(job.model_dump_json())) as executor:
        if needs_ray_data(job, executor):
            from keepbest.executors.launch.running import run_job

            log.info("The recipe reads through Ray Data, so its workers are those of an embedded Ray.")
            os.environ["RAY_ADDRESS"] = "local"
            return run_job(job.but(cluster=None))
        try:
            with stops.listening():
                return perform(job, executor)
        except StoppedError as error:
            error.by_keyboard = stops.by_keyboard
            raise


@contextlib.contextmanager
def _as_a_call() -> Iterator[None]:
    """Messages go to standard error, unless the caller has set up logging. Memory is given back at the end."""
    handler, level = logging.StreamHandler(sys.stderr), logs.log.level
    if logs.log.hasHandlers():
        # It shows nothing, but redacts each message on its way to the caller's handlers, such as Hydra's log file.
        handler.addFilter(lambda record: not logs.redacted(record))
    else:
        handler.addFilter(logs.Occasionally())
        handler.addFilter(logs.redacted)
        logs.log.setLevel(level or logging.INFO)
    logs.log.addHandler(handler)
    try:
        yield
    except StoppedError as error:
        if error.by_keyboard:  # Or a loop over several calls would go on to the next.
            raise KeyboardInterrupt(str(error)) from None
        raise
    finally:
        logs.log.removeHandler(handler)
        logs.log.setLevel(level)
        if isolation := sys.modules.get("keepbest.executors.isolation"):
            isolation.free_memory()
