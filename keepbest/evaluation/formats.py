"""A table of predictions as the bytes of a Parquet, CSV or JSON Lines file."""

import io
import json
import math
from datetime import date, time
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from keepbest.config.values import TableFormat
from keepbest.errors import InputError


def encoded(table: Any, format: TableFormat) -> memoryview:
    """In CSV, a list is the JSON of it."""
    buffer = io.BytesIO()
    if format == "parquet":
        pq.write_table(table, buffer)
    elif format == "jsonl":
        buffer.writelines(f"{_json(row)}\n".encode() for batch in table.to_batches(1024) for row in batch.to_pylist())
    else:
        for at, field in enumerate(table.schema):
            if pa.types.is_nested(field.type):
                cells = [None if cell is None else _json(cell) for cell in table[at].to_pylist()]
                table = table.set_column(at, field.name, pa.array(cells, pa.string()))
        pyarrow.csv.write_csv(table, buffer)
    return buffer.getbuffer()


def refuse_bytes(schema: Any, format: TableFormat) -> None:
    for field in schema if format != "parquet" else ():
        if "binary" in str(field.type):
            raise InputError(f'predict_step\'s "{field.name}" is bytes, which {format} cannot hold. Write Parquet.')


def _json(value: Any) -> str:
    return json.dumps(_finite(value), ensure_ascii=False, default=_as_text)


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {name: _finite(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [*map(_finite, value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_text(value: Any) -> str:
    return value.isoformat() if isinstance(value, date | time) else str(value)
