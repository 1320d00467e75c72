"""A setting that `setup` asks for as before keeps its saved value. Any other takes effect, or is refused."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler as s

from keepbest.errors import InputError
from keepbest.training.optimizer_settings import OptimizerSettings

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")

STEP = """
    def train_step(self, batch):
        rate = self.optimizer.param_groups[-1]["lr"]
        self.model(batch["x"]).square().mean().backward()
        self.optimizer.step(); self.optimizer.zero_grad()
        {then}
        return {{"lr": rate}}
"""


def rates(run):
    return [point.value for point in run.history()["train_lr"]]


def scheduled(project, scheduler, then="self.scheduler and self.scheduler.step()", more=""):
    return project.add(f"""
    class Params(Toy.Params):
        factor: float = 0.5
    def setup_training(self, run):
        from torch.optim import lr_scheduler as s
        self.optimizer = optimizer = torch.optim.SGD(self.model.parameters(), self.params.lr, momentum=0.9)
        self.scheduler = {scheduler}
{STEP.format(then=then)}{more}""")


# Through whole runs


@pytest.mark.parametrize(
    "scheduler",
    [
        "None",
        "s.CosineAnnealingLR(optimizer, 20, eta_min=0.001)",
        "s.OneCycleLR(optimizer, self.params.lr, total_steps=20)",
        "s.LambdaLR(optimizer, lambda step: step / 20)",
        "s.SequentialLR(optimizer, [s.LinearLR(optimizer), s.StepLR(optimizer, 3, 10 * self.params.lr)], [4])",
        "s.ChainedScheduler([s.ConstantLR(optimizer), s.ExponentialLR(optimizer, 0.9)])",
    ],
)
def test_after_a_change_the_rate_is_that_of_a_run_which_began_with_it(project, scheduler):
    recipe = scheduled(project, scheduler)
    wanted = rates(project.train(run="slow", recipe=recipe, params__lr=0.01))
    project.train(recipe=recipe, checkpoint__keep_last=None, checkpoint__every_steps=7)
    fork = project.train(run="fork", recipe=recipe, params__lr=0.01, fork_from="toy/first@step=7")
    assert rates(fork) == wanted[7:]


@pytest.mark.parametrize(
    "scheduler",
    [
        "s.CosineAnnealingLR(optimizer, run.total_steps)",
        "s.OneCycleLR(optimizer, 0.05, run.total_steps)",
        "s.MultiStepLR(optimizer, [run.total_steps * 3 // 4])",
    ],
)
def test_a_longer_run_follows_the_longer_schedule(project, scheduler):
    recipe = scheduled(project, scheduler)
    wanted = rates(project.train(run="long", recipe=recipe))
    project.train(recipe=recipe, epochs=1)
    assert rates(project.train(recipe=recipe))[10:] == wanted[10:]


def test_a_one_cycle_schedule_that_ends_too_soon_is_refused(project):
    recipe = scheduled(project, "s.OneCycleLR(optimizer, 0.05, 10)")
    before = project.train(recipe=recipe, epochs=1).state
    with pytest.raises(InputError, match=r"self\.scheduler is a one-cycle schedule of 10 steps"):
        project.train(recipe=recipe)
    assert (project.run().status, project.run().state.checkpoints) == ("finished", before.checkpoints)


def test_a_changed_number_reaches_a_lambda(project):
    recipe = scheduled(project, "s.LambdaLR(optimizer, lambda step: self.params.factor)")
    project.train(recipe=recipe, epochs=1)
    assert rates(project.train(recipe=recipe, params__factor=0.25, accept="params"))[9:11] == [0.025, 0.0125]


def test_a_plateau_keeps_its_reductions(project):
    recipe = scheduled(project, "s.ReduceLROnPlateau(optimizer, patience=6, factor=0.5)", "self.scheduler.step(1.0)")
    project.train(recipe=recipe, epochs=1)
    assert rates(project.train(recipe=recipe, params__lr=0.01, accept="params"))[9:11] == pytest.approx([0.025, 0.005])


def in_fit(scheduler):
    return f"""
    def fit(self, run):
        optimizer, s = self.optimizer, torch.optim.lr_scheduler
        scheduler = {scheduler}
        for batch in run.batches():
            run.log(self.train_step(batch)); scheduler.step()
