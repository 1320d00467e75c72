"""A recipe with everything that makes an exact resume hard, and with faults on demand.

Faults come from the environment, so that a run with one is still the same run. TOY_FAULT is
`what:step[:rank]`, where what is die, raise, stop, hang or nan. If TOY_ONCE names a file, it strikes once.
"""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import keepbest


class Points(torch.utils.data.Dataset):
    """Three classes. The examples get harder towards the end, so that a dropped or doubled one shows."""

    def __init__(self, size, seed, augment):
        generator = torch.Generator().manual_seed(seed)
        self.y = torch.randint(3, (size,), generator=generator)
        self.x = (
            torch.eye(3, 8)[self.y] * 2
            + torch.randn(size, 8, generator=generator) * torch.linspace(0.2, 2, size)[:, None]
        )
        self.augment = augment

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        x = self.x[index]
        if self.augment:
            x = x * (1 + 0.1 * random.random()) + 0.1 * torch.randn(8) + 0.1 * np.random.rand()
        return {"x": x, "y": self.y[index], "index": index, "name": f"point {index}"}


class Toy(keepbest.Recipe):
    class Params(keepbest.Params):
        lr: float = 0.05
        scored: int = 25
        losses: list[float] | None = None  # The validation loss of each epoch, where a test dictates it.

    def setup(self, run):
        self.model = run.prepare(
            nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 3))
        )

    def setup_training(self, run):
        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.params.lr)
        warm_up = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.1, total_iters=4)
        decay = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [4, 9, 14], 0.5)
        self.scheduler = torch.optim.lr_scheduler.SequentialLR(self.optimizer, [warm_up, decay], [4])
        self.seen = keepbest.State(indices=[])  # Differs by rank.

    def dataset(self, split):
        sizes = {"train": 62, "val": self.params.scored, "test": self.params.scored}
        return Points(sizes[split], list(sizes).index(split) + int(os.environ.get("TOY_DATA", 0)), split == "train")

    def train_step(self, batch):
        self.strike()
        noise = 0.01 * (random.random() + np.random.rand())
        loss = F.cross_entropy(self.model(batch["x"] + noise), batch["y"])
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.seen.indices.append(batch["index"].tolist())
        return {"loss": loss, "lr": self.scheduler.get_last_lr()[0], "index": batch["index"].float().mean()}

    def eval_step(self, batch):
        logits = self.model(batch["x"])
        loss = F.cross_entropy(logits, batch["y"], reduction="none")
        if self.params.losses:
            loss = torch.full_like(loss, self.params.losses[self.run.epoch - 1], dtype=torch.float64)
        guess = logits.argmax(1)
        return {
            "loss": loss,
            "accuracy": guess == batch["y"],
            "label": batch["y"],
            "prediction": guess,
            "name": batch["name"],
        }

    def predict_step(self, batch):
        logits = self.model(batch["x"].float())
        return {"prediction": logits.argmax(1), "logits": logits}

    def strike(self):
        time.sleep(float(os.environ.get("TOY_STEP_SECONDS", 0)))
        what, step, rank = [*os.environ.get("TOY_FAULT", "none:0").split(":"), "0"][:3]
        if (int(step), int(rank)) != (self.run.step, self.run.rank):
            return
        if once := os.environ.get("TOY_ONCE"):
            if Path(once).exists():
                return
            Path(once).touch()
        if what == "die":
            self.run._writer.wait()  # So that tests know which checkpoint is the last.
            os.kill(os.getpid(), signal.SIGKILL)
        if what == "raise":
            print("about to fail")
            raise ValueError("the toy " + "broke")
        if what == "stop":
            from keepbest.store.liveness import stop_file

            stop_file(self.run._job.folder, self.run._job.token).replace(b"stop")
            self.run._writer.stop_requested.wait()
        if what == "hang":
            time.sleep(3600)
        if what == "nan":
            next(self.model.parameters()).data.fill_(float("nan"))
