"""Per-example results as Parquet: `id`, `key`, and for each output `name`, `name:count` or `name:input0`..."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from keepbest.results.columns import Columns
from keepbest.store.evaluations import StoredEvaluation


def to_arrow(array: np.ndarray) -> Any:
    """One row per example. Further dimensions become nested lists."""
    if array.ndim == 1:
        return pa.array(array)
    rows, width = array.shape[:2]
    return pa.LargeListArray.from_arrays(
        np.arange(rows + 1) * width, to_arrow(array.reshape(rows * width, *array.shape[2:]))
    )


def to_parquet(columns: Mapping[tuple[str, str], np.ndarray]) -> bytes:
    fields: dict[str, Any] = {}
    arrays = []
    for (key, role), values in columns.items():
        name = role if not key else key if role in ("value", "note") else f"{key}:{role}"
        while name in fields:
            name += "_"
        arrays.append(to_arrow(values))
        fields[name] = pa.field(name, arrays[-1].type, metadata={"key": key, "role": role})
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_arrays(arrays, schema=pa.schema(fields.values())), buffer, row_group_size=2**16)
    return buffer.getvalue()


def read_columns(evaluation: StoredEvaluation) -> Columns:
    """All but the inputs of whole-split metrics, which can be large and are summed up by their terms."""
    file = pq.ParquetFile(pa.BufferReader(pa.py_buffer(evaluation.read_table())))
    meanings = {
        field.name: (field.metadata[b"key"].decode(), field.metadata[b"role"].decode()) for field in file.schema_arrow
    }
    table = file.read([name for name, (_, role) in meanings.items() if not role.startswith("input")])
    return {meanings[name]: table[name].to_numpy() for name in table.column_names}
