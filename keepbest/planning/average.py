"""From references to an averaging job, and from that to its result. Nothing here needs torch."""

import logging
from collections.abc import Sequence
from typing import Any

from keepbest.errors import InputError, listing
from keepbest.planning.jobs import Overrides, find_checkpoints, plan_use
from keepbest.planning.outcomes import Runner, in_use
from keepbest.planning.spec import AverageJob
from keepbest.store.location import Location, open_storage
from keepbest.store.names import validation_splits
from keepbest.store.ownership import check_writable
from keepbest.store.ranking import cost, scored
from keepbest.store.records import Link
from keepbest.store.resolution import MOST_CHECKPOINTS
from keepbest.store.runs import StoredCheckpoint, StoredRun, read_run, run_folder

log = logging.getLogger(__name__)


def plan_average(
    refs: Sequence[str], out: str, storage: str | None, overrides: Overrides, greedy: bool
) -> tuple[list[StoredCheckpoint], AverageJob]:
    experiment, slash, name = out.partition("/")
    if not slash:
        raise InputError(f'--out names the new run as EXPERIMENT/RUN, such as digits/soup, not "{out[:120]}".')
    folder = run_folder(open_storage(storage), experiment, name)
    refuse_taken(read_run(folder))
    found = _best_first(list({one.saved.id: one for ref in refs for one in find_checkpoints(ref, storage)}.values()))
    if not 2 <= len(found) <= MOST_CHECKPOINTS:
        raise InputError(
            f"An average takes from 2 to {MOST_CHECKPOINTS} different checkpoints, and these references name "
            f"{len(found)}. Name several, as in {experiment}@top=3."
        )
    first, *others = found
    if greedy and first.run.state.metric is None:
        raise InputError(f"--greedy judges by checkpoint.metric, and {first.run} has none. Leave --greedy out.")
    if fixed := [key for key in overrides or {} if key.split(".")[0] in ("split", "workers", "strategy")]:
        raise InputError(f"An average is made on one worker, and scored as in validation. Leave {fixed[0]} out.")
    _refuse_mismatches(first, others)
    split = validation_splits(first.start.config)[0]
    fields = plan_use(first, None, {**(overrides or {}), "split": split, "workers": 1, "strategy": "ddp"})
    check_writable(folder)
    links = [Link(uri=one.uri, id=one.saved.id) for one in others]
    is_scored = bool(first.run.state.metric or any(one.saved.metrics for one in found))
    return found, AverageJob(others=links, out=folder.uri, greedy=greedy, is_scored=is_scored, **fields)


def refuse_taken(run: StoredRun | None) -> None:
    if run and run.state.kept:
        raise InputError(f'{run} exists already. Choose another name, or remove it with "keepbest rm {run}".')


def averaged(ingredients: Sequence[StoredCheckpoint], job: AverageJob, run: Runner) -> dict[str, Any]:
    with in_use(*ingredients):
        run(job)
    made = read_run(Location(job.out))
    assert made is not None
    kept = {one.id for one in made.state.ingredients}
    return made.to_json() | {
        "ingredients": [one.to_json() for one in ingredients if one.saved.id in kept],
        "left_out": [one.to_json() for one in ingredients if one.saved.id not in kept],
    }


def _best_first(found: list[StoredCheckpoint]) -> list[StoredCheckpoint]:
    """By their stored scores on the first scored one's data. Any others follow as they were given."""
    judge = next((one for one in found if scored([one.saved], one.run.state.metric or "")), None)
    if judge is None:
        return found
    metric, mode = str(judge.run.state.metric), judge.run.state.mode or "min"
    ranked = [one for one in found if one.saved.data == judge.saved.data and scored([one.saved], metric)]
    ids = {one.saved.id for one in ranked}
    return sorted(ranked, key=lambda one: cost(one.saved.metrics[metric], mode)) + [
        one for one in found if one.saved.id not in ids
    ]


def _refuse_mismatches(first: StoredCheckpoint, others: Sequence[StoredCheckpoint]) -> None:
    def shapes(checkpoint: StoredCheckpoint) -> dict[str, object]:
        names = (name for name, item in checkpoint.manifest.items.items() if item.kind == "module")
        return {
            f"{name}.{key}": list(entry.shape)
            for name in names
            for key, entry in checkpoint.index(name).parts[0].tensors.items()
        }

    ours = shapes(first)
    for other in others:
        if (theirs := shapes(other)) != ours:
            differing = [
                f"{key} ({ours.get(key, 'absent')} and {theirs.get(key, 'absent')})"
                for key in ours | theirs
                if ours.get(key) != theirs.get(key)
            ]
            raise InputError(
                f"{first} and {other} cannot be averaged, since their shapes differ: {listing(differing, 4)}. "
                "Name checkpoints of one architecture."
            )
