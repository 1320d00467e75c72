"""`keepbest ls`."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import starmap
from typing import Annotated, Any

from cyclopts import Parameter

from keepbest.cli import summaries, terminal
from keepbest.cli.options import Json, Storage
from keepbest.errors import InputError, KeepbestError, shortened
from keepbest.results.wording import number, size
from keepbest.store import resolution
from keepbest.store.aliases import Alias, aliases_of
from keepbest.store.finding import Survey, experiments, is_pattern, look_for_runs
from keepbest.store.leaderboards import key_of
from keepbest.store.location import Location, open_storage
from keepbest.store.ranking import ranked
from keepbest.store.records import RunState, Saved, shown
from keepbest.store.runs import StoredRun
from keepbest.store.selection import Ranking, rank_runs
from keepbest.store.upkeep.labels import has_tags, parse_tags

log = logging.getLogger(__name__)


def ls(
    scope: Annotated[str | None, Parameter(help="EXPERIMENT, EXPERIMENT/RUN, or EXPERIMENT@ALIAS.")] = None,
    /,
    *,
    tag: Annotated[list[str] | None, Parameter(help="KEY=VALUE: only runs with this tag. It may be repeated.")] = None,
    storage: Storage = None,
    json: Json = False,
) -> None:
    """List the experiments, an experiment's runs (best first), a run's checkpoints, or an alias's history."""
    root, wanted = open_storage(storage), parse_tags(tag or ())
    if wanted and (scope is None or "@" in scope):
        raise InputError("--tag chooses among the runs of an experiment. Name one: keepbest ls EXPERIMENT --tag ...")
    if scope is None:
        _list_experiments(root, json)
        return
    if "@" in scope:
        _list_decisions(Alias(root, *scope.split("@", 1)), json)
        return
    experiment, _, pattern = scope.rstrip("/").partition("/")
    if pattern and not (is_pattern(pattern) or wanted):
        _list_checkpoints(look_for_runs(root, experiment, pattern).runs[0], json)
    else:
        found = look_for_runs(root, experiment, pattern or "*", needs_one=False)
        _list_runs([run for run in found.runs if has_tags(run.state, wanted)], {} if wanted else found.unreadable, json)


def _list_experiments(root: Location, json: bool) -> None:
    found = [{"experiment": name, "runs": len((root / name / "runs").folders())} for name in experiments(root)]
    if json:
        terminal.show_json(found)
    elif found:
        terminal.show_table([entry.values() for entry in found], ("experiment", "runs"))  # type: ignore[misc]
    else:
        print(f'There are no experiments in {root}. Try "keepbest demo", or name another store with --storage.')


def _list_runs(listed: Sequence[StoredRun], unreadable: Mapping[Location, KeepbestError], json: bool) -> None:
    runs, gone = resolution.without_deleted(listed, preference := resolution.preference_among(listed))
    ranking = rank_runs(runs, preference)
    best = {entry.run.name: entry for entry in ranking.entries} if ranking else {}
    ordered = [entry.run for entry in best.values()] + [run for run in reversed(runs) if run.name not in best]
    with terminal.messages():
        for note in (*Survey([], dict(unreadable), []).notes, *gone):
            log.warning("%s", note)
    if json:
        terminal.show_json([*(run.to_json() for run in ordered), *starmap(_unreadable_json, unreadable.items())])
        return
    params = [run.state.params or {} for run in ordered]
    varying = {name for name in set().union(*params) if any(some.get(name) != params[0].get(name) for some in params)}
    metrics = {run.name: ranking.board.metric if ranking else run.state.metric or "" for run in runs}
    apart = {run.name: found for run in ordered if run.name not in best and (found := _own_best(run, ranking))}
    is_dated = any(run.state.as_of for run in runs)
    rows: list[tuple[object, ...]] = []
    for run, own in zip(ordered, params, strict=True):
        saved, state = best[run.name].saved if run.name in best else apart.get(run.name), run.state
        rows.append(
            (
                run.name,
                run.status,
                f"{state.step}/{state.total_steps}" if state.total_steps else state.step,
                number(saved.metrics[metrics[run.name]]) + "*" * (run.name in apart) if saved else "",
                saved.step if saved else "",
                summaries.when(state.created),
                *[shown(state.as_of) if state.as_of else ""] * is_dated,
                summaries.params_line({name: value for name, value in own.items() if name in varying}),
                "; ".join(_remarks(run)),
            )
        )
    rows += [(folder.name, "unreadable", *[""] * (6 + is_dated)) for folder in unreadable]
    score = f"best {ranking.board.metric}" if ranking else "best"
    header = ("run", "status", "step", score, "at step", "started", *["as of"] * is_dated, "params" * bool(varying), "")
    terminal.show_table(rows, header)
    if apart and ranking:
        print("* Scored on other validation data, so not ranked with the rest.")
    elif apart:
        print(f'* Not ranked, since metrics or validation data differ. See "keepbest rank {runs[0].experiment}".')
    with terminal.messages():
        for note in ranking.notes if ranking else ():
            log.info("%s", note)


