"""Under a callback, `run.log` takes the trainer's step, and learning rates are logged unasked."""

import pytest

import keepbest
from keepbest.store.location import Location
from keepbest.store.runs import read_run
from tests.support import frameworks

pytestmark = pytest.mark.filterwarnings("ignore")


def logged(run, curve="lr/optimizer"):
    stored = read_run(Location(run.uri))
    rates = {point.step: point.value for point in stored.history()[curve]}
    return [(one.name, one.step) for one in stored.logged().media], rates


def test_lightning_counts_on_through_a_second_stage(tmp_path):
    from lightning.pytorch.callbacks import LambdaCallback

    from keepbest.integrations.lightning import KeepbestCallback

    with keepbest.open_run("toy/first", storage=tmp_path) as run:
        samples = LambdaCallback(on_train_epoch_end=lambda *_: run.log({"sample": "text"}))
        for stage, epochs in ((1, 2), (2, 1)):
            frameworks.lightning_fit(tmp_path, [KeepbestCallback(run, stage=stage), samples], epochs)
    media, rates = logged(run)
    assert media == [("sample", 5), ("sample", 10), ("sample", 15)] and run._watch.total == 15
    assert rates == pytest.approx({5: 0.05, 10: 0.005, 15: 0.05})


def test_transformers(tmp_path):
    from transformers import TrainerCallback

    from keepbest.integrations.transformers import KeepbestCallback

    class Samples(TrainerCallback):
        def on_evaluate(self, *arguments, model, **others):
            run.log({"weights": keepbest.Histogram(next(model.parameters()))})

    with keepbest.open_run("toy/first", storage=tmp_path) as run:
        frameworks.hugging_face_trainer(tmp_path / "out", [KeepbestCallback(run), Samples()]).train()
    media, rates = logged(run, "lr/optimizer/0")
    assert media == [("weights", 4), ("weights", 8), ("weights", 12)] and run._watch.total == 12
    assert rates == pytest.approx({step: 0.01 * (13 - step) / 12 for step in range(2, 13, 2)})


def test_keras(tmp_path):
    import keras

    from keepbest.integrations.keras import KeepbestCallback

    with keepbest.open_run("toy/first", storage=tmp_path) as run:
        samples = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: run.log({"grid": keepbest.Image([[0.5]])}))
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        callbacks = [KeepbestCallback(run), samples, halving]
        frameworks.keras_model().fit(*frameworks.points(), 4, 2, verbose=0, callbacks=callbacks)
    media, rates = logged(run)
    assert media == [("grid", 5), ("grid", 10)] and run._watch.total == 10
    assert rates == pytest.approx({5: 0.025, 10: 0.0125})
