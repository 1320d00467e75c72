"""`keepbest check`: a short run in a temporary store, an evaluation and a resume, and the findings from them."""

import functools
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from keepbest.errors import InputError, listing
from keepbest.evaluation.batch_sizes import AtTwoSizes, is_near, score_at_two_sizes
from keepbest.evaluation.restore import Task
from keepbest.jobs.claim import claimed
from keepbest.jobs.executor import Executor, RayData
from keepbest.planning.spec import TrainJob
from keepbest.recipe.importing import UsersCode
from keepbest.results.wording import overlap_in_words
from keepbest.store.records import Link, RunState
from keepbest.store.runs import StoredRun, read_run
from keepbest.training.assignment import Assignment
from keepbest.training.rehearsal import SCORED_EXAMPLES, Notes, rehearse_attempt

log = logging.getLogger(__name__)

_CHANCE_OVERLAP = 0.005  # Real data has a few exact twins.


class Finding(NamedTuple):
    what: str
    advice: str


def rehearse(job: TrainJob, executor: Executor) -> dict[str, Any]:
    if job.config.function:
        raise InputError("check rehearses a recipe's loop, and a function has its own. Train it with a few steps.")
    with claimed(job, executor) as held:
        assert held is not None  # The store is new.
        claim, assignment, code, rows = held
        config, attempt = assignment.config, functools.partial(rehearse_attempt, assignment)
        with code.entered():
            log.info("Taking a few steps, with a validation and a save.")
            whole = executor.run(attempt, code, config, rows)
            run = read_run(job.folder)
            if run is None or run.latest is None:
                raise InputError(f"fit ended before step {whole.middle}, so there is nothing to rehearse.")
            scored = _score(run, assignment, code, executor, rows is not None)
            log.info("Resuming in a new process.")
            executor.renew()
            resumed = executor.run(attempt, code, config, rows)
    with executor.stops.ignored():
        claim.finish("stopped")
    found = [*of_training(whole, resumed), *of_data(run.state), *(of_scoring(whole, scored) if scored else ())]
    settings = config.checkpoint
    limits = [settings.keep_last, *([settings.keep_best] if settings.metric else [])]
    kept = whole.saves if None in limits else min(whole.saves, sum(filter(None, limits)))
    files = run.latest.manifest.files.items()  # Weights that do not change are stored once.
    size = sum(file.size * (1 if path.startswith("shared/") else kept) for path, file in files)
    estimate = {"steps": whole.total_steps, "seconds": whole.seconds, "checkpoints": kept, "bytes": size}
    known = estimate if whole.total_steps else None
    return {"ok": not found, "findings": [finding._asdict() for finding in found], "estimate": known}


def _score(run: StoredRun, job: Assignment, code: UsersCode, executor: Executor, by_ray: bool) -> AtTwoSizes | None:
    """The validation data is scored, so that the test data stays unseen."""
    config, checkpoint = job.config, run.latest
    if not (checkpoint and config.validates):
        return None
    log.info("Evaluating the checkpoint at two batch sizes.")
    link = Link(uri=checkpoint.uri, id=checkpoint.saved.id)
    task = Task(link, config.params, job.start.snapshot, job.start.as_of, config.validated[0], config.batch_size)
    rows = RayData(config.params, [task.split], config.batch_size) if by_ray else None
    return executor.run(functools.partial(score_at_two_sizes, task, SCORED_EXAMPLES), code, config, rows)


def of_training(whole: Notes, resumed: Notes) -> Iterator[Finding]:
    if whole.loose:
        yield Finding(
            f"{listing(whole.loose, 6)} changed during training, and no item holds that state. A resume depends on "
            "keepbest's search for it, which cannot bring back everything.",
            "Keep plain values in a keepbest.State that setup makes, as in self.state = keepbest.State(seen=0), "
            "and a generator as an attribute of its own.",
        )
    if differing := [key for key in {**whole.bits, **resumed.bits} if whole.bits.get(key) != resumed.bits.get(key)]:
        yield Finding(
            f"A resume from step {whole.middle} in a new process reached other bits at step {whole.last}, "
            f"in {listing(differing, 4)}.",
            "Look for state outside the recipe's items: a generator or a counter within a library, the clock, or the "
            "order of a folder's listing. On a GPU, call torch.use_deterministic_algorithms(True) in setup.",
        )
    if whole.without_gradient:
        yield Finding(
            f"{listing(whole.without_gradient, 6)} got no gradient in {whole.last} steps, yet are in an optimizer.",
            "Look for a layer that forward never calls, or for detach, item or no_grad on the way to the loss. "
            "If they are meant to stay as they are, call requires_grad_(False) on them.",
        )
    for warning in dict.fromkeys([*whole.warnings, *resumed.warnings]):
        if not any(path in warning for path in whole.loose):
            what, _, advice = warning.rpartition(". ")
            yield Finding(f"{what}.", advice) if what else Finding(warning, "")


def of_data(state: RunState) -> Iterator[Finding]:
    found, length = state.overlap, state.training_data and state.training_data.length
    if found and found.examples > _CHANCE_OVERLAP * found.of * found.training / (length or found.training):
        yield Finding(
            f"{overlap_in_words(found)}. The first are at positions {listing(found.positions, 5)}.",
            "Scores on them flatter a model that memorises. Remove duplicates before splitting, and cut both splits "
            "from one fixed order.",
        )


def of_scoring(whole: Notes, scored: AtTwoSizes) -> Iterator[Finding]:
    (size, other), (first, second) = scored.sizes, scored.metrics
    for name in scored.differing:
        yield Finding(
            f"{name} depends on the batch size: it is {first[name]:.6g} in batches of {size} and {second[name]:.6g} in "
            f"batches of {other}, and single examples' values differ.",
            "Make each example's value depend on that example alone. Look for a mean or a normalisation over the "
            "batch, padding that is not masked, or a module that eval_step puts in training mode.",
        )
    moved = [
        f"{name} was {value:.6g} in validation, and is {first[name]:.6g}"
        for name, value in whole.scores.items()
        if name in first and name not in scored.differing and not is_near(value, first[name], scored.tolerance)
    ]
    if moved:
        yield Finding(
            f"{'; '.join(moved)} when that checkpoint is evaluated.",
            "An evaluation runs setup and not setup_training. Make all that eval_step reads in setup, as items.",
        )
