"""A compiled Keras model's own loss and metrics."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import torch
import torchmetrics
from torch.utils.data import DataLoader, default_collate

from keepbest.integrations.keras_data import cut, examples_in
from keepbest.integrations.keras_resume import Weights
from keepbest.integrations.loaders import dataset_of
from keepbest.integrations.patches import replaced
from keepbest.integrations.scorers.base import Computed, Framework, Reached, Results
from keepbest.integrations.scores import single_numbers


class Scorer(Framework):
    entry = (keras.Model, "fit")

    def __init__(self, reached: Reached, test_data: Any, ranks: int) -> None:
        given, self._net, self._test_data = reached.arguments, reached.trainer, test_data
        self.model, self._validation = Weights(self._net), given.get("validation_data")
        self.batch_size = given.get("validation_batch_size") or given.get("batch_size") or 32
        self._training = keras.utils.pack_x_y_sample_weight(given["x"], given.get("y"), given.get("sample_weight"))
        if self._validation is None and (share := given.get("validation_split")):
            self._training, self._validation = cut(self._training, share)
        self._keys = [""]
        self._shape: Any = None  # Of the labels, predictions and weights, as a nesting.

    def training_data(self) -> Sequence[Any]:
        return [examples_in(self._training)]

    def open(self, *, for_test: bool) -> Any:
        if (given := self._test_data if for_test else self._validation) is None:
            return None
        self._collate = given.collate_fn if isinstance(given, DataLoader) else default_collate
        return dataset_of(examples_in(given))

    def step(self, examples: list[Any], device: torch.device) -> Results:
        net, batch = self._net, keras.tree.map_structure(keras.ops.convert_to_tensor, self._collate(examples))
        if type(net).test_step is not keras.Model.test_step:
            net.reset_metrics()
            with _alone():
                values = single_numbers(net.test_step(batch))
            return Results({key: (value, len(examples)) for key, value in values.items()})
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        predictions = net(x, training=False)
        loss = net.compute_loss(x, y, predictions, weights, training=False)
        self._shape = [part for part in (y, predictions, weights) if part is not None]
        inputs = {} if y is None else dict.fromkeys(self._keys, tuple(keras.tree.flatten(self._shape)))
        return Results({"loss": (float(loss), len(examples))}, inputs)

    def metrics(self, inputs: Mapping[str, tuple[Any, ...]]) -> dict[str, torchmetrics.Metric]:
        if (first := next(iter(inputs.values()), None)) is None:
            return {}
        # The losses' trackers are among the metrics, and only a step updates them.
        self._keys = [key for key in self._computed(list(first)) if key != "loss" and not key.endswith("_loss")]
        return {key: Computed(self._computed, key, len(first)) for key in self._keys}

    def _computed(self, tensors: list[torch.Tensor]) -> dict[str, float]:
        self._net.reset_metrics()
        parts = keras.tree.pack_sequence_as(self._shape, [*map(keras.ops.convert_to_tensor, tensors)])
        with _alone():
            return single_numbers(self._net.compute_metrics(None, *parts))


def _alone() -> AbstractContextManager[Any]:
    """Keras would sum its metrics over the workers, each of which is busy with other examples."""
    return replaced(torch.distributed, "is_initialized", lambda: False)
