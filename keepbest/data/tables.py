"""Parquet, CSV and JSON Lines files as a stream of rows, of which each worker reads its own stretch."""

import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

from keepbest.data.fields import Typing
from keepbest.data.splits import share_of
from keepbest.errors import InputError, StoreError, shortened
from keepbest.store.location import Location
from keepbest.store.manifest import Field

_ENDINGS = {"parquet": "Parquet", "csv": "CSV", "tsv": "CSV", "jsonl": "JSON Lines", "ndjson": "JSON Lines"}
_ADVICE = {
    "Parquet": "A CSV or JSON Lines file needs a name that ends in .csv, .tsv or .jsonl.",
    "CSV": "Save it as UTF-8, with the names of the columns in its first row.",
    "JSON Lines": "Save it as UTF-8, with one object on each line and one type under each key.",
}
_BLOCK_BYTES = 4 * 2**20
_LONGEST_LINE = 64 * 2**20
_MISSING = pa.array([*pyarrow.csv.ConvertOptions().null_values, "None", "<NA>"])  # As pandas has them.


@dataclass(frozen=True)
class Table:
    """The files of an input, in name order, as one pass over them has found them."""

    lengths: dict[str, int]  # By URI.
    partitions: dict[str, dict[str, Any]]  # The columns that each file has from its folders' names.
    types: dict[str, Any]  # Of the text files' columns, such that every row fits. None where training says.


def survey(source: Location, fields: Mapping[str, Field]) -> Table:
    """A file, or those below a folder. Where that has Parquet files, it is those."""
    paths = [path for path in sorted(source.walk()) if _ending(path) and not _is_hidden(path)]
    paths = [path for path in paths if _ending(path) == "parquet"] or paths
    lengths, types = {}, dict[str, Any]()
    for uri in [(source / path).uri for path in paths] or [source.uri]:
        with _reading(uri, source) as file:
            if _format(uri) == "Parquet":
                lengths[uri] = pq.ParquetFile(file).metadata.num_rows
                continue
            lengths[uri] = 0
            for block in _csv(uri, file) if _format(uri) == "CSV" else _json(uri, file, {}):
                if not lengths[uri]:
                    _refuse_a_wrong_header(block, fields)
                lengths[uri] += len(block)
                for name in block.schema.names:
                    if name in fields:
                        types[name] = None
                    else:
                        kind = _type_of_text(block[name]) if _format(uri) == "CSV" else block[name].type
                        types[name] = _wider(types.get(name, pa.null()), kind)
    if not sum(lengths.values()):
        raise InputError(f"{source} has no rows.")
    return Table(lengths, _partitions(source, list(lengths), fields), types)


