"""What a run's journal and its start records hold. docs/format.md describes each field."""

from datetime import datetime
from typing import Any, Literal

from keepbest.store.documents import Document, Record, RelativePath
from keepbest.store.names import split_of

Mode = Literal["min", "max"]
Outcome = Literal["finished", "failed", "stopped"]


class Saved(Record):
    """A committed checkpoint, with all that choosing between checkpoints needs."""

    id: str
    step: int
    epoch: int | None = None
    manifest: RelativePath
    time: float
    size: int = 0
    metrics: dict[str, float] = {}
    data: str | None = None  # The fingerprint of the data that the metrics were scored on.
    repeat: bool = False  # The run had been at this step before, so the step's plain URI is not this one's.
    data_by_split: dict[str, str] = {}  # Where several splits were scored. `data` is then that of the run's metric.
    awaits_scores: bool = False  # A detached validation has yet to score it.

    def data_of(self, metric: str) -> str | None:
        return self.data_by_split.get(split_of(metric, self.data_by_split) or "", self.data)


class Damaged(Record):
    checkpoint: Saved
    reason: str


class Extreme(Record):
    """The lowest or highest value of a metric among the pruned checkpoints."""

    metric: str
    mode: Mode
    data: str | None
    value: float
    step: int


class Pin(Record):
    checkpoint: str
    holder: str
    until: float | None  # An alias's pin has no end.
    since: float = 0


class Owner(Record):
    token: str
    since: float
    host: str
    machine: str  # Equal only where process ids mean the same thing.
    pid: int
    process_start: float


class Attempt(Record):
    """One start of a worker group. What earlier attempts logged after `from_step` is superseded."""

    number: int
    from_step: int | None = None  # None until it has restored.
    workers: int = 1
    mark: str | None = None  # Random. In its files' names, it sets them apart from any other run's in this folder.
    withdrawn: bool = False  # Nothing that it logged counts: it failed to extend a run, or only fences a lost one.
    bypassed: bool = False  # Nor does it count while the run goes on from a later step of an earlier attempt.


class DataSample(Record):
    """Identifies training data: its length, and a digest of `sampled` of its examples."""

    length: int | None
    sampled: int
    digest: str
    columns: dict[str, str] = {}  # Of Ray Data, in the digest's place: a sum over all rows for each column.


class Overlap(Record):
    """So many `examples`, out `of` those compared, are also among so many of the `training` data's."""

    examples: int
    of: int
    training: int
    positions: tuple[int, ...] = ()  # Of the first few.


class Link(Record):
    """Another checkpoint, as lineage."""

    uri: str
    id: str


class Fork(Link):
    run: str  # As experiment/run.
    step: int


class Difference(Record):
    then: Any = None
    now: Any = None


class Change(Record):
    """A run went on after `step` with other settings. The last three fields are what held before."""

    step: int
    attempt: int  # The first that had the new settings.
    time: float
    what: dict[str, Difference]  # By the key that `accept` has for it.
    start: RelativePath | None = None  # None where a fork differs from its parent.
    params: dict[str, Any] | None = None
    training_data: DataSample | None = None


class Rung(Record):
    """Where halving paused a trial, and its best score up to there."""

    step: int
    score: float


class Trial(Record):
    """A run's place in a sweep."""

    sweep: str
    number: int
    values: dict[str, Any]
    design: dict[str, Any]  # The config's `sweep` block.
    rungs: tuple[Rung, ...] = ()
    is_hopeless: bool = False  # It failed by itself, and would again.


class Ingredient(Link):
    run: str  # As experiment/run.
    step: int


