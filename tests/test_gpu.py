"""Run these where CUDA exists: `pytest -m gpu`. They need neither Ray, Prefect nor MLflow."""

import pytest
import torch

import keepbest
from keepbest.checkpoint.items import capture
from keepbest.checkpoint.pieces import Stage, my_pieces
from keepbest.checkpoint.stateful import set_state
from keepbest.data import batches
from keepbest.executors import gpus
from keepbest.system import devices
from tests.support.commands import command

pytestmark = pytest.mark.gpu

WATCHFUL = """
    def setup(self, run):
        super().setup(run)
        self.statistics = keepbest.State(mean=torch.zeros(8, device=run.device))
    def eval_step(self, batch):
        assert self.statistics.mean.device == (mine := self.run.device)
        assert batch["x"].device == next(self.model.parameters()).device == mine and mine.type == "cuda"
        others = [index for index in range(torch.cuda.device_count()) if index != mine.index]
        assert not any(torch.cuda.memory_allocated(index) for index in others)
        return super().eval_step(batch)
"""


def test_each_worker_loads_onto_its_own_device_and_the_checkpoint_loads_without_a_gpu(project):
    for library in ("pyarrow", "matplotlib", "torchmetrics"):  # Evaluating needs these, which are large.
        pytest.importorskip(library)
    two = {"device": "gpu", "workers": 2, "gpus_per_worker": 1 if torch.cuda.device_count() > 1 else 0.5}
    best = project.train(recipe=project.add(WATCHFUL), **two).best
    record = project.evaluate(split="val", **two).record

    assert [worker["device"] for worker in record.workers] == [f"cuda:{n % torch.cuda.device_count()}" for n in (0, 1)]
    assert record.metrics == pytest.approx(best.saved.metrics, rel=1e-4)
    script = f"import keepbest; print({{t.device.type for t in keepbest.resolve({best.uri!r}).state_dict().values()}})"
    assert command("-c", script, program="python", CUDA_VISIBLE_DEVICES="").out.strip() == "{'cpu'}"


def test_the_cuda_random_state_comes_back(project):
    project.train(device="gpu", epochs=1)
    project.train(device="gpu")
    project.train(device="gpu", run="unbroken")
    torch.testing.assert_close(project.weights(), project.weights("unbroken"), rtol=1e-4, atol=1e-5)


def test_batches_move_and_numbers_are_logged_without_waiting_for_the_device():
    from keepbest.training.metrics import MetricBuffer

    loss = torch.ones((), device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        moved = batches.to_device({"x": torch.ones(4), "name": ["a"]}, torch.device("cuda", 0))
        shown = {"grid": keepbest.Image(loss.expand(4, 3, 8, 8)), "spread": keepbest.Histogram(moved["x"])}
        MetricBuffer().add(1, {"loss": loss, **shown})
        devices.is_idle(loss.device)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert moved["x"].is_cuda and moved["name"] == ["a"]


def test_the_gpus_are_read(project):
    history = project.train(device="gpu", epochs=1).history()
    assert any(name.startswith("system/gpu_") and points[-1].value > 0 for name, points in history.items())


def test_a_save_copies_into_pinned_memory():
    model = torch.nn.Linear(64, 64, bias=False).cuda()
    Stage().copy(pieces := my_pieces(capture({"model": model}), 0, 1))
    assert pieces[0].data[0].is_pinned()
    assert torch.equal(pieces[0].data[0].view(torch.float32), model.weight.cpu().flatten())


def test_a_gpu_has_the_same_name_by_its_index_and_by_its_uuid(monkeypatch):
    last = gpus.visible()[-1]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", last[:20])
    assert gpus.visible() == [last] and gpus.trouble_here() is None


def test_an_expanded_batch_is_pinned_and_moved():
    moved = batches.to_device({"x": torch.arange(3.0).expand(4, 3)}, torch.device("cuda", 0))
    assert moved["x"].tolist() == [[0, 1, 2]] * 4


def test_a_generator_moves_between_kinds_of_device():
    for saved, live in (("cuda", "cpu"), ("cpu", "cuda")):
        set_state(generator := torch.Generator(live), torch.Generator(saved).get_state())
        assert torch.rand(1, generator=generator, device=live).device.type == live


def test_channels_last_weights_are_saved_and_loaded_without_a_second_copy_on_the_device(tmp_path):
    model = torch.nn.Sequential(*(torch.nn.Conv2d(256, 256, 3) for _ in range(16)))
    model.to("cuda", memory_format=torch.channels_last)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with keepbest.open_run("toy/first", storage=tmp_path) as run:
        run.save(1, model=model)
    with keepbest.open_run("toy/first", storage=tmp_path) as run:
        assert run.restore(model=model) == 1
    assert torch.cuda.max_memory_allocated() - before < 4 * model[0].weight.nbytes
