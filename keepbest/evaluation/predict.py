"""Predictions, written as Parquet parts while they are made."""

import dataclasses
import io
import math
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from keepbest.data.parquet import ParquetRows
from keepbest.data.splits import Split
from keepbest.errors import InputError
from keepbest.evaluation.evaluate import counting
from keepbest.evaluation.outputs import per_example
from keepbest.evaluation.restore import Task, restoring
from keepbest.recipe.context import WorkerContext
from keepbest.recipe.importing import UsersCode
from keepbest.results.tables import to_arrow
from keepbest.store import resolution
from keepbest.store.location import Location

PART_BYTES = 16 * 2**20
# Small arrays that live long pin the freed memory of whole batches around them, so they are merged early.
_MERGED_BATCHES = 16


def predict_checkpoint(
    task: Task, files: Mapping[str, int] | None, out: Location, prefix: str, code: UsersCode, context: WorkerContext
) -> list[dict[str, Any]]:
    """Each worker's rows and parts, whose names start with `prefix`. Parquet `files` stand in for the split."""
    peers = context.peers
    if files:
        context = dataclasses.replace(context, streams={task.split: ParquetRows(files, peers.rank, peers.size)})
    checkpoint = peers.each(lambda: resolution.follow(task.checkpoint))
    parts = _Parts(out, f"{prefix}{peers.share(uuid.uuid4().hex[:4])}-r{peers.rank:03d}")  # New for each attempt.
    with restoring(code.value, task, checkpoint, context) as recipe:
        split = Split(recipe, task.split, context, math.ceil(task.batch_size / peers.size), purpose="prediction")
    for block, output in split.run(recipe.predict_step, counting(split)):
        parts.add(to_table(block.ids, output))
    parts.flush()
    return peers.gather(
        {"rank": peers.rank, "device": str(context.device), "examples": parts.rows, "files": parts.names}
    )


def to_table(ids: Sequence[Any], output: Any) -> Any:
    columns = dict(output) if isinstance(output, Mapping) else {"prediction": output}
    if "id" in columns:
        raise InputError('predict_step returns "id", which is the column that identifies each row. Rename it.')
    return pa.table({"id": list(ids)} | {str(key): _column(key, value, len(ids)) for key, value in columns.items()})


def _column(key: str, value: Any, size: int) -> Any:
    if isinstance(value, list | tuple) and len(value) == size:  # Its entries may differ in length.
        try:
            return pa.array([entry.tolist() if hasattr(entry, "tolist") else entry for entry in value])
        except pa.ArrowException as error:
            raise InputError(f'predict_step\'s "{key}" cannot be a Parquet column: {error}') from None
    return to_arrow(per_example("predict_step", key, value, size))


class _Parts:
    def __init__(self, out: Location, stem: str) -> None:
        self.names: list[str] = []
        self.rows = 0
        self._out, self._stem = out, stem
        self._recent: list[Any] = []
        self._merged: list[Any] = []
        self._bytes = 0

    def add(self, table: Any) -> None:
        self._recent.append(table)
        self._bytes += table.nbytes
        self.rows += len(table)
        if self._bytes >= PART_BYTES:
            self.flush()
        elif len(self._recent) == _MERGED_BATCHES:
            self._merged.append(_joined(self._recent).combine_chunks())
            self._recent = []

    def flush(self) -> None:
        if not (self._merged or self._recent):
            return
        table = _joined(self._merged + self._recent)
        pq.write_table(table, buffer := io.BytesIO())
        self.names.append(f"{self._stem}-{len(self.names):05d}.parquet")
        (self._out / self.names[-1]).write([buffer.getbuffer()])
        self._merged, self._recent, self._bytes = [], [], 0


def _joined(tables: list[Any]) -> Any:
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"predict_step's outputs change type between batches: {error}") from None
