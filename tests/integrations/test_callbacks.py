"""Each framework for real: true steps, its own way of resuming, and evaluation by a recipe."""

import pytest

import keepbest
from tests.support import frameworks
from tests.support.projects import same_weights
from tests.support.stores import steps

pytestmark = pytest.mark.filterwarnings("ignore")


def opened(project, name):
    options = {"metric": "val_loss", "mode": "min", "keep_last": None, "params": {"not the recipe's": 1}}
    return keepbest.open_run(f"toy/{name}", storage=project.storage, **options)


def assert_scored_alike(project, scorer):
    best = keepbest.resolve("toy/first@best", project.storage)
    assert frameworks.score_with(project, best.uri, scorer) == pytest.approx(best.metrics["val_loss"], rel=1e-5)


@pytest.mark.slow
def test_hugging_face(project, tmp_path):
    from transformers import TrainerCallback

    from keepbest.integrations.transformers import KeepbestCallback

    class Crash(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            assert state.global_step != 6, "crash"

    def train(name, folder, *others, **options):
        with opened(project, name) as run:
            callback = KeepbestCallback(run)
            with callback.resuming() as resume:
                trainer = frameworks.hugging_face_trainer(tmp_path / folder, [callback, *others], **options)
                trainer.train(resume_from_checkpoint=resume)

    with pytest.raises(AssertionError, match="crash"):
        train("first", "lost machine", Crash())
    train("first", "new machine")
    train("unbroken", "unbroken")
    train("epochs", "epochs", save_strategy="epoch", eval_strategy="epoch", max_steps=10)

    assert (steps(project.run()), project.run().state.attempts[-1].from_step) == ([4, 8, 12], 4)
    assert [(saved.step, saved.epoch) for saved in project.run("epochs").state.checkpoints] == [(5, 1), (10, 2)]
    assert same_weights(project.weights(), project.weights("unbroken"))
    assert_scored_alike(project, "Roberta")


def test_lightning(project, tmp_path):
    from keepbest.integrations.lightning import KeepbestCallback

    def train(name, epochs, **schedule):
        with opened(project, name) as run:
            callback = KeepbestCallback(run, **schedule)
            with callback.resuming() as resume:
                frameworks.lightning_fit(tmp_path / "lightning", [callback], epochs, resume)

    for name, epochs in [("first", 2), ("first", 5), ("unbroken", 5)]:
        train(name, epochs, every_epochs=2)
    train("steps", 4, every_steps=4)

    assert [(saved.step, saved.epoch) for saved in project.run().state.checkpoints] == [(5 * n, n) for n in range(1, 6)]
    assert [(saved.step, bool(saved.metrics)) for saved in project.run("steps").state.checkpoints] == [
        (step, step % 5 == 0) for step in (4, 5, 8, 10, 12, 15, 16, 20)
    ]
    assert same_weights(project.weights(), project.weights("unbroken")) and not list(tmp_path.rglob("*.ckpt"))
    assert_scored_alike(project, "Lightning")


def test_keras(project):
    from keepbest.integrations.keras import KeepbestCallback

    def train(name, epochs, **schedule):
        model, data = frameworks.keras_model(), frameworks.points()
        with opened(project, name) as run:
            callback = KeepbestCallback(run, **schedule)
            options = {"validation_data": data, "shuffle": False, "verbose": 0, "callbacks": [callback]}
            model.fit(*data, batch_size=4, epochs=epochs, initial_epoch=callback.restore(model), **options)

    for name, epochs in [("first", 2), ("first", 5), ("unbroken", 5)]:
        train(name, epochs, every_epochs=2)
    train("steps", 2, every_steps=4)

    assert [(saved.step, saved.epoch) for saved in project.run().state.checkpoints] == [(5 * n, n) for n in range(1, 6)]
    assert steps(project.run("steps")) == [4, 5, 8, 10]
    assert same_weights(project.weights(), project.weights("unbroken"))
    assert_scored_alike(project, "Keras")
