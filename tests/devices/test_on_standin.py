"""What only an accelerator shows. These run only with `--standin`, which test_selection.py gives."""

import gc

import numpy as np
import pytest
import torch
from torch import nn

import keepbest
from keepbest.checkpoint.pieces import Stage, cut
from keepbest.distributed.parallel import scoring_mode
from keepbest.errors import InputError
from keepbest.pyfunc import Model
from keepbest.store.records import Link
from keepbest.system import devices
from keepbest.training import pacing
from tests.support.projects import same_weights
from tests.support.ranks import on_ranks
from tests.support.standin import meter

pytestmark = pytest.mark.standin


@pytest.fixture
def device():
    return devices.of_worker(0)


@pytest.fixture
def probes(monkeypatch):
    """A recipe reports to this list as `torch.probe(value)`, where no snapshot looks."""
    monkeypatch.setattr(torch, "probe", (found := []).append, raising=False)
    monkeypatch.setattr(torch, "meter", meter, raising=False)
    return found


# The stand-in itself


def test_its_tensors_hold_real_numbers_and_stay_apart_from_the_cpus(device):
    values = torch.arange(4.0, device=device)
    assert type(values) is torch.Tensor and not values.is_cpu and (values * torch.tensor(2)).tolist() == [0, 2, 4, 6]
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(4)
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(4)[values.long()]
    with pytest.raises(TypeError, match="numpy"):
        np.array([values])


def test_it_counts_waits_and_bytes(device):
    gc.collect()
    held, waits = meter.reset_peak(), len(meter.waits)
    values = torch.ones(256).to(device, non_blocking=True)
    view, early = (values + 1)[:4], values.to("cpu", non_blocking=True)
    assert (meter.held - held, len(meter.waits) - waits, early.sum()) == (2048, 0, 0)
    view[0].item(), values.cpu(), values[values > 0], torch.ones(2).to(device), devices.wait(device)
    assert len(meter.waits) - waits == 5 and early.sum() == 256
    del values, view
    assert meter.held == held and meter.peak > held + 2048


def test_it_draws_from_a_generator_of_its_own(device):
    devices.seed(device, 1)
    hosts, first, second = torch.get_rng_state(), torch.rand(3, device=device), torch.rand(3, device=device)
    devices.seed(device, 1)
    assert first.tolist() == torch.rand(3, device=device).tolist() != second.tolist()
    assert torch.equal(hosts, torch.get_rng_state())


# Waits and memory


def test_a_step_waits_for_the_device_no_more_than_a_bare_loop_does(project, probes, device, monkeypatch):
    monkeypatch.setattr(pacing, "_FLUSH_SECONDS", float("inf"))  # Logged numbers are fetched by the clock.
    recipe = project.add("""
    def setup(self, run):
        super().setup(run)
        self.kept, self.loose = keepbest.State(mean=torch.zeros(8, device=run.device)), torch.zeros(3).to(run.device)
    def train_step(self, batch):
        torch.probe(len(torch.meter.waits))
        loss = nn.functional.cross_entropy(logits := self.model(batch["x"]), batch["y"])
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.kept.mean, self.loose = batch["x"].mean(0), logits.detach().mean(0)
        return {"loss": loss, "grid": keepbest.Image(logits.sigmoid()), "spread": keepbest.Histogram(logits)}
""")
    assert len(project.train(recipe=recipe, epochs=3, checkpoint__every_epochs=3).logged().media) == 60

    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3)).to(device)
    optimizer, before = torch.optim.AdamW(model.parameters()), len(meter.waits)
    for _ in range(26):
        x, y = (part.to(device, non_blocking=True) for part in (torch.rand(6, 8), torch.zeros(6).long()))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    # The first three steps check the recipe's state. The rest include the ends of two epochs.
    assert len(probes) == 30 and meter.waits[probes[3] : probes[29]] == meter.waits[before:] == []