class TableRows:
    """A row's id is its "id" column; without one, its position in the files."""

    def __init__(self, table: Table, fields: Mapping[str, Field], rank: int, ranks: int) -> None:
        self._table, self._typing = table, Typing(fields)
        self.total: int | None = sum(table.lengths.values())
        self._start, self._stop = share_of(self.total, rank, ranks)

    def rows(self, count: int) -> Iterator[list[dict[str, Any]]]:
        first = 0
        for uri, length in self._table.lengths.items():
            if first < self._stop and first + length > self._start:
                for rows in self._rows_of(uri, first, count * max(1, 4096 // count)):
                    yield from (rows[begin : begin + count] for begin in range(0, len(rows), count))
            first += length

    def _rows_of(self, uri: str, first: int, most: int) -> Iterator[list[dict[str, Any]]]:
        with _reading(uri) as file:
            for at, block in self._blocks(uri, file, first, most):
                for start in range(max(self._start, at), stop := min(self._stop, at + len(block)), most):
                    mine = block.slice(start - at, min(most, stop - start))
                    columns = {name: [value] * len(mine) for name, value in self._table.partitions[uri].items()}
                    columns |= {name: self._values(uri, name, mine[name]) for name in mine.schema.names}
                    yield [{"id": number} | row for number, row in enumerate(self._typing.rows(columns), start)]
                if at + len(block) >= self._stop:
                    return

    def _blocks(self, uri: str, file: Any, at: int, most: int) -> Iterator[tuple[int, Any]]:
        """Each with the position of its first row."""
        if _format(uri) != "Parquet":
            blocks = _csv(uri, file) if _format(uri) == "CSV" else _json(uri, file, self._table.types)
        else:
            parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
            lengths = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
            skipped = int(np.searchsorted(np.cumsum(lengths), self._start - at, "right"))
            at += sum(lengths[:skipped])
            groups = range(skipped, len(lengths))
            blocks = (block for group in groups for block in parquet.iter_batches(most, [group], use_threads=False))
        for block in blocks:
            yield at, block
            at += len(block)

    def _values(self, uri: str, name: str, column: Any) -> Any:
        field = self._typing.fields.get(name)
        if _format(uri) == "CSV":
            kind = self._table.types.get(name) or pa.string()
            is_text = kind == pa.string() if field is None else field.dtype in ("str", None)
            if not is_text or (field and field.gap in ("nan", "na")):
                column = _with_gaps(column).cast(kind)
            elif field and field.gap in ("none", "absent"):
                column = pc.if_else(pc.equal(column, ""), None, column)
        kind = column.type
        if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
            is_plain = field is not None and field.dtype == "list"
            return column.to_pylist() if is_plain else [_array(row) for row in column.to_numpy(zero_copy_only=False)]
        if field is None and (pa.types.is_temporal(kind) or pa.types.is_decimal(kind)):
            column = column.cast(pa.string())  # So that the default collate takes them.
        is_numbers = field is None and pa.types.is_floating(kind)
        return np.array(column.to_numpy(zero_copy_only=False)) if is_numbers else column.to_pylist()


def _refuse_a_wrong_header(block: Any, fields: Mapping[str, Field]) -> None:
    """A `collate` that allows for missing columns would take such a file without a word."""
    absent = {name.casefold(): name for name in fields if name not in block.schema.names}
    for name in (name for name in block.schema.names if name not in fields and name.casefold() in absent):
        raise InputError(f'the column "{name}" was "{absent[name.casefold()]}" in training. Rename it')
    for number, row in enumerate(block.slice(0, 10).to_pylist() if len(absent) == len(fields) else (), 2):
        if sum(isinstance(cell, str) and cell in fields for cell in row.values()) > 1:
            raise InputError(f"the names of the columns are in row {number}. Remove the rows above it")


def _array(row: Any) -> Any:
    """Lists of numbers become arrays, which the default collate stacks."""
    if row is None or row.dtype != object:
        return None if row is None else row.copy()  # Arrow's memory is read-only, which torch warns about.
    inner = [_array(value) if isinstance(value, np.ndarray) else value for value in row]
    regular = len({value.shape if isinstance(value, np.ndarray) else None for value in inner}) == 1
    return np.stack(inner) if regular and isinstance(inner[0], np.ndarray) else inner


def _csv(uri: str, file: Any) -> Iterator[Any]:
    """Every column is text, since a type that is taken from the first rows may not fit the later ones."""
    lines = io.BufferedReader(_unpacked(uri, file))
    header = lines.peek().lstrip().partition(b"\n")[0]
    delimiter = "\t" if _ending(uri) == "tsv" else next((one for one in ",;\t" if one.encode() in header), ",")
    parse = pyarrow.csv.ParseOptions(
        delimiter=delimiter,
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
    )
    read = pyarrow.csv.ReadOptions(use_threads=False, block_size=_BLOCK_BYTES)
    convert = pyarrow.csv.ConvertOptions(default_column_type=pa.string())
    reader = pyarrow.csv.open_csv(lines, read, parse, convert)
    names = [name.strip() for name in reader.schema.names]
    if "\0" in "".join(names):
        raise ValueError("its header is not UTF-8")
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f'it has two columns named "{twice[0]}"')
    for block in reader:
        filled = pa.array(np.any([pc.binary_length(column).to_numpy() for column in block.columns], axis=0))
        named = block.rename_columns(names).select([at for at, name in enumerate(names) if name])
        yield named.filter(filled) if len(names) > 1 else named  # A spreadsheet leaves rows of commas alone.


def _json(uri: str, file: Any, types: Mapping[str, Any]) -> Iterator[Any]:
    """Text stays text, where Arrow would make times of it."""
    lines = io.BufferedReader(_unpacked(uri, file))
    while data := lines.read(_BLOCK_BYTES) + lines.readline(_LONGEST_LINE):
        if data.strip():
            read = pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1)
            block = pyarrow.json.read_json(pa.BufferReader(data), read)
            wanted = pa.schema({one.name: types.get(one.name) or _with_text(one.type) for one in block.schema})
            if wanted != block.schema:
                parse = pyarrow.json.ParseOptions(pa.schema(one for one in wanted if one.type != pa.null()))
                block = pyarrow.json.read_json(pa.BufferReader(data), read, parse)
            for name in (name for name in types if name not in block.schema.names):
                block = block.append_column(name, pa.nulls(len(block), types[name]))
            block.validate(full=True)
            yield from block.to_batches()


