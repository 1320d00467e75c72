"""Learning rates, system curves, progress, and the advice on a slow run."""

import logging
import time
import types

import pynvml
import pytest
import torch

import keepbest
from keepbest.cli.summaries import time_rows
from keepbest.config.schema import Config
from keepbest.system import logs, sensors
from keepbest.training import pacing, timing
from keepbest.training.learning_rates import LearningRates
from keepbest.training.timing import Timings
from keepbest.training.vitals import Totals, Vitals
from tests.support.ranks import on_ranks

MACHINE = {"cpu_utilization_percentage", "system_memory_usage_megabytes", "system_memory_usage_percentage"}


def values(run, name):
    return [point.value for point in run.history()[name]]


def test_each_rate_is_the_one_that_its_step_used_whenever_it_is_set(project):
    recipe = project.add("""
    def setup_training(self, run):
        super().setup_training(run)
        self.head = run.prepare(nn.Linear(1, 1))
        self.by_hand = torch.optim.SGD([{"params": [self.head.weight]}, {"params": [self.head.bias], "lr": 7}], 1)
    def train_step(self, batch):
        self.by_hand.param_groups[0]["lr"] = self.run.step / 8
        self.by_hand.step()
        self.by_hand.param_groups[0]["lr"], used = 0, self.optimizer.param_groups[0]["lr"]
        return super().train_step(batch) | {"used": used}
""")
    project.train(recipe=recipe, epochs=1)
    run = project.train(recipe=recipe)
    assert values(run, "lr/optimizer") == values(run, "train_used") and len({*values(run, "train_used")}) > 5
    assert (
        values(run, "lr/by_hand/0") == [step / 8 for step in range(1, 21)] and values(run, "lr/by_hand/1") == [7] * 20
    )


@pytest.mark.slow
def test_a_compiled_optimizer_is_not_compiled_again_and_has_its_rate():
    optimizer = torch.optim.Adam((model := torch.nn.Linear(1, 1)).parameters(), torch.tensor(0.5))
    step, rates, found = torch.compile(lambda: optimizer.step(), backend="eager"), LearningRates(), []
    rates.follow({"adam": optimizer})
    with rates.watching():
        for number in range(4):
            rates.read()
            model(torch.ones(1)).backward()
            with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
                step()
            optimizer.param_groups[0]["lr"].mul_(0.5)
            found.append(rates.take()["lr/adam"])
    assert found == [1 / 2, 1 / 4, 1 / 8, 1 / 16]


def test_a_loop_of_your_own_has_its_rates_its_speed_and_its_machine(tmp_path):
    optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters(), 1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with keepbest.open_run("toy/own", storage=tmp_path) as run:
        run.restore(model=model, adam=optimizer)
        for step in (1, 2, 3):
            optimizer.step()
            scheduler.step()
            run.log(step, {"loss": 1})
            run.log(step, {"note": "The second call of a step must not read the next step's rate."})
    history = keepbest.runs("toy", tmp_path)[0].history
    assert history["lr/adam"] == {1: 1, 2: 0.5, 3: 0.25}
    assert {name[7:] for name in history if name.startswith("system/")} >= {"steps_per_second", *MACHINE}


def test_the_worker_that_waits_for_data_is_found_although_it_is_not_the_first(project, monkeypatch):
    recipe = project.add("""
    def collate(self, examples):
        time.sleep(0.06 * (self.run.rank == 1 and self.run.step > 0))
        return super().collate(examples)
""")
    monkeypatch.setattr(timing, "_LEAST_SECONDS", 0)
    monkeypatch.setitem(timing._SHARES, "data", 0)
    run = project.train(recipe=recipe, workers=2, epochs=1, checkpoint=None)
    assert run.state.seconds["data"] >= 9 * 0.06 and "Worker 1 waited for data" in run.state.advice[0]
    assert run.state.advice[0][:50] in time_rows(run.to_json())[1][1]
    assert values(run, "system/examples_per_second") == pytest.approx(
        [6 * rate for rate in values(run, "system/steps_per_second")]
    )
    assert (
        max(values(run, "system/data_wait_percentage")) > 0 < min(values(run, "system/system_memory_usage_megabytes"))
    )


def _on_two_nodes(context):
    context.peers.nodes = lambda: [0, 0, 1]
    with (vitals := Vitals(context.peers, lambda: Totals(5, time.perf_counter()))).running():
        pass
    return {name: [point.step for point in points] for name, points in vitals.collect().items() if "gpu" not in name}


@pytest.mark.slow
def test_each_node_is_read_once():
    assert on_ranks(3, _on_two_nodes)[0] == {f"system/node_{node}/{name}": [5] for node in (0, 1) for name in MACHINE}


