"""The check that a job ends as an unbroken one does, to the bit."""

from collections import Counter
from typing import Any

import torch

from benchmarks.chaos.verdicts import require
from benchmarks.chaos.workloads import EXPERIMENT, Workload
from keepbest.checkpoint.layout import as_bytes, flattened
from keepbest.checkpoint.loading import read_state
from keepbest.store.aliases import Alias
from keepbest.store.curves import read_segment, segments_of
from keepbest.store.evaluations import evaluations_of
from keepbest.store.finding import find_runs
from keepbest.store.location import Location
from keepbest.store.runs import StoredCheckpoint, StoredRun
from tests.support.stores import unreferenced_files

Ending = dict[str, dict[str, object]]  # By run, and then by what is compared.


def read_ending(storage: Location, workload: Workload) -> Ending:
    runs = {run.name: _ending_of(run) for run in find_runs(storage, EXPERIMENT, "*")}
    return runs | {"the champion": _decisions(Alias(storage, EXPERIMENT, "champion"))} if workload.is_night else runs


def check_ending(storage: Location, workload: Workload, unbroken: Ending) -> None:
    found = read_ending(storage, workload)
    require(found.keys() == unbroken.keys(), f"the runs are {sorted(found)}, and not {sorted(unbroken)}")
    for name, facts in found.items():
        different = [what for what, value in facts.items() if value != unbroken[name][what]]
        require(not different, f"{name} in {storage} differs from the unbroken run in: {'; '.join(different)}")
    for run in find_runs(storage, EXPERIMENT, "*"):
        left = sorted(unreferenced_files(run))
        require(not left, f"{run.folder} has leftover files: {left}")


def _decisions(alias: Alias) -> dict[str, object]:
    """A night that is killed after its decision and run again is told that its model is the champion already."""
    state, made = alias.state(), [one for one in alias.history() if not one.explanation.startswith("It already is")]
    holders = [alias.checkpoint_of(holder) for holder in state.holders]
    return {
        "its decisions": [(str(one.candidate), one.action, one.verdict.difference) for one in made],
        "what it has spent of its budget": len(state.spent),
        "its holders": [(str(holder), _bits_of(holder, "model")) for holder in holders],
    }


def _ending_of(run: StoredRun) -> dict[str, object]:
    latest, best, trial = run.latest, run.best, run.state.trial
    return {
        "its status and last step": (run.state.status, run.state.step),
        "the bits of its last weights and optimizer": latest and _bits_of(latest, "model", "base", "optimizer"),
        "its best checkpoint": best and (best.saved.step, best.saved.metrics, _bits_of(best, "model")),
        "the scores that it awaits": run.state.unscored,
        "its test scores": {(one.checkpoint.saved.step, repr(one.record.metrics)) for one in evaluations_of(run)},
        "the points of its curves": _points(run),
        "its trial's values and rungs": trial and (trial.values, trial.rungs),
    }


def _bits_of(checkpoint: StoredCheckpoint, *items: str) -> object:
    return _bits({item: read_state(checkpoint, item) for item in items})


def _bits(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, bytes(as_bytes(flattened(value)))
    return {key: _bits(inner) for key, inner in value.items()} if isinstance(value, dict) else value


def _points(run: StoredRun) -> Counter[tuple[str, int, float]]:
    """From the segments, since `history` would merge a step that was logged twice."""
    points = Counter[tuple[str, int, float]]()
    for attempt, number in segments_of(run.folder):
        curves = found.curves if (found := read_segment(run.folder, run.state, attempt, number)) else {}
        for name in (name for name in curves if name.startswith(("train_", "val_"))):
            points.update((name, point.step, point.value) for point in curves[name])
    return points
