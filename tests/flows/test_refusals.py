"""What a real driver refuses before it starts Ray."""

import os
from pathlib import Path

import pytest

from keepbest.errors import InputError
from keepbest.executors.launch.running import run_job
from keepbest.system.logs import log_file
from tests.support.stores import Writer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"workers": 6000, "batch_size": 6000}, r"Asked for 6000 workers .* has \d+ cores.* Lower workers"),
        ({"device": "gpu"}, "Asked for 1 GPU, and this machine has none. Set device=cpu"),
        ({"params.lrr": 1}, 'unknown key "params.lrr". Did you mean "params.lr"'),
    ],
)
def test_an_impossible_request_leaves_nothing_behind(project, monkeypatch, overrides, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(InputError, match=message):
        run_job(project.plan(**overrides))
    assert not Path(project.storage).exists() and "Ray instance" not in log_file().read_text()


def test_a_second_job_with_the_same_run_name_is_refused(project):
    first = Writer(project.storage)
    with pytest.raises(InputError, match=f"is being trained by process {os.getpid()}"):
        run_job(project.plan())
    first.claim.finish("finished")
