"""Predictions, written in parts while they are made."""

import dataclasses
import math
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from keepbest.config.values import TableFormat
from keepbest.data.splits import Split
from keepbest.data.tables import Table, TableRows
from keepbest.errors import InputError
from keepbest.evaluation.evaluate import counting
from keepbest.evaluation.formats import encoded, refuse_bytes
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
    task: Task,
    table: Table | None,
    out: Location,
    prefix: str,
    format: TableFormat,
    code: UsersCode,
    context: WorkerContext,
) -> list[dict[str, Any]]:
    """Each worker's rows and parts, whose names start with `prefix`. A `table` stands in for the split."""
    peers = context.peers
    checkpoint = peers.each(lambda: resolution.follow(task.checkpoint))
    if table:
        rows = TableRows(table, checkpoint.manifest.fields, peers.rank, peers.size)
        context = dataclasses.replace(context, streams={task.split: rows})
    parts = _Parts(out, f"{prefix}{peers.share(uuid.uuid4().hex[:4])}-r{peers.rank:03d}")  # New for each attempt.
    with restoring(code.value, task, checkpoint, context) as recipe:
        split = Split(recipe, task.split, context, math.ceil(task.batch_size / peers.size), purpose="prediction")
    for block, output in split.run(recipe.predict_step, counting(split)):
        parts.add(found := to_table(block.ids, output))
        refuse_bytes(found.schema, format)
    parts.flush()
    schemas = [schema.empty_table() for some in peers.gather(list(dict.fromkeys(parts.schemas))) for schema in some]
    if schemas:
        parts.finish(_joined(schemas).schema, format)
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
            raise InputError(f'predict_step\'s "{key}" cannot be a column: {error}') from None
    return to_arrow(per_example("predict_step", key, value, size))


class _Parts:
    """They are Parquet until `finish`."""

    def __init__(self, out: Location, stem: str) -> None:
        self.names: list[str] = []
        self.schemas: list[Any] = []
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
        self.schemas.append(table.schema)
        self.names.append(f"{self._stem}-{len(self.names):05d}.parquet")
        (self._out / self.names[-1]).write([encoded(table, "parquet")])
        self._merged, self._recent, self._bytes = [], [], 0

    def finish(self, schema: Any, format: TableFormat) -> None:
        """Only the last row settles the schema, so the parts that have another are written again."""
        for number, name in enumerate(list(self.names)):
            if format != "parquet" or self.schemas[number] != schema:
                with (self._out / name).open() as file:
                    table = _joined([schema.empty_table(), pq.read_table(file)]).cast(schema)
                self.names[number] = f"{self._stem}-{number:05d}{'w' * (format == 'parquet')}.{format}"
                (self._out / self.names[number]).write([encoded(table, format)])
                (self._out / name).delete()


def _joined(tables: list[Any]) -> Any:
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise InputError(f"predict_step's outputs change type between batches: {error}") from None
