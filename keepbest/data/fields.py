"""How the rows of training held their values, and giving the rows of a file or a request the same types.

A reader decides whether a time is a `Timestamp` or text, and whether a gap is None or NaN. Training's reader is the
user's own, so what it made is recorded with each checkpoint.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
import torch

from keepbest.errors import InputError, shortened
from keepbest.store.manifest import Field

_MOST_FIELDS = 10_000
_EXACT = 2**53  # Below this, a float holds every whole number.
_PLAIN = {kind: kind.__name__ for kind in (bool, int, float, str, list, date, datetime, time, timedelta, Decimal)}
_OF_PANDAS = {"Timestamp", "Timedelta"}
_GAPS = {"NoneType": "none", "NaTType": "nat", "NAType": "na"}
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}

_Kind = tuple[str, str | None, str | None]  # A holder, its type, and a time's zone.


class RowTypes:
    """What has been seen of examples that are dicts."""

    def __init__(self) -> None:
        self.rows = 0
        self._kinds = defaultdict[Any, set[_Kind]](set)
        self._gaps = defaultdict[Any, set[str]](set)
        self._counts = defaultdict[Any, int](int)
        self._large: set[Any] = set()

    def note(self, example: Any) -> None:
        self.rows += 1
        for name, value in example.items() if isinstance(example, Mapping) else ():
            self._counts[name] += 1
            if gap := _gap_of(value):
                self._gaps[name].add(gap)
            else:
                self._kinds[name].add(_kind_of(value))
                if isinstance(value, str) and not value:
                    self._gaps[name].add("empty")
                elif isinstance(value, int | np.integer) and not -_EXACT < value < _EXACT:
                    self._large.add(name)

    def note_some(self, examples: Iterable[Any]) -> None:
        """For data that is only seen as it is trained on, whose steps this must not slow for long."""
        for example in examples if self.rows < 1024 else ():
            self.note(example)

    def fields(self) -> dict[str, Field]:
        found = {}
        for name in [name for name in self._counts if isinstance(name, str)][:_MOST_FIELDS]:
            gaps = self._gaps[name] | ({"absent"} if self._counts[name] < self.rows else set())
            gap: Any = next((one for one in ("none", "nan", "nat", "na", "absent", "empty") if one in gaps), None)
            found[name] = _field(self._kinds[name]).but(gap=gap, is_large=name in self._large)
        return found


def rows_of(columns: Mapping[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def field_of(value: Any) -> Field:
    return _field({_kind_of(value)})


class Typing:
    """A column that training did not have is left as it is."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.fields = fields
        # A column that showed no gap has its gaps as the others did, since one reader has made them all.
        self._is_none_a_gap = any(field.gap in ("none", "absent") for field in fields.values())

    def rows(self, columns: Mapping[str, Any]) -> list[dict[str, Any]]:
        typed = {name: self._column(name, values) for name, values in columns.items()}
        rows = rows_of(typed)
        for name in (name for name in typed if name in self.fields and self.fields[name].gap == "absent"):
            for row in (row for row in rows if row[name] is None):
                del row[name]
        return rows

    def row(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return self.rows({name: [value] for name, value in row.items()})[0] if row else {}

    def _column(self, name: str, values: Any) -> Any:
        if (field := self.fields.get(name)) is None:
            return values
        convert, gap, typed = _converter(field), self._gap(field), []
        for value in values:
            try:
                typed.append(gap if _gap_of(value) else value if torch.is_tensor(value) else convert(value))
            except (ValueError, TypeError, KeyError, ArithmeticError) as error:
                what = f'"{name}"' if name else "The input"
                raise InputError(
                    f"{what} is {shortened(repr(value), 60)}, and in training it was of the type {field.dtype}: {error}"
                ) from None
        return typed

    def _gap(self, field: Field) -> Any:
        kind, dtype = field.gap, field.dtype or ""
        if field.holder != "plain" and field.is_scalar and "float" in dtype and kind in (None, "nan"):
            return _converter(field)(math.nan)
        if kind is None and not self._is_none_a_gap:
            kind = "nan" if dtype == "float" else "nat" if dtype in _OF_PANDAS else None
        if kind in ("nat", "na"):
            import pandas as pd

            return np.array("NaT", dtype)[()] if field.holder == "array" else pd.NaT if kind == "nat" else pd.NA
        return {"nan": math.nan, "empty": ""}.get(kind or "")


def _gap_of(value: Any) -> str | None:
    if isinstance(value, float | np.floating):
        return "nan" if value != value else None
    return "nat" if isinstance(value, np.datetime64) and np.isnat(value) else _GAPS.get(type(value).__name__)


def _kind_of(value: Any) -> _Kind:
    if isinstance(value, torch.Tensor):
        return "tensor", str(value.dtype), None if value.ndim else "scalar"
    if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str):
        return "array", value.dtype.name if value.dtype.kind in "biufMm" else "object", None if value.ndim else "scalar"
    name = type(value).__name__
    dtype = "str" if isinstance(value, str) else name if name in _OF_PANDAS else _PLAIN.get(type(value))
    return "plain", dtype, str(value.tzinfo) if isinstance(value, datetime) and value.tzinfo else None


