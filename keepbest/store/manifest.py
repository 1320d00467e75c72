"""A checkpoint's manifest, and the description of each of its items."""

from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt

from keepbest.store.documents import Document, Record, RelativePath
from keepbest.store.records import Saved

Kind = Literal["module", "optimizer", "scheduler", "state", "files", "loop"]


class File(Record):
    size: NonNegativeInt
    checksum: str
    pooled: bool = False  # If the run's folder lacks it, it has the same path in the experiment's.


class Item(Record):
    kind: Kind
    per_rank: bool = False
    index: RelativePath  # The item's `Index`.
    files: dict[RelativePath, File]  # Relative to the run's folder; the index is one of them.


class OpenedFile(Record):
    checksum: str
    is_data: bool = False  # Only `dataset` reads it, so a resume judges it by the examples that come of it.


class CanaryResult(Record):
    values: tuple[float, ...]  # A score for each example, or one weighted mean of a metric's inputs or state.
    is_whole: bool  # Whether it came of whole numbers, such as hits, which a near tie can flip.


class Canary(Record):
    """What the first few validation examples scored when the checkpoint was saved."""

    split: str = "val"
    size: int  # How many examples were asked for.
    keys: tuple[str, ...]  # Hashes that tell whether the examples are still the same.
    results: dict[str, CanaryResult]
    arithmetic: str | None = None  # The kind of CPU, torch's version and the precision. None on a GPU.
    is_random: bool = False  # Whether `eval_step` drew random numbers.


class Field(Record):
    """How a recipe's own examples hold one of their values."""

    holder: Literal["tensor", "array", "plain"]
    dtype: str | None = None  # None where that is not known, or is not always the same.
    is_scalar: bool = False  # Of a tensor or an array.
    is_large: bool = False  # It has whole numbers that a float cannot hold.
    zone: str | None = None  # Of a time, or "any" where they have several.
    gap: Literal["none", "nan", "nat", "na", "absent", "empty"] | None = None  # What stands for a missing value.


class Manifest(Document):
    """Its checksum is the checkpoint's id."""

    max_bytes: ClassVar[int] = 64 * 2**20

    step: int
    epoch: int | None = None
    attempt: int
    time: float
    workers: int = 1
    metrics: dict[str, float] = {}
    data: str | None = None
    data_by_split: dict[str, str] = {}
    seed: int | None = None
    shuffle: int | None = None
    recipe: str | None = None
    params: dict[str, Any] | None = None
    start: RelativePath | None = None
    opened: dict[RelativePath, OpenedFile] = {}  # Small files beside the code that the recipe has read.
    data_files: dict[str, str] = {}  # Those that the training data came from, each with its size and checksum.
    fields: dict[str, Field] = {}  # Of the training examples, if those are dicts.
    canary: Canary | None = None
    awaits_scores: bool = False  # Its scores are in a file of their own, once a detached validation has taken them.
    items: dict[str, Item]

    @property
    def files(self) -> dict[str, File]:
        return {path: file for item in self.items.values() for path, file in item.files.items()}

    def as_saved(self, checksum: str, path: str) -> Saved:
        size = sum(file.size for file in self.files.values())
        facts = self.model_dump(include={"step", "epoch", "time", "metrics", "data", "data_by_split", "awaits_scores"})
        return Saved(id=checksum, manifest=path, size=size, **facts)


class LateScores(Document):
    """The fields that a manifest would have had, had its checkpoint been validated before it was saved."""

    metrics: dict[str, float] = {}
    data: str | None = None
    data_by_split: dict[str, str] = {}
    canary: Canary | None = None

    def given_to(self, saved: Saved) -> Saved:
        return saved.but(metrics=self.metrics, data=self.data, data_by_split=self.data_by_split, awaits_scores=False)


class Slice(Record):
    """Elements `start` to `stop` of a tensor in row-major order, at a byte offset of a file."""

    file: RelativePath
    offset: NonNegativeInt
    start: NonNegativeInt
    stop: NonNegativeInt
    digest: str | None = None  # Of these bytes alone, for weights that a later checkpoint may share.


class TensorEntry(Record):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    slices: tuple[Slice, ...] = ()


class Part(Record):
    """An item's state as tagged JSON, with the tensors that it refers to."""

    state: Any
    tensors: dict[str, TensorEntry]
    rebound: tuple[str, ...] | None = None  # Of a `State`: the places that no longer hold the object they began with.


class Index(Record):
    parts: tuple[Part, ...]  # One, or one per rank.
