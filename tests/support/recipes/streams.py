"""Streams as people write them. Each gives the numbers below 50 once a pass, and `Streamed` notes which it saw."""

import itertools
import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info
from toy import Toy

import keepbest

SIZE = 50


def example(index):
    if log := os.environ.get("STREAM_LOG"):
        with open(log, "a") as file:
            file.write(f"{index}\n")
    x = torch.full((8,), (index + int(os.environ.get("TOY_DATA", 0))) / SIZE).cumsum(0).sin()
    return {"x": x, "y": index % 3, "index": index, "name": str(index)}


def generator():
    yield from map(example, range(SIZE))


class Plain(IterableDataset):
    def __iter__(self):
        return generator()


class Endless(IterableDataset):
    def __iter__(self):
        return map(example, itertools.count())


class Once(IterableDataset):
    def __init__(self):
        self.examples = generator()

    def __iter__(self):
        return self.examples


class Augmented(IterableDataset):
    """A shuffle buffer and noise, from the global generators."""

    def __iter__(self):
        buffer = []
        for found in generator():
            buffer.append(found | {"x": found["x"] + torch.randn(8) * np.random.rand()})
            if len(buffer) > 7:
                yield buffer.pop(random.randrange(8))
        yield from buffer


class OwnEpochs(IterableDataset):
    """It counts its passes, and shuffles its list in place with a generator that has no seed."""

    def __init__(self):
        self.passes, self.order, self.rng = 0, list(range(SIZE)), np.random.default_rng()

    def __iter__(self):
        self.passes += 1
        self.rng.shuffle(self.order)
        return (example(index) | {"y": self.passes % 3} for index in self.order)


class Stateful(IterableDataset):
    """It stays at its end."""

    def __init__(self):
        self.at, self.epoch = 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        while self.at < SIZE:
            self.at += 1
            yield example((self.at - 1 + 7 * self.epoch) % SIZE)

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class Lagging(Stateful):
    def __iter__(self):
        for self.at in range(self.at, SIZE):  # noqa: B020
            yield example(self.at)
        self.at = 0


class Sharded(IterableDataset):
    """The first share has most, and with three or more the last has nothing."""

    def __iter__(self):
        info = get_worker_info()
        share, shares = dist.get_rank(), dist.get_world_size()
        if info is not None:
            share, shares = share * info.num_workers + info.id, shares * info.num_workers
        bounds = [0, SIZE] if shares == 1 else [0, 37, SIZE] if shares < 4 else [0, 29, 43, SIZE]
        return map(example, range(*[*bounds, SIZE][share : share + 2]))


class ByLoader(Stateful):
    def __iter__(self):
        info = get_worker_info()
        mine = range(SIZE)[info.id :: info.num_workers] if info else range(SIZE)
        while self.at < len(mine):
            self.at += 1
            yield example(mine[self.at - 1])


class LikeMosaic(IterableDataset):
    """It is told how much it has given, and pads its shares."""

    size, next_epoch, start = SIZE, 0, 0

    def __getitem__(self, index):
        return example(index)

    def __iter__(self):
        start, self.start, workers = self.start, 0, dist.get_world_size()
        padded = range(start + dist.get_rank(), -(-SIZE // workers) * workers, workers)
        return (self[(at + self.next_epoch) % SIZE] for at in padded)

    def state_dict(self, num_samples, from_beginning):
        return {"sample_in_epoch": num_samples}

    def load_state_dict(self, state):
        self.start = state["sample_in_epoch"]


def hugging_face():
    import datasets

    rows = datasets.Dataset.from_dict({"index": range(SIZE)}).to_iterable_dataset(num_shards=3)
    return rows.map(lambda row: example(row["index"]))


def hugging_face_shuffled():
    return hugging_face().shuffle(seed=0, buffer_size=9)


def torchdata():
    from torchdata import nodes

    return nodes.Loader(nodes.Mapper(nodes.IterableWrapper(range(SIZE)), example))


class Streamed(Toy):
    class Params(Toy.Params):
        kind: str = "Plain"
        scored_kind: str = "Plain"

    def setup_training(self, run):
        super().setup_training(run)
        self.epochs = keepbest.State(of_steps=[])

    def dataset(self, split):
        return globals()[self.params.kind if split == "train" else self.params.scored_kind]()

    def collate(self, examples):
        batch = super().collate([found | {"x": torch.as_tensor(found["x"])} for found in examples])
        return batch | {"x": batch["x"] + 0.01 * torch.randn(8)} if self.model.training else batch

    def train_step(self, batch):
        self.epochs.of_steps.append(self.run.epoch)
        return super().train_step(batch)
