"""Recipes with the habits of public training scripts. Each has ten steps an epoch, and must resume exactly."""

import argparse
import collections
import copy
import enum
import itertools
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import keepbest


def points(split):
    size, seed = {"train": (60, 0), "val": (24, 1), "test": (36, 2)}[split]
    generator = torch.Generator().manual_seed(seed)
    y = torch.randint(3, (size,), generator=generator)
    return torch.eye(3, 8)[y] * 2 + torch.randn(size, 8, generator=generator), y


def net():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3))


class Base(keepbest.Recipe):
    class Params(keepbest.Params):
        lr: float = 0.05

    def setup(self, run):
        self.model = run.prepare(self.network())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), self.params.lr)
        self.more()

    def network(self):
        return net()

    def more(self):
        pass

    def dataset(self, split):
        return TensorDataset(*points(split))

    def descend(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}

    def train_step(self, batch):
        return self.descend(F.cross_entropy(self.model(batch[0]), batch[1]))

    def eval_step(self, batch):
        return {"loss": F.cross_entropy(self.model(batch[0]), batch[1], reduction="none")}

    def predict_step(self, batch):
        return {"first": batch[0][:, 0]}


class WarmUpByHand(Base):
    """A counter on self sets the learning rate, and a Namespace holds a weight that decays."""

    def more(self):
        self.iter_num, self.args = 0, argparse.Namespace(smoothing=0.3)

    def train_step(self, batch):
        self.iter_num += 1
        self.args.smoothing *= 0.9
        for group in self.optimizer.param_groups:
            group["lr"] = 0.05 * min(1, self.iter_num / 20)
        return self.descend(F.cross_entropy(self.model(batch[0]), batch[1], label_smoothing=self.args.smoothing))


class AccumulatesOverSteps(Base):
    def train_step(self, batch):
        (F.cross_entropy(self.model(batch[0]), batch[1]) / 4).backward()
        if self.run.step % 4 == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()


class Shadow:
    def __init__(self, model):
        self.model, self.updates = model, 0
        self.weights = {name: weight.data.clone() for name, weight in model.named_parameters()}

    def update(self):
        self.updates += 1
        for name, weight in self.model.named_parameters():
            self.weights[name].data.lerp_(weight.data, 1 / (1 + self.updates))

    def distance(self):
        return sum((weight - self.weights[name]).square().sum() for name, weight in self.model.named_parameters())


class AverageInAHelper(Base):
    """The helper has no state_dict, writes through `.data`, and is first made in mid-run."""

    def more(self):
        self.ema = None

    def train_step(self, batch):
        if self.run.step == 5:
            self.ema = Shadow(self.model)
        logged = self.descend(
            F.cross_entropy(self.model(batch[0]), batch[1]) + (self.ema.distance() if self.ema else 0)
        )
        if self.ema:
            self.ema.update()
        return logged


class MeanTeacher(Base):
    """A copy of the model lives inside a plain object."""

    def more(self):
        self.pair = argparse.Namespace(teacher=copy.deepcopy(self.model).requires_grad_(False).eval())

    def train_step(self, batch):
        logits = self.model(batch[0])
        logged = self.descend(F.cross_entropy(logits, batch[1]) + F.mse_loss(logits, self.pair.teacher(batch[0])))
        for slow, fast in zip(self.pair.teacher.parameters(), self.model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.3)
        return logged


RNG = np.random.default_rng(3)
BATCHES_DONE = 0


class GlobalMixup(Base):
    def train_step(self, batch):
        global BATCHES_DONE
        BATCHES_DONE += 1
        (x, y), share = batch, RNG.beta(1, 1 + BATCHES_DONE / 5)
        return self.descend(F.cross_entropy(self.model((1 - share) * x + share * x.flip(0)), y))