def _field(kinds: set[_Kind]) -> Field:
    """Values of several types are left as they come, but for numbers of which some are whole."""
    types = {kind[:2] for kind in kinds}
    if types == {("plain", "int"), ("plain", "float")}:
        return Field(holder="plain", dtype="number")
    if len(types) != 1:
        return Field(holder="plain")
    holder: Any
    (holder, dtype), details = types.pop(), {kind[2] for kind in kinds}
    if holder == "plain":
        return Field(holder=holder, dtype=dtype, zone=details.pop() if len(details) == 1 else "any")
    return Field(holder=holder, dtype=dtype and dtype.removeprefix("torch."), is_scalar=details == {"scalar"})


def _converter(field: Field) -> Callable[[Any], Any]:
    if field.holder != "plain":
        fitting = np.dtype(field.dtype if field.holder == "array" and not field.is_scalar else "V")
        return lambda value: value if type(value) is np.ndarray and value.dtype == fitting else _array(value, field)
    if field.dtype == "Timestamp":
        return lambda value: _moment(value, field.zone)
    if field.dtype == "datetime":
        return lambda value: _moment(value, field.zone).to_pydatetime(warn=False)
    convert = _CONVERTERS.get(field.dtype or "", lambda value: value)
    return lambda value: convert(_plain(value))


def _plain(value: Any) -> Any:
    if isinstance(value, np.datetime64):
        return value.astype("datetime64[us]").item()
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        return [*map(_plain, value)]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _number(value: Any) -> Any:
    if isinstance(value, str):
        return int(value) if value.strip().lstrip("+-").isdecimal() else float(value)
    return float(value) if isinstance(value, Decimal) else value


def _whole(value: Any) -> Any:
    """A number that is not whole stays as it is, since training may only have chanced to show none."""
    if isinstance(number := _number(value), float) and abs(number) >= _EXACT:
        raise ValueError("it came as a float, and has lost its last digits")
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _text(value: Any) -> Any:
    if isinstance(value, date | time):
        return value.isoformat()
    return str(_whole(value)) if isinstance(value, int | float | Decimal) else value


def _moment(value: Any, zone: str | None) -> Any:
    import pandas as pd

    if not isinstance(value, str | date | np.datetime64):
        raise TypeError("give a time as ISO text, such as 2026-03-01T05:00:00")
    moment = pd.Timestamp(datetime.fromisoformat(value.strip()) if isinstance(value, str) else value)
    if zone != "any" and (moment.tzinfo is None) != (zone is None):
        raise ValueError(f"those times had the zone {zone}, so give an offset" if zone else "those times had no zone")
    return moment if zone in (None, "any") else moment.tz_convert(zone)


def _duration(value: Any) -> Any:
    import pandas as pd

    if not isinstance(value, str | timedelta):
        raise TypeError("give a duration as text, such as PT90S")
    return pd.Timedelta(value)


def _array(value: Any, field: Field) -> Any:
    dtype = str(field.dtype)
    if dtype.startswith(("datetime64", "timedelta64")) and field.is_scalar:
        return (_moment(value, None) if dtype[0] == "d" else _duration(value)).to_numpy().astype(dtype)
    if isinstance(value, str) and field.is_scalar:
        value = _TRUTHS[value.strip().lower()] if dtype == "bool" else _number(value)
    if isinstance(value, str | bytes | Mapping):  # `collate` may take a path or raw text in place of the numbers.
        return value
    if dtype == "object":
        return value if isinstance(value, np.ndarray) else np.fromiter(value, object)
    given = np.asarray(value.tolist() if getattr(value, "dtype", None) == np.dtype(object) else value)
    given = given.astype(float) if given.dtype == object else given  # Its gaps become NaN.
    with np.errstate(invalid="ignore"):
        typed = torch.tensor(given).to(getattr(torch, dtype)) if field.holder == "tensor" else given.astype(dtype)
    if ("int" in dtype or dtype == "bool") and not np.array_equal(np.asarray(typed), given):
        raise ValueError("that type cannot hold it")
    return typed if field.holder == "tensor" else typed[()]


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "bool": lambda value: _TRUTHS[str(_whole(value) if isinstance(value, float) else value).strip().lower()],
    "int": _whole,
    "float": float,
    "number": _number,
    "str": _text,
    "Decimal": lambda value: Decimal(str(value)),
    "date": lambda value: _moment(value, "any").date(),
    "time": lambda value: value if isinstance(value, time) else time.fromisoformat(value),
    "timedelta": lambda value: _duration(value).to_pytimedelta(),
    "Timedelta": _duration,
}
