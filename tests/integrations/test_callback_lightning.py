"""Untidy Lightning programs: a score belongs to the stored weights, and a resume ends at the same bits."""

import contextlib
import pickle
import types

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, StochasticWeightAveraging, WeightAveraging
from torch import nn

import keepbest
from keepbest.errors import InputError
from keepbest.integrations.lightning import KeepbestCallback
from tests.support import frameworks
from tests.support.projects import same_weights

pytestmark = pytest.mark.filterwarnings("ignore")
Regressor = type(frameworks.lightning_module())


@pytest.fixture(autouse=True)
def default_store(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPBEST_STORAGE", str(tmp_path / "store"))
    monkeypatch.chdir(tmp_path)


def opened(name="first", metric="val_loss"):
    return keepbest.open_run(f"toy/{name}", metric=metric, mode="min", keep_last=None, keep_best=None)


def fit(name="first", epochs=3, kind=Regressor, others=(), metric="val_loss", every=None, **options):
    torch.manual_seed(0)
    with opened(name, metric) as run, (callback := KeepbestCallback(run, **every or {})).resuming() as file:
        frameworks.lightning_fit(".", [callback, *others], epochs, file, kind, **options)
    return keepbest.runs(f"toy/{name}")[0]


def assert_scores_are_true(run, metric="val_loss"):
    scored = [checkpoint for checkpoint in run.checkpoints if checkpoint.metrics]
    x, y = frameworks.points()
    for checkpoint in scored:
        (module := Regressor()).load_state_dict(checkpoint.state_dict())
        assert nn.functional.mse_loss(module.net(x), y).item() == pytest.approx(checkpoint.metrics[metric], rel=1e-5)
    return [checkpoint.step for checkpoint in scored]


class Swapping(Regressor):
    def swap(self):
        for parameter in self.parameters():
            parameter.data.neg_()


class SwapsInHooks(Swapping):
    on_validation_start = on_validation_end = Swapping.swap


class SwapsInStep(Swapping):
    def validation_step(self, batch):
        self.swap()
        super().validation_step(batch)
        self.swap()


class ShrinksAfterwards(Regressor):
    def on_train_epoch_end(self):
        self.net[0].weight.data.mul_(0.5)


class Compiled(Regressor):
    def setup(self, stage):
        self.net[0] = torch.compile(self.net[0], backend="eager")


class CompiledEarly(Regressor):
    def __init__(self):
        super().__init__()
        self.net = torch.compile(self.net, backend="eager")


@pytest.mark.parametrize(
    ("kind", "others", "every"),
    [
        (Regressor, lambda: [WeightAveraging()], {}),
        (Regressor, lambda: [EMAWeightAveraging(decay=0.8)], {"every_epochs": 3}),
        (Regressor, lambda: [EMAWeightAveraging(decay=0.8)], {"every_steps": 5}),
        (SwapsInHooks, list, {"every_steps": 5}),
        (SwapsInStep, list, {}),
        (ShrinksAfterwards, list, {}),
        (Compiled, list, {}),
        (CompiledEarly, lambda: [WeightAveraging()], {}),
    ],
)
def test_scored_weights_are_stored_and_training_weights_resumed(kind, others, every):
    for name, epochs in [("first", 2), ("first", 4), ("whole", 4)]:
        assert assert_scores_are_true(fit(name, epochs, kind, others(), every=every))[-1] == 5 * epochs
    first, whole = keepbest.resolve("toy/first@latest"), keepbest.resolve("toy/whole@latest")
    assert same_weights(first.state_dict(), whole.state_dict()) and "_orig_mod" not in str(
        first.state_dict("lightning")
    )


def test_weights_that_are_averaged_when_training_ends_do_not_get_the_last_score():
    run = fit(others=[StochasticWeightAveraging(0.05, 1)], every={"every_epochs": 2})
    assert assert_scores_are_true(run) == [5, 10, 15]


def test_a_score_from_an_earlier_step_is_not_stored(said):
    class Sometimes(Regressor):
        def validation_step(self, batch):
            self.log("val_other", 1.0)
            if self.current_epoch % 2:
                super().validation_step(batch)

    assert assert_scores_are_true(fit("sometimes", 5, Sometimes)) == [10, 20] and "without scores" in said()
    assert assert_scores_are_true(fit("seldom", 3, check_val_every_n_epoch=2)) == [10]
    assert assert_scores_are_true(fit("between", 2, val_check_interval=3)) == [3, 8]
    assert fit("never", 1, limit_val_batches=0).best is None and "none is the best" in said()


@pytest.mark.parametrize("metric", ["loss/val", "late", "by_hook"])
def test_a_score_may_have_any_name_and_come_from_any_hook(metric):
    class Named(Regressor):
        def validation_step(self, batch):
            self.log("loss/val", nn.functional.mse_loss(self.net(batch[0]), batch[1]))

        def on_validation_epoch_end(self):
            self.log("late", self.whole_loss())
            self.trainer.callback_metrics["matrix"] = torch.eye(2)

        def on_train_epoch_end(self):
            self.log("by_hook", self.whole_loss())

        def whole_loss(self):
            x, y = (part.to(self.device) for part in frameworks.points())
            return nn.functional.mse_loss(self.net(x), y)

    run = fit(kind=Named, metric=metric)
    assert assert_scores_are_true(run, metric) == [5, 10, 15] and "train_late" not in run.history


def test_a_metric_that_never_comes_is_an_error_and_a_misspelt_one_an_early_error():
    for metric, checkpoints in [("val_los", 0), ("accuracy", 3)]:
        with pytest.raises(InputError, match="the scores are val_loss"):
            fit(metric, metric=metric)
        assert len(keepbest.runs(f"toy/{metric}")[0].checkpoints) == checkpoints


def test_the_module_is_left_as_it_is_for_other_callbacks():
    fit(others=[LambdaCallback(on_train_epoch_end=lambda _, module: pickle.dumps(module.net))], limit_val_batches=0)
    assert not nn.modules.module._global_forward_pre_hooks


def test_optimizer_state_follows_its_parameter_and_keeps_its_dtype():
    class Precise(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure):
            with torch.enable_grad():
                closure()
            for weight in self.param_groups[0]["params"]:
                weight.copy_(self.state[weight].setdefault("full", weight.double()).sub_(weight.grad, alpha=0.01))

    def kind(order):
        module = frameworks.lightning_module()
        module.configure_optimizers = lambda: Precise(list(module.parameters())[::order], {})
        return module

    for name, epochs, order in [("first", 2, 1), ("first", 4, -1), ("whole", 4, 1)]:
        fit(name, epochs, lambda order=order: kind(order))
    assert same_weights(*(keepbest.resolve(f"toy/{name}@latest").state_dict() for name in ("first", "whole")))


def test_a_second_trainer_is_a_second_stage_and_a_rerun_must_say_which_it_is():
    def two_stages(name, *, declared, lengths=(2, 1)):
        module = frameworks.lightning_module()
        with opened(name) as run:
            for stage, epochs in enumerate(lengths, 1):
                callback = KeepbestCallback(run, stage=stage if declared else None)
                if not (declared and callback.is_done):
                    with callback.resuming() if declared or stage == 1 else contextlib.nullcontext() as file:
                        frameworks.lightning_fit(".", [callback], epochs, file, lambda: module)
        return assert_scores_are_true(keepbest.runs(f"toy/{name}")[0])

    assert two_stages("first", declared=False, lengths=[2]) == [5, 10]
    assert two_stages("first", declared=False) == [5, 10, 15]
    with pytest.raises(InputError, match="nothing says which stage"):
        two_stages("first", declared=False)
    assert two_stages("first", declared=True, lengths=(2, 3)) == [5, 10, 15, 20, 25]
    two_stages("whole", declared=True, lengths=(2, 3))
    assert same_weights(*(keepbest.resolve(f"toy/{name}@latest").state_dict() for name in ("first", "whole")))
    with pytest.raises(InputError, match="Skip the stages"), opened() as run, KeepbestCallback(run, stage=1).resuming():
        pass
    with (
        pytest.raises(InputError, match="Give it the path"),
        opened() as run,
        KeepbestCallback(run, stage=2).resuming(),
    ):
        frameworks.lightning_fit(".", [KeepbestCallback(run)], 1)
    with pytest.raises(InputError, match="starts over at step 0"), opened() as run:
        frameworks.lightning_fit(".", [KeepbestCallback(run)], 1)


def test_validating_before_fitting_leaves_no_score():
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*frameworks.points()), 4)
    with opened() as run:
        options = {"logger": False, "enable_progress_bar": False, "check_val_every_n_epoch": 2}
        trainer = lightning.Trainer(max_epochs=2, callbacks=[KeepbestCallback(run)], **options)
        trainer.validate(module := Regressor(), loader)
        trainer.fit(module, loader, loader)
    assert assert_scores_are_true(keepbest.runs("toy")[0]) == [10]


def test_strategies_that_copy_the_run_or_write_by_themselves_are_refused(tmp_path):
    from lightning.pytorch.strategies import ModelParallelStrategy, SingleDeviceStrategy

    class Own(SingleDeviceStrategy):
        def save_checkpoint(self, checkpoint, filepath, storage_options=None):
            torch.save(checkpoint, filepath)

    with pytest.raises(InputError, match="Own writes checkpoints by itself"):
        fit(strategy=Own())
    assert not list(tmp_path.rglob("*.ckpt"))
    with opened() as run:
        callback, trainer = KeepbestCallback(run), types.SimpleNamespace(strategy=ModelParallelStrategy())
        with pytest.raises(InputError, match="ModelParallelStrategy writes checkpoints by itself"):
            callback.setup(trainer, None, "fit")
        with pytest.raises(InputError, match=r'ddp_spawn.*strategy="ddp"'):
            pickle.dumps(callback)
        with pytest.raises(Exception, match=r'ddp_notebook.*strategy="ddp"'):
            frameworks.lightning_fit(".", [callback], 1, strategy="ddp_fork", devices=2)
