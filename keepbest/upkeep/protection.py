"""Why a run or a checkpoint must stay."""

import functools
from collections import defaultdict
from collections.abc import Collection

from keepbest.errors import DamagedCheckpointError, InvalidFileError, MissingFileError, listing
from keepbest.store.aliases import aliases_of
from keepbest.store.finding import experiments, survey
from keepbest.store.location import Location
from keepbest.store.records import RunState, Saved
from keepbest.store.runs import StoredRun
from keepbest.upkeep.idle import is_live

KEEP_TAG = "keep"


def why_held(state: RunState, checkpoints: Collection[Saved], now: float) -> str | None:
    """What the run's own journal says. Asked again in the entry that removes, which orders it against a new pin."""
    if state.tags.get(KEEP_TAG, "false").lower() not in ("false", "no", "0"):
        return f'it has the tag {KEEP_TAG}={state.tags[KEEP_TAG]}, which "keepbest tag RUN {KEEP_TAG}=" takes off'
    steps = {saved.id: saved.step for saved in checkpoints}
    for pin in state.pins:
        if pin.checkpoint in steps and pin.until is None:
            return (
                f"step {steps[pin.checkpoint]} is pinned by a promotion to {pin.holder.split(':')[1]}. "
                'If that was cut short, "keepbest repair" releases the pin after an hour'
            )
        if pin.checkpoint in steps and pin.until and pin.until > now:
            return f"step {steps[pin.checkpoint]} is pinned by a job that reads it. A dead job's pin lasts 15 minutes"
    return None


class Protection:
    def __init__(self, storage: Location, now: float) -> None:
        self._storage, self._now = storage, now
        self._named: dict[str, dict[tuple[str, str], str]] = {}

    def why(self, run: StoredRun, checkpoints: Collection[Saved], going: Collection[Location] = ()) -> str | None:
        """None if these may be removed. The runs in `going` are removed too, so their needs do not count."""
        if is_live(run, self._now):
            return f"it is being trained by process {run.state.owner.pid} on {run.state.owner.host}"
        named = self._named_by_aliases(run.experiment)
        for saved in checkpoints:
            if how := named.get((run.name, saved.id)):
                return f"step {saved.step} {how}"
        if held := why_held(run.state, checkpoints, self._now):
            return held
        for saved in checkpoints:
            if children := [child for child in self._waiting.get(saved.id, ()) if child.folder not in going]:
                return f"{listing(children)} starts from step {saved.step}, and has saved nothing of its own yet"
        return None

    def _named_by_aliases(self, experiment: str) -> dict[tuple[str, str], str]:
        if experiment not in self._named:
            named: dict[tuple[str, str], str] = {}
            for alias in aliases_of(self._storage, experiment):
                holders = alias.state().holders
                named |= {(one.run, one.checkpoint.id): f"is what {alias} can be rolled back to" for one in holders}
                named |= {(one.run, one.checkpoint.id): f"is {alias}" for one in holders[-1:]}
            self._named[experiment] = named
        return self._named[experiment]

    @functools.cached_property
    def _waiting(self) -> dict[str, list[StoredRun]]:
        """By the id of their parent. Once a run has a checkpoint, it needs no other run."""
        waiting = defaultdict(list)
        runs = (run for name in experiments(self._storage) for run in survey(self._storage / name / "runs").runs)
        for run in (run for run in runs if not run.state.kept):
            try:
                parent = run.start.parent
            except (MissingFileError, InvalidFileError, DamagedCheckpointError):  # It cannot be resumed anyway.
                continue
            if parent:
                waiting[parent.id].append(run)
        return waiting
