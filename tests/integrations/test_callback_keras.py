"""Untidy Keras programs: a score belongs to the stored weights, and a resume ends at the same bits."""

import contextlib

import keras
import pytest
import torch

import keepbest
from keepbest.integrations.keras import KeepbestCallback, Weights
from tests.support import frameworks
from tests.support.projects import same_weights

pytestmark = pytest.mark.filterwarnings("ignore")
DATA = frameworks.points()
QUIET = {"batch_size": 4, "validation_data": DATA, "verbose": 0}


@pytest.fixture(autouse=True)
def default_store(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPBEST_STORAGE", str(tmp_path / "store"))


def opened(name="first", metric="val_loss"):
    return keepbest.open_run(f"toy/{name}", metric=metric, mode="min", keep_last=None, keep_best=None)


def scored_steps(name="first", metric="val_loss"):
    scored, model = [c for c in keepbest.runs(f"toy/{name}")[0].checkpoints if c.metrics], frameworks.keras_model()
    for checkpoint in scored:
        Weights(model).load_state_dict(checkpoint.state_dict())
        assert model.evaluate(*DATA, verbose=0) == pytest.approx(checkpoint.metrics[metric], rel=1e-5)
    return [checkpoint.step for checkpoint in scored]


def same_end():
    return same_weights(*(keepbest.resolve(f"toy/{name}@latest").state_dict() for name in ("first", "whole")))


class Crash(keras.callbacks.Callback):
    def __init__(self, epoch):
        self.at = epoch

    def on_epoch_begin(self, epoch, logs=None):
        if epoch == self.at:
            raise KeyboardInterrupt


class SwapsUntilTheEpochEnds(keras.callbacks.Callback):
    def on_test_begin(self, logs=None):
        for variable in self.model.trainable_variables:
            variable.assign(-variable.value)

    def on_epoch_end(self, epoch, logs=None):
        if "val_loss" in logs:
            self.on_test_begin()


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "swap",
    [keras.callbacks.SwapEMAWeights, lambda: keras.callbacks.SwapEMAWeights(True), SwapsUntilTheEpochEnds],
    ids=["test", "epoch", "own"],
)
def test_scored_weights_are_stored_and_training_weights_resumed(swap, order):
    for name, epochs in [("first", 2), ("first", 3), ("first", 4), ("whole", 4)]:
        model = frameworks.keras_model(use_ema=True, ema_momentum=0.8)
        with opened(name) as run:
            callbacks = [callback := KeepbestCallback(run), swap()][::order]
            start = callback.restore(model)
            model.fit(*DATA, epochs=epochs, initial_epoch=start, callbacks=callbacks, validation_freq=2, **QUIET)
    assert scored_steps() == [10, 20] and same_end()


def test_later_callbacks_may_add_scores_and_stop_training():
    class Scorer(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            logs.update(dev=logs["val_loss"], note="text", val_matrix=torch.eye(2))

    stopper = keras.callbacks.EarlyStopping(mode="max", patience=2, restore_best_weights=True)
    with opened(metric="dev") as run:
        callbacks = [KeepbestCallback(run, every_epochs=2), Scorer(), stopper]
        frameworks.keras_model().fit(*DATA, epochs=9, callbacks=callbacks, **QUIET)
    assert scored_steps(metric="dev") == [5, 10, 15]


def test_a_run_that_never_validates_says_so(said):
    with opened() as run:
        frameworks.keras_model().fit(*DATA, verbose=0, callbacks=[KeepbestCallback(run)])
    assert "none is the best" in said()


def two_stages(name, style, crash=None):
    model, done = frameworks.keras_model(), None
    with contextlib.suppress(KeyboardInterrupt), opened(name) as run:
        for stage, (start, stop) in enumerate([(0, 2), (2, 4)]):
            model.layers[0].trainable = bool(stage) or style == "alike"
            model.compile(keras.optimizers.Adam(0.01 if stage and style != "alike" else 0.05), "mse")
            callback = KeepbestCallback(run)
            if done is None or style == "each":
                done = callback.restore(model)
            if done < stop or style != "skipping":
                callbacks = [callback, Crash(crash)]
                model.fit(*DATA, epochs=stop, initial_epoch=max(start, done), callbacks=callbacks, **QUIET)


@pytest.mark.slow
@pytest.mark.parametrize("style", ["each", "once", "skipping", "alike"])
def test_a_second_compile_is_a_second_stage_and_resumes_anywhere(style):
    two_stages("whole", style)
    for crash in (1, 2, 3, None, None):
        two_stages("first", style, crash)
    assert scored_steps() == [5, 10, 15, 20] and same_end()