def test_a_wait_for_data_counts_only_where_the_device_ran_out_of_work(project, monkeypatch):
    assert project.train(epochs=1).state.seconds["data"] > 0
    monkeypatch.setattr(type(torch.accelerator.current_stream()), "query", lambda self: False)
    assert project.train().state.seconds["data"] == 0


HEAVY = """
    def setup(self, run):
        super().setup(run)
        many = lambda: [torch.rand(64, 64, 4, 4, device=run.device) for _ in range(32)]
        self.heavy = nn.ModuleList(nn.Conv2d(64, 64, 4) for _ in range(32))
        for layer, values in zip(self.heavy, many()):
            layer.register_buffer("queue", values)
        self.heavy.to(run.device, memory_format=torch.channels_last)
        self.kept, self.loose, self.averaged = keepbest.State(rows=many()), many(), Averaged(many())
    def train_step(self, batch):
        for values in (*self.heavy.buffers(), *self.kept.rows, *self.loose, *self.averaged.rows):
            values.mul_(0.9)
        logged = super().train_step(batch)
        torch.probe((torch.meter.peak, torch.meter.reset_peak()))
        return logged
    def eval_step(self, batch):
        self.heavy[0].queue.add_(1)
        return super().eval_step(batch)
class Averaged:
    __module__ = "torch"  # As a library's, which is known only by its state.
    def __init__(self, rows): self.rows = rows
    def state_dict(self): return {"rows": self.rows}
    def load_state_dict(self, state): self.rows = state["rows"]
"""
GROUP = 32 * 64 * 64 * 4 * 4 * 4  # The bytes of each kind of state in it.


@pytest.mark.parametrize("background", [True, False])
def test_validating_and_saving_hold_no_second_copy_on_the_device(project, probes, background):
    options = {"epochs": None, "steps": 3, "checkpoint__every_steps": 2, "checkpoint__background": background}
    run = project.train(recipe=project.add(HEAVY), **options)
    (_, held), (peak, _) = probes[1:]
    assert any(saved.step == 2 and saved.metrics for saved in run.state.checkpoints)
    assert held > 5 * GROUP and peak - held < GROUP / 4


def _extra_bytes_while_scoring(context):
    model = nn.Module()
    for number in range(8):
        model.register_buffer(f"queue{number}", torch.full((1024,), context.peers.rank, device=context.device))
    held = meter.reset_peak()
    with scoring_mode([model], context.peers):
        shared = model.queue0[0].item()
    return meter.peak - held, shared, model.queue0[0].item()


def test_a_worker_keeps_its_own_buffers_on_the_host_while_it_scores_with_the_firsts():
    assert on_ranks(2, _extra_bytes_while_scoring) == [(0, 0, 0), (0, 0, 1)]


def test_a_save_waits_once_for_all_its_copies(device):
    pieces = [piece for n in range(5) for piece in cut("model", str(n), torch.full((4,), n + 1.0, device=device))]
    before = len(meter.waits)
    Stage().copy(pieces)
    assert len(meter.waits) == before + 1
    assert [piece.data[0].view(torch.float32).sum() for piece in pieces] == [4, 8, 12, 16, 20]


# Where state comes back

