"""`python tune.py TRIALS.json`: the digits trials in Ray Tune, each a `TorchTrainer`, as Ray's guide has it."""

import json
import os
import sys
import tempfile
from pathlib import Path

import ray
import ray.train
import ray.tune
from ray.train.torch import TorchTrainer
from ray.tune.integration.ray_train import TuneReportCallback


def train(config: dict) -> None:
    import ray.train.torch
    import torch
    import torch.nn.functional as F
    from torch import nn

    from keepbest.examples.digits import Digits

    (x, y), validation = (Digits.dataset(None, split).tensors for split in ("train", "val"))
    rank = ray.train.get_context().get_world_rank()
    net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(config["params.dropout"]), nn.Linear(128, 10))
    model = ray.train.torch.prepare_model(net)
    optimizer = torch.optim.AdamW(model.parameters(), config["params.lr"])
    for epoch in range(1, 21):
        model.train()
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(epoch))
        for rows in order[: len(y) // 48 * 48].view(-1, 2, 24)[:, rank]:
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        if epoch % 2 == 0:
            with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
                loss = F.cross_entropy(net.eval()(validation[0]), validation[1]).item()
                torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, Path(folder, "state.pt"))
                ray.train.report({"val_loss": loss}, ray.train.Checkpoint.from_directory(folder) if rank == 0 else None)


def trial(config: dict) -> None:
    run = ray.train.RunConfig(
        name=ray.tune.get_context().get_trial_id(), storage_path=config["storage"], callbacks=[TuneReportCallback()]
    )
    scaling = ray.train.ScalingConfig(num_workers=2)
    TorchTrainer(train, train_loop_config=config["values"], scaling_config=scaling, run_config=run).fit()


if __name__ == "__main__":
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.05"  # Or each report waits two seconds.
    ray.init(num_cpus=3, include_dashboard=False)  # A trial's driver counts as one, and mostly waits.
    space = {
        "values": ray.tune.grid_search(json.loads(Path(sys.argv[1]).read_text())),
        "storage": os.path.abspath("tune"),
    }
    results = ray.tune.Tuner(
        trial,
        param_space=space,
        tune_config=ray.tune.TuneConfig(max_concurrent_trials=1, reuse_actors=True),
        run_config=ray.tune.RunConfig(storage_path=space["storage"], verbose=0),
    ).fit()
    assert not results.errors, results.errors