"""


@pytest.mark.parametrize(
    ("made", "change", "cause"),
    [
        (("s.StepLR(optimizer, 3); self.second = s.StepLR(optimizer, 4)",), "lr", "self.scheduler, self.second"),
        (("None", "self.optimizer.param_groups[0].setdefault('base', rate * 2)"), "lr", "has put base into"),
        (("None", "pass", in_fit("s.StepLR(optimizer, 3)")), "lr", "has put initial_lr into"),
        (("None", "pass", in_fit("s.OneCycleLR(optimizer, self.params.factor, 20)")), "factor", "fit sets .*max_lr"),
    ],
)
def test_a_rate_that_cannot_be_known_to_take_effect_is_refused(project, made, change, cause):
    given = {"recipe": scheduled(project, *made), "checkpoint": {}}
    before = project.train(epochs=1, **given).state
    with pytest.raises(InputError, match=f"would be overwritten.*{cause}"):
        project.train(accept="params", **given, **{f"params__{change}": 0.01})
    after = project.run().state
    assert (after.status, after.params, after.changes) == ("finished", before.params, ())
    assert rates(project.train(**given)) == rates(project.train(run="unbroken", **given))


def test_a_group_that_training_added_takes_a_new_rate_once_setup_makes_it(project):
    def recipe(when):
        return project.add(f"""
    class Params(Toy.Params):
        late: float = 0.02
    def setup_training(self, run):
        self.optimizer = torch.optim.SGD(self.model[4].parameters(), self.params.lr)
        self.thaw(0)
    def thaw(self, step):
        if step == {when}:
            self.optimizer.add_param_group(dict(params=self.model[0].parameters(), lr=self.params.late))
{STEP.format(then="self.thaw(self.run.step)")}""")

    project.train(recipe=(late := recipe(4)), epochs=1)
    for change in ({"params__lr": 0.01}, {"params__late": 0.01}):
        with pytest.raises(InputError, match=r"group 1 was added during training.*Make that group in setup"):
            project.train(recipe=late, accept="params", **change)
    assert rates(project.train(recipe=recipe(0), params__late=0.01, accept="params,code"))[9:11] == [0.02, 0.01]


def test_init_from_follows_the_same_rule_with_the_parents_scheduler_and_without(project):
    def child(name, items, **changes):
        run = project.train(run=name, init_from={"ref": "toy/first@latest", "items": items}, epochs=1, **changes)
        return rates(run)[0]

    fresh = rates(project.train(epochs=1))
    assert child("gentle", ["model", "optimizer"], params__lr=0.005) == pytest.approx(fresh[0] / 10)
    assert project.weights("gentle", "optimizer")["state"]["model.0.weight"]["step"] == 20
    assert child("again", ["model", "optimizer"]) == fresh[0]
    assert child("on", ["model", "optimizer", "scheduler"]) == child("alone", ["model", "scheduler"]) == fresh[-1]
    assert child("both", ["model", "optimizer", "scheduler"], params__lr=0.005) == pytest.approx(fresh[-1] / 10)


# On the objects alone


def items(schedule=None, *, kind=torch.optim.SGD, groups=1, **settings):
    optimizer = kind([{"params": [torch.nn.Parameter(torch.ones(1))]} for _ in range(groups)], **{"lr": 0.1} | settings)
    return {"optimizer": optimizer} | ({"scheduler": schedule(optimizer)} if schedule else {})


def go_on(old, new, *, by_hand=None, recorded=True, changed=True, step=5):
    """Trains `old` for five steps and restores it into `new`. Returns the last group."""
    saved, settings = (OptimizerSettings(made, speaks=False) for made in (old, new))
    for _ in range(5 if "scheduler" in old else 0):
        old["scheduler"].step()
    old["optimizer"].param_groups[0].update(by_hand or {})
    for name in (names := old.keys() & new.keys()):
        new[name].load_state_dict(copy.deepcopy(old[name].state_dict()))
    record = saved.recorded if recorded else None
    settings.after_restore(record, restored=names, changed=changed, new_params=changed, step=step, total=None)
    return new["optimizer"].param_groups[-1]


def halving(optimizer):
    return s.ExponentialLR(optimizer, 0.5)


class Counting(s.ExponentialLR):
    def __init__(self, optimizer):
        self.best = float("nan")
        super().__init__(optimizer, 0.5)

    def step(self):
        super().step()


def test_a_setting_that_is_asked_for_as_before_keeps_its_saved_value():
    moved = {"lr": 0.007, "momentum": 0.3, "step": 5}
    group = go_on(items(halving), items(halving, weight_decay=0.2), by_hand=moved)
    assert group.items() >= (moved | {"weight_decay": 0.2}).items()
    group = go_on(items(halving), items(halving, lr=3.2), by_hand=moved)
    assert group.items() >= (moved | {"lr": 0.1}).items()


def test_a_removed_scheduler_leaves_nothing_in_the_groups():
    new = items(momentum=0.95)
    asked = new["optimizer"].state_dict()["param_groups"]
    go_on(items(lambda optimizer: s.OneCycleLR(optimizer, 2.5, 20)), new)
    assert new["optimizer"].state_dict()["param_groups"] == asked


def test_a_key_that_setup_puts_into_a_group_takes_effect():
    new = items(lr=0.01)
    new["optimizer"].param_groups[0]["base"] = 0.01
    assert go_on(items(), new, by_hand={"base": 0.1})["base"] == 0.01


def test_init_from_drops_what_the_parents_training_put_into_a_group():
    group = go_on(items(), items(), by_hand={"initial_lr": 0.1, "lr": 0.0}, step=0)
    assert group["lr"] == 0.1 and "initial_lr" not in group


@pytest.mark.parametrize(
    ("groups", "rate"), [(101, float), (1, torch.tensor), (1, lambda x: torch.tensor(x).numpy()[()])]
)
def test_a_rate_takes_effect_in_any_number_of_groups_and_of_any_type(groups, rate):
    old, new = (items(halving, groups=groups, lr=rate(value)) for value in (1.0, 32.0))
    assert go_on(old, new)["lr"] == 1


def test_a_scheduler_with_its_own_step_goes_on_but_is_not_replayed():
    assert go_on(items(Counting), items(Counting))["lr"] == 0.1 / 32
    with pytest.raises(InputError, match=r"self\.scheduler cannot be replayed"):
        go_on(items(Counting), items(Counting, lr=0.01))


def test_a_new_schedule_that_is_already_over_is_refused():
    old, new = (items(lambda optimizer, n=steps: s.OneCycleLR(optimizer, 0.1, n)) for steps in (20, 3))
    with pytest.raises(InputError, match="does not reach its step 5"):
        go_on(old, new)


def test_another_kind_of_optimizer_is_refused():
    with pytest.raises(InputError, match="another kind of optimizer"):
        go_on(items(kind=torch.optim.Adam), items())


def test_a_field_that_another_version_of_torch_has_is_no_change():
    old, new = items(Counting), items(Counting)
    old["scheduler"].verbose, new["scheduler"].fused = False, True
    assert go_on(old, new, changed=False)["lr"] == 0.1 / 32


def test_without_a_record_nothing_is_guessed():
    assert go_on(items(), items(), by_hand={"lr": 0.007}, recorded=False, changed=False)["lr"] == 0.007
    assert go_on(items(halving), items(halving), recorded=False)["lr"] == 0.1 / 32
    assert go_on(items(halving), items(halving, lr=32.0), recorded=False, step=0)["lr"] == 1
    for schedule in (None, halving):
        with pytest.raises(InputError, match=r"does not record the settings.*Go on unchanged"):
            go_on(items(schedule), items(schedule, lr=0.01), recorded=False)
