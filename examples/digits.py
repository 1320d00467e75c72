"""A small classifier for 1,797 handwritten digits (Alpaydin and Kaynak, 1998), which scikit-learn ships."""

from importlib.metadata import distribution
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import keepbest

SPLITS = {"train": slice(0, 1150), "val": slice(1150, 1438), "test": slice(1438, None)}


class Digits(keepbest.Recipe):
    class Params(keepbest.Params):
        lr: float = 3e-3
        hidden: int = 128
        dropout: float = 0.1

    def setup(self, run: keepbest.Run) -> None:
        hidden = self.params.hidden
        net = nn.Sequential(nn.Linear(64, hidden), nn.ReLU(), nn.Dropout(self.params.dropout), nn.Linear(hidden, 10))
        self.model = run.prepare(net)

    def setup_training(self, run: keepbest.Run) -> None:
        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.params.lr)

    def dataset(self, split: str) -> TensorDataset:
        # The file behind sklearn.datasets.load_digits, whose import would cost each worker a second.
        file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
        table = torch.from_numpy(np.loadtxt(str(file), delimiter=",", dtype=np.float32))
        rows = table[np.random.RandomState(0).permutation(len(table))[SPLITS[split]]]
        return TensorDataset(rows[:, :64] / 16, rows[:, 64].long())

    def train_step(self, batch: tuple[Tensor, Tensor]) -> dict[str, Any]:
        x, y = batch
        loss = F.cross_entropy(self.model(x), y)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}

    def eval_step(self, batch: tuple[Tensor, Tensor]) -> dict[str, Any]:
        x, y = batch
        logits = self.model(x)
        return {
            "loss": F.cross_entropy(logits, y, reduction="none"),
            "accuracy": logits.argmax(1) == y,
            "label": y,
            "prediction": logits.argmax(1),
        }

    def predict_step(self, batch: Any) -> dict[str, Any]:
        """Takes a batch of a split, or of rows with a "pixels" column."""
        x = batch["pixels"] if isinstance(batch, dict) else batch[0]
        confidence, digit = self.model(x.float()).softmax(1).max(1)
        return {"digit": digit, "confidence": confidence}
