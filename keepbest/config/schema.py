"""Every key of a config. docs/configs.md describes them."""

import functools
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    WrapValidator,
    model_validator,
)

from keepbest.config.dates import AsOf
from keepbest.config.sweep import Sweep
from keepbest.config.values import (
    LOWER,
    NUMBER,
    Amount,
    Block,
    BlockError,
    Count,
    Direction,
    Margin,
    Natural,
    Parameters,
    Split,
    Text,
    name_of,
)
from keepbest.errors import did_you_mean
from keepbest.store.names import validation_splits
from keepbest.system.secrets import hide

# Keys whose values are taken as typed, so that `run: 007` and `run: 1e3` stay names.
TEXT_KEYS = {
    "experiment",
    "run",
    "as_of",
    "storage",
    "recipe",
    "function",
    "split",
    "sweep.name",
    "evaluate.split",
    "promote.split",
    "predict.split",
}


def _keys(value: Any) -> Any:
    return tuple(key.strip() for key in value.split(",")) if isinstance(value, str) else value or ()


class Schedule(Block):
    every_steps: Count | None = None
    every_epochs: Count | None = None

    @model_validator(mode="after")
    def _one_schedule(self) -> Self:
        if self.every_steps and self.every_epochs:
            raise BlockError(
                "give every_steps or every_epochs, not both (null removes one, in an override or over a base)",
                "every_steps",
                "every_epochs",
            )
        return self

    @property
    def is_given(self) -> bool:
        return bool(self.every_steps or self.every_epochs)


class Validation(Schedule):
    splits: Annotated[tuple[Split, ...], BeforeValidator(_keys), Field(min_length=1, max_length=20)] = ("val",)
    detached: bool = False

    @model_validator(mode="after")
    def _named_apart(self) -> Self:
        if "train" in self.splits or len(set(self.splits)) < len(self.splits):
            raise BlockError(
                'splits must name each split once, and not "train", whose scores are the steps\' own', "splits"
            )
        return self


class Checkpointing(Schedule):
    every_minutes: Amount | None = None
    metric: Text | None = None
    mode: Direction | None = None
    keep_best: Count | None = 3
    keep_last: Count | None = 2
    background: bool = True

    @model_validator(mode="after")
    def _metric_has_a_direction(self) -> Self:
        if (self.metric is None) != (self.mode is None):
            raise BlockError("metric and mode go together, as in {metric: val_loss, mode: min}", "metric", "mode")
        return self


class EarlyStopping(Block):
    patience: Count
    min_delta: Margin = 0


class InitFrom(Block):
    ref: Text
    items: tuple[str, ...] | None = None
    optional: bool = False


def _acceptable(key: str) -> str:
    if key not in _ACCEPTABLE and not key.startswith("params."):
        raise ValueError(
            f'"{key}" is nothing that a resume accepts.{did_you_mean(key, _ACCEPTABLE)} '
            f"Name {', '.join(_ACCEPTABLE)}, or one parameter, as in params.{key}"
        )
    return key


_ACCEPTABLE = ("code", "data", "batch_size", "seed", "params", "state")


class Timeouts(Block):
    startup_seconds: Amount = 600
    collective_seconds: Amount = 1800
    step_seconds: Amount | None = None  # Unless it is given, it is learnt from the run's own steps.
    stop_seconds: Amount = 22  # Prefect kills a cancelled flow after 30.


class Cluster(Block):
    address: Text
    runtime_env: dict[str, Any] = {}
    grace_seconds: Amount = 600

    @model_validator(mode="after")
    def _no_secrets(self) -> Self:
        variables = {str(name): str(value) for name, value in dict(self.runtime_env.get("env_vars") or {}).items()}
        parts = {**variables, "a part of it": [self.address, self.runtime_env]}
        if secret := next((name for name, value in parts.items() if hide(value, name) != value), None):
            raise BlockError(
                f"{secret} looks like a secret, and anyone who can reach the cluster could read it in the job. "
                "Set it in the environment of the cluster's nodes",
                *([f"runtime_env.env_vars.{secret}"] if secret in variables else ["address", "runtime_env"]),
            )
        return self


class WorkerRange(Block):
    min: Count
    max: Annotated[int, Field(ge=1, le=100_000), NUMBER]

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.min > self.max:
            raise BlockError(
                f"min is {self.min} and max is {self.max}. Give a max of at least {self.min}", "min", "max"
            )
        return self


def _count_or_range(value: Any, _: Any) -> int | WorkerRange:
    """As a union, each mistake would be reported twice."""
    if isinstance(value, Mapping | WorkerRange):
        return WorkerRange.model_validate(value)
    return _count_adapter().validate_python(value)


