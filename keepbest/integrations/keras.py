"""For Keras 3 on its torch backend."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import keras
import torch

from keepbest.checkpoint.items import State
from keepbest.integrations.fit import Fit, Validated
from keepbest.integrations.intervals import crossed, intervals
from keepbest.integrations.keras_data import examples_in
from keepbest.integrations.keras_resume import Progress, Resumer, Weights, averages_of, other_variables
from keepbest.integrations.own_loop.run_writer import RunWriter
from keepbest.integrations.patches import replaced
from keepbest.integrations.scores import Validation, single_numbers
from keepbest.integrations.weights import Tensors, copy_of, differing, standing_in, weights_of
from keepbest.internals import keras as internals
from keepbest.store.curves import Point

__all__ = ["KeepbestCallback", "Weights"]

log = logging.getLogger(__name__)


class KeepbestCallback(keras.callbacks.Callback):  # type: ignore[misc]
    """Steps are the optimizer's iterations, counted on after each `compile`. An epoch's end has its `val_*` scores."""

    def __init__(
        self,
        run: RunWriter,
        *,
        every_steps: int | None = None,
        every_epochs: int | None = None,
        stage: int | None = None,
        test_data: Any = None,
    ) -> None:
        super().__init__()
        self._run = run
        self._every_steps, self._every_epochs = intervals(every_steps, every_epochs)
        self._fit, self._resumer = Fit(run, "keras", stage, test_data), Resumer.of(run)
        self._epoch = self._first_epoch = self._taken = self._seen = self._saved = 0
        self._in_epoch = self._wants_data = self._has_begun = False
        self._trained: tuple[Tensors, Tensors] | None = None  # Weights and their averages, after the last batch.
        self._scored: Tensors | None = None
        self._validated: Validated | None = None
        self._logs: dict[str, Any] = {}  # Of the epoch that is ending. Callbacks after this one may add to them.
        self._others: Progress | None = None
        self._of_fit, self._of_batch = contextlib.ExitStack(), contextlib.ExitStack()
        for patches in (self._of_fit, self._of_batch):  # Keras tells no callback of an error.
            run._patches.callback(patches.close)

    @property
    def is_done(self) -> bool:
        """Whether the run has gone on to a later stage than this callback's."""
        return self._fit.is_done

    def restore(self, model: Any) -> int:
        """Load the newest checkpoint into a compiled model. Returns the `initial_epoch` for `fit`."""
        return self._resumer.restore(self._fit, model)

    def on_train_begin(self, logs: Any = None) -> None:
        self._epoch, self._has_begun, self._validated, self._fit.saved = 0, False, None, {}
        self._resumer.before_fit(self._fit, self.model)
        self._run._writer.note_frozen(self.model)
        self._of_fit.close()
        for owner, name, method in [
            (keras.callbacks.CallbackList, "on_epoch_begin", self._begin_epoch),
            (keras.callbacks.CallbackList, "on_epoch_end", self._end_epoch),
            (internals.epoch_iterator_class(), "__iter__", self._iterate),
        ]:
            usual = getattr(owner, name)
            self._of_fit.enter_context(replaced(owner, name, functools.partialmethod(_calling(method), usual)))  # type: ignore[arg-type]
        self._of_fit.enter_context(replaced(self.model, "evaluate", functools.partial(self._note, self.model.evaluate)))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._taken += 1
        if self._every_steps:
            before, self._seen = self._seen, self._step()
            if crossed(before, self._seen, self._every_steps):
                self._save({}, {}, weights_of(Weights(self.model)), {}, is_over=False)
        self._watch_for_the_last_batch()

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._in_epoch and self._scored is None:
            self._scored = copy_of(Weights(self.model), self._trained[0] if self._trained else None)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._logs, self._in_epoch = {} if logs is None else logs, False

    def on_train_end(self, logs: Any = None) -> None:
        self._of_fit.close()
        self._resumer.rewind(self._fit)
        if self._epoch:
            self._fit.keeper.finish()

    def _begin_epoch(self, usual: Any, callbacks: Any, epoch: int, logs: Any = None) -> None:
        """Before any callback's hook, and after they have all reset themselves."""
        if self in callbacks.callbacks:
            if not self._epoch:
                self._resumer.before_first_epoch(self._fit, self.model)
                self._others = Progress([one for one in callbacks.callbacks if one is not self])
                self._others.load(self._fit.saved.get("callbacks", {}))
                self._first_epoch = self._fit.saved.get("first_epoch", epoch)
                self._seen = self._saved = self._step()
            self._epoch, self._in_epoch = epoch + 1, True
        usual(callbacks, epoch, logs)
        self._wants_data |= self in callbacks.callbacks

    def _iterate(self, usual: Any, iterator: Any) -> Iterator[Any]:
        """The first data that is read after an epoch's hooks is the training data."""
        if not self._wants_data:
            return usual(iterator)  # type: ignore[no-any-return]
        fit, source, epoch, self._wants_data = self._fit, internals.source_of(iterator), self._epoch - 1, False

        def batches(epoch: int, skip: int = 0) -> Iterator[Any]:
            internals.set_epoch(iterator, epoch)
            return fit.passes.open(lambda: usual(iterator), [source], epoch, skip)

        if not self._has_begun:
            self._has_begun = True
            fit.open_data()
            data = [] if source is None else [examples_in(source)]
            fit.begin(self._step(), self._resumer.settings, data, self.model.weights[0].value.device)
            left = (self.params["epochs"] - epoch) * (self.params["steps"] or math.inf) - fit.saved.get("taken", 0)
            fit.watch(self._step, [], self._step() + left)
            if "passes" in fit.saved and internals.spans_epochs(iterator):
                log.info("Reading the earlier epochs again, since with steps_per_epoch each goes on from the last.")
                for earlier in range(self._first_epoch, epoch):
                    for _ in batches(earlier):
                        pass
                fit.open_data()
        is_within = fit.saved.get("passes", {}).get("epoch") == epoch
        self._taken = fit.saved.pop("taken", 0) if is_within else 0
        fit.restore_random_state()
        self._watch_for_the_last_batch()
        return batches(epoch, self._taken)

    def _note(self, usual: Any, *args: Any, **kwargs: Any) -> Any:
        """`fit` alone asks for its cached data, so that tells its validation from a callback's evaluation."""
        if internals.is_validation(kwargs) and self._validated is None:
            size = kwargs["batch_size"] or getattr(kwargs["x"], "batch_size", None) or 32
            data = examples_in(keras.utils.pack_x_y_sample_weight(kwargs["x"], kwargs["y"], kwargs["sample_weight"]))
            self._validated = [data], [kwargs["steps"] and kwargs["steps"] * size]
        return usual(*args, **kwargs)

    def _watch_for_the_last_batch(self) -> None:
        self._of_batch.close()
        self._of_batch.enter_context(replaced(self.model, "eval", self._after_last_batch))
        self._trained = self._scored = None

    def _after_last_batch(self) -> Any:
        """`fit` calls the model's `eval` then, before any callback can swap its weights."""
        self._of_batch.close()
        rate = Point(self._step() + self._fit.stages.offset, float(self.model.optimizer.learning_rate), time.time())
        self._run._writer.record({"lr/optimizer": [rate]})
        averages = {position: value.clone() for position, value in averages_of(self.model).items()}
        self._trained = copy_of(Weights(self.model)), averages
        return self.model.eval()

    def _end_epoch(self, usual: Any, callbacks: Any, epoch: int, logs: Any = None) -> None:
        """After every callback's hook, since any of them may add a score, change the rate or stop training."""
        usual(callbacks, epoch, logs)
        if self not in callbacks.callbacks:
            return
        self._of_batch.close()
        numbers, metric = single_numbers(self._logs), self._fit.stages.metric
        curves = {name: value for name, value in numbers.items() if not name.startswith("val_")}
        self._run.log(self._step() + self._fit.stages.offset, curves)
        scores = {name: value for name, value in numbers.items() if name.startswith("val_") or name == metric}

        trained, averages = self._trained or ({}, {})
        weights = copy_of(Weights(self.model), self._scored or trained)
        scored = self._scored or weights
        # A callback may have left other weights in the model until the next epoch.
        if trained and (_are_among(averages, weights) or (self._scored and not differing(weights, self._scored))):
            weights = trained
        self._trained = self._scored = None
        due = self._epoch % self._every_epochs == 0 if self._every_epochs else self._saved == self._step()
        if due or scores or self._is_last_epoch():
            self._save(scores, scored, weights, averages, is_over=True)

    def _is_last_epoch(self) -> bool:
        return self._epoch == self.params["epochs"] or bool(self.model.stop_training)

    def _step(self) -> int:
        return int(self.model.optimizer.iterations)

    def _save(
        self, scores: dict[str, float], scored: Tensors, weights: Tensors, averages: Tensors, *, is_over: bool
    ) -> None:
        """`weights` are those that training goes on from. `is_over` speaks of the epoch."""
        self._saved, model, stored = self._step(), Weights(self.model), scored or weights
        scores = self._fit.keeper.choose(model, [Validation(scored, scores)]).scores
        variables = enumerate(other_variables(self.model))
        rest = State(
            epochs_done=self._epoch - (not is_over),
            variables=[averages.get(str(position), variable.value.detach()) for position, variable in variables],
            random=torch.get_rng_state(),
            finished=is_over and self._is_last_epoch(),
            weights=differing(weights, stored),
        )
        self._resumer.epochs_done = rest.epochs_done
        with standing_in(model, stored):
            self._fit.save(
                self._saved,
                scores,
                self._validated,
                {"model": model, "keras": rest},
                self._epoch,
                taken=0 if is_over else self._taken,
                first_epoch=self._first_epoch,
                callbacks=self._others.state() if self._others else {},
            )


def _calling(method: Any) -> Any:
    """For a class's method, whose own object comes first."""
    return lambda owner, usual, *args, **kwargs: method(usual, owner, *args, **kwargs)


def _are_among(averages: Tensors, weights: Tensors) -> bool:
    return bool(averages) and all(any(map(average.cpu().equal, weights.values())) for average in averages.values())
