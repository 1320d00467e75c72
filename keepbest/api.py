"""Finding and loading checkpoints from Python. torch is imported only when tensors are read."""

import os
import warnings
from datetime import datetime
from typing import Any

from keepbest.errors import InputError
from keepbest.store import resolution
from keepbest.store.finding import look_for_runs
from keepbest.store.location import open_storage
from keepbest.store.runs import StoredCheckpoint, StoredRun

Storage = str | os.PathLike[str] | None


class Checkpoint:
    """A committed checkpoint, as `resolve` finds it."""

    def __init__(self, stored: StoredCheckpoint) -> None:
        self._stored = stored
        self.uri: str = stored.uri
        self.id: str = stored.saved.id
        self.experiment: str = stored.run.experiment
        self.run: str = stored.run.name
        self.step: int = stored.saved.step
        self.epoch: int | None = stored.saved.epoch
        self.metrics: dict[str, float] = dict(stored.saved.metrics)
        self.params: dict[str, Any] | None = stored.params

    @property
    def items(self) -> tuple[str, ...]:
        """The names of what it holds, such as "model" and "optimizer"."""
        return self._stored.item_names

    def state_dict(self, item: str = "model") -> Any:
        """One item's state, verified and on the CPU. Only that item's files are read."""
        from keepbest.checkpoint.loading import read_state

        return read_state(self._stored, item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Checkpoint) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Checkpoint {self._stored} {self.metrics}>"


class RunInfo:
    """A run as it stood when `runs` read it."""

    def __init__(self, stored: StoredRun) -> None:
        self._stored = stored
        self.experiment: str = stored.experiment
        self.name: str = stored.name
        self.uri: str = stored.folder.uri
        self.step: int = stored.state.step
        self.as_of: datetime | None = stored.state.as_of
        self.params: dict[str, Any] | None = stored.state.params
        self.checkpoints: list[Checkpoint] = [Checkpoint(checkpoint) for checkpoint in stored.checkpoints]
        self.best: Checkpoint | None = Checkpoint(best) if (best := stored.best) else None
        self.latest: Checkpoint | None = self.checkpoints[-1] if self.checkpoints else None

    @property
    def status(self) -> str:
        """running, finished, failed, stopped or lost."""
        return self._stored.status

    @property
    def history(self) -> dict[str, dict[int, float]]:
        """Each metric's value by step, read from the store."""
        return {name: {p.step: p.value for p in points} for name, points in self._stored.history().items()}

    def __repr__(self) -> str:
        return f"<RunInfo {self._stored} step={self.step}>"


def resolve(ref: str | os.PathLike[str], storage: Storage = None) -> Checkpoint:
    """The checkpoint that a reference such as "digits@best", or a URI, names. Warns of runs left out."""
    choice = resolution.resolve(os.fspath(ref), storage)
    for note in choice.notes:
        warnings.warn(note, stacklevel=2)
    return Checkpoint(choice.checkpoint)


def runs(experiment: str, storage: Storage = None) -> list[RunInfo]:
    """The runs of an experiment, oldest first. "digits/lr-*" selects among them."""
    name, _, pattern = experiment.partition("/")
    found = look_for_runs(open_storage(storage), name, pattern or "*")
    for note in found.notes:
        warnings.warn(note, stacklevel=2)
    return [RunInfo(run) for run in found.runs]


def load_checkpoint(
    checkpoint: Checkpoint | str | os.PathLike[str], /, *, storage: Storage = None, **items: Any
) -> Checkpoint:
    """Load items by name into live objects: `load_checkpoint("digits@best", model=net)`.

    Names and shapes are checked before anything changes. Weights are read straight into the
    objects, so after a `DamagedCheckpointError` or a `StoreError` they must be loaded again.
    """
    from keepbest.checkpoint.loading import restore

    if not isinstance(checkpoint, Checkpoint):
        checkpoint = resolve(checkpoint, storage)
    if not items:
        raise InputError(
            f"Say what to load, as in load_checkpoint(ref, model=net). Its items: {', '.join(checkpoint.items)}."
        )
    restore(checkpoint._stored, items)
    return checkpoint