class Queued(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.pointer, self.previous = net(), 0, None
        self.register_buffer("queue", torch.zeros(24, 3), persistent=False)

    def forward(self, x):
        logits = self.net(x) - 0.1 * self.queue.mean(0) + (0 if self.previous is None else 0.1 * self.previous)
        self.queue[self.pointer] = self.previous = logits.detach().mean(0)
        self.pointer = (self.pointer + 1) % 24
        return logits


class QueueInTheModel(Base):
    """A buffer that is not persistent, a pointer and a carried hidden state. They move in evaluation mode too."""

    def network(self):
        return Queued()


class Pool:
    def __init__(self):
        self.rows, self.random = collections.deque(maxlen=15), random.Random(0)

    def replay(self, batch):
        self.rows.extend(zip(*batch, strict=True))
        return map(torch.stack, zip(*self.random.sample(self.rows, len(batch[1])), strict=True))


class ReplaysOldBatches(Base):
    def more(self):
        self.pool = Pool()

    def train_step(self, batch):
        return super().train_step(list(self.pool.replay(batch)))


class HardExamplesFirst(Base):
    """The order of an epoch depends on losses that go on changing during it."""

    def more(self):
        self.losses = np.ones(60)

    def dataset(self, split):
        x, y = points(split)
        return TensorDataset(x, y, torch.arange(len(y)))

    def sample_order(self, epoch, generator):
        return torch.multinomial(torch.from_numpy(self.losses), 60, replacement=True, generator=generator)

    def train_step(self, batch):
        losses = F.cross_entropy(self.model(batch[0]), batch[1], reduction="none")
        self.losses[batch[2].numpy(force=True)] = losses.numpy(force=True) + 0.01
        return self.descend(losses.mean())


class Sharpness(torch.optim.Optimizer):
    """It shares its groups with the optimizer inside it, whose state its state_dict leaves out."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.inner = torch.optim.SGD(self.param_groups, 0.05, momentum=0.9)
        self.param_groups = self.inner.param_groups

    def step(self):
        self.inner.step()


class WrappedOptimizer(Base):
    def more(self):
        self.optimizer = Sharpness(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)

    def train_step(self, batch):
        super().train_step(batch)
        self.schedule.step()


class SchedulerInFit(Base):
    """A script's main loop, pasted in with its local variables."""

    def fit(self, run):
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 30)
        centre = torch.zeros(8, device=run.device)
        for x, y in run.batches():
            centre.lerp_(x.mean(0), 0.2)
            self.train_step((x - centre, y))
            schedule.step()
            if run.validation_due:
                run.validate()


class Phase(enum.Enum):
    ALL = 1
    HEAD = 2


class TwoStages(Base):
    """From step 5 on, the first layer is frozen and the dropout is stronger."""

    def more(self):
        self.phase = Phase.ALL

    def train_step(self, batch):
        if self.run.step == 5:
            first, _, dropout, _ = getattr(self.model, "module", self.model)
            self.phase, dropout.p = Phase.HEAD, 0.4
            first.bias.requires_grad_(self.run.world_size > 1)
        return super().train_step((batch[0] * self.phase.value, batch[1]))


class Jittered(Dataset):
    def __init__(self, x, y):
        self.x, self.y, self.noise = x, y, 0.1
        self.transforms = [argparse.Namespace(rng=np.random.default_rng())]  # Unseeded, as augmenters' often are.

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        return self.x[index] + self.noise * self.transforms[0].rng.random(), self.y[index]


class AugmenterWithItsOwnGenerator(Base):
    """And the recipe turns the noise up in mid-epoch."""

    def dataset(self, split):
        setattr(self, f"{split}_data", data := Jittered(*points(split)))
        return data

    def train_step(self, batch):
        if self.run.step in (4, 16):
            self.train_data.noise *= 3
        return super().train_step(batch)


class KeepsItsBestWeights(Base):
    """The State begins as a view of the live weights, and is later given copies."""

    def more(self):
        self.zero = torch.zeros(8, device=self.run.device)
        self.kept = keepbest.State(best=self.model.state_dict(), shift=self.zero)

    def train_step(self, batch):
        if self.run.step == 3:
            self.kept.best, self.kept.shift = copy.deepcopy(self.model.state_dict()), batch[0].mean(0)
        return super().train_step((batch[0] - self.kept.shift * 0.5 + self.zero, batch[1]))


class Curriculum(Base):
    """The data is built from a State that training goes on to change."""

    def more(self):
        self.level = keepbest.State(scale=1.0)

    def dataset(self, split):
        x, y = points(split)
        return TensorDataset(x * (self.level.scale if split == "train" else 1), y)

    def train_step(self, batch):
        self.level.scale += 0.1
        return super().train_step(batch)


class ReplacesItsLoss(Base):
    """The loss is an item, and so is a teacher that is copied anew."""

    def more(self):
        self.loss, self.teacher = nn.CrossEntropyLoss(), copy.deepcopy(self.model).eval()

    def train_step(self, batch):
        if self.run.step % 5 == 0:
            self.loss = nn.CrossEntropyLoss(label_smoothing=self.run.step / 50)
            self.teacher = copy.deepcopy(self.model).eval()
        logits = self.model(batch[0])
        return self.descend(self.loss(logits, batch[1]) + F.mse_loss(logits, self.teacher(batch[0]).detach()))


class Noting(Queued):
    def forward(self, x):
        self.last = argparse.Namespace(size=len(x))
        return super().forward(x)


class KeepsAnObjectOfEachCall(Base):
    def network(self):
        return Noting()


class Scripted(Base):
    def network(self):
        return torch.jit.script(nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 3)))


class SecondLoader(Base):
    """Nothing can tell where an iterator stands."""

    def more(self):
        self.unlabelled = itertools.cycle(points("test")[0].to(self.run.device).split(5))

    def train_step(self, batch):
        entropy = self.model(torch.cat([batch[0], next(self.unlabelled)])).logsumexp(1).mean()
        return self.descend(entropy)


class LeavesItsSchedulerBehind(Base):
    def more(self):
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2)

    def train_step(self, batch):
        if self.run.step == 2:
            self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        return super().train_step(batch)


class SwitchesOptimizer(Base):
    def train_step(self, batch):
        if self.run.step == 5:
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)
        return super().train_step(batch)
