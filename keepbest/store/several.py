"""References that name several checkpoints: `@all` and `@top=N`."""

import os
import re
from collections.abc import Sequence

from keepbest.errors import InputError
from keepbest.store.aliases import aliases_of
from keepbest.store.finding import look_for_runs
from keepbest.store.location import open_storage
from keepbest.store.mending import mended
from keepbest.store.ranking import cost, ranked
from keepbest.store.references import Reference, parse_reference
from keepbest.store.resolution import resolve, without_deleted
from keepbest.store.runs import StoredCheckpoint, StoredRun
from keepbest.store.selection import choose_best, rank_runs

MOST_CHECKPOINTS = 500


def is_plural(text: str) -> bool:
    return "://" not in text and bool(re.search(r"@(all|top=.*)$", text.strip()))


def resolve_all(text: str, storage: str | os.PathLike[str] | None) -> tuple[list[StoredCheckpoint], list[str]]:
    """Of any reference. With what a person should know about how they were chosen."""
    (scope, _, selector), root = text.strip().rpartition("@"), open_storage(storage)
    reference = parse_reference(scope) if is_plural(text) else None
    if not isinstance(reference, Reference) or (
        "/" not in scope and any(alias.name == selector for alias in aliases_of(root, scope))  # One called "all".
    ):
        choice = resolve(text, storage)
        return [choice.checkpoint], list(choice.notes)
    there = look_for_runs(root, reference.experiment, reference.runs)
    runs, notes = [mended(run) for run in there.runs], there.notes
    if selector == "all":
        found = [checkpoint for run in runs for checkpoint in run.checkpoints]
    elif re.fullmatch(r"top=[1-9]\d{0,8}", selector):
        runs, gone = without_deleted(runs, top=(count := int(selector[4:])))
        notes += [*gone, *choose_best(runs, scope, None, None).notes]
        found = _top(runs, count)
        notes += [f"{scope} has only {len(found)} checkpoints that can be ranked."] * (len(found) < count)
    else:
        raise InputError(f'"{text[:300]}" needs a count from 1 up, as in {scope}@top=3.')
    if not 0 < len(found) <= MOST_CHECKPOINTS:
        advice = f"and the limit is {MOST_CHECKPOINTS}. Use @top=N, or name fewer runs" if found else "so far"
        raise InputError(f'"{text}" names {len(found) or "no"} checkpoints {advice}.')
    return found, notes


def _top(runs: Sequence[StoredRun], count: int) -> list[StoredCheckpoint]:
    """The best of each run, and where the runs are too few, their next best. Best first."""
    ranking = rank_runs(runs)
    assert ranking is not None
    metric, mode, chosen = ranking.metric, ranking.mode, ranking.entries[:count]

    def order(checkpoint: StoredCheckpoint) -> float:
        return cost(checkpoint.saved.metrics[metric], mode)

    others = [
        StoredCheckpoint(best.run, saved)
        for best in chosen
        for saved in ranked(best.run.state.checkpoints, metric, mode, best.saved.data)[1:]
    ]
    return sorted([*chosen, *sorted(others, key=order)[: count - len(chosen)]], key=order)
