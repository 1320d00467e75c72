"""A LightningModule's own `test_step`, with what it logs as the scores."""

import contextlib
import copy
import functools
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torchmetrics
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader

from keepbest.distributed.wrappers import unwrap
from keepbest.errors import InputError
from keepbest.integrations.loaders import dataset_of
from keepbest.integrations.patches import replaced
from keepbest.integrations.scorers.base import Framework, Reached, Results
from keepbest.internals import lightning as internals
from keepbest.state import rng


class Scorer(Framework):
    entry = (Trainer, "fit")

    def __init__(self, reached: Reached, test_data: Any, ranks: int) -> None:
        given, self._trainer, self._test_data = reached.arguments, reached.trainer, test_data
        module: Any = unwrap(given["model"])
        self.model = self._module = module
        train, datamodule = given.get("train_dataloaders"), given.get("datamodule")
        if isinstance(train, LightningDataModule):
            train, datamodule = None, train
        if ranks > 1:  # As Lightning does on starting its process group.
            reset_seed()
        self._trainer.state.fn = TrainerFn.FITTING
        internals.attach(self._trainer, module, train, given.get("val_dataloaders"), datamodule)
        # From one random state, so that a `setup` which cuts anew for each stage cuts alike.
        states = rng.get_states()
        for stage in (TrainerFn.FITTING, TrainerFn.TESTING):
            rng.set_states(states)
            for owner in (datamodule, module) if datamodule else (module,):
                owner.setup(stage=stage)
            if stage == TrainerFn.FITTING:
                self._training = internals.loaders_of(self._trainer.fit_loop)
                self._validation = internals.loaders_of(self._trainer.fit_loop.epoch_loop.val_loop)
        module.configure_model()
        self._trainer.precision_plugin.convert_module(module)
        self._held = {
            name: inner
            for name, inner in module.named_modules()
            if isinstance(inner, torchmetrics.Metric | torchmetrics.MetricCollection)
        }
        self._named: dict[str, Any] = {}  # The metric that each key stands for.

    def training_data(self) -> Sequence[Any]:
        return _flattened(self._training)

    def open(self, *, for_test: bool) -> Any:
        given = self._test_data if for_test else self._validation
        if isinstance(given, LightningDataModule):
            given.setup(stage=TrainerFn.TESTING)
            given = given.test_dataloader()
        if given is None and not (for_test and (given := internals.loaders_of(self._trainer.test_loop)) is not None):
            return None
        loader, *others = _flattened(given)
        if others or not isinstance(loader, DataLoader) or loader.batch_sampler is None:
            raise InputError(
                "A script is scored on one DataLoader that makes batches. Give the callback one, as in "
                "KeepbestCallback(run, test_data=loader), and score the test split."
            )
        self._loop = "test" if for_test and is_overridden("test_step", self._module) else "validation"
        self._trainer.state.stage = RunningStage.TESTING if self._loop == "test" else RunningStage.VALIDATING
        self._collate, self.batch_size = loader.collate_fn, getattr(loader.batch_sampler, "batch_size", 1)
        self._has_begun = False
        return dataset_of(loader)

    def step(self, examples: list[Any], device: torch.device) -> Results:
        module, precision, results = self._module, self._trainer.precision_plugin, Results()
        updates, names = dict[int, tuple[Any, ...]](), dict[int, str]()  # By id, since a metric's hash changes.

        def log(name: str, value: Any, *args: Any, batch_size: int | None = None, **kwargs: Any) -> None:
            if isinstance(value, torchmetrics.Metric):
                names[id(value)] = name
            else:
                results.means[_key(name)] = float(value), batch_size or len(examples)

        def update(holder: Any, usual: Any, *args: Any, **kwargs: Any) -> Any:
            """A collection updates only one of the metrics that share their state."""
            if isinstance(holder, torchmetrics.Metric):
                updates[id(holder)] = inspect.signature(usual).bind(*args, **kwargs).args
            elif not kwargs:
                updates.update(dict.fromkeys(map(id, holder.values(copy_state=False)), args))
            return usual(*args, **kwargs)

        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(module, "log", log))
            for holder in self._held.values():
                stack.enter_context(replaced(holder, "update", functools.partial(update, holder, holder.update)))
            if not self._has_begun:
                self._has_begun = True
                getattr(module, f"on_{self._loop}_epoch_start")()
            batch = internals.before_transfer(module, precision.convert_input(self._collate(examples)))
            batch, step = self._trainer.strategy.batch_to_device(batch, device), getattr(module, f"{self._loop}_step")
            with precision.test_step_context():
                step(*(batch, 0)[: len(inspect.signature(step).parameters)])
        for path, metric in self._held.items():
            if id(metric) in updates:
                key = _key(names.get(id(metric)) or path.rpartition(".")[2])
                if type(metric) is torchmetrics.MeanMetric:
                    results.means[key] = float(torch.as_tensor(updates[id(metric)][0]).float().mean()), len(examples)
                else:
                    results.inputs[key], self._named[key] = updates[id(metric)], metric
                metric.reset()
        return results

    def metrics(self, inputs: Mapping[str, tuple[Any, ...]]) -> dict[str, torchmetrics.Metric]:
        """Those that give one number, which leaves out a confusion matrix."""
        found = {key: copy.deepcopy(self._named[key]) for key in inputs}
        values = {key: metric(*inputs[key]) for key, metric in found.items()}
        return {key: found[key] for key, value in values.items() if torch.is_tensor(value) and value.numel() == 1}


def _flattened(loaders: Any) -> list[Any]:
    return (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened


def _key(name: str) -> str:
    """The split's name is put before it again."""
    return re.sub(r"^(test|val)[_/]", "", name)
