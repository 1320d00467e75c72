"""Regression on a CSV file whose columns are numbers or categories, with gaps in either."""

import functools
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
import torchmetrics
from torch import Tensor, nn

import keepbest


def content_hashes(table: pd.DataFrame) -> pd.Series:
    """One gap makes pandas read whole numbers as floats, and true and false as objects, so the type must not count."""
    numbers = table.select_dtypes("number").columns
    return pd.util.hash_pandas_object(
        table.astype({name: float if name in numbers else str for name in table}), index=False
    )


class Regressor(keepbest.Recipe):
    class Params(keepbest.Params):
        data: Path
        target: str
        width: int = 128
        lr: float = 3e-3

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        return pd.read_csv(self.params.data).dropna(subset=self.params.target).reset_index(drop=True)

    def rows(self, split: str) -> pd.DataFrame:
        """Cut by content, so that a row keeps its split as the file grows, and twins are never parted."""
        tenth = content_hashes(self.table.drop(columns=self.params.target)) % 10
        return self.table[tenth.isin({"train": range(8), "val": [8], "test": [9]}[split])]

    def example_ids(self, split: str) -> list[str]:
        """Two runs scale a row differently, and its id still pairs them. Twins are numbered."""
        hashes = content_hashes(self.rows(split))
        return [f"{row:016x}-{twin}" for row, twin in zip(hashes, hashes.groupby(hashes).cumcount(), strict=True)]

    def setup(self, run: keepbest.Run) -> None:
        # What is fitted to the training rows is an item, so every later job scales as the first did.
        rows = self.rows("train")
        numbers = rows.select_dtypes("number")
        self.columns = keepbest.State(
            scales={name: (float(column.mean()), float(column.std()) or 1.0) for name, column in numbers.items()},
            categories={name: sorted(set(rows[name].dropna().astype(str))) for name in rows if name not in numbers},
        )
        inputs = len(self.columns.scales) - 1 + sum(map(len, self.columns.categories.values()))
        width = self.params.width
        layers = [nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1)]
        self.model = run.prepare(nn.Sequential(*layers, nn.Flatten(0)))

    def setup_training(self, run: keepbest.Run) -> None:
        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.params.lr)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, run.total_steps)

    def dataset(self, split: str) -> Any:
        rows = self.rows(split)
        scaled = {
            name: ((rows[name] - mean) / spread).fillna(0) for name, (mean, spread) in self.columns.scales.items()
        }
        y = scaled.pop(self.params.target)
        flags = [rows[name].astype(str) == one for name, known in self.columns.categories.items() for one in known]
        x = pd.concat([*scaled.values(), *flags], axis=1).to_numpy("float32").clip(-5, 5)
        return torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y.to_numpy("float32")))

    def train_step(self, batch: list[Tensor]) -> dict[str, Any]:
        x, y = batch
        loss = F.smooth_l1_loss(self.model(x), y, beta=0.1)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        return {"loss": loss}

    def metrics(self, split: str) -> dict[str, Any]:
        return {"r2": torchmetrics.R2Score()}

    def eval_step(self, batch: list[Tensor]) -> dict[str, Any]:
        guess, y = self.model(batch[0]), batch[1]
        return {"mae": (guess - y).abs() * self.columns.scales[self.params.target][1], "r2": (guess, y)}

    def predict_step(self, batch: list[Tensor]) -> dict[str, Any]:
        mean, spread = self.columns.scales[self.params.target]
        return {self.params.target: self.model(batch[0]) * spread + mean}
