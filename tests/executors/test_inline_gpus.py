"""Where inline workers run on a machine with several GPUs. The GPUs are only names, and the workers use the CPU."""

import functools
import json
import os
import time

import pytest

from keepbest.config.schema import Resources
from keepbest.errors import RecipeError
from keepbest.executors import gpus
from keepbest.executors.inline.executor import InlineExecutor

pytestmark = pytest.mark.slow

NAMES = ["GPU-a", "GPU-b", "GPU-c"]
ON_THE_CPU = """
import torch
from keepbest.system import devices
devices.of_worker = lambda index: (setattr(devices, "chosen", index), devices.CPU)[1]
torch.distributed.destroy_process_group = lambda: __import__("time").sleep(3600)  # As NCCL's does for a lone rank.
"""


@pytest.fixture
def run_on(project, tmp_path, monkeypatch):
    """Another job has the first GPU."""
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(ON_THE_CPU)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(gpus, "visible", lambda must=False: NAMES)
    monkeypatch.setattr(gpus, "take", functools.partial(gpus.take, folder=tmp_path / "locks"))
    taken = gpus.take(NAMES, 1, 0)

    def run(work, **resources):
        with InlineExecutor() as executor:
            asked = Resources(device="gpu", backend="gloo", cpus_per_worker=1, retries=0, **resources)
            return executor.run(work, executor.code(project.plan().bundle), asked)

    yield run
    gpus.release(taken)


def whereabouts(code, context):
    from keepbest.system import devices

    mine = {"pid": os.getpid(), "sees": os.environ["CUDA_VISIBLE_DEVICES"], "index": devices.chosen}
    return json.dumps(context.peers.gather(mine))


def one_fails_while_the_first_waits(code, context):
    if context.peers.rank:
        raise MemoryError("out of memory")
    time.sleep(3600)  # As in an NCCL collective, which does not notice that its peer has gone.


@pytest.mark.parametrize(("workers", "sees"), [(1, "GPU-b"), (2, "GPU-b,GPU-c")])
def test_every_worker_is_a_child_that_sees_only_the_jobs_gpus_and_none_leaves_alone(run_on, workers, sees):
    before = dict(os.environ)
    found = json.loads(run_on(whereabouts, workers=workers))
    assert [(one["sees"], one["index"]) for one in found] == [(sees, index) for index in range(workers)]
    assert os.getpid() not in {one["pid"] for one in found} and dict(os.environ) == before


def test_a_failure_is_reported_though_the_first_worker_never_returns(run_on):
    with pytest.raises(RecipeError, match=r"(?s)worker 1.*out of memory"):
        run_on(one_fails_while_the_first_waits, workers=2)
    gpus.release(gpus.take(NAMES, 2, 0))  # This would raise if the job still held them.
