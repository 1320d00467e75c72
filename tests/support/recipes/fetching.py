"""Recipes whose data sets have a life of their own."""

import numpy as np
import torch
from untidy import Base, points


class Rows:
    def __init__(self, split):
        self.x, self.y = points(split)

    def __len__(self):
        return len(self.y)


class Memoised(Rows):
    def __init__(self, split):
        super().__init__(split)
        self.memo, self.handle, self.is_open = {}, None, False

    def read(self, index):
        if not self.is_open:
            self.handle, self.is_open = memoryview(b"\x02"), True
        return self.x[index] * self.handle[0]

    def __getitem__(self, index):
        if index not in self.memo:
            self.memo[index] = self.read(index)
        return self.memo[index], self.y[index]


class HasAMemo(Base):
    def dataset(self, split):
        setattr(self, f"{split}_rows", rows := Memoised(split))
        return rows

    def fingerprint(self, split):  # So that nothing is fetched before the first step.
        return split


class Sharded(Rows):
    shard = None

    def __getitem__(self, index):
        if self.shard != index // 10:
            self.shard, self.handle = index // 10, memoryview(bytes([index // 10]))
        return self.x[index] + self.handle[0] / 10, self.y[index]


class OpensShards(Base):
    def dataset(self, split):
        return Sharded(split)


class LazilyNoisy(Rows):
    noise = None

    def __getitem__(self, index):
        self.noise = self.noise or np.random.default_rng(0)
        return self.x[index] + self.noise.random(), self.y[index]


class MakesItsGeneratorLate(Base):
    def dataset(self, split):
        return LazilyNoisy(split) if split == "train" else super().dataset(split)


class Counting(Rows):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return self.x[index] * (1 + self.reads % 7), self.y[index]


class CountsItsReads(Base):
    def dataset(self, split):
        return Counting(split) if split == "train" else super().dataset(split)

    def fingerprint(self, split):
        return split


class Noisy(Rows):
    def __init__(self, split):
        super().__init__(split)
        self.noise = np.random.RandomState(1)

    def __getitem__(self, index):
        return self.x[index] + self.noise.rand(), self.y[index]


class SeedsEachEpoch(Base):
    def dataset(self, split):
        rows = Noisy(split)
        if split == "train":
            self.rows = rows
        return rows

    def sample_order(self, epoch, generator):
        self.rows.noise.seed(epoch)
        return range(60)

    def train_step(self, batch):
        return super().train_step(batch) | {"noise": (batch[0] - self.rows.x.roll(6 - 6 * self.run.step, 0)[:6])[0, 0]}


class ReplacesEachEpoch(SeedsEachEpoch):
    def sample_order(self, epoch, generator):
        self.rows.noise = np.random.RandomState(epoch)
        return range(60)


class Weighted(Rows):
    def __init__(self, split, scale):
        super().__init__(split)
        self.shifts, self.scale = np.zeros(2**21, np.float32), scale

    def __getitem__(self, index):
        return self.scale(self.x[index] + float(self.shifts[7])), self.y[index]


class EditsAnArrayEachEpoch(Base):
    def dataset(self, split):
        factor = 1.0

        def raise_factor():
            nonlocal factor
            factor += 0.5

        rows = Weighted(split, lambda x: x * factor)
        if split == "train":
            self.rows, self.raise_factor = rows, raise_factor
        return rows

    def train_step(self, batch):
        if self.run.step % 10 == 0:
            self.rows.shifts[7] += 1
        return super().train_step(batch)


class EditsAnArrayAfterValidation(EditsAnArrayEachEpoch):
    train_step = Base.train_step

    def after_validation(self, metrics):
        self.rows.shifts[7] += 1


class EditsAClosure(EditsAnArrayEachEpoch):
    def train_step(self, batch):
        if self.run.step == 4:
            self.raise_factor()
        return Base.train_step(self, batch)


class CachesWhileScoring(Base):
    def more(self):
        self.centre = None

    def eval_step(self, batch):
        if self.centre is None:
            self.centre = torch.as_tensor(batch[0]).mean(0)
        return super().eval_step((batch[0] - self.centre, batch[1]))


class NeverCaches(CachesWhileScoring):
    def more(self):
        self.centre = points("test")[0][:6].mean(0).to(self.run.device)