def _with_text(kind: Any) -> Any:
    if pa.types.is_list(kind):
        return pa.list_(_with_text(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _with_text(field.type) for field in kind})
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _with_gaps(column: Any) -> Any:
    trimmed = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.is_in(trimmed, _MISSING), None, trimmed)


def _type_of_text(column: Any) -> Any:
    """A number with a zero before it, or with more digits than a number holds, is a code."""
    if not len(values := _with_gaps(column).drop_null()):
        return pa.null()
    if not pc.any(pc.match_substring_regex(values, r"^0[\dxX]|^\d{19}")).as_py():
        for kind in (pa.int64(), pa.float64(), pa.bool_()):
            with contextlib.suppress(pa.ArrowInvalid):
                return values.cast(kind).type
    return pa.string()


def _wider(first: Any, second: Any) -> Any:
    try:
        return pa.unify_schemas([pa.schema({"": one}) for one in (first, second)], promote_options="permissive")[0].type
    except pa.ArrowException:
        return pa.string()


def _partitions(source: Location, uris: Sequence[str], fields: Mapping[str, Field]) -> dict[str, dict[str, Any]]:
    """From folders such as region=north: those below the source, and those above it that name a column of training."""
    found: dict[str, dict[str, Any]] = {uri: {} for uri in uris}
    for uri in uris:
        for depth, folder in enumerate(uri.split("/")[:-1]):
            name, is_named, value = map(unquote, folder.partition("="))
            if is_named and (name in fields or depth > source.uri.count("/")):
                found[uri][name] = None if value == "__HIVE_DEFAULT_PARTITION__" else value
    for name in {name for columns in found.values() for name in columns} - fields.keys():
        values = pa.array([columns.get(name) for columns in found.values()], pa.string())
        if _type_of_text(values) == pa.int64():
            values = _with_gaps(values).cast(pa.int64())
        for columns, value in zip(found.values(), values.to_pylist(), strict=True):
            columns[name] = value
    return found


@contextlib.contextmanager
def _reading(uri: str, source: Location | None = None) -> Iterator[Any]:
    try:
        with Location(uri).open() as file:
            yield file
    except InputError as error:
        raise InputError(f"In {uri}, {error}.") from None
    except (StoreError, OSError, ValueError, pa.ArrowException) as error:
        if source and isinstance(error.__cause__ or error, FileNotFoundError | IsADirectoryError):
            raise InputError(f"There is no Parquet, CSV or JSON Lines file at or below {source}.") from None
        if isinstance(error, StoreError):
            raise
        advice = _ADVICE[_format(uri)] if _ending(uri) != "parquet" else "Write it again."
        cause = shortened(" ".join(str(error).split()), 300).rstrip(".")
        raise InputError(f"Cannot read {uri} as {_format(uri)}: {cause}. {advice}") from None


def _unpacked(uri: str, file: Any) -> Any:
    return pa.input_stream(pa.PythonFile(file, "r"), "gzip" if uri.lower().endswith(".gz") else None)


def _ending(path: str) -> str | None:
    ending = path.lower().removesuffix(".gz").rpartition(".")[2]
    return ending if ending in _ENDINGS else None


def _format(uri: str) -> str:
    return _ENDINGS[_ending(uri) or "parquet"]


def _is_hidden(path: str) -> bool:
    return any(part.startswith((".", "_")) and "=" not in part for part in path.split("/"))
