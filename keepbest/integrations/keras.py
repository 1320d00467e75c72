"""For Keras 3 on its torch backend."""

import contextlib
from dataclasses import dataclass
from typing import Any

import keras
import torch

from keepbest.checkpoint.items import State
from keepbest.errors import InputError
from keepbest.integrations.keras_resume import Resumer, Weights, averages_of, other_variables
from keepbest.integrations.own_loop.run_writer import RunWriter
from keepbest.integrations.patches import replaced
from keepbest.integrations.scores import Scorekeeper, Validation, single_numbers
from keepbest.integrations.stages import Stages
from keepbest.integrations.weights import Tensors, copy_of, differing, standing_in, weights_of

__all__ = ["KeepbestCallback", "Weights"]


class KeepbestCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Steps are the optimizer's iterations, counted on after each `compile`. An epoch's end has its `val_*` scores."""

    def __init__(self, run: RunWriter, *, every_steps: int | None = None, every_epochs: int | None = None) -> None:
        super().__init__()
        if every_steps and every_epochs:
            raise InputError("Give every_steps or every_epochs, not both.")
        self._run, self._every_steps, self._every_epochs = run, every_steps, every_epochs or int(not every_steps)
        self._stages = Stages.of(run)
        self._keeper, self._resumer = Scorekeeper(self._stages), Resumer.of(run)
        self._epoch = self._seen = self._saved = 0
        self._in_epoch = False
        self._trained: tuple[Tensors, Tensors] | None = None  # Weights and their averages, after the last batch.
        self._scored: Tensors | None = None
        self._ended: _EpochEnd | None = None
        self._patches = contextlib.ExitStack()

    def restore(self, model: Any) -> int:
        """Load the newest checkpoint into a compiled model. Returns the `initial_epoch` for `fit`."""
        return self._resumer.restore(self._run, model)

    def on_train_begin(self, logs: Any = None) -> None:
        self._ended, self._epoch = None, 0
        self._resumer.before_fit(self._run, self.model)
        self._run._writer.note_frozen(self.model)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._catch_up(last=False)
        if not self._epoch:
            self._resumer.before_first_epoch(self._stages, self.model)
            self._seen = self._saved = self._step()
        self._epoch, self._in_epoch = epoch + 1, True

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._every_steps:
            before, self._seen = self._seen, self._step()
            if self._seen // self._every_steps > before // self._every_steps:
                self._save({}, {}, weights_of(Weights(self.model)), self._rest(self._epoch - 1, {}))
        self._patches.close()
        self._patches.enter_context(replaced(self.model, "eval", self._after_last_batch))
        self._trained = self._scored = None

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._in_epoch and self._scored is None:
            self._scored = copy_of(Weights(self.model), self._trained[0] if self._trained else None)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._patches.close()
        logs, self._in_epoch = {} if logs is None else logs, False
        scores = self._scores(logs)
        curves = {k: v for k, v in single_numbers(logs).items() if not k.startswith("val_")}
        self._run.log(self._step() + self._stages.offset, curves)

        trained, averages = self._trained or ({}, {})
        weights = copy_of(Weights(self.model), self._scored or trained)
        scored = self._scored or weights
        # A callback that comes before this one may have left other weights in the model until the next epoch.
        if trained and (_are_among(averages, weights) or (self._scored and not differing(weights, self._scored))):
            weights = trained
        self._ended = _EpochEnd(logs, scored, weights, self._rest(self._epoch, averages))
        self._trained = self._scored = None
        due = self._epoch % self._every_epochs == 0 if self._every_epochs else self._saved == self._step()
        if due or self._epoch == self.params["epochs"] or self.model.stop_training:
            self._ended.saved_with = scores
            self._save(scores, scored, weights, self._ended.rest)

    def on_train_end(self, logs: Any = None) -> None:
        self._catch_up(last=True)
        self._resumer.after_fit()
        if self._epoch:
            self._keeper.finish()

    def _after_last_batch(self) -> Any:
        """`fit` calls the model's `eval` then, before any callback can swap its weights."""
        self._patches.close()
        averages = {position: value.clone() for position, value in averages_of(self.model).items()}
        self._trained = copy_of(Weights(self.model)), averages
        return self.model.eval()

    def _catch_up(self, *, last: bool) -> None:
        """Callbacks that come after this one may have added scores to the last epoch, or stopped training."""
        ended, self._ended = self._ended, None
        if ended is None:
            return
        scores = self._scores(ended.logs)
        if last if ended.saved_with is None else scores.keys() != ended.saved_with.keys():
            ended.rest.finished = last
            self._save(scores, ended.scored, ended.weights, ended.rest)

    def _scores(self, logs: dict[str, Any]) -> dict[str, float]:
        return {k: v for k, v in single_numbers(logs).items() if k.startswith("val_") or k == self._stages.metric}

    def _step(self) -> int:
        return int(self.model.optimizer.iterations)

    def _rest(self, epochs_done: int, averages: Tensors) -> State:
        """It stays true until the next batch: only small variables, such as the learning rate, change before that."""
        values = [variable.value.detach() for variable in other_variables(self.model)]
        return State(
            epochs_done=epochs_done,
            variables=[averages.get(str(n), v.clone() if v.numel() <= 2 else v) for n, v in enumerate(values)],
            random=torch.get_rng_state(),
            stages=self._stages.state(),
            finished=epochs_done == self.params["epochs"] or bool(self.model.stop_training),
        )

    def _save(self, scores: dict[str, float], scored: Tensors, weights: Tensors, rest: State) -> None:
        """`weights` are those that training goes on from."""
        self._saved, model = self._step(), Weights(self.model)
        scores, _ = self._keeper.choose(model, [Validation(scored, scores)])
        stored = scored or weights
        rest.weights = differing(weights, stored)
        self._resumer.epochs_done = rest.epochs_done
        with standing_in(model, stored):
            self._run.save(self._saved + self._stages.offset, scores, epoch=self._epoch, model=model, keras=rest)


@dataclass
class _EpochEnd:
    logs: dict[str, Any]
    scored: Tensors
    weights: Tensors
    rest: State
    saved_with: dict[str, float] | None = None


def _are_among(averages: Tensors, weights: Tensors) -> bool:
    return bool(averages) and all(any(map(average.cpu().equal, weights.values())) for average in averages.values())