@functools.cache
def _count_adapter() -> TypeAdapter[int]:
    return TypeAdapter(Count)


class Resources(Block):
    """What a job asks of Ray."""

    workers: Annotated[int | WorkerRange, WrapValidator(_count_or_range)] = 1
    device: Annotated[Literal["auto", "cpu", "gpu"], LOWER] = "auto"
    strategy: Annotated[Literal["ddp", "fsdp"], LOWER] = "ddp"
    loader_workers: Natural = 0
    cpus_per_worker: Count | None = None
    gpus_per_worker: Annotated[float, Field(gt=0, le=1), NUMBER] = 1
    accelerator_type: Text | None = None
    resources_per_worker: dict[str, Amount] = {}
    placement: Annotated[Literal["pack", "spread", "strict_pack", "strict_spread"], LOWER] = "pack"
    backend: Annotated[Literal["auto", "gloo", "nccl"], LOWER] = "auto"
    retries: Natural = 2
    timeouts: Timeouts = Timeouts()

    @property
    def sizes(self) -> list[int]:
        """The numbers of workers that would do, from the lowest."""
        return [self.workers] if isinstance(self.workers, int) else [*range(self.workers.min, self.workers.max + 1)]

    @property
    def size(self) -> int:
        """The number of workers, once an executor has chosen it."""
        assert isinstance(self.workers, int)
        return self.workers

    def most_within(self, room: float) -> int:
        """The largest of the sizes that there is room for, or 0."""
        return max((size for size in self.sizes if size <= room), default=0)

    def sized(self, workers: int) -> Self:
        return self.model_copy(update={"workers": workers})

    @property
    def request(self) -> str:
        """Equal for two jobs that the same started workers can serve."""
        return self.model_dump_json(include=set(Resources.model_fields) - {"strategy", "loader_workers", "retries"})

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.backend == "nccl" and self.device == "cpu":
            raise BlockError("backend: nccl needs GPUs; with device: cpu use gloo", "backend", "device")
        if self.backend == "nccl" and self.gpus_per_worker < 1 and max(self.sizes, default=1) > 1:
            raise BlockError(
                "NCCL cannot put two workers on one GPU; with fractions of a GPU use backend: gloo",
                "backend",
                "gpus_per_worker",
                "workers",
            )
        if built_in := [name for name in self.resources_per_worker if name.upper() in ("CPU", "GPU")]:
            raise BlockError(
                "resources_per_worker is for custom resources; use cpus_per_worker and gpus_per_worker",
                *(f"resources_per_worker.{name}" for name in built_in),
            )
        return self


class Scoring(Resources):
    """The `predict` block, and what the `evaluate` and `promote` blocks have in common with it."""

    split: Split = "test"
    recipe: Text | None = None
    batch_size: Count | None = None
    accept: Annotated[tuple[Literal["state"], ...], BeforeValidator(_keys)] = ()


def _one_or_several(value: Any, _: Any) -> str | tuple[str, ...]:
    """As a union, each mistake would be reported twice."""
    several = Annotated[tuple[Split, ...], Field(min_length=1, max_length=100)]
    return TypeAdapter[str | tuple[str, ...]](several if isinstance(value, list | tuple) else Split).validate_python(
        value
    )


class Sliced(Scoring):
    slices: Annotated[tuple[Text, ...], BeforeValidator(_keys), Field(max_length=20)] = ()
    group_by: Text | None = None
    show_examples: bool = False


class Evaluating(Sliced):
    split: Annotated[str | tuple[str, ...], WrapValidator(_one_or_several)] = "test"  # type: ignore[assignment]


class Floor(Block):
    at_least: float | None = None
    at_most: float | None = None


def _budget(value: Any, _: Any) -> int | Literal[False]:
    """As a union, each mistake would be reported twice."""
    kind = Annotated[Count, Field(le=10**6)]
    return value if value is False else TypeAdapter[int](kind).validate_python(365 if value is None else value)


def _without_nulls(floors: Any) -> Any:
    return {name: one for name, one in floors.items() if one is not None} if isinstance(floors, dict) else floors


class Promotion(Sliced):
    metric: Text | None = None
    mode: Direction | None = None
    margin: Margin = 0
    decisions: Annotated[int | Literal[False], WrapValidator(_budget)] = 365
    floors: Annotated[
        dict[str, Annotated[Floor, BeforeValidator(lambda v: v if isinstance(v, dict | Floor) else {"at_least": v})]],
        BeforeValidator(_without_nulls),
    ] = {}

    @model_validator(mode="after")
    def _metric_has_a_direction(self) -> Self:
        if (self.metric is None) != (self.mode is None):
            raise BlockError("metric and mode go together, as in {metric: test_loss, mode: min}", "metric", "mode")
        return self


