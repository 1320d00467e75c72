"""Parquet files as a stream of rows, of which each worker reads its own stretch."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from keepbest.data.splits import share_of
from keepbest.errors import InputError, StoreError
from keepbest.store.location import Location


def list_parquet(source: Location) -> dict[str, int]:
    """A file, or every .parquet file below a folder, with its number of rows."""
    paths = [path for path in sorted(source.walk()) if path.endswith(".parquet") and not _is_hidden(path)]
    counts = {}
    for uri in [(source / path).uri for path in paths] or [source.uri]:
        try:
            with _open(uri) as file:
                counts[uri] = file.metadata.num_rows
        except (StoreError, OSError, pa.ArrowException) as error:
            if isinstance(error.__cause__ or error, FileNotFoundError | IsADirectoryError):
                raise InputError(f"There is no Parquet file at or below {source}.") from None
            raise InputError(f"Cannot read {uri} as Parquet: {error}") from None
    if not sum(counts.values()):
        raise InputError(f"{source} has no rows.")
    return counts


class ParquetRows:
    """A row's id is its "id" column; without one, its position in the files taken in name order."""

    def __init__(self, files: Mapping[str, int], rank: int, ranks: int) -> None:
        self._files = files
        self.total: int | None = sum(files.values())
        self._start, self._stop = share_of(self.total, rank, ranks)

    def rows(self, count: int) -> Iterator[list[dict[str, Any]]]:
        first = 0
        for uri, length in self._files.items():
            if first < self._stop and first + length > self._start:
                with _open(uri) as file:
                    yield from self._rows_of(file, first, count)
            first += length

    def _rows_of(self, file: Any, position: int, count: int) -> Iterator[list[dict[str, Any]]]:
        for group in range(file.num_row_groups):
            at, position = position, position + file.metadata.row_group(group).num_rows
            if at >= self._stop or position <= self._start:
                continue
            for batch in file.iter_batches(count * max(1, 4096 // count), [group], use_threads=False):
                start, stop = max(self._start, at), min(self._stop, at + len(batch))
                if start < stop:
                    mine = batch.slice(start - at, stop - start)
                    columns = {"id": range(start, stop)} | {name: _values(mine[name]) for name in mine.schema.names}
                    rows = rows_of(columns)
                    yield from (rows[begin : begin + count] for begin in range(0, len(rows), count))
                at += len(batch)
                if at >= self._stop:
                    return


def rows_of(columns: Mapping[str, Sequence[Any] | np.ndarray]) -> list[dict[str, Any]]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _values(column: Any) -> Any:
    """Lists of numbers become arrays, and text and times become strings, so that the default collate takes them."""
    kind = column.type
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        column = column.cast(pa.string())
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return [_array(row) for row in column.to_numpy(zero_copy_only=False)]
    return np.array(column.to_numpy(zero_copy_only=False)) if pa.types.is_floating(kind) else column.to_pylist()


def _array(row: Any) -> Any:
    if row is None or row.dtype != object:
        return None if row is None else row.copy()  # Arrow's memory is read-only, which torch warns about.
    inner = [_array(value) if isinstance(value, np.ndarray) else value for value in row]
    regular = len({value.shape if isinstance(value, np.ndarray) else None for value in inner} - {None}) == 1
    return np.stack(inner) if regular else inner


@contextlib.contextmanager
def _open(uri: str) -> Iterator[Any]:
    with Location(uri).open() as file:
        yield pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)


def _is_hidden(path: str) -> bool:
    return any(part.startswith((".", "_")) for part in path.split("/"))
