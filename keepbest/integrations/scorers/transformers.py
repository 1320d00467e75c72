"""A Trainer's own `prediction_step`, collator and `compute_metrics`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torchmetrics
from transformers import EvalPrediction, Trainer

from keepbest.data.batches import as_array
from keepbest.errors import InputError
from keepbest.integrations.scorers.base import Computed, Framework, Reached, Results
from keepbest.integrations.scores import single_numbers
from keepbest.internals.torch import flattened_nesting, nested_again
from keepbest.internals.transformers import collator_of


class Scorer(Framework):
    entry = (Trainer, "train")

    def __init__(self, reached: Reached, test_data: Any, ranks: int) -> None:
        self._trainer = trainer = reached.trainer
        self.model, self.batch_size = trainer.model, trainer.args.per_device_eval_batch_size
        trainer.args.average_tokens_across_devices = False  # Each worker scores other batches, and as many as it has.
        self._test_data, self._ignored = test_data, reached.arguments.get("ignore_keys_for_eval")
        self._collate, self._keys = collator_of(trainer), [""]
        self._shape: Any = None  # Of the predictions and labels, as a nesting.
        if trainer.compute_metrics and (trainer.args.batch_eval_metrics or trainer.args.include_for_metrics):
            raise InputError(
                "A script whose compute_metrics takes batches, inputs or losses cannot score itself. Name a recipe "
                "that builds its model: recipe=file.py:ClassName."
            )

    def training_data(self) -> Sequence[Any]:
        return [self._trainer.train_dataset]

    def open(self, *, for_test: bool) -> Any:
        if isinstance(dataset := self._test_data if for_test else self._trainer.eval_dataset, dict):
            raise InputError("A script is scored on one data set. Give that to the callback as test_data.")
        return dataset

    def step(self, examples: list[Any], device: torch.device) -> Results:
        trainer, results = self._trainer, Results()
        with trainer.accelerator.autocast():
            batch, loss_only = self._collate(examples), trainer.compute_metrics is None
            loss, logits, labels = trainer.prediction_step(self.model, batch, loss_only, ignore_keys=self._ignored)
        if loss is not None:
            results.means["loss"] = float(loss), len(examples)
        if logits is not None and labels is not None:
            if trainer.preprocess_logits_for_metrics is not None:
                logits = trainer.preprocess_logits_for_metrics(logits, labels)
            tensors, self._shape = flattened_nesting((logits, labels))
            results.inputs = dict.fromkeys(self._keys, tuple(tensors))
        return results

    def metrics(self, inputs: Mapping[str, tuple[Any, ...]]) -> dict[str, torchmetrics.Metric]:
        if (first := next(iter(inputs.values()), None)) is None:
            return {}
        self._keys = list(self._computed(list(first)))
        return {key: Computed(self._computed, key, len(first)) for key in self._keys}

    def _computed(self, tensors: list[torch.Tensor]) -> dict[str, float]:
        predictions, labels = nested_again([*map(as_array, tensors)], self._shape)
        found = single_numbers(self._trainer.compute_metrics(EvalPrediction(predictions, labels)))
        return {name.removeprefix("eval_"): value for name, value in found.items()}