class Config(Resources):
    experiment: Annotated[Text, name_of("an experiment")]
    run: Annotated[Text, name_of("a run")] | None = None
    as_of: AsOf | None = None
    skip_unchanged: bool = False
    recipe: Text | None = None
    function: Text | None = None
    include: Annotated[tuple[Text, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v or ())] = ()
    params: Parameters = {}
    storage: Text | None = None
    seed: Natural | None = None
    epochs: Count | None = None
    steps: Count | None = None
    batch_size: Natural = 0  # 0 is "not given", which only a function may leave it.
    init_from: Annotated[InitFrom | None, BeforeValidator(lambda v: {"ref": v} if isinstance(v, str) else v)] = None
    fork_from: Text | None = None
    accept: Annotated[tuple[Annotated[Text, AfterValidator(_acceptable)], ...], BeforeValidator(_keys)] = ()
    checkpoint: Checkpointing = Checkpointing()
    validation: Validation | None = None
    early_stopping: EarlyStopping | None = None
    evaluate: Evaluating | None = None
    predict: Scoring | None = None
    promote: Promotion | None = None
    sweep: Sweep | None = None
    cluster: Cluster | None = None

    @property
    def date(self) -> datetime | None:
        """`as_of`, of which loading has made a time."""
        assert not isinstance(self.as_of, str)
        return self.as_of

    @property
    def validates(self) -> bool:
        return bool(self.checkpoint.metric or self.validation)

    @property
    def validated(self) -> tuple[str, ...]:
        """The splits that each validation scores. That of `checkpoint.metric` is the first."""
        return validation_splits(self.model_dump(include={"validation", "checkpoint"})) if self.validates else ()

    @property
    def sizes(self) -> list[int]:
        return [size for size in super().sizes if self.batch_size % size == 0]

    @property
    def slices(self) -> tuple[str, ...]:
        """Keys of `eval_step` that are groups, and no scores."""
        blocks = filter(None, (self.evaluate, self.promote))
        return tuple(dict.fromkeys(key for block in blocks for key in (*block.slices, block.group_by) if key))

    def accepts(self, key: str) -> bool:
        return any(key == given or key.startswith(f"{given}.") for given in self.accept)

    def as_given(self) -> dict[str, Any]:
        """As JSON. The blocks of later jobs hold only what was given, so that one can be laid over another."""
        blocks = self.model_dump(mode="json", include={"evaluate", "predict", "promote"}, exclude_unset=True)
        return self.model_dump(mode="json") | blocks

    @model_validator(mode="after")
    def _trainable(self) -> Self:
        if (self.recipe is None) == (self.function is None):
            raise BlockError(
                "give either recipe, as in recipe: recipe.py:Classifier, or function (null removes one)",
                "recipe",
                "function",
            )
        if self.function:
            return self._check_function()
        if not self.batch_size:
            raise BlockError('"batch_size" is missing or 0. Give the batch of all workers together', "batch_size")
        if (self.epochs is None) == (self.steps is None):
            raise BlockError(
                "give either epochs or steps (null removes one, in an override or over a base)", "epochs", "steps"
            )
        if isinstance(self.workers, WorkerRange) and not self.sizes:
            raise BlockError(
                f"batch_size {self.batch_size} is the global batch, and splits evenly over no number of workers from "
                f"{self.workers.min} to {self.workers.max}. Use a multiple of {self.workers.max}, or another range",
                "batch_size",
                "workers",
            )
        if isinstance(self.workers, int) and (extra := self.batch_size % self.workers):
            options = [size for size in (self.batch_size - extra, self.batch_size - extra + self.workers) if size]
            raise BlockError(
                f"batch_size {self.batch_size} is the global batch, and does not split evenly over "
                f"{self.workers} workers. Use {' or '.join(map(str, options))}, or another number of workers",
                "batch_size",
                "workers",
            )
        if self.early_stopping and not self.checkpoint.metric:
            raise BlockError(
                "early_stopping watches checkpoint.metric, so give checkpoint.metric and checkpoint.mode",
                "early_stopping",
                "checkpoint.metric",
            )
        return self

    def _check_function(self) -> Self:
        timing = [f"checkpoint.{key}" for key, value in self.checkpoint if key.startswith("every_") and value]
        steering = ("init_from", "fork_from", "validation", "early_stopping", "loader_workers")
        unused = [key for key in steering if getattr(self, key)]
        unused += ["timeouts.step_seconds"] if self.timeouts.step_seconds else []
        if found := [*timing, *unused, *(["strategy"] if self.strategy != "ddp" else [])]:
            raise BlockError(
                f"{found[0]} steers a recipe's loop, and a function has its own. Remove it, or set it to null",
                found[0],
                "function",
            )
        return self
