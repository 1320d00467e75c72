"""From a sweep to its trials' jobs. Nothing here needs torch."""

from collections.abc import Iterator, Mapping
from typing import Any

from keepbest.config import dates
from keepbest.config.loading import Source, load_config, with_overrides
from keepbest.config.origins import origin_of, validate
from keepbest.config.schema import Config
from keepbest.errors import InputError
from keepbest.planning.jobs import Overrides, config_job_fields, trial_origins
from keepbest.planning.spec import SweepJob, TrainJob
from keepbest.planning.sweeps.sampling import Values, foresee
from keepbest.planning.sweeps.study import Study, read_trials, trial_name, trial_of
from keepbest.store.records import Trial, shown
from keepbest.system.secrets import hide


def plan_sweep(config: Source, overrides: Overrides) -> SweepJob:
    if "run" in (overrides or {}):
        raise InputError("A sweep names its runs itself. Give its name as sweep.name=NAME.")
    loaded = load_config(config, {**(overrides or {}), "run": None})
    job = SweepJob(**config_job_fields(config, loaded))
    settings = job.config
    if settings.sweep is None:
        raise InputError("The config has no sweep block. Add one, such as sweep: {space: {params.lr: [0.1, 0.01]}}.")
    if settings.checkpoint.metric is None:
        raise InputError("A sweep ranks its trials by checkpoint.metric. Give that, and checkpoint.mode.")
    if settings.function and settings.sweep.prune:
        place = origin_of(job.origins, "sweep.prune").label
        raise InputError(f"{place}: sweep.prune pauses a recipe's loop, and a function has its own. Remove it.")
    if isinstance(settings.sweep.space.get("batch_size"), dict) and settings.workers != 1:
        place = origin_of(job.origins, "sweep.space.batch_size").label
        raise InputError(
            f"{place}: a batch_size must split evenly over the workers, so list its values in sweep.space."
        )
    list(extreme_trials(job))
    return _dated(job, has_dated_name=loaded.has_dated_sweep)


def _dated(job: SweepJob, *, has_dated_name: bool) -> SweepJob:
    """All trials have one date, which a sweep that exists has fixed. A schedule starts a new sweep each time."""
    as_of, design = job.config.date or (dates.now() if has_dated_name else None), job.design
    if as_of and dates.is_scheduled() and not has_dated_name:
        design = design.model_copy(update={"name": f"{design.name[:72]}-{dates.stamp(as_of)}"})
    if trials := list(read_trials(job.runs, design).values()):
        then = trials[0].state.as_of
        if as_of != then and not job.is_now:
            raise InputError(
                f'The sweep "{design.name}" exists, as of {shown(then) if then else "no date"}. '
                "Leave as_of out to continue it, or choose another name: sweep.name=NAME."
            )
        as_of = then
    return job.but(config=job.config.model_copy(update={"as_of": as_of, "sweep": design}), is_now=True)


def read_study(job: SweepJob) -> Study:
    return Study(job.design, job.config.checkpoint.mode or "min", read_trials(job.runs, job.design))


class TrialJobs:
    """Makes a sweep's training jobs. The space may list thousands of values, so it is written out only once."""

    def __init__(self, sweep: SweepJob, resources: Mapping[str, Any] | None = None) -> None:
        self._sweep, self._resources = sweep, resources or {}
        self._given = sweep.config.model_copy(update={"sweep": None}).as_given()
        self._design = sweep.design.model_dump(mode="json")
        shared = {name: value for name, value in sweep if name in TrainJob.model_fields and name != "kind"}
        self._shared = TrainJob(**shared)

    def of(self, number: int, values: Values) -> TrainJob:
        sweep, name = self._sweep, self._sweep.design.name
        values = _with_repetition(sweep, number, values)
        for key, value in values.items():
            if (hidden := hide(value, key)) != value:
                raise InputError(f"sweep.space lists a secret as {key}, and is recorded. List it as {hidden} instead.")
        length = {"epochs": None, "steps": None} if values.keys() & {"epochs", "steps"} else {}
        fixed = {"run": trial_name(name, number), "seed": _seed_of(sweep, number), "sweep": None, **length}
        given, origins = with_overrides(self._given, sweep.origins, {**fixed, **self._resources, **values})
        origins |= trial_origins(sweep.origins, values)
        trial = Trial(sweep=name, number=number, values=values, design=self._design)
        return self._shared.but(config=validate(Config, given, origins), origins=origins, trial=trial)


def _seed_of(job: SweepJob, number: int) -> int:
    """Without `seeds`, all trials have one seed, so that they differ only by their values."""
    return int(job.design.repetition(number).get("seed", job.config.seed or 0))


def _with_repetition(job: SweepJob, number: int, values: Values) -> Values:
    return {**values, **{key: one for key, one in job.design.repetition(number).items() if key in job.design.repeat}}


def extreme_trials(job: SweepJob) -> Iterator[TrainJob]:
    """Between them they have every listed value and both ends of every range, for the checks that come first."""
    choices = {
        key: given if isinstance(given, list) else [given["low"], given["high"]]
        for key, given in job.design.space.items()
    }
    jobs, repeats = TrialJobs(job), job.design.repeats
    for position in range(max(repeats if job.design.repeat else 0, *map(len, choices.values()))):
        values = {key: values[min(position, len(values) - 1)] for key, values in choices.items()}
        yield jobs.of(position % repeats, values)


def known_settings(study: Study) -> dict[int, tuple[Values, float | None]]:
    """With halving, TPE learns from the first rung, which all reach."""
    level = 0 if study.design.prune else None
    return {
        one: (values, study.cost_at(one, level)) for one in study.settings if (values := study.values(one)) is not None
    }


def foreseen_settings(job: SweepJob, study: Study) -> dict[int, Values]:
    """The values of every setting but those that TPE has yet to choose."""
    known = {one: values for one in study.settings if (values := study.values(one)) is not None}
    return foresee(job.design, job.config.seed or 0, known)


def listed_trials(job: SweepJob) -> dict[str, Any]:
    """For `--dry-run`. The values are None where TPE has yet to choose them."""
    study, design = read_study(job), job.design
    known, trials = foreseen_settings(job, study), []
    for setting in study.settings:
        for number in study.numbers(setting):
            run = study.runs.get(number)
            facts = {"experiment": job.config.experiment, "run": trial_name(design.name, number), "status": "planned"}
            values = trial_of(run).values if run else known.get(setting)
            values = values and _with_repetition(job, number, values)
            seed = (values or {}).get("seed", _seed_of(job, number))
            trials.append((run.to_json() if run else facts) | {"values": values, "seed": seed, "pruned": False})
    pruned = {trial_name(design.name, number) for number in study.next_pieces()[1]}
    return {"name": design.name, "trials": [one | {"pruned": one["run"] in pruned} for one in trials], "best": None}
