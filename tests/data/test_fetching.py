"""The quick ways of fetching give the batches that the plain way gives."""

import itertools
import random

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import Subset, default_collate

import keepbest
from keepbest.checkpoint.digest import digest
from keepbest.data.fetching import BatchRequest, Fetcher, Ways
from keepbest.data.map_style import quickest_ways
from keepbest.state import rng
from tests.support.projects import same_weights

DRAWS = {
    "python": lambda: random.random(),
    "numpy": lambda: np.random.rand(),
    "normal": lambda: np.random.randn(),
    "torch": lambda: torch.rand(()).item(),
}


class Drawing:
    """Each kind of draw starts at a later example than the one before, and is made by only one example in ten."""

    def __init__(self, kinds):
        self.kinds = kinds

    def __getitem__(self, index):
        drawn = [DRAWS[kind]() for at, kind in enumerate(self.kinds) if index >= 8 * at and index % 10 == 5]
        return float(index + sum(drawn))


@pytest.mark.parametrize("kinds", [(kind,) for kind in DRAWS] + list(itertools.permutations(DRAWS, 2)), ids="-".join)
@pytest.mark.parametrize("normals_before", [0, 1])
def test_an_example_draws_what_its_seed_gives_and_the_callers_state_stays(kinds, normals_before):
    data = Drawing(kinds)
    fetcher = Fetcher(data, list, ways=Ways(sparing=True))
    for start in range(0, 32, 4):
        np.random.randn(normals_before)  # An odd number leaves one in reserve.
        before, expected = digest(rng.get_states()), []
        with rng.preserved():
            for index in range(start, start + 4):
                rng.seed_all(rng.derive_seed("salt", index))
                expected.append(data[index])
        assert fetcher[BatchRequest(range(start, start + 4), "salt")].batch == expected
        assert digest(rng.get_states()) == before


def table():
    return datasets.Dataset.from_dict({"x": [[1.0] * (1 + n % 5) for n in range(50)], "y": list(range(50))})


def padded(rows):
    longest = max(map(len, rows["x"]))
    return {"x": [row + [0.0] * (longest - len(row)) for row in rows["x"]]}


class Collating(list):
    def __getitems__(self, indices):
        return default_collate([self[index] for index in indices])


class Widening(list):
    def __getitems__(self, indices):
        return [self[index].numpy() for index in indices]


class Correcting:
    def __init__(self):
        self.inner = table()

    def __len__(self):
        return 50

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __getitem__(self, index):
        return self.inner[index] | ({"y": -1} if index == 5 else {})


def ways_of(dataset):
    return quickest_ways(dataset, keepbest.Recipe().collate, rng.OwnGenerators())


class Refusing(list):
    def __getitems__(self, indices):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (table, True),
        (lambda: table().with_format("torch"), True),
        (lambda: Subset(table(), range(5, 45)), True),
        (lambda: table().with_transform(padded), False),
        (lambda: table().with_transform(lambda rows: {"y": [y + 0 * random.random() for y in rows["y"]]}), False),
        (lambda: Collating(torch.rand(50, 2)), False),
        (lambda: Widening(torch.rand(50, 2)), False),
        (lambda: Refusing(range(50)), False),
        (Correcting, False),
        (lambda: Subset(Correcting(), range(50)), False),
        (lambda: Subset(table(), [0, 999]), False),
        (lambda: list(range(50)), False),
    ],
)
def test_getitems_is_used_only_where_it_gives_the_same_examples(make, expected):
    assert ways_of(make()).in_one_go is expected


class Paired:
    """It puts Python's generator back after drawing from it, and leaves torch's moved."""

    def __len__(self):
        return 50

    def __getitem__(self, index):
        state = random.getstate()
        drawn = random.random()
        random.setstate(state)
        return drawn, torch.rand(())


def test_a_generator_that_is_put_back_is_still_seeded_for_each_example():
    batch = Fetcher(Paired(), list, ways=ways_of(Paired()))[BatchRequest(range(6), "salt")].batch
    assert len({drawn for drawn, _ in batch}) == 6
    assert ways_of(table().with_transform(lambda rows: {"y": torch.rand(len(rows["y"]))})).sparing


@pytest.mark.parametrize("first_step", [0, 2])
def test_a_saved_generator_beside_a_global_one_resumes_exactly(project, first_step):
    recipe = project.add(f"""
    def setup(self, run):
        super().setup(run)
        self.noise = np.random.default_rng(0)
    def dataset(self, split):
        inner, noise, run = super().dataset("val"), self.noise, self.run
        class Noisy:
            def __init__(self): self.noise = noise
            def __len__(self): return len(inner)
            def __getitem__(self, index):
                more = torch.rand(()) if run.step >= {first_step} else 0
                return {{**inner[index], "x": inner[index]["x"] + self.noise.random() + more}}
        return Noisy() if split == "train" else inner
""")
    for run, stops in (("unbroken", [6]), ("first", [4, 6])):
        for steps in stops:
            project.train(run=run, recipe=recipe, epochs=None, steps=steps)
    assert same_weights(project.weights(), project.weights("unbroken"))


BATCHED = """
    def dataset(self, split):
        inner = super().dataset("val")
        class Batched:
            def __len__(self): return len(inner)
            def __getitem__(self, index): return inner[index]
            def __getitems__(self, indices):
                if len(indices) == 6: print("a whole batch")
                return [inner[index] for index in indices]
        return Batched()
"""


def test_training_fetches_in_one_go(project, capfd):
    project.train(recipe=project.add(BATCHED), epochs=None, steps=3)
    assert capfd.readouterr().out.count("a whole batch") == 3
