"""Choosing the best checkpoint over several runs. No I/O happens here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from keepbest.errors import InputError, did_you_mean, listing
from keepbest.store.leaderboards import Leaderboard, Preference, current, leaderboards
from keepbest.store.ranking import cost, scored
from keepbest.store.records import Mode
from keepbest.store.runs import StoredCheckpoint, StoredRun

_MOST_LINES = 8


@dataclass(frozen=True)
class Choice:
    """A checkpoint, and what a person should know about how it was chosen."""

    checkpoint: StoredCheckpoint
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Ranking:
    board: Leaderboard
    entries: list[StoredCheckpoint]  # The best of each comparable run, best first.
    notes: list[str]


def rank_runs(
    runs: Sequence[StoredRun], preference: Preference | None, metric: str | None = None, mode: Mode | None = None
) -> Ranking | None:
    """On the current leaderboard. None if there is no leaderboard, or if none of several is current."""
    found = current(leaderboards(runs, metric, mode), preference)
    return ranking_on(*found, runs) if found else None


def required_ranking(
    runs: Sequence[StoredRun], preference: Preference | None, scope: str, metric: str | None, mode: Mode | None
) -> Ranking:
    if ranking := rank_runs(runs, preference, metric, mode):
        return ranking
    boards = leaderboards(runs, metric, mode)
    raise InputError(undecided(boards, scope)) if boards else _nothing_scored(runs, scope, metric)


def ranking_on(board: Leaderboard, judge: StoredRun, runs: Sequence[StoredRun]) -> Ranking:
    """The notes name the `judge` as the run whose data counts."""
    entries, notes = board.entries(runs), []
    left_out: dict[str, list[str]] = {}
    for run in runs:
        candidates, comparable = scored(run.state.checkpoints, board.metric), board.ranked(run)
        if comparable:
            data = comparable[0].data_of(board.metric)
            if steps := [saved.step for saved in candidates if saved.data_of(board.metric) != data]:
                notes.append(f"Left out, scored on other validation data: steps {listing(steps)} of {run}.")
        elif not (candidates and run.state.as_of and board.as_of and run.state.as_of < board.as_of):
            # An earlier night is no news, so only other runs are named.
            reason = f"scored on other validation data than {judge}" if candidates else f"with no finite {board.metric}"
            left_out.setdefault(reason, []).append(run.name)
    notes += [f"Left out, {reason}: {listing(names)}." for reason, names in left_out.items()]
    return Ranking(board, entries, notes + _still_unscored(runs) + _better_but_gone(runs, entries[0], board))


def undecided(boards: Sequence[Leaderboard], scope: str) -> str:
    """Why nothing is best, and the ways out."""
    experiment = boards[0].runs[0].experiment
    lines = [
        f"  {board.metric} ({board.mode}) on {described(board)}: {listing((run.name for run in board.runs), 5)}"
        for board in boards[-_MOST_LINES:]
    ]
    lines += [f"  and {len(boards) - _MOST_LINES} earlier ones"] * (len(boards) > _MOST_LINES)
    differing = (
        "validation data" if len({board.data for board in boards}) > 1 else "metric, on the same validation data"
    )
    return (
        f'The runs of "{scope}" differ in their {differing}, so none is the best of all:\n'
        + "\n".join(lines)
        + f'\nSay which count with "keepbest rank {experiment}/RUN", or name a run, as in {experiment}/RUN@best. '
        "Where the data moves on, train with as_of=now, and the newest data counts."
    )


def described(board: Leaderboard) -> str:
    """Its validation data, in a few words."""
    if len(board.data) > 1:
        return "the examples of a sweep"
    (data,) = board.data
    count, _, digest = (data or "").partition("-")
    return f"{int(count):,} examples ({digest[-8:]})" if count.isdigit() else "data that was not recorded"


def _still_unscored(runs: Sequence[StoredRun]) -> list[str]:
    return [
        f"Not scored yet: steps {listing(saved.step for saved in run.state.unscored)} of {run}."
        + " Resume the run to have them scored." * (run.state.status != "running")
        for run in runs
        if run.state.unscored
    ]


def _better_but_gone(runs: Sequence[StoredRun], winner: StoredCheckpoint, board: Leaderboard) -> list[str]:
    metric, mode = board.metric, board.mode
    gone = [
        (extreme.value, f"{run}@step={extreme.step}", "was pruned")
        for run in runs
        for extreme in run.state.pruned
        if (extreme.metric, extreme.mode) == (metric, mode) and extreme.data in board.data
    ] + [
        (saved.metrics[metric], f"{run}@step={saved.step}", "is damaged")
        for run in runs
        for saved in scored((damaged.checkpoint for damaged in run.state.damaged), metric)
        if saved.data_of(metric) in board.data
    ]
    value, name, fate = min(gone, key=lambda found: cost(found[0], mode), default=(math.nan, "", ""))
    is_better = cost(value, mode) < cost(winner.saved.metrics[metric], mode)
    return [f"{name} had a better {metric} ({value:.6g}) but {fate}."] if is_better else []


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
    if metric not in recorded and (waiting := _still_unscored(runs)):
        return InputError(f'No checkpoint of "{scope}" has a score. {waiting[-1]} {latest}')
    if metric in recorded:
        return InputError(f'No checkpoint of "{scope}" has a finite {metric}: each is NaN or infinite. {latest}')
    return InputError(
        f'No checkpoint of "{scope}" has "{metric}".{did_you_mean(metric, recorded)} '
        f"Recorded metrics: {listing(recorded)}."
    )
