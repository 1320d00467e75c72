"""What a request asks of Ray, and whether it fits. No Ray is started."""

from types import SimpleNamespace

import pytest
import ray
import torch

from keepbest.cli.doctor import judge_nodes
from keepbest.config.schema import Resources
from keepbest.errors import InputError, KeepbestError, RecipeError, WorkerLostError
from keepbest.executors import gpus, machine
from keepbest.executors.ray import backend as joining
from keepbest.executors.ray import capacity
from keepbest.executors.ray.trainer import ray_configs
from keepbest.executors.work import classify
from keepbest.system import cores
from tests.support.commands import command

CPU_NODE = {"CPU": 4.0, "memory": 1e9}
GPU_NODE = {"CPU": 8.0, "GPU": 2.0, "accelerator_type:A100": 1.0, "licence": 1.0}


def test_gpu_workers_ask_for_a_gpu_each_and_talk_over_nccl():
    settled = capacity.settle(Resources(workers=2, loader_workers=3, accelerator_type="A100"), [CPU_NODE, GPU_NODE])
    scaling, backend = ray_configs(settled)
    assert (scaling.use_gpu, scaling.resources_per_worker, backend.backend) == (True, {"CPU": 4, "GPU": 1}, "nccl")
    assert (scaling.accelerator_type, backend.timeout_s) == ("A100", 1800)


def test_workers_that_share_a_gpu_talk_over_gloo():
    scaling, backend = ray_configs(
        capacity.settle(Resources(workers=4, gpus_per_worker=0.5, placement="spread"), [GPU_NODE])
    )
    assert (scaling.resources_per_worker["GPU"], scaling.placement_strategy, backend.backend) == (0.5, "SPREAD", "gloo")


@pytest.mark.parametrize(
    ("request_", "nodes", "message"),
    [
        (
            {"device": "gpu"},
            [CPU_NODE],
            "1 worker with 1 CPU, 1 GPU each. The cluster has 4 CPU on 1 node.* device=cpu",
        ),
        ({"workers": 64}, [CPU_NODE] * 2, "Asked for 64 workers .* room for 8. Set workers=8"),
        ({"workers": 5, "gpus_per_worker": 0.4}, [GPU_NODE], "room for 4"),
        ({"cpus_per_worker": 6}, [CPU_NODE] * 2, "room for 0"),
        ({"accelerator_type": "T4"}, [GPU_NODE], "of type T4"),
        ({"workers": 2, "resources_per_worker": {"licence": 1}}, [GPU_NODE], "room for 1"),
        ({"workers": 3, "placement": "strict_spread"}, [CPU_NODE] * 2, "room for 2"),
        ({"workers": 5, "placement": "strict_pack"}, [CPU_NODE] * 2, "room for 4"),
    ],
)
def test_a_request_that_cannot_fit_says_what_was_asked_what_there_is_and_what_to_change(request_, nodes, message):
    with pytest.raises(InputError, match=message):
        capacity.settle(Resources(**request_), nodes)


def test_auto_takes_this_machines_gpus_if_it_has_any(monkeypatch):
    monkeypatch.setattr(gpus, "visible", lambda must: ["0"])
    assert machine.settle(Resources(workers=2, gpus_per_worker=0.5)).device == "gpu"
    with pytest.raises(InputError, match="Asked for 2 GPUs, and this machine has 1"):
        machine.settle(Resources(workers=2))
    monkeypatch.setattr(gpus, "visible", lambda must: [])
    assert machine.settle(Resources()).device == "cpu"


@pytest.mark.slow
def test_two_jobs_on_one_machine_never_take_the_same_gpu(tmp_path):
    assert gpus.take(["0", "1", "2"], 2, 0, tmp_path) == ["0", "1"]
    script = "import pathlib, sys; from keepbest.executors.gpus import take; "
    script += "print(take(list('012'), 1, 0, pathlib.Path(sys.argv[1])))"
    assert command("-c", script, tmp_path, program="python").out.strip() == "['2']"
    with pytest.raises(KeepbestError, match="other keepbest jobs hold 2"):
        gpus.take(["0", "1", "2"], 2, 0, tmp_path)
    assert gpus.take(["0", "1", "2"], 1, 0, tmp_path) == ["2"]  # The other process has ended, and its lock with it.


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RuntimeError("[../gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:1"), WorkerLostError),
        (RuntimeError("[../gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 2000ms"), WorkerLostError),
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."), WorkerLostError),
        (RuntimeError("Pin memory thread exited unexpectedly"), WorkerLostError),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), RecipeError),
        (ConnectionResetError("Connection reset by peer"), RecipeError),
        (SystemExit(0), RecipeError),
    ],
)
def test_only_a_lost_worker_is_worth_a_retry(error, kind):
    assert type(classify(error, 0)) is kind


def test_an_nccl_error_shows_the_cause_that_follows_its_first_line():
    lines = [
        "NCCL error in: ProcessGroupNCCL.cpp:1, unhandled system error",
        "Last error:",
        "No space left in /dev/shm",
    ]
    assert "No space left in /dev/shm" in str(classify(RuntimeError("\n".join(lines)), 1))


def test_a_gpu_that_cuda_cannot_start_is_passed_over_with_the_cause(monkeypatch, said):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(gpus, "_ask_cuda", gpus._ask_cuda.__wrapped__)
    monkeypatch.setattr(gpus, "_ASK_CUDA", "raise RuntimeError('The NVIDIA driver on your system is too old.')")
    assert machine.settle(Resources()).device == "cpu" and "on the CPU: RuntimeError: The NVIDIA driver" in said()
    with pytest.raises(InputError, match=r"too old\. Mend the driver"):
        machine.settle(Resources(device="gpu"))


@pytest.mark.parametrize(("given", "name"), [("1", "GPU-0a1b"), ("GPU-0a", "GPU-0a1b"), ("MIG-9f", "MIG-9f")])
def test_a_gpu_has_one_name_however_it_was_given(monkeypatch, given, name):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", given)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(gpus, "_ask_cuda", lambda given: (["0a1b"], ""))
    assert gpus.visible() == [name]


@pytest.mark.parametrize(
    ("files", "allowed"),
    [
        ({"cpu.max": "350000 100000\n"}, 4),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({}, 64),
    ],
)
def test_a_containers_quota_limits_its_cores(tmp_path, monkeypatch, files, allowed):
    monkeypatch.setattr(cores, "present", lambda: 64)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cores.allowed(tmp_path) == allowed


def test_gloo_takes_the_interface_that_has_the_nodes_address():
    found = {name: [SimpleNamespace(address=address)] for name, address in (("lo", "127.0.1.1"), ("ens5", "10.0.0.7"))}
    assert (joining.interface_with("10.0.0.7", found), joining.interface_with("10.9.9.9", found)) == ("ens5", None)


def test_doctor_names_the_nodes_that_lack_something_or_differ():
    def node(name, torch, *troubles):
        return {"name": name, "versions": {"ray": ray.__version__, "torch": torch}, "troubles": troubles}

    assert judge_nodes([node("head", "2.13.0+cpu"), node("a", "2.13.0+cu130")]).startswith("2 examined")
    with pytest.raises(KeepbestError, match=r"a, b: No credentials\.\ntorch is 2.13.0 on head, 2.11.0 on b"):
        judge_nodes(
            [node("head", "2.13.0"), *(node(*n, "No credentials.") for n in (("a", "2.13.0"), ("b", "2.11.0")))]
        )
