"""Recipes whose input is an image, a row of a table, and text."""

import zlib

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import keepbest


class Images(keepbest.Recipe):
    width = 3 * 8 * 8

    def setup(self, run):
        self.model = run.prepare(nn.Linear(self.width, 2))

    def setup_training(self, run):
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)

    def dataset(self, split):
        return [self.example(np.random.RandomState(number), number % 2) for number in range(24)]

    def example(self, chance, label):
        return torch.tensor(chance.rand(3, 8, 8), dtype=torch.float32), label

    def logits(self, batch):
        return self.model(batch[0].flatten(1))

    def labels(self, batch):
        return batch[1]

    def train_step(self, batch):
        self.optimizer.zero_grad()
        F.cross_entropy(self.logits(batch), self.labels(batch)).backward()
        self.optimizer.step()

    def eval_step(self, batch):
        return {"loss": F.cross_entropy(self.logits(batch), self.labels(batch), reduction="none")}

    def predict_step(self, batch):
        logits = self.logits(batch)
        return {"logits": logits, "answer": [["no", "yes"][best] for best in logits.argmax(1)]}


class Rows(Images):
    width = 4

    def example(self, chance, label):
        return {
            "age": np.float32(chance.rand()),
            "city": ["Oslo", "<b>Köln</b>"][label],
            "history": torch.tensor(chance.rand(2)).float(),
            "label": label,
        }

    def logits(self, batch):
        is_oslo = torch.tensor([float(city == "Oslo") for city in batch["city"]])
        return self.model(torch.cat([batch["age"][:, None], is_oslo[:, None], batch["history"]], 1))

    def labels(self, batch):
        return batch["label"]


class Texts(Images):
    width = 16

    def example(self, chance, label):
        return f"<script>alert({chance.randint(99)})</script> is {['bad', 'gut für $1$'][label]}", label

    def logits(self, batch):
        words = [[zlib.crc32(word.encode()) % 16 for word in text.split()] for text in batch[0]]
        return self.model(torch.stack([torch.bincount(torch.tensor(some), minlength=16) for some in words]).float())