EVERY_PLACE = """
    def setup(self, run):
        super().setup(run)
        self.late, self.extra = run.prepare(Late()), run.prepare(Extra())
        self.kept = keepbest.State(mean=None, rows=[], queue=__import__("collections").deque(maxlen=3))
        self.kept.aside, self.aside = torch.zeros(2, device=run.device), torch.zeros(2, device=run.device)
        self.mean, self.rows, self.counts = None, [], torch.zeros(2)
    def setup_training(self, run):
        super().setup_training(run)
        self.optimizer.param_groups[0]["clip"] = torch.ones(2, device=run.device)
    def train_step(self, batch):
        if self.run.step > 1:
            self.check()
            assert self.optimizer.param_groups[0]["clip"].device == self.run.device
        mean = batch["x"].mean(0)
        self.kept.mean, self.mean, self.late.mean, self.extra.seen = mean + 1, mean + 2, mean + 3, {"mean": mean + 4}
        self.kept.rows += [mean + n for n in range(1001 if self.run.step == 1 else 0)]
        self.kept.queue.append(mean + 5)
        self.rows.append(mean + 6)
        self.kept.aside, self.aside, self.counts = mean.cpu(), mean.cpu(), self.counts + 1
        return super().train_step(batch)
    def eval_step(self, batch):
        if self.run.step:
            self.check()
        return super().eval_step(batch)
    def check(self):
        kept = self.kept
        there = [kept.mean, kept.rows[-1], kept.queue[0], self.late.mean, self.extra.seen["mean"]]
        if self.rows:  # An average has no loose state.
            there += [self.mean, self.rows[0]]
            assert self.aside.is_cpu
        assert {tensor.device for tensor in there} == {self.run.device}, [tensor.device for tensor in there]
        assert kept.aside.is_cpu and self.counts.is_cpu
        torch.probe(len(self.rows))
class Late(nn.Module):
    def __init__(self): super().__init__(); self.register_buffer("mean", None)
class Extra(nn.Module):
    seen = {}
    def get_extra_state(self): return self.seen
    def set_extra_state(self, state): self.seen = state
"""


def test_each_tensor_comes_back_on_the_kind_of_device_that_it_was_on(project, probes):
    recipe = project.add(EVERY_PLACE)
    project.train(recipe=recipe, epochs=None, steps=2)
    for job, rows in (
        (lambda: project.train(recipe=recipe, epochs=None, steps=3), {2, 3}),
        (lambda: project.evaluate("toy/first@latest"), {3}),
    ):
        probes.clear()
        job()
        assert set(probes) == rows


def test_an_average_puts_a_modules_extra_state_on_the_device(project, probes):
    recipe = project.add(EVERY_PLACE)
    for run in ("first", "second"):
        project.train(run=run, recipe=recipe, epochs=None, steps=1)
    probes.clear()
    project.average("toy/first", "toy/second")
    assert probes


def test_a_run_goes_from_the_cpu_to_the_device_and_back_with_a_new_parameter(project, monkeypatch):
    recipe = project.add("""
    def setup(self, run):
        super().setup(run)
        self.kept, self.mean = keepbest.State(mean=torch.ones(8, device=run.device)), torch.ones(8, device=run.device)
    def train_step(self, batch):
        self.kept.mean, self.mean = self.kept.mean + batch["x"][0], self.mean + batch["x"][0]
        return super().train_step(batch)
""")
    for steps in (1, 2, 3):
        with monkeypatch.context() as patch:
            if steps != 2:
                patch.setattr(devices, "of_worker", lambda index: devices.CPU)
            run = project.train(
                recipe=recipe, epochs=None, steps=steps, params__scored=20 + steps, accept="params,data"
            )
        assert run.latest.saved.step == steps


def test_a_value_that_is_the_same_as_at_first_stays_the_object_that_setup_made(project):
    recipe = project.add("""
    def setup(self, run):
        super().setup(run)
        self.table = torch.arange(4.0, device=run.device)
        self.kept = keepbest.State(table=self.table)
    def dataset(self, split):
        assert self.kept.table is self.table
        return super().dataset(split)
""")
    project.train(recipe=recipe, epochs=None, steps=1)
    assert project.train(recipe=recipe, epochs=None, steps=2).status == "finished"


