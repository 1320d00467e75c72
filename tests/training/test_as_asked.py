"""Defaults that decide which model comes out: modes, threads, and a step that an error cuts short."""

import pytest
import torch
from torch import nn

from keepbest.errors import InputError, RecipeError
from keepbest.training.modes import Modes
from tests.support.projects import same_weights


def pretrained():
    return nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Dropout())).eval()


def test_only_what_is_trained_is_put_in_training_mode():
    adapted, frozen, teacher, norm = pretrained(), pretrained().requires_grad_(False), pretrained(), nn.BatchNorm1d(2)
    adapted[1].requires_grad_(False)
    modes, model = Modes(), nn.Sequential(adapted, frozen, norm.eval())
    modes.wake(model)
    modes.wake(teacher)
    modes.keep_for([model, torch.optim.SGD(model.parameters())])
    assert all(inner.training for inner in adapted.modules())
    assert not any(inner.training for part in (frozen, teacher, norm) for inner in part.modules())


@pytest.mark.parametrize(("later", "is_training"), [("", 1), (".eval()", 0)])
def test_prepare_wakes_a_model_and_a_later_eval_holds(project, later, is_training):
    recipe = project.add(f"""
    def setup(self, run): self.model = run.prepare(nn.Sequential(nn.Dropout(), nn.Linear(8, 3)).eval()){later}
    def train_step(self, batch): return super().train_step(batch) | {{"mode": self.model[0].training}}
""")
    assert {point.value for point in project.train(recipe=recipe).history()["train_mode"]} == {is_training}


def test_omp_num_threads_decides_the_threads(project, monkeypatch):
    recipe = project.add('    def train_step(self, batch): return {"threads": torch.get_num_threads()}')
    monkeypatch.setenv("OMP_NUM_THREADS", "3,1")
    assert project.train(recipe=recipe, epochs=1, cpus_per_worker=2).history()["train_threads"][-1].value == 3
    monkeypatch.setenv("OMP_NUM_THREADS", "many")
    with pytest.raises(InputError, match="OMP_NUM_THREADS is 'many'"):
        project.train(recipe=recipe)


HALVING = """
    def after_validation(self, metrics):
        fails = os.environ["FAILS"].format(self.run.rank)
        assert fails not in ("first", "rank 0", "waited for by 0")
        self.optimizer.param_groups[0]["weight_decay"] += metrics["val_loss"]
        assert fails != "midway"
        if fails == "waited for by 1": torch.distributed.barrier()
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_an_error_in_after_validation_keeps_the_step_and_a_resume_makes_up_for_it(project, monkeypatch, workers):
    options = {"recipe": project.add(HALVING), "workers": workers}
    monkeypatch.setenv("FAILS", "first")
    with pytest.raises(RecipeError, match="AssertionError"):
        project.train(**options)
    assert project.run().best.saved.step == 10
    monkeypatch.setenv("FAILS", "never")
    project.train(**options)
    project.train(run="whole", **options)
    assert same_weights(project.weights(), project.weights("whole"))


@pytest.mark.parametrize(("fails", "workers"), [("midway", 1), ("rank {}", 2)])
def test_a_step_that_cannot_be_made_up_for_is_kept_and_resumed_only_when_accepted(project, monkeypatch, fails, workers):
    options = {"recipe": project.add(HALVING), "workers": workers}
    monkeypatch.setenv("FAILS", fails)
    with pytest.raises(RecipeError, match="AssertionError"):
        project.train(**options)
    monkeypatch.setenv("FAILS", "never")
    with pytest.raises(InputError, match=r"(?s)Step 10 was saved as an error left it.*accept=state"):
        project.train(**options)
    assert project.train(accept="state", **options).state.attempts[-1].from_step == 10


def test_an_error_is_reported_though_another_worker_waits_in_a_barrier(project, monkeypatch):
    monkeypatch.setattr("keepbest.training.loop._SECONDS_TO_MEET", 0.2)
    monkeypatch.setenv("FAILS", "waited for by {}")
    with pytest.raises(RecipeError, match="AssertionError"):
        project.train(recipe=project.add(HALVING), workers=2)


def test_an_eval_step_may_need_what_the_first_training_step_makes(project):
    recipe = project.add("""
    def setup(self, run): super().setup(run); self.kept = keepbest.State(mean=None)
    def train_step(self, batch): self.kept.mean = batch["x"].mean(0); return super().train_step(batch)
    def eval_step(self, batch): return super().eval_step(batch | {"x": batch["x"] - self.kept.mean})
""")
    assert project.train(recipe=recipe, epochs=1).best
    with pytest.raises(InputError, match="validation never reports"):
        project.train(recipe=recipe, run="typo", checkpoint__metric="val_los", checkpoint__mode="min")