class RunState(Record):
    id: str
    experiment: str
    run: str
    created: float
    status: Literal["running", "removed"] | Outcome  # Removed: its files are still being deleted.
    message: str = ""
    ended: float | None = None
    owner: Owner
    start: RelativePath
    params: dict[str, Any] | None = None
    metric: str | None = None
    mode: Mode | None = None
    as_of: datetime | None = None  # A copy of the start's.
    is_import: bool = False
    total_steps: int | None = None
    training_data: DataSample | None = None
    overlap: Overlap | None = None  # Between the validation data and the training data.
    fork: Fork | None = None
    trial: Trial | None = None
    ingredients: tuple[Ingredient, ...] = ()  # Of an average.
    changes: tuple[Change, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    checkpoints: tuple[Saved, ...] = ()
    damaged: tuple[Damaged, ...] = ()
    pruned: tuple[Extreme, ...] = ()
    removed_step: int = -1  # The highest that was unlisted by hand. Its plain URI, and those below, stay taken.
    removed: tuple[str, ...] = ()  # The ids that `rm` took, which may go though no other checkpoint outdoes them.
    pins: tuple[Pin, ...] = ()
    borrowed: tuple[RelativePath, ...] = ()  # The files of the experiment's pool that it may refer to.
    tags: dict[str, str] = {}
    note: str = ""
    seconds: dict[str, float] = {}  # Where the last attempt's time went.
    advice: tuple[str, ...] = ()  # What held that attempt up, if anything did, and the remedy.

    @property
    def attempt(self) -> int:
        return self.attempts[-1].number if self.attempts else 0

    @property
    def step(self) -> int:
        return self.checkpoints[-1].step if self.checkpoints else 0

    @property
    def kept(self) -> tuple[Saved, ...]:
        """Every checkpoint whose files stay: the listed ones, and those marked as damaged."""
        return (*self.checkpoints, *(damaged.checkpoint for damaged in self.damaged))

    @property
    def unscored(self) -> list[Saved]:
        return [saved for saved in self.checkpoints if saved.awaits_scores]

    def pinned(self, now: float) -> set[str]:
        return {pin.checkpoint for pin in self.pins if pin.until is None or pin.until > now}


class Code(Record):
    """Where a recipe or a training function comes from."""

    name: str
    module: str
    root: str | None = None  # The folder that `files` are relative to; None for an installed module or a run's copy.
    is_installed: bool = False  # Its package is among the libraries, and `files` are relative to their folder.
    file: RelativePath | None = None
    files: dict[RelativePath, str] = {}  # With their checksums.
    include: tuple[str, ...] = ()  # The patterns, relative to `root`, that added to `files`.
    digest: str
    meaning: str | None = None  # A digest that comments, docstrings and formatting do not change.

    def __str__(self) -> str:
        return f"{self.root}/{self.file}:{self.name}" if self.root else f"{self.module}:{self.name}"


def opened_path(path: str, checksum: str) -> str:
    return f"code/{checksum[:16]}/{path}"


def stored_path(code: Code, path: str) -> str:
    return f"code/{code.digest[:16]}/{path}"


class FlowRun(Record):
    id: str
    name: str
    url: str | None = None


class Start(Document):
    """What a run was started, resumed or extended with. The state names the newest."""

    time: float
    config: dict[str, Any] = {}
    seed: int | None = None
    code: Code | None = None
    project: str | None = None  # The folder that the job was started in, or else that of its config.
    snapshot: Any = None
    parent: Link | None = None
    git: dict[str, Any] | None = None
    packages: dict[str, str] = {}
    imports: tuple[str, ...] = ()  # The top-level modules of libraries that the code names or has loaded.
    user: str | None = None
    flow_run: FlowRun | None = None
    metric: str | None = None  # With `mode`, a copy of the state's, from which a lost journal is rebuilt.
    mode: Mode | None = None

    @property
    def as_of(self) -> datetime | None:
        return datetime.fromisoformat(given) if (given := self.config.get("as_of")) else None

    @property
    def records_metric(self) -> bool:
        """In format 1, only the journal had that of someone's own loop."""
        return "metric" in self.model_fields_set or "checkpoint" in self.config

    @property
    def recipe(self) -> Code | None:
        """None for a run of a training function or of someone's own loop."""
        return None if self.config.get("function") else self.code


def shown(as_of: datetime) -> str:
    """As a config would give it."""
    return as_of.replace(tzinfo=None).isoformat().removesuffix("T00:00:00")


def as_json(as_of: datetime | None) -> str | None:
    return as_of.isoformat() if as_of else None