def test_gpus_are_read_through_nvml_as_far_as_they_tell(monkeypatch):
    def refused(gpu):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": lambda number: number if number != 1 else refused(number),
        "nvmlDeviceGetUtilizationRates": lambda gpu: refused(gpu) if gpu else pynvml.c_nvmlUtilization_t(gpu=93),
        "nvmlDeviceGetMemoryInfo": lambda gpu: pynvml.c_nvmlMemory_t(total=8 * 10**9, used=2 * 10**9),
        "nvmlDeviceGetPowerUsage": lambda gpu: refused(gpu) if gpu else 250_500,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    (reader := sensors.Sensors(lambda: 1)).start()
    reader.close()
    assert {name: value for name, value in reader.take()[-1].values.items() if name not in MACHINE} == {
        "gpu_0_utilization_percentage": 93,
        "gpu_0_power_usage_watts": 250.5,
        **{f"gpu_{number}_memory_usage_megabytes": 2000 for number in (0, 2)},
        **{f"gpu_{number}_memory_usage_percentage": 25 for number in (0, 2)},
    }


@pytest.mark.parametrize("seconds", [0, 0.02, 1e9])
def test_progress_has_the_values_of_the_step_that_it_names(project, caplog, monkeypatch, seconds):
    monkeypatch.setattr(pacing, "_FLUSH_SECONDS", seconds)
    monkeypatch.setattr(pacing, "_CHECK_SECONDS", 0)
    with caplog.at_level(logging.INFO, "keepbest"):
        history = project.train(checkpoint__every_steps=4, validation__every_steps=8).history()
    updates = [record.progress for record in caplog.records if hasattr(record, "progress")]
    assert {1, 4, 8, 12, 20} <= {update.done for update in updates} and updates[-1].rate > 0
    for update in updates:
        then = {name: point.value for name in history for point in history[name] if point.step == update.done}
        assert "train_loss" in update.metrics and update.metrics.items() <= then.items()


def test_a_line_has_the_rate_and_the_time_left_by_the_last_minutes():
    clock = types.SimpleNamespace(now=0)
    pace, lines = logs.Pace(lambda: clock.now), []
    for clock.now, done in [(900, 101), (910, 121), (1900, 221), (2300, 261), (2301, 900)]:
        lines.append(str(logs.Progress(done, 900, "step", {"loss": 0.5}, rate=pace.rate(done))))
    assert lines[:2] == ["step 101/900  loss 0.5", "step 121/900  2 steps/s  0:06:30 left  loss 0.5"]
    assert lines[3:] == ["step 261/900  10 s/step  1:46:30 left  loss 0.5", "step 900/900  1.69 steps/s  loss 0.5"]


def spent(cpu=30, **given):
    """Seconds and a count for each activity, of a run that took 100 seconds."""
    found = Timings(total=100, cpu=cpu, remedy="The feed's remedy.")
    for activity, (seconds, count) in given.items():
        found.seconds[activity], found.counts[activity] = seconds, count
    found.data = sum(found.seconds[activity] for activity in ("start", "epoch", "batch"))
    return found


@pytest.mark.parametrize(
    ("workers", "cause"),
    [
        ([spent(batch=(20, 99), validation=(30, 9), saving=(9, 9))], None),
        ([spent(start=(1, 1), epoch=(9, 9), batch=(50, 50))] * 2, "The feed's remedy"),
        ([spent(start=(30, 1), epoch=(30, 1))], "The feed's remedy"),
        ([spent(batch=(60, 99), cpu=97)], "97% busy, so more loaders would not help"),
        ([spent(start=(50, 1), batch=(5, 99))], "The first batch took 50 s"),
        ([spent(start=(5, 1), epoch=(45, 9), batch=(5, 90))], "first batch of each epoch took 5 s"),
        ([spent(batch=(1, 99)), spent(batch=(60, 99))], "Worker 1"),
        ([spent(validation=(50, 1))], "smaller split"),
        ([spent(validation=(50, 10))], "10 validations took 5 s each"),
        ([spent(saving=(1, 1), store=(30, 0))], "30 s for the store to take its checkpoints. Use a faster"),
        ([spent(saving=(1, 9), store=(30, 0), validation=(1, 9))], "Validate less often, since each"),
        ([spent(saving=(30, 10), store=(1, 0))], "3 s for each save, so a faster store would not help. Save less"),
    ],
)
def test_the_advice_names_the_cause(workers, cause):
    found = timing.advice(workers, Config(experiment="toy", recipe="a:B", steps=1, batch_size=1))
    assert [cause in one for one in found] == [True] * bool(cause)
    assert sum(timing.division(workers).values()) == 100
