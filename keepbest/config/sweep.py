"""The `sweep` block of a config."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import to_json

from keepbest.config.values import LOWER, NUMBER, Block, BlockError, Count, Natural, Text, name_of
from keepbest.errors import did_you_mean

MOST_RUNS = 10_000
MOST_KEYS = 200
_VARIABLE = ("batch_size", "epochs", "steps", "seed", "early_stopping.patience", "early_stopping.min_delta")
_RANGE = ("low", "high", "log")


def dimensions(space: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """By dotted key, also where an override has nested them."""
    if not isinstance(space, Mapping):
        raise ValueError("should be a mapping such as {params.lr: [0.1, 0.01]}")
    for name, given in space.items():
        key = f"{prefix}{name}"
        if isinstance(given, Mapping) and given and not set(given) & set(_RANGE):
            yield from dimensions(given, f"{key}.")
        else:
            yield key, given


def _checked(key: str, given: Any) -> Any:
    if key not in _VARIABLE and not key.startswith("params."):
        hint = (
            did_you_mean(key, [*_VARIABLE, f"params.{key.partition('.')[2]}"])
            if "." in key
            else did_you_mean(key, _VARIABLE)
        )
        raise ValueError(
            f'"{key}" is nothing that a sweep can vary.{hint} Name a parameter, as in params.{key.rpartition(".")[2]}, '
            f"or one of {', '.join(_VARIABLE)}"
        )
    if isinstance(given, list | tuple):
        given = json.loads(to_json(given, inf_nan_mode="strings"))  # As a trial's run will give them back.
        if not 0 < len(given) <= MOST_RUNS or len(set(map(repr, given))) < len(given):
            raise ValueError(f"{key} must list from 1 to {MOST_RUNS:,} values, each of them once")
        return list(given)
    if not isinstance(given, Mapping) or not {"low", "high"} <= set(given) <= set(_RANGE):
        raise ValueError(
            f"{key} must be a list, or a range such as {{low: 1e-4, high: 1e-1, log: true}}, not {given!r:.80}"
        )
    low, high, log = given["low"], given["high"], given.get("log", False)
    if not all(type(end) in (int, float) and abs(end) < 1e18 for end in (low, high)) or not isinstance(log, bool):
        raise ValueError(f"{key} must have finite numbers as low and high, and true or false as log")
    if low >= high:
        raise ValueError(f"the range of {key} is empty: low is {low} and high is {high}. Give a higher high")
    if log and low <= 0:
        raise ValueError(f"the range of {key} is logarithmic, so low must be above 0")
    return {"low": low, "high": high, "log": log}


def _space(space: Any) -> dict[str, Any]:
    found = {}
    for key, given in dict(dimensions(space)).items():
        try:
            if given is not None:
                found[key] = _checked(key, given)
        except ValueError as error:
            parts = [f"{key}.{part}" for part in _RANGE if isinstance(given, Mapping)]
            raise BlockError(str(error), key, *parts) from None
    if not found:
        raise ValueError("name at least one key to vary, as in {params.lr: [0.1, 0.01]}")
    if len(found) > MOST_KEYS:
        raise ValueError(f"that varies {len(found):,} keys, and the limit is {MOST_KEYS}. Vary fewer at a time")
    return found


def _repeat(repeat: Any) -> dict[str, Any]:
    found = _space(repeat) if repeat else {}
    if ranges := [key for key, given in found.items() if not isinstance(given, list)]:
        raise BlockError(f"{ranges[0]} must list its values, as in {{params.fold: [0, 1, 2]}}", ranges[0])
    return found


class Halving(Block):
    after_steps: Count
    keep: Annotated[float, Field(gt=0, lt=1), NUMBER] = 0.5


class Sweep(Block):
    name: Annotated[Text, Field(max_length=90), name_of("a sweep")] = "sweep"
    space: Annotated[dict[str, Any], BeforeValidator(_space)]
    search: Annotated[Literal["grid", "random", "tpe"] | None, LOWER] = None
    trials: Count | None = None
    parallel: Count | None = None
    seeds: tuple[Natural, ...] | None = None
    repeat: Annotated[dict[str, list[Any]], BeforeValidator(_repeat)] = {}
    prune: Halving | None = None

    @property
    def grid_size(self) -> float:
        """Endless with a range."""
        lists = [given for given in self.space.values() if isinstance(given, list)]
        return math.prod(map(len, lists)) if len(lists) == len(self.space) else math.inf

    @property
    def settings(self) -> int:
        return int(min(self.trials or math.inf, self.grid_size))

    @property
    def repeats(self) -> int:
        return math.prod(map(len, self._repeated.values()))

    @property
    def _repeated(self) -> dict[str, list[Any]]:
        return self.repeat | ({"seed": list(self.seeds)} if self.seeds else {})

    def repetition(self, number: int) -> dict[str, Any]:
        """The values by which this trial differs from the others of its setting."""
        found = {}
        for key, values in reversed(self._repeated.items()):
            number, position = divmod(number, len(values))
            found[key] = values[position]
        return dict(reversed(found.items()))

    @property
    def method(self) -> str:
        return self.search or ("grid" if self.settings == self.grid_size else "tpe")

    @model_validator(mode="after")
    def _finite(self) -> Self:
        ranges = [key for key, given in self.space.items() if not isinstance(given, list)]
        if ranges and (self.search == "grid" or not self.trials):
            raise BlockError(
                "a range has no grid. Give trials, with search: tpe or random; or list the values",
                "search",
                "trials",
                *(f"space.{key}" for key in ranges),
            )
        if self.seeds is not None and (
            not self.seeds or len(set(self.seeds)) < len(self.seeds) or "seed" in self.space
        ):
            raise BlockError(
                "seeds must list different seeds, and seed may then not be in the space", "seeds", "space.seed"
            )
        if twice := [key for key in self.repeat if key in self.space or (key == "seed" and self.seeds)]:
            raise BlockError(
                f"repeat names {twice[0]}, which space or seeds varies too. Keep it in one of them",
                f"repeat.{twice[0]}",
                f"space.{twice[0]}",
                "seeds",
            )
        if (runs := self.settings * self.repeats) > MOST_RUNS:
            count = f"{runs:,}" if runs < 10**15 else f"about 1e{math.log10(runs):.0f}"
            raise ValueError(f"that would be {count} runs, and the limit is {MOST_RUNS:,}. Give fewer as trials")
        return self
