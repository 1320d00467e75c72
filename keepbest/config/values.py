"""The kinds of value that a config's keys have."""

from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
)

from keepbest.errors import InputError
from keepbest.store.names import check_name
from keepbest.system.secrets import noted


class BlockError(ValueError):
    """A mistake in a block as a whole. It is about `keys`, which may have come from different files."""

    def __init__(self, message: str, *keys: str) -> None:
        super().__init__(message)
        self.keys = keys


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def name_of(kind: str) -> AfterValidator:
    def check(name: str) -> str:
        try:
            return check_name(name, kind)
        except InputError as error:
            raise ValueError(str(error)) from None

    return AfterValidator(check)


def _cased(convert: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: convert(value.strip()) if isinstance(value, str) else value)


NUMBER = BeforeValidator(_not_a_flag)
LOWER = _cased(str.lower)
Text = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value), Field(min_length=1)]
Count = Annotated[int, Field(ge=1, le=10**12), NUMBER]
Natural = Annotated[int, Field(ge=0, lt=2**63), NUMBER]
Amount = Annotated[float, Field(gt=0, le=10**9), NUMBER]
Margin = Annotated[float, Field(ge=0, allow_inf_nan=False), NUMBER]
Direction = Annotated[Literal["min", "max"], LOWER]
Parameters = Annotated[dict[str, Any], AfterValidator(noted)]
TableFormat = Literal["parquet", "csv", "jsonl"]
Split = Annotated[Text, name_of("a split")]


class Block(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)
