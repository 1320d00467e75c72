"""The JSON files of other tools, as far as an import relies on them. Whatever else they hold is passed over."""

import json
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from keepbest.errors import InputError

FileName = Annotated[str, Field(pattern=r"[^./\x00][^/\x00]*/?$", max_length=4096)]


class Foreign(BaseModel):
    """Any JSON object."""

    model_config = ConfigDict(protected_namespaces=(), defer_build=True)

    @classmethod
    def read(cls, file: Path) -> Self | None:
        return cls.parse(file.read_bytes(), str(file)) if file.is_file() else None

    @classmethod
    def parse(cls, text: bytes, source: str) -> Self:
        try:
            return cls.model_validate(json.loads(text))
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))[:200] or "the whole"
            problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
            found = "is missing" if first["type"] == "missing" else f"is {first['input']!r:.60} ({problem})"
            raise InputError(f"{source} is not as its tool writes it: {key} {found}. Mend it, or save again.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{source} is not valid JSON: {error}.") from None


class ShardIndex(Foreign):
    weight_map: dict[str, FileName] = Field(min_length=1)


class ModelConfig(Foreign):
    """Any tool may keep a config.json. It is the Transformers library's if it has a `model_type`."""

    model_type: Any = None


class TransformersConfig(Foreign):
    architectures: list[str] | None = None


class TrainerState(Foreign):
    global_step: int = Field(ge=0, lt=10**18)
    epoch: Annotated[float, Field(ge=0, lt=10**18)] | None = None
    log_history: list[dict[str, Any]] = []
    best_model_checkpoint: str | None = None


class RayResult(Foreign):
    checkpoint_dir_name: FileName
    metrics: dict[str, Any]


class RaySnapshot(Foreign):
    checkpoint_results: list[RayResult] = []


class OlderRayResult(Foreign):
    """Its metrics are its other keys."""

    model_config = ConfigDict(extra="allow")

    checkpoint_dir_name: FileName | None = None
