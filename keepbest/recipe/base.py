"""What a user writes, and what it is given."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from keepbest.checkpoint.items import State
from keepbest.config import params
from keepbest.distributed import parallel
from keepbest.errors import InputError
from keepbest.recipe.context import WorkerContext
from keepbest.state.initial import FirstState
from keepbest.state.snapshot import Change
from keepbest.system import secrets

Module = TypeVar("Module", bound=nn.Module)


class Run:
    """A recipe's view of the job. In evaluation it describes the checkpoint, and has no loop."""

    step: int  #: During a step, its number, from 1. Before the first, the steps already taken.
    epoch: int  #: The epoch that `step` is in, from 1.
    as_of: datetime | None  #: The time that the job's data is cut at, in UTC. `Recipe.snapshot` may read it too.

    def __init__(
        self,
        context: WorkerContext,
        snapshot: Any = None,
        step: int = 0,
        epoch: int = 0,
        total_steps: int = 0,
        as_of: datetime | None = None,
    ) -> None:
        self.device = context.device
        self.rank = context.peers.rank
        self.world_size = context.peers.size
        self._snapshot, self.as_of = snapshot, as_of
        self.step, self.epoch = step, epoch
        self._total_steps = total_steps
        self._context = context
        self._prepared: list[nn.Module] = []
        self._trains = False
        self._first_state = FirstState()
        self._caches: dict[Change, object] = {}  # What the data sets fill as they fetch, each with its holder.
        self._left_by_scoring: list[
            Callable[[], object]
        ] = []  # In an evaluation: these put back what validations left.

    @functools.cached_property
    def snapshot(self) -> Any:
        """What `Recipe.snapshot` returned. Only code that asks for it needs the secrets that it may hold."""
        return secrets.reveal(self._snapshot, "snapshot", derived=True)

    @property
    def total_steps(self) -> int:
        return self._total_steps

    def prepare(self, module: Module, **ddp_options: Any) -> Module:
        """Put a module on the device, under DDP or FSDP as configured. Use what this returns."""
        prepared = parallel.prepare(
            module, self.device, self.world_size, self._context.strategy, self._trains, ddp_options
        )
        self._prepared.append(prepared)
        return prepared  # type: ignore[return-value]

    def accumulate(self, batch: Any, parts: int) -> Iterator[tuple[Any, float]]:
        """Cut a batch into micro-batches, each with its share of the examples: `(loss * share).backward()`.

        Gradients travel between workers once, with the last.
        """
        self._only_in_training("accumulate()")

    def batches(self) -> Iterator[Any]:
        """This worker's part of each remaining batch, on the device. Ends early on a stop."""
        self._only_in_training("batches()")

    def log(self, values: Mapping[str, Any] | None) -> None:
        """Record this step's numbers as `train_<key>`, averaged over the workers, and any text, image or histogram."""
        self._only_in_training("log()")

    @property
    def validation_due(self) -> bool:
        return False

    @property
    def checkpoint_due(self) -> bool:
        return False

    def validate(self) -> dict[str, float]:
        """Score "val", or the config's `validation.splits`. Every worker must call it, and gets the same scores."""
        self._only_in_training("validate()")

    def save(self) -> None:
        """Save every item, with this step's scores if it has any. Every worker must call it."""
        self._only_in_training("save()")

    def _only_in_training(self, what: str) -> NoReturn:
        raise InputError(f"run.{what} is available only inside fit, while training.")


class Recipe:
    """Subclass this. Every attribute with `state_dict` and `load_state_dict` is saved under its name."""

    class Params(params.Params):
        """Subclass `keepbest.Params` under this name to declare parameters."""

    params: Any
    run: Run

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, State) and isinstance(run := vars(self).get("run"), Run):
            run._first_state.assigned(name, value)

    def setup(self, run: Run) -> None:
        """Build the models. Runs for training and for evaluation, with the seed already set."""
        self._missing("setup")

    def setup_training(self, run: Run) -> None:
        """Build what evaluation does not need, such as optimizers and schedulers."""

    def dataset(self, split: str) -> Any:
        """A map-style data set or an iterable of examples, for "train", "val", "test" or any other name."""
        self._missing("dataset")

    def train_step(self, batch: Any) -> Mapping[str, Any] | None:
        """Take one step, and return the numbers to log."""
        self._missing("train_step")

    def eval_step(self, batch: Any) -> Mapping[str, Any]:
        """For each key, one value per example, or a pair (sums, counts) per example."""
        self._missing("eval_step")

    def predict_step(self, batch: Any) -> Mapping[str, Any]:
        """For each output column, one value per example."""
        self._missing("predict_step")

    def fit(self, run: Run) -> None:
        for batch in run.batches():
            run.log(self.train_step(batch))
            if run.validation_due:
                self.after_validation(run.validate())
            if run.checkpoint_due:
                run.save()

    def after_validation(self, metrics: Mapping[str, float]) -> None:
        """Act on the scores, as `ReduceLROnPlateau` does. Runs before the step is saved."""

    def snapshot(self) -> Any:
        """JSON that fixes a changing source. Taken once, and given to every worker and retry as `run.snapshot`."""
        return None

    def collate(self, examples: list[Any]) -> Any:
        return torch.utils.data.default_collate(examples)

    def sample_order(self, epoch: int, generator: torch.Generator) -> Iterable[Any] | None:
        """The indices of one epoch for all workers together, or a list of them for each batch. None is a shuffle."""
        return None

    def metrics(self, split: str) -> Mapping[str, Any]:
        """torchmetrics objects for scores of the whole split, by key."""
        return {}

    def fingerprint(self, split: str) -> str | None:
        """Text that is the same whenever the split's data is, whatever the preprocessing."""
        return None

    def example_ids(self, split: str) -> Sequence[str | int] | None:
        """A lasting, unique name for each example of the split."""
        return None

    @classmethod
    def ray_dataset(cls, params: Any, split: str) -> Any:
        """A Ray Data set to use in place of `dataset(split)`. Rows that are scored need an "id" column."""
        return None

    def _missing(self, method: str) -> NoReturn:
        raise InputError(f"{type(self).__name__} has no {method} method.")
