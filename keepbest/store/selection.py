"""Choosing the best checkpoint over several runs. No I/O happens here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from keepbest.errors import InputError, did_you_mean, listing
from keepbest.store.ranking import cost, ranked, scored
from keepbest.store.records import Mode
from keepbest.store.runs import StoredCheckpoint, StoredRun


@dataclass(frozen=True)
class Choice:
    """A checkpoint, and what a person should know about how it was chosen."""

    checkpoint: StoredCheckpoint
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Ranking:
    metric: str
    mode: Mode
    entries: list[StoredCheckpoint]  # The best of each comparable run, best first.
    notes: list[str]
    judge: StoredRun  # Which decided the metric, its direction and the data.


def choose_best(runs: Sequence[StoredRun], scope: str, metric: str | None, mode: Mode | None) -> Choice:
    ranking = rank_runs(runs, metric, mode)
    if ranking is None:
        raise _nothing_scored(runs, scope, metric)
    return Choice(ranking.entries[0], tuple(ranking.notes))


def rank_runs(runs: Sequence[StoredRun], metric: str | None = None, mode: Mode | None = None) -> Ranking | None:
    """The newest finished run, else the newest scored one, decides the metric, its direction and the data."""
    judges = [run for run in runs if scored(run.state.checkpoints, metric or run.state.metric or "")]
    if not judges:
        return None
    judge = max(judges, key=lambda run: (run.state.status == "finished", run.state.created))
    metric, mode = metric or judge.state.metric, mode or judge.state.mode
    assert metric and mode
    data = scored(judge.state.checkpoints, metric)[-1].data

    entries, notes = [], []
    left_out: dict[str, list[str]] = {}
    for run in runs:
        candidates, comparable = (
            scored(run.state.checkpoints, metric),
            ranked(run.state.checkpoints, metric, mode, data),
        )
        if comparable:
            entries.append(StoredCheckpoint(run, comparable[0]))
            if steps := [saved.step for saved in candidates if saved.data != data]:
                notes.append(f"Left out, scored on other validation data: steps {listing(steps)} of {run}.")
        else:
            reason = f"scored on other validation data than {judge}" if candidates else f"with no finite {metric}"
            left_out.setdefault(reason, []).append(run.name)
    notes += [f"Left out, {reason}: {listing(names)}." for reason, names in left_out.items()]
    entries.sort(key=lambda entry: (cost(entry.saved.metrics[metric], mode), entry.saved.time))
    return Ranking(metric, mode, entries, notes + _better_but_gone(runs, entries[0], metric, mode), judge)


def _better_but_gone(runs: Sequence[StoredRun], winner: StoredCheckpoint, metric: str, mode: Mode) -> list[str]:
    data, best = winner.saved.data, cost(winner.saved.metrics[metric], mode)
    gone = [
        (extreme.value, f"{run}@step={extreme.step}", "was pruned")
        for run in runs
        for extreme in run.state.pruned
        if (extreme.metric, extreme.mode, extreme.data) == (metric, mode, data)
    ] + [
        (saved.metrics[metric], f"{run}@step={saved.step}", "is damaged")
        for run in runs
        for saved in ranked((damaged.checkpoint for damaged in run.state.damaged), metric, mode, data)
    ]
    value, name, fate = min(gone, key=lambda found: cost(found[0], mode), default=(math.nan, "", ""))
    return [f"{name} had a better {metric} ({value:.6g}) but {fate}."] if cost(value, mode) < best else []


def _nothing_scored(runs: Sequence[StoredRun], scope: str, metric: str | None) -> InputError:
    checkpoints = [saved for run in runs for saved in run.state.checkpoints]
    recorded = sorted({name for saved in checkpoints for name in saved.metrics})
    newest = runs[-1] if runs else scope
    if not checkpoints:
        return InputError(f'"{scope}" has no checkpoints yet. See "keepbest show {newest}".')
    metric = metric or next((run.state.metric for run in reversed(runs) if run.state.metric), None)
    latest = f"Use {newest}@latest for the last checkpoint."
    if metric is None:
        other = f" Or name one: {scope}@best:METRIC:min or :max, with one of {listing(recorded)}." if recorded else ""
        return InputError(f'"{scope}" was trained with no checkpoint.metric, so nothing is best. {latest}{other}')
    if metric in recorded:
        return InputError(f'No checkpoint of "{scope}" has a finite {metric}: each is NaN or infinite. {latest}')
    return InputError(
        f'No checkpoint of "{scope}" has "{metric}".{did_you_mean(metric, recorded)} '
        f"Recorded metrics: {listing(recorded)}."
    )
