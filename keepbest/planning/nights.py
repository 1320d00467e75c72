"""What a night does, and which nights a backfill makes up for."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from typing import Any

from keepbest.config import dates
from keepbest.config.loading import load_config
from keepbest.config.origins import origin_of
from keepbest.config.schema import Resources
from keepbest.errors import InputError
from keepbest.planning.jobs import Overrides, plan_training
from keepbest.planning.outcomes import Runner
from keepbest.planning.spec import TrainJob
from keepbest.recipe.packages import imports_a_callback
from keepbest.store.aliases import Alias
from keepbest.store.finding import survey
from keepbest.store.location import Location
from keepbest.store.runs import StoredRun, read_run

_MOST_DAYS = 3660


@contextlib.contextmanager
def tonight() -> Iterator[None]:
    """A night is dated whoever starts it, and all its jobs have the same date."""
    with dates.standing_at(dates.now(), is_scheduled=True):
        yield


def plan_night(config: str, overrides: Overrides, alias: str) -> TrainJob:
    """Whatever would keep the run from being judged is refused before it is trained."""
    job = plan_training(config, overrides)
    settings, rule = job.config, Alias(job.storage, job.config.experiment, alias).state().rule
    is_named = settings.evaluate and settings.evaluate.recipe
    if settings.function and not (is_named or imports_a_callback(job.bundle)):
        raise InputError(
            "retrain scores what it trains, and a function without a callback has no eval_step. "
            "Name one in evaluate.recipe."
        )
    if not (settings.checkpoint.metric or (settings.promote.metric if settings.promote else rule)):
        raise InputError("retrain needs a metric to judge by. Give checkpoint.metric and checkpoint.mode.")
    if settings.function and settings.skip_unchanged:
        place = origin_of(job.origins, "skip_unchanged").label
        raise InputError(f"{place}: skip_unchanged compares a recipe's snapshot(), and a function has none. Remove it.")
    return job


def unchanged_run(job: TrainJob, run: Runner) -> StoredRun | None:
    """With `skip_unchanged`, the run that this job would only repeat."""
    uri = run(job.but(only_asks_if_unchanged=True))["same_as"] if job.config.skip_unchanged else None
    return read_run(Location(uri)) if uri else None


@dataclass(frozen=True)
class Judging:
    """The arguments with which a night evaluates and promotes its run."""

    ref: str
    storage: str
    evaluating: dict[str, Any]
    promoting: dict[str, Any]


def plan_judging(
    job: TrainJob, run: Mapping[str, Any], alias: str, *, skipped: bool, same_workers: bool
) -> Judging | None:
    """`run` is its JSON. None after a skip, unless the night that trained the run never got to its decision."""
    settings, checkpoint = job.config, run["best"] or run["latest"]
    if checkpoint is None:
        raise InputError(f"{run['experiment']}/{run['run']} has no checkpoint to judge.")
    history = Alias(job.storage, settings.experiment, alias).history() if skipped else []
    if any(decision.candidate.run == run["run"] for decision in history):
        return None
    # Training's workers are already started, so they score too, in whatever the blocks leave open.
    workers = settings.model_dump(mode="json", include=set(Resources.model_fields)) if same_workers else {}
    evaluating, promoting = (
        block.model_fields_set if block else set() for block in (settings.evaluate, settings.promote)
    )
    return Judging(
        checkpoint["uri"],
        job.storage.uri,
        {key: value for key, value in workers.items() if key not in evaluating} | {"as_of": run["as_of"]},
        {key: value for key, value in workers.items() if key not in evaluating | promoting},
    )


def missing_days(config: str, first: str, last: str, overrides: Overrides) -> list[dict[str, Any]]:
    """The overrides of a run for each day from `first` to `last` that has no finished one."""
    given = dict(overrides or {})
    if "as_of" in given:
        raise InputError("A backfill dates its runs itself. Leave as_of out, and give the days with --from and --to.")
    start, end = _day(first, "--from"), _day(last, "--to")
    if not 0 < (count := (end - start).days + 1) <= _MOST_DAYS:
        raise InputError(
            f"From {start.date()} to {end.date()} is {max(count, 0):,} days, and a backfill takes 1 to {_MOST_DAYS:,}."
        )

    def named(day: datetime) -> str | None:
        return load_config(config, given | {"as_of": day}).config.run

    settings = load_config(config, given | {"as_of": end}).config
    is_dated = settings.run != named(end - timedelta(days=1))
    naming = {} if is_dated else {"run": f"{settings.run or 'backfill'}-{dates.PLACEHOLDER}"}
    found = survey(Location(str(settings.storage)) / settings.experiment / "runs")
    done = {run.state.as_of.date() for run in found.runs if run.state.as_of and run.state.status == "finished"}
    # A night that died under the same name has its own time of day, which a resume must keep.
    begun = {run.name: run.state.as_of for run in found.runs if run.state.as_of and run.state.status != "finished"}
    days = [
        start + timedelta(days=number) for number in range(count) if (start + timedelta(days=number)).date() not in done
    ]
    times = [begun.get(str(named(day)), day) if is_dated else day for day in days]
    return [given | naming | {"as_of": one.isoformat()} for one in times]


def _day(text: str, option: str) -> datetime:
    try:
        given = dates.parse(text)
    except ValueError:
        raise InputError(f'{option} takes a date such as 2026-03-06, not "{str(text)[:60]}".') from None
    return datetime.combine((dates.resolved(given) or dates.now()).date(), time(), UTC)
