"""State that a restore would get wrong is refused, with the way out."""

import pytest
import torch
from torch import nn

import keepbest
from keepbest.errors import InputError

SCALED = """
    class Params(Toy.Params):
        scale: int = 2
    def setup(self, run):
        super().setup(run)
        {}
    def train_step(self, batch):
        {}
        return super().train_step(batch) | {{"scale": float({})}}
"""


@pytest.mark.parametrize(
    ("made", "changed", "path"),
    [
        ("self.plan = keepbest.State(peak=self.params.scale * 2)", "pass", "self.plan.peak"),
        (
            "self.plan = keepbest.State(peak=torch.tensor(self.params.scale * 2))",
            "self.plan.peak *= 1",
            "self.plan.peak",
        ),
        ("self.peak = self.params.scale * 2", "self.peak = 4.0", "self.peak"),
        ("self.model.register_buffer('peaks', torch.ones(2) * self.params.scale * 2)", "pass", "self.model.peaks[0]"),
    ],
)
def test_a_value_that_is_computed_from_a_changed_parameter_is_not_overwritten_unasked(project, made, changed, path):
    recipe = project.add(SCALED.format(made, changed, path))
    project.train(recipe=recipe, epochs=1)
    project.train(recipe=recipe, run="other", fork_from="toy/first@latest", params__lr=0.01)
    with pytest.raises(InputError, match=rf"(?s)new params.scale, .* another {path.partition('[')[0]}.*=params,state"):
        project.train(recipe=recipe, params__scale=5, accept="params")
    run = project.train(recipe=recipe, params__scale=5, accept="params,state")
    assert run.history()["train_scale"][-1].value == 4


CENTRED = """
    def {}(self, run):
        super().{}(run)
        self.{} = torch.zeros(8)
    def train_step(self, batch):
        self.{} += 1
        return super().train_step(batch)
"""


@pytest.mark.parametrize("where", ["setup", "setup_training"])
def test_state_that_leads_nowhere_is_refused_unless_only_training_makes_it(project, where):
    uri = project.train(recipe=project.add(CENTRED.format(where, where, "centre", "centre")), epochs=1).latest.uri
    renamed = project.add(CENTRED.format(where, where, "middle", "middle"))
    with pytest.raises(InputError, match=r"(?s)holds state for self\.centre.*accept=code,state"):
        project.train(recipe=renamed, accept="code")
    if where == "setup":
        with pytest.raises(InputError, match=r"holds state for self\.centre.*accept=state"):
            project.evaluate(uri, recipe=renamed)
    assert (
        project.evaluate(uri, recipe=renamed, **{"accept": "state"} if where == "setup" else {}).record.examples == 25
    )


def test_a_number_in_fit_refuses_the_resume(project):
    recipe = project.add("""
    def fit(self, run):
        done = 0
        for batch in run.batches():
            done += 1
            self.train_step(batch)
""")
    project.train(recipe=recipe, epochs=1, checkpoint=None)
    with pytest.raises(InputError, match=r"(?s)done in fit changed during training.*accept=state"):
        project.train(recipe=recipe, checkpoint=None)


def test_your_own_loop_is_refused_too(tmp_path):
    def train(**options):
        model = nn.Linear(1, 1)
        with keepbest.open_run("toy/first", storage=tmp_path, **options) as run:
            step = run.restore(model=model)
            model.weight.register_hook(torch.sign)
            run.save(step + 1, model=model)
        return step

    train()
    with pytest.raises(InputError, match=r'hook 1 of model\.weight .* accept="state"'):
        train()
    assert train(accept="state") == 1


def test_a_value_that_could_not_be_read_back_is_refused_at_every_save(tmp_path):
    state, model = keepbest.State(name="\udc80"), nn.Linear(1, 1)
    with keepbest.open_run("toy/first", storage=tmp_path) as run:
        for step in (1, 2):
            with pytest.raises(InputError, match="could not be read back"):
                run.save(step, model=model, state=state)
