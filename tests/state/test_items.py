"""All state comes back, as it was, before anything uses it; and what was asked for is what happens."""

import pytest
import torch
from torch import nn

import keepbest
from keepbest.errors import InputError
from tests.support.projects import same_weights
from tests.support.stores import save_items


def test_a_state_is_filled_in_place_except_where_it_was_given_another_object(tmp_path):
    def made():
        shared, names = torch.zeros(2), ["a"]
        return shared, names, keepbest.State(mean=shared, last=shared, by_name={"names": names})

    mean, names, state = made()
    mean += 1
    names.append("b")
    state.last = torch.full((2,), 5.0)
    uri = save_items(tmp_path, state=state)

    mean, names, state = made()
    keepbest.load_checkpoint(uri, state=state)
    assert state.mean is mean and state.by_name["names"] is names
    assert (mean.tolist(), names, state.last.tolist()) == ([1, 1], ["a", "b"], [5, 5])


class Precise(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})


def test_optimizer_state_keeps_its_dtype_unless_the_model_has_another(tmp_path):
    model = nn.Linear(3, 1, bias=False).bfloat16()
    slots = {"full": torch.rand(1, 3), "codes": torch.tensor([[1, 2, 255]], dtype=torch.uint8), "how": "text"}
    (optimizer := Precise(model.parameters())).state[model.weight] = slots
    uri = save_items(tmp_path, model=model, optimizer=optimizer)

    optimizer = Precise(model.parameters())
    groups = optimizer.param_groups
    keepbest.load_checkpoint(uri, model=model, optimizer=optimizer)
    loaded = optimizer.state[model.weight]
    assert loaded.pop("how") == slots.pop("how") and optimizer.param_groups is groups
    torch.testing.assert_close(loaded, slots, rtol=0, atol=0)

    optimizer = Precise(model.double().parameters())
    keepbest.load_checkpoint(uri, model=model, optimizer=optimizer)
    assert optimizer.state[model.weight]["full"].dtype == torch.float64


class Outer:
    def __init__(self, model):
        self.model, self.inner, self.shape = model, [torch.Generator().manual_seed(0)], lambda x: x

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def test_objects_inside_an_item_are_filled_where_they_are(tmp_path):
    torch.rand(3, generator=(outer := Outer(model := nn.Linear(1, 1))).inner[0])
    uri = save_items(tmp_path, model=model, outer=outer)
    [generator] = (fresh := Outer(model)).inner

    keepbest.load_checkpoint(uri, outer=fresh)
    assert fresh.inner[0] is generator and generator.get_state().equal(outer.inner[0].get_state())
    assert fresh.model is model and fresh.shape(1) == 1
    fresh.inner = []
    with pytest.raises(InputError, match="an object at inner/0, where there is now nothing"):
        keepbest.load_checkpoint(uri, outer=fresh)


LABELS = """
    def setup(self, run):
        super().setup(run)
        self.labels = keepbest.State(order=[int(n) for n in os.environ["ORDER"]])
        self.lookup = torch.tensor(self.labels.order)
        self.late = keepbest.State()
        self.late.shift = int(os.environ["ORDER"][0])
    def dataset(self, split):
        data = super().dataset(split)
        data.y, data.x = self.lookup[data.y], data.x + self.late.shift
        return data
"""


def test_what_setup_and_dataset_build_from_a_state_is_built_from_the_first_process_s(project, monkeypatch, said):
    recipe = project.add(LABELS)
    monkeypatch.setenv("ORDER", "012")
    project.train(recipe=recipe, run="unbroken")
    first = project.train(recipe=recipe, epochs=1).latest
    monkeypatch.setenv("ORDER", "201")

    assert project.evaluate(first.uri, split="val").record.metrics == first.saved.metrics
    project.train(recipe=recipe, epochs=1)
    project.train(recipe=recipe)
    assert same_weights(project.weights(), project.weights("unbroken"))
    init_from = {"ref": first.uri, "items": ["model", "labels", "late"]}
    assert project.train(recipe=recipe, run="child", init_from=init_from).latest.saved.data == first.saved.data


