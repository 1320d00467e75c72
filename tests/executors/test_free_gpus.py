"""A sweep's share of this machine's GPUs. Their names are made up, the locks are real, and no Ray is started."""

import os
from types import SimpleNamespace

import pytest
from filelock import FileLock, Timeout

from keepbest.errors import KeepbestError
from keepbest.executors import gpus
from keepbest.executors.ray import cluster
from keepbest.executors.ray.executor import RayExecutor
from keepbest.jobs.sweep import lanes_of
from keepbest.planning.sweeps.trials import plan_sweep, read_study
from keepbest.system import cores

NAMES = [f"GPU-{number}" for number in range(8)]


@pytest.fixture
def machine(project, tmp_path, monkeypatch):
    """Eight GPUs and 32 cores."""
    folder, others, ray = tmp_path / "locks", {}, {}
    folder.mkdir()
    own = {"RAY_ADDRESS": "local", "KEEPBEST_SCRATCH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ",".join(NAMES)}
    monkeypatch.setattr(os, "environ", dict(os.environ) | own)
    monkeypatch.setattr(gpus, "LOCKS", folder)
    monkeypatch.setattr(gpus, "_held", {})
    monkeypatch.setattr(gpus, "visible", lambda must=False: os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    monkeypatch.setattr(cores, "allowed", lambda: 32)
    monkeypatch.setattr(cores, "present", lambda: 32)
    monkeypatch.setattr(cluster, "init_alone", lambda folder, **options: ray.update(options))

    def occupy(names):
        """As another job would. Returns those that it got."""
        for name in names:
            try:
                (lock := FileLock(folder / f"{name}.lock")).acquire(blocking=False)
            except Timeout:
                continue
            others[name] = lock
        return [name for name in names if name in others]

    def begin(trials, parallel=None, **overrides):
        """Returns how many trials run at once, and what changes for each."""
        given = {"storage": project.storage, "device": "gpu", "timeouts.startup_seconds": 0.01} | overrides
        job = plan_sweep(project.config, given | {"sweep": {"name": "s", "parallel": parallel, **_grid(trials)}})
        executor = RayExecutor(SimpleNamespace(listen=lambda: None), lambda *_: None)
        executor.expect(job, uses_ray_data=False)
        lanes, changes = lanes_of(job, read_study(job), executor)
        # The driver asks once as it warms up, and again for the job.
        assert lanes_of(job, read_study(job), executor) == (lanes, changes)
        return len(lanes), changes

    yield SimpleNamespace(occupy=occupy, begin=begin, others=others, ray=ray)
    for lock in [*others.values(), *gpus._held.values()]:
        lock.release()


def _grid(trials):
    return {"space": {"params.lr": [0.001 * (number + 1) for number in range(trials)]}}


@pytest.mark.parametrize(
    ("busy", "asked", "at_once", "taken"),
    [
        (0, {"trials": 12}, 8, 8),
        (1, {"trials": 12}, 7, 7),
        (0, {"trials": 2}, 2, 2),
        (5, {"trials": 12, "parallel": 4}, 3, 3),
        (1, {"trials": 12, "parallel": 4}, 4, 4),
        (3, {"trials": 12, "workers": 3}, 1, 3),
        (6, {"trials": 12, "gpus_per_worker": 0.5}, 4, 2),
        (0, {"trials": 3, "gpus_per_worker": 0.5}, 3, 2),
    ],
)
def test_a_sweep_takes_the_free_gpus_that_it_has_trials_for(machine, busy, asked, at_once, taken):
    machine.occupy(NAMES[:busy])
    count, changes = machine.begin(**asked)
    assert (count, gpus.visible(), machine.ray["num_gpus"]) == (at_once, NAMES[busy : busy + taken], taken)
    assert machine.ray["num_cpus"] == at_once * asked.get("workers", 1) * changes["cpus_per_worker"]
    assert machine.occupy(NAMES[busy:]) == NAMES[busy + taken :]


def test_a_trials_threads_do_not_depend_on_what_other_jobs_hold(machine, said):
    machine.occupy(NAMES[1:])
    assert machine.begin(trials=12) == (1, {"cpus_per_worker": 4})
    assert "The free GPUs hold 1 of the 8 trials" in said()


def test_an_extended_sweep_takes_no_gpus_for_its_finished_trials(machine, project):
    project.sweep(_grid(3) | {"search": "random", "trials": 1}, epochs=1)
    assert machine.begin(trials=3, epochs=1, **{"sweep.search": "random"})[0] == machine.ray["num_gpus"] == 2


def test_a_sweep_that_finds_too_few_for_one_trial_says_so_and_holds_none(machine):
    machine.occupy(NAMES[1:])
    with pytest.raises(KeepbestError, match="for 2 of this machine's 8 GPUs; other keepbest jobs hold 7"):
        machine.begin(trials=12, workers=2)
    assert machine.occupy(NAMES[:1]) == NAMES[:1]


def test_a_sweep_waits_only_for_what_one_trial_needs(machine, monkeypatch):
    machine.occupy(NAMES)
    clock = SimpleNamespace(monotonic=lambda: 0, sleep=lambda seconds: machine.others.popitem()[1].release())
    monkeypatch.setattr(gpus, "time", clock)
    assert machine.begin(trials=12, workers=2)[0] == 1 and gpus.visible() == NAMES[6:]


def test_no_other_job_can_take_a_gpu_that_a_sweep_has_counted(machine, monkeypatch):
    class Contested(FileLock):
        def acquire(self, **options):
            """Another job tries for the first and the last GPU after each that the sweep has looked at."""
            super().acquire(**options)
            machine.occupy([NAMES[0], NAMES[-1]])

    monkeypatch.setattr(gpus, "FileLock", Contested)
    assert machine.begin(trials=12)[0] == 7 and gpus.visible() == NAMES[:7] and list(machine.others) == NAMES[7:]
