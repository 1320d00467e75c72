"""A classifier that is trained every night on dated Parquet files. `drifting_days.py` writes such files."""

from pathlib import PurePosixPath
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import keepbest

FEATURES = [f"x{number}" for number in range(8)]


class Daily(keepbest.Recipe):
    class Params(keepbest.Params):
        days: str = "days"  # A folder or s3://bucket/prefix, with a file such as 2026-03-01.parquet for each day.
        window: int = 3  # How many days to train on.
        lr: float = 0.02

    def snapshot(self) -> dict[str, Any]:
        """The days that had ended by `as_of`. The newest is for testing, and the one before for validation."""
        days = keepbest.files(f"{self.params.days}/*.parquet")
        if as_of := self.run.as_of:
            days = [file for file in days if PurePosixPath(file["path"]).stem < f"{as_of:%Y-%m-%d}"]
        if len(days) < 3:
            raise ValueError(f"{self.params.days} has {len(days)} days before {as_of or 'now'}, and three are needed.")
        return {"train": days[-2 - self.params.window : -2], "val": days[-2:-1], "test": days[-1:]}

    def rows(self, split: str) -> pd.DataFrame:
        return pd.concat(pd.read_parquet(file["path"]) for file in self.run.snapshot[split])

    def dataset(self, split: str) -> Any:
        rows = self.rows(split)
        x, y = rows[FEATURES].to_numpy("float32"), rows["label"].to_numpy("int64")
        return torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))

    def example_ids(self, split: str) -> list[str]:
        """They pair two runs' results even after the preprocessing has been edited."""
        return list(self.rows(split)["id"])

    def setup(self, run: keepbest.Run) -> None:
        self.model = run.prepare(nn.Sequential(nn.Linear(len(FEATURES), 16), nn.ReLU(), nn.Linear(16, 2)))

    def setup_training(self, run: keepbest.Run) -> None:
        self.optimizer = torch.optim.Adam(self.model.parameters(), self.params.lr)

    def train_step(self, batch: list[Tensor]) -> dict[str, Any]:
        loss = F.cross_entropy(self.model(batch[0]), batch[1])
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}

    def eval_step(self, batch: list[Tensor]) -> dict[str, Any]:
        logits, y = self.model(batch[0]), batch[1]
        return {"loss": F.cross_entropy(logits, y, reduction="none"), "accuracy": logits.argmax(1) == y}

    def predict_step(self, batch: list[Tensor]) -> dict[str, Any]:
        return {"label": self.model(batch[0]).argmax(1)}
