"""Prefect, Ray Train and MLflow glued by hand, as their guides advise. Run it with `train`, then `evaluate`."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import ray.train
import ray.train.torch
import torch
import torch.nn.functional as F
from prefect import flow, task
from prefect.artifacts import create_link_artifact
from ray.train import Checkpoint, CheckpointConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def split(start: int, stop: int | None) -> TensorDataset:
    x, y = load_digits(return_X_y=True)
    rows = np.random.RandomState(0).permutation(len(y))[start:stop]
    return TensorDataset(torch.tensor(x[rows] / 16, dtype=torch.float32), torch.tensor(y[rows]))


def net() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))


def train_loop() -> None:
    model = ray.train.torch.prepare_model(net())
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    loader = ray.train.torch.prepare_data_loader(DataLoader(split(0, 1150), 24, shuffle=True, drop_last=True))
    val_x, val_y = split(1150, 1438).tensors
    for epoch in range(10):
        loader.sampler.set_epoch(epoch)
        model.train()
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            loss = F.cross_entropy(model.module.eval()(val_x), val_y).item()
            torch.save({"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}, f"{folder}/state.pt")
            first = ray.train.get_context().get_world_rank() == 0
            ray.train.report({"val_loss": loss}, Checkpoint.from_directory(folder) if first else None)


def evaluate_loop(config: dict[str, Any]) -> float:
    model, (x, y) = net().eval(), split(1438, None).tensors
    with Checkpoint(config["path"]).as_directory() as folder:
        model.load_state_dict(torch.load(f"{folder}/state.pt")["model"])
    return float((model(x).argmax(1) == y).float().mean())


@task
def fit() -> str:
    keep = CheckpointConfig(num_to_keep=3, checkpoint_score_attribute="val_loss", checkpoint_score_order="min")
    run = RunConfig(storage_path=os.getcwd(), checkpoint_config=keep)
    result = TorchTrainer(train_loop, scaling_config=ScalingConfig(num_workers=2), run_config=run).fit()
    path: str = result.get_best_checkpoint("val_loss", "min").path
    with mlflow.start_run():
        mlflow.log_metrics(result.metrics)
        mlflow.set_tag("best", path)
    create_link_artifact(path, key="best")
    return path


@task
def score(path: str) -> None:
    trainer = TorchTrainer(
        evaluate_loop, train_loop_config={"path": path}, run_config=RunConfig(storage_path=os.getcwd())
    )
    with mlflow.start_run():
        mlflow.log_metric("test_accuracy", trainer.fit().return_value)


@flow
def train() -> None:
    Path("best.txt").write_text(fit())


@flow
def evaluate() -> None:
    score(Path("best.txt").read_text())


if __name__ == "__main__":
    {"train": train, "evaluate": evaluate}[sys.argv[1]]()
