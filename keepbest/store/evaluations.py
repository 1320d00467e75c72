"""Evaluations: kept with the run whose checkpoint they scored, and outliving that checkpoint."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from keepbest.errors import AccessDeniedError, KeepbestError
from keepbest.store.documents import Document, Record, checksum
from keepbest.store.location import Location
from keepbest.store.manifest import Field, File
from keepbest.store.records import Code, FlowRun, Saved
from keepbest.store.runs import StoredCheckpoint, StoredRun, json_numbers, read_run
from keepbest.system.home import home_path
from keepbest.system.secrets import alike

log = logging.getLogger(__name__)

Interval = tuple[float, float]
Terms = dict[str, list[float | None]]  # By whole-split metric: each lot's influence on it, or None for an empty lot.


def _json_intervals(intervals: Mapping[str, Interval | None]) -> dict[str, list[float] | None]:
    return {name: list(interval) if interval else None for name, interval in intervals.items()}


class SliceScores(Record):
    examples: int
    metrics: dict[str, float]
    intervals: dict[str, Interval | None]
    groups: int | None = None
    reasons: dict[str, str] = {}
    terms: Terms = {}

    def to_json(self) -> dict[str, Any]:
        intervals = _json_intervals(self.intervals)
        scores = {"metrics": json_numbers(self.metrics), "intervals": intervals, "reasons": self.reasons}
        return {"examples": self.examples} | scores


class Preview(Record):
    """A part of an example, as people would look at it."""

    name: str = ""
    text: str = ""
    png: str | None = None  # Base 64.


class Serving(Record):
    """What `predict_step` was found to need. The one field of a tuple or of a bare value is named ""."""

    form: Literal["tuple", "bare", "dict"]
    fields: dict[str, Field]


class Inputs(Document):
    """Of a few examples. Unless the evaluation shows examples, it has no previews, and the rest is left blank."""

    previews: dict[str, list[Preview]] = {}  # By id.
    serving: Serving | None = None
    example: dict[str, Any] = {}  # One input, by field.
    answer: dict[str, Any] = {}  # What `predict_step` made of it, by key.


class Evaluation(Document):
    id: str
    time: float
    checkpoint: Saved
    split: str
    examples: int
    data: str  # The fingerprint of what was scored.
    content: str | None = None  # Of the examples themselves, whatever the recipe calls them. None if not known.
    opened: dict[str, str] = {}  # The files that the recipe read, with what shows that each is unchanged.
    probe: dict[str, float] = {}  # Sums of the outputs for the first few examples.
    accepted: tuple[str, ...] = ()  # With "state", the model was not checked to be the one that was saved.
    code: Code
    params: dict[str, Any]
    snapshot: Any = None
    as_of: datetime | None = None  # Of the job that made it. A later job may find that it still holds.
    metrics: dict[str, float]
    intervals: dict[str, Interval | None]
    group_by: str | None = None  # As was asked.
    groups: int | None = None  # How many there are, where examples belong together.
    reasons: dict[str, str] | None = None  # Why a metric has no interval. None in an evaluation that never says.
    terms: Terms = {}  # For paired comparisons.
    sliced_by: tuple[str, ...] = ()  # As was asked. A champion's older code may not return them all.
    slices: dict[str, dict[str, SliceScores]] = {}  # By key, and then by its value.
    shows_examples: bool | None = None  # Whether its report and inputs do. With None they do, though nobody asked.
    seconds: float = 0
    workers: list[dict[str, Any]]
    table: File | None = None
    flow_run: FlowRun | None = None
    user: str | None = None


@dataclass(frozen=True)
class StoredEvaluation:
    run: StoredRun
    folder: Location
    record: Evaluation

    @property
    def checkpoint(self) -> StoredCheckpoint:
        return StoredCheckpoint(self.run, self.record.checkpoint)

    @property
    def table_file(self) -> Location:
        return self.folder / "examples.parquet"

    @property
    def report_file(self) -> Location:
        return self.folder / "report.html"

    def read_table(self) -> memoryview:
        """The Parquet file of per-example results, verified."""
        assert self.record.table is not None
        data = memoryview(bytearray(self.record.table.size))
        if not self.table_file.read_into([data]) or checksum([data]) != self.record.table.checksum:
            raise KeepbestError(f"{self.table_file} is damaged. Score the checkpoint again with --force.")
        return data

    def read_inputs(self) -> Inputs:
        data = (file := self.folder / "inputs.json").read_if_present()
        return Inputs() if data is None else Inputs.parse(data, file)

    def to_json(self) -> dict[str, Any]:
        record = self.record
        return {
            "id": record.id,
            "uri": self.folder.uri,
            "checkpoint": self.checkpoint.to_json(),
            "split": record.split,
            "examples": record.examples,
            "data": record.data,
            "metrics": json_numbers(record.metrics),
            "intervals": _json_intervals(record.intervals),
            "reasons": record.reasons or {},
            "groups": record.groups,
            "slices": {
                key: {label: one.to_json() for label, one in some.items()} for key, some in record.slices.items()
            },
            "workers": record.workers,
            "accepted": list(record.accepted),
        }


def keep_evaluation(
    run: StoredRun, record: Evaluation, table: bytes | memoryview, inputs: Inputs | None = None
) -> StoredEvaluation:
    """In the store; for someone who may only read that, in their home folder."""
    record = record.but(table=File(size=len(table), checksum=checksum([table])))
    data = record.readable_bytes("the evaluation, with its parameters and snapshot")

    def write(root: Location) -> StoredEvaluation:
        stored = StoredEvaluation(run, root / record.checkpoint.id / record.id, record)
        stored.table_file.write([table])
        if inputs is not None:
            (stored.folder / "inputs.json").write([inputs.to_bytes()])
        (stored.folder / "evaluation.json").create(data)  # Last: this is what lists it.
        return stored

    in_store, at_home = _roots(run)
    now = read_run(run.folder)
    reason = f"{run} was deleted meanwhile."
    if now is not None and now.state.id == run.state.id:
        try:
            return write(in_store)
        except AccessDeniedError as error:
            reason = str(error)
    stored = write(at_home)
    log.warning("This evaluation is kept in %s, not in the store. %s", stored.folder, reason)
    return stored


def read_evaluation(run: StoredRun, folder: Location) -> StoredEvaluation | None:
    file = folder / "evaluation.json"
    data = file.read_if_present()
    return None if data is None else StoredEvaluation(run, folder, Evaluation.parse(data, file))


def evaluations_of(run: StoredRun, checkpoint_id: str | None = None) -> list[StoredEvaluation]:
    """Of one checkpoint, or of all that the run ever had. Oldest first."""
    in_store, at_home = _roots(run)
    if checkpoint_id:
        parents = [in_store / checkpoint_id, at_home / checkpoint_id]
    else:
        parents = [in_store / name for name in in_store.folders()]
    found = (read_evaluation(run, parent / name) for parent in parents for name in parent.folders())
    return sorted((stored for stored in found if stored), key=lambda stored: stored.record.time)


def find_evaluations(
    checkpoint: StoredCheckpoint, split: str, params: Mapping[str, Any] | None = None, code: str | None = None
) -> list[StoredEvaluation]:
    """Those on this split with these parameters, by default the run's own. Newest first.

    With the digest of a `code`, only that code's. Whether one still holds for today's data, only a worker can tell.
    """
    wanted = (checkpoint.params or {}) if params is None else params
    return [
        stored
        for stored in reversed(evaluations_of(checkpoint.run, checkpoint.saved.id))
        if stored.record.split == split
        and code in (None, stored.record.code.digest)
        and all(alike(stored.record.params.get(name, value), value) for name, value in wanted.items())
    ]


def _roots(run: StoredRun) -> tuple[Location, Location]:
    return run.folder / "evaluations", Location(str(home_path("evaluations")))