def test_a_sparse_tensor_comes_back_on_the_device(tmp_path, device):
    parts = (torch.tensor([[0, 2]], device=device), torch.ones(2, device=device))
    model, fresh = nn.Linear(2, 2).to(device), keepbest.State(graph=None)
    with keepbest.open_run("toy/first", storage=tmp_path) as run:
        run.save(
            1, model=model, kept=keepbest.State(graph=torch.sparse_coo_tensor(*parts, (3,), check_invariants=True))
        )
    with keepbest.open_run("toy/first", storage=tmp_path) as run:
        run.restore(model=model, kept=fresh)
    assert fresh.graph.device == device and fresh.graph._indices().tolist() == [[0, 2]]


class SavesMoreThanItLoads(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}scales"] = [torch.ones(2, device=self.weight.device)]


def test_an_entry_that_a_module_does_not_load_is_compared_across_devices(tmp_path, device):
    with keepbest.open_run("toy/first", storage=tmp_path) as run:
        run.save(1, model=(saved := SavesMoreThanItLoads(2, 2)))
    with keepbest.open_run("toy/first", storage=tmp_path) as run:
        run.restore(model=(moved := SavesMoreThanItLoads(2, 2).to(device)))
    assert moved.weight.tolist() == saved.weight.tolist()


def test_the_devices_random_state_is_stored_as_a_gpus_is_and_comes_back(project):
    for run, epochs in (("unbroken", 2), ("first", 1), ("first", 2)):
        project.train(run=run, epochs=epochs)
    assert same_weights(project.weights(), project.weights("unbroken"))
    assert "cuda" in project.weights(item="keepbest-loop")["random"]


@pytest.mark.parametrize("holder", ["self", "self.kept"])
def test_an_output_that_a_graph_has_overwritten_is_named_and_crashes_nothing(project, said, holder):
    recipe = project.add(f"""
    def setup(self, run):
        super().setup(run)
        self.kept = keepbest.State(last=None)
    def train_step(self, batch):
        {holder}.last = batch["x"] + 1
        torch._C._set_throw_on_mutable_data_ptr({holder}.last)  # As a CUDA graph marks it.
        return super().train_step(batch)
""")
    if holder == "self":
        assert project.train(recipe=recipe, epochs=1).status == "finished"
        assert "self.last changed during training and cannot be saved" in said()
    else:
        with pytest.raises(InputError, match=r"Cannot save kept\['last'\]: it can no longer be read.*Keep a clone"):
            project.train(recipe=recipe, epochs=1)


# Batches and results


@pytest.mark.parametrize("loaders", [0, 1])
def test_a_batch_that_was_made_with_expand_is_pinned_and_trains(project, loaders):
    recipe = project.add("""
    def collate(self, examples):
        return super().collate(examples) | {"positions": torch.arange(3).expand(len(examples), 3)}
    def train_step(self, batch):
        assert batch["positions"].device == self.run.device and batch["positions"].tolist() == [[0, 1, 2]] * 6
        return super().train_step(batch)
""")
    assert project.train(recipe=recipe, epochs=1, loader_workers=loaders).status == "finished"


def test_results_may_be_lists_of_the_devices_tensors_at_any_depth(project):
    recipe = project.add("""
    def eval_step(self, batch):
        losses = super().eval_step(batch)["loss"]
        return {"loss": losses, "listed": list(losses), "nested": [[one] for one in losses]}
    def predict_step(self, batch):
        return {"found": [{"logits": row, "pair": (row[0], row[1])} for row in self.model(batch["x"])]}
""")
    best = project.train(recipe=recipe, epochs=1).best
    assert len(set(best.saved.metrics.values())) == 1 and len(best.saved.metrics) == 3
    (found,) = Model(Link(uri=best.uri, id=best.saved.id)).predict([{"x": torch.ones(8)}])["found"]
    assert isinstance(found["logits"], np.ndarray) and np.array_equal(found["pair"], found["logits"][:2])


def test_a_served_model_is_on_the_device(project, device):
    project.train(epochs=1)
    best = keepbest.resolve("toy", project.storage)
    assert next(Model(Link(uri=best.uri, id=best.id)).recipe.model.parameters()).device == device
