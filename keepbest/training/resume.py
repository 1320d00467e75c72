"""Going on from a checkpoint with other settings or data: what is recorded of that, and what is refused."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from keepbest.config.schema import Config
from keepbest.errors import DamagedCheckpointError, InputError, listing
from keepbest.recipe import data_stamps
from keepbest.store.differences import accepting
from keepbest.store.records import Change, DataSample, Difference, RunState
from keepbest.store.runs import StoredCheckpoint


def change_after(last: StoredCheckpoint, attempt: int, what: Mapping[str, Difference]) -> Change:
    start = next((change.start for change in last.later_changes), last.run.state.start)
    before = {"start": start, "params": last.params, "training_data": last.training_data}
    return Change(step=last.saved.step, attempt=attempt, time=time.time(), what=dict(what)).but(**before)


def edited_data_files(last: StoredCheckpoint, root: Path | None) -> list[str]:
    """None count where the run's sample is of every example, since that then shows all that matters."""
    sample = last.training_data
    with contextlib.suppress(DamagedCheckpointError):  # Restoring it will say so.
        if sample and sample.sampled != sample.length:
            return data_stamps.changed_since(last.manifest.data_files, root)
    return []


def data_change(
    run: str, before: DataSample | None, now: DataSample, config: Config | None, edited: Sequence[str] = ()
) -> dict[str, Difference]:
    """Refused unless the config accepts it. A fork, which gives no config, accepts all."""
    if before is None or (before == now and not edited):
        return {}
    if config is None or config.accepts("data"):
        files = {"edited": list(edited)} if edited else {}
        then, found = (sample.model_dump(exclude={"columns"}) for sample in (before, now))
        return {"data": Difference(then=then, now=found | files)}
    counted = before.length != now.length and None not in (before.length, now.length)
    how = f"{before.length} examples then, {now.length} now" if counted else "its content differs"
    how = f"{listing(edited, 3)} has changed" if edited and not counted else how
    raise InputError(
        f"{run} was trained on other data ({how}), so continuing would not be the same run. "
        f"Choose another run name, with init_from={run}@latest to start from its weights.\n"
        f"Add {accepting([*config.accept, 'data'])} to go on with the change, which is then recorded."
    )


def state_change(checkpoint: str, lost: list[str], config: Config) -> dict[str, Difference]:
    """Going on without the state that a checkpoint has lost is refused, unless the config accepts that."""
    if not lost:
        return {}
    if config.accepts("state"):
        return {"state": Difference(then=listing(lost, 6), now="as the recipe first makes it")}
    raise InputError(
        f"{listing(lost, 6)} changed during training and could not be saved, so going on from {checkpoint} would not "
        "be the same run. Make such a thing in setup, or keep what it stands for in a keepbest.State.\n"
        f"Add {accepting([*config.accept, 'state'])} to go on without it, which is then recorded."
    )


def with_change(state: RunState, last: StoredCheckpoint, what: Mapping[str, Difference]) -> tuple[Change, ...]:
    """The run's changes. `last` is its own last checkpoint, or the one that it is forked from."""
    if not what:
        return state.changes
    if state.kept and not last.later_changes:
        return (*state.changes, change_after(last, state.attempt + 1, what))
    *earlier, change = state.changes or [Change(step=last.saved.step, attempt=0, time=time.time(), what={})]
    return (*earlier, change.but(what=change.what | dict(what)))


def changed_since(checkpoint: StoredCheckpoint, state: RunState) -> dict[str, Difference]:
    """All that differs between a checkpoint and the run with this state, which goes on from it."""
    found: dict[str, Difference] = {}
    for change in checkpoint.later_changes if checkpoint.run.state.id == state.id else state.changes:
        found |= {key: new.but(then=found.get(key, new).then) for key, new in change.what.items()}
    return found