def _own_best(run: StoredRun, ranking: Ranking | None) -> Saved | None:
    """On the data that it scored last, by the ranking's metric or else its own."""
    key = key_of(run, ranking.board.metric, ranking.board.mode) if ranking else key_of(run)
    return ranked(run.state.checkpoints, *key)[0] if key else None


def _remarks(run: StoredRun) -> Iterator[str]:
    state = run.state
    if state.tags:
        yield " ".join(f"{key}={shortened(value, 40)}" for key, value in state.tags.items())
    if state.status == "failed" and state.message:
        yield shortened(state.message.strip().splitlines()[-1], 100)
    if state.fork or state.ingredients or state.changes or len(state.attempts) > 1:
        yield from (f"{label} {text}" for label, text in summaries.history_rows(run.to_json()))


def _unreadable_json(folder: Location, error: KeepbestError) -> dict[str, Any]:
    """With every field that a run has."""
    names = {"experiment": folder.parent.parent.name, "run": folder.name}
    state = RunState.model_construct(**names, status="failed", message=str(error))  # type: ignore[arg-type]
    return StoredRun(folder, state).to_json() | {"status": "unreadable"}


def _list_checkpoints(run: StoredRun, json: bool) -> None:
    if json:
        terminal.show_json([checkpoint.to_json() for checkpoint in run.checkpoints])
        return
    names = list(dict.fromkeys(name for saved in run.state.checkpoints for name in saved.metrics))
    marks = [(found.saved.id, label) for label, found in (("best", run.best), ("latest", run.latest)) if found]
    marks += [(saved.id, "awaits its scores") for saved in run.state.unscored]
    aliases = {alias.name: alias.state().current for alias in aliases_of(run.storage, run.experiment)}
    marks += [(holder.checkpoint.id, name) for name, holder in aliases.items() if holder]
    rows = [
        (
            saved.step,
            saved.epoch or "",
            *(number(saved.metrics[name]) if name in saved.metrics else "" for name in names),
            size(saved.size),
            ", ".join(dict.fromkeys(label for marked, label in marks if marked == saved.id)),
        )
        for saved in run.state.checkpoints
    ]
    print(f"{run} ({run.status}) in {run.folder}")
    terminal.show_table(rows, ("step", "epoch", *names, "size", ""))
    for label, text in summaries.history_rows(run.to_json()):
        print(terminal.printable(f"{label} {text}"))
    for damaged in run.state.damaged:
        print(terminal.printable(damaged.reason))


def _list_decisions(alias: Alias, json: bool) -> None:
    history = alias.history()
    if not history:
        alias.resolve()  # Says what there is instead.
    if json:
        terminal.show_json([decision.to_json() for decision in history])
        return
    rows = [
        (summaries.when(found.time), found.action, found.candidate, found.user or "", found.explanation)
        for found in history
    ]
    terminal.show_table(rows, ("when", "decision", "checkpoint", "by", "reason"))
