"""Two convolutions on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017). `data` is a folder of its four IDX files."""

import gzip
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import keepbest


def read_idx(file: Path, header: int) -> Tensor:
    return torch.from_numpy(np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=header).copy())


def convolution(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU())


class FashionCNN(keepbest.Recipe):
    class Params(keepbest.Params):
        data: Path
        lr: float = 3e-3

    def setup(self, run: keepbest.Run) -> None:
        head = [
            nn.Flatten(),
            nn.Dropout(0.3),
            nn.Linear(64 * 7 * 7, 256),
            nn.ReLU(),
            nn.Dropout(0.3),
            nn.Linear(256, 10),
        ]
        net = nn.Sequential(convolution(1, 32), convolution(32, 64), *head)
        self.model = run.prepare(net.to(memory_format=torch.channels_last))  # type: ignore[call-overload]

    def setup_training(self, run: keepbest.Run) -> None:
        self.optimizer = torch.optim.AdamW(self.model.parameters(), weight_decay=0.05, fused=True)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, self.params.lr, run.total_steps)

    def dataset(self, split: str) -> TensorDataset:
        """The last twelfth of the training images is held out to choose the checkpoint. The test images never are."""
        name = "t10k" if split == "test" else "train"
        images = read_idx(self.params.data / f"{name}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
        labels = read_idx(self.params.data / f"{name}-labels-idx1-ubyte.gz", 8).long()
        cut = len(labels) * 11 // 12
        part = {"train": slice(cut), "val": slice(cut, None), "test": slice(None)}[split]
        return TensorDataset(images[part], labels[part])

    def train_step(self, batch: tuple[Tensor, Tensor]) -> dict[str, Any]:
        images, labels = batch
        loss = F.cross_entropy(self.model(images / 255), labels)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        return {"loss": loss}

    def eval_step(self, batch: tuple[Tensor, Tensor]) -> dict[str, Any]:
        images, labels = batch
        logits = self.model(images / 255)
        loss, guesses = F.cross_entropy(logits, labels, reduction="none"), logits.argmax(1)
        return {"loss": loss, "accuracy": guesses == labels, "label": labels, "prediction": guesses}
