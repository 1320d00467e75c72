"""Tasks that `srun` has started, before there is any process group."""

import time

import pytest
from torch import nn

import keepbest
from tests.support.ranks import on_ranks


def task(context, storage, names, environment):
    import os
    import sys

    import torch.distributed as dist

    number = context.peers.rank
    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR"):
        os.environ.pop(name, None)
    for name in ("lightning", "pytorch_lightning"):
        sys.modules.pop(name, None)
    os.environ.update(environment, SLURM_PROCID=str(number), SLURM_NTASKS="2")
    time.sleep(0 if number else 0.3)
    with keepbest.open_run(f"toy/{names[number]}", storage=storage) as run:
        run.save(1, model=nn.Linear(1, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "environment"),
    [("aa", {"MASTER_ADDR": "127.0.0.1"}), ("aa", {}), ("ab", {"KEEPBEST_RANK_WAIT_SECONDS": "0.5"})],
    ids=["one job", "one run", "a run each"],
)
def test_each_run_gets_one_writer(tmp_path, names, environment):
    on_ranks(2, task, tmp_path, names, environment)
    runs = keepbest.runs("toy", tmp_path)
    assert sorted((run.name, run.status, run.step) for run in runs) == [(n, "finished", 1) for n in sorted({*names})]
    assert len(list(tmp_path.glob("toy/runs/a/starts/*"))) == 1