def test_what_the_training_data_fits_is_there_for_validation_and_evaluation(project):
    recipe = project.add("""
    def setup(self, run):
        super().setup(run)
        self.stats = keepbest.State(mean=0)
    def dataset(self, split):
        data = super().dataset(split)
        if split == "train":
            self.stats.mean = data.x.mean(0)
        data.x = data.x - self.stats.mean
        return data
""")
    latest = project.train(recipe=recipe, epochs=1).latest
    assert project.evaluate(latest.uri, split="val").record.metrics == latest.saved.metrics


def test_scoring_leaves_no_trace_on_what_training_uses_and_keeps_its_own_records(project):
    recipe = project.add("""
    def setup(self, run):
        super().setup(run)
        self.noise, self.outputs = torch.Generator().manual_seed(0), []
        self.kept = keepbest.State(mean=torch.zeros(8, device=run.device), scored=0, read=[])
    def prepared(self, batch):
        self.kept.mean.lerp_(batch["x"].mean(0), 0.5)
        self.outputs.append(1)
        noise = torch.rand(8, generator=self.noise).to(self.run.device)
        return batch | {"x": batch["x"] - self.kept.mean + noise + len(self.outputs) % 2}
    def train_step(self, batch): return super().train_step(self.prepared(batch))
    def eval_step(self, batch):
        self.kept.scored += len(batch["y"])
        return super().eval_step(self.prepared(batch))
    def after_validation(self, metrics): self.kept.read.append(len(self.outputs))
""")
    project.train(recipe=recipe, run="never", checkpoint=None, epochs=1)
    project.train(recipe=recipe, checkpoint__every_steps=5, epochs=1)
    assert same_weights(project.weights(), project.weights("never"))
    assert [project.weights(item="kept")[key] for key in ("scored", "read")] == [50, [5 + 5, 10 + 5]]


@pytest.mark.parametrize(
    ("collate", "given", "x"),
    [
        ("x.T, y, torch.arange(8.0)", "batch", "part[0].T"),
        ("x.T, y, torch.arange(8.0)", "(batch[0].T, *batch[1:])", "part[0]"),
        ("x, y, torch.arange(8.0)", "(batch[0].T, *batch[1:])", "part[0].T"),
    ],
)
def test_accumulate_cuts_along_the_examples_although_another_axis_is_as_long(project, monkeypatch, collate, given, x):
    recipe = project.add(f"""
    def setup(self, run): self.model = run.prepare(nn.Linear(8, 3))
    def collate(self, examples):
        x, y = map(Toy.collate(self, examples).get, "xy")
        return {collate}
    def train_step(self, batch):
        for part, share in self.run.accumulate({given}, int(os.environ["PARTS"])):
            (torch.nn.functional.cross_entropy(self.model({x} * part[2]), part[1]) * share).backward()
        self.optimizer.step(); self.optimizer.zero_grad()
""")
    for parts in "13":
        monkeypatch.setenv("PARTS", parts)
        project.train(recipe=recipe, run=parts, batch_size=8, epochs=1, checkpoint=None)
    torch.testing.assert_close(project.weights("3"), project.weights("1"))


def test_your_own_loop_gets_back_what_it_changed_inside_its_objects_and_nothing_else(tmp_path):
    def opened(frozen):
        model = nn.Sequential(nn.Linear(1, 1).requires_grad_(False), nn.Linear(1, 1).requires_grad_(not frozen))
        model.temperature = 1.0
        return model, keepbest.open_run("toy/first", storage=tmp_path)

    model, opening = opened(frozen=False)
    with opening as run:
        run.restore(model=model)
        model[0].requires_grad_(True)
        model.temperature = 0.5
        run.save(1, model=model)
    model, opening = opened(frozen=True)  # The script has been edited, and that holds.
    with opening as run:
        run.restore(model=model)
    assert [model.temperature, *(layer.weight.requires_grad for layer in model)] == [0.5, True, False]
