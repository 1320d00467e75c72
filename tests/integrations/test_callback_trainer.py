"""Untidy programs for the Hugging Face Trainer: a score belongs to the stored weights, and a resume is exact."""

import types

import peft
import pytest
import torch
from transformers import AutoModelForMaskedLM, TrainerCallback

import keepbest
from keepbest.errors import InputError
from keepbest.integrations.transformers import KeepbestCallback
from tests.support import frameworks
from tests.support.commands import cli
from tests.support.projects import same_weights

pytestmark = pytest.mark.filterwarnings("ignore")
TOKENS = torch.stack([row["input_ids"] for row in frameworks.sentences()])


@pytest.fixture(autouse=True)
def default_store(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPBEST_STORAGE", str(tmp_path / "store"))
    monkeypatch.chdir(tmp_path)


def train(name="first", make=frameworks.roberta, prepare=None, metric="val_loss", times=1, stage=None, **options):
    trainer = frameworks.hugging_face_trainer(name, [], make, lr_scheduler_type="constant", **options)
    with keepbest.open_run(f"toy/{name}", metric=metric, mode="min", keep_last=None, keep_best=None) as run:
        trainer.add_callback(callback := KeepbestCallback(run, stage=stage))
        if prepare:
            prepare(trainer)
        with callback.resuming() as folder:
            trainer.train(resume_from_checkpoint=folder)
        for _ in range(times - 1):
            trainer.train()


def loss_of(model):
    return model.eval()(input_ids=TOKENS, labels=TOKENS).loss.item()


def scored_steps(make=frameworks.roberta, metric="val_loss"):
    scored = [checkpoint for checkpoint in keepbest.runs("toy/first")[0].checkpoints if checkpoint.metrics]
    for checkpoint in scored:
        keepbest.load_checkpoint(checkpoint, model=(model := make()))
        assert loss_of(model) == pytest.approx(checkpoint.metrics[metric], rel=1e-5)
    return [checkpoint.step for checkpoint in scored]


def swap(model):
    for parameter in model.parameters():
        parameter.data.neg_()


class Swaps(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if control.should_evaluate:
            swap(model)

    def on_evaluate(self, args, state, control, model, **kwargs):
        swap(model)


def swaps_in_each_batch(trainer):
    def step(model, *args, usual=trainer.prediction_step, **kwargs):
        swap(model)
        result = usual(model, *args, **kwargs)
        swap(model)
        return result

    trainer.prediction_step = step


class ScheduleFree(torch.optim.SGD):
    """Like those optimizers, it holds other weights in evaluation mode, and its state says which mode it is in."""

    def train(self, mode=True):
        for group in self.param_groups:
            if group.get("train_mode", True) != mode:
                group["train_mode"] = mode
                for parameter in group["params"]:
                    parameter.data.neg_()

    def eval(self):
        self.train(False)


def schedule_free(trainer):
    trainer.optimizer = ScheduleFree(trainer.model.parameters(), 0.1, 0.9)


def compiled_part():
    model = frameworks.roberta()
    layer = model.roberta.encoder.layer[0]
    layer.intermediate = torch.compile(layer.intermediate, backend="eager")
    return model


def lora():
    settings = peft.LoraConfig(r=2, target_modules=["query"], modules_to_save=["intermediate"])
    return peft.get_peft_model(frameworks.roberta(), settings)


@pytest.mark.parametrize(
    ("make", "prepare"),
    [
        (frameworks.roberta, lambda trainer: trainer.add_callback(Swaps())),
        pytest.param(frameworks.roberta, swaps_in_each_batch, marks=pytest.mark.slow),
        (frameworks.roberta, schedule_free),
        pytest.param(compiled_part, None, marks=pytest.mark.slow),
        pytest.param(lambda: torch.compile(frameworks.roberta(), backend="eager"), None, marks=pytest.mark.slow),
        (lora, None),
    ],
    ids=["callback", "batch", "schedule-free", "part", "whole", "peft"],
)
def test_scored_weights_are_stored_and_training_weights_resumed(make, prepare):
    for name, steps in [("first", 4), ("first", 8), ("whole", 8)]:
        train(name, make, prepare, max_steps=steps, label_names=["labels"], remove_unused_columns=False)
    assert scored_steps(lora if make is lora else frameworks.roberta) == [4, 8]
    assert same_weights(*(keepbest.resolve(f"toy/{name}@latest").state_dict() for name in ("first", "whole")))
    assert cli("export", "toy/first@best", "out").status == 0
    best = keepbest.resolve("toy/first@best").metrics["val_loss"]
    assert loss_of(AutoModelForMaskedLM.from_pretrained("out")) == pytest.approx(best, rel=1e-5)


def test_other_data_does_not_pose_as_the_validation_data():
    def prepare(trainer):
        class Curious(TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                wanted = control.should_evaluate
                trainer.evaluate(frameworks.sentences()[:2])
                trainer.evaluate(frameworks.sentences()[:3], metric_key_prefix="test")
                control.should_evaluate = wanted

        trainer.add_callback(Curious())

    train(prepare=prepare, metric="eval_loss", save_steps=2, max_steps=4, load_best_model_at_end=False)
    assert scored_steps(metric="eval_loss") == scored_steps() == [4]
    assert set(keepbest.resolve("toy@best").metrics) == {"eval_loss", "val_loss", "test_loss"}


def test_several_evaluation_sets_and_the_best_model_at_the_end():
    def prepare(trainer):
        trainer.eval_dataset = {"few": frameworks.sentences()[:2], "all": frameworks.sentences()}

    best = {"load_best_model_at_end": True, "metric_for_best_model": "all_loss", "greater_is_better": True}
    train(prepare=prepare, metric="val_all_loss", max_steps=8, **best)
    assert scored_steps(metric="val_all_loss") == [4, 8] and "val_few_loss" in keepbest.resolve("toy@best").metrics


def test_a_second_train_is_a_second_stage():
    train(times=2, max_steps=4)
    train(max_steps=8, stage=2)
    assert scored_steps() == [4, 8, 12]


def test_a_run_that_could_not_resume_under_fsdp_is_refused_before_its_first_step():
    refusal = pytest.raises(InputError, match="Under FSDP the Trainer resumes only from files in a layout of its own")
    with refusal, keepbest.open_run("toy/first") as run, (callback := KeepbestCallback(run)).resuming():
        callback.on_train_begin(types.SimpleNamespace(fsdp=True), None, None)
