"""Each result stays with its example, whatever `collate` does to the order."""

import functools
import itertools
import random

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence

import keepbest
from keepbest.data.splits import Split
from keepbest.evaluation.outputs import per_example
from keepbest.evaluation.serve import answer
from keepbest.recipe.base import Run
from keepbest.recipe.context import WorkerContext
from keepbest.store.location import Location
from tests.support.recipes.toy import Points

CPU = torch.device("cpu")


def by_length(examples):
    return sorted(examples, key=lambda example: -len(example["x"]))


def padded(examples):
    return pad_sequence([example["x"] for example in examples], batch_first=True)


def masked(examples):
    x = padded(examples)
    return x * (0.5 + torch.rand(x.shape))


KEEPING = {
    "padded": padded,
    "masked": masked,
    "emptying": lambda examples: pad_sequence([example.pop("x") for example in examples], batch_first=True),
    "packed": lambda examples: pack_sequence([example["x"] for example in examples], enforce_sorted=False),
}
REORDERING = {
    "sorted": lambda examples: padded(by_length(examples)),
    "sorted and masked": lambda examples: masked(by_length(examples)),
    "sorted and packed": lambda examples: pack_sequence([example["x"] for example in by_length(examples)]),
    "reversed": lambda examples: padded(examples[::-1]),
    "rotated": lambda examples: padded(examples[1:] + examples[:1]),
    "shuffled": lambda examples: padded([examples[n] for n in torch.randperm(len(examples))]),
}
STEPS = {
    "number": lambda x: {"sum": x.sum(1)},
    "padding-dependent": lambda x: {"mean": x.mean(1)},
    "class": lambda x: {"class": x[:, 0] > 0.5},
    "text": lambda x: {"text": [f"{first:.1f}" for first in x[:, 0].tolist()]},
    "tokens": lambda x: {"tokens": list(x)},
}


class Sequences(keepbest.Recipe):
    """It notes which examples the rows of each result truly belong to."""

    def __init__(self, collate, step, lengths, duplicates=False):
        generator = torch.Generator().manual_seed(len(lengths))
        self.examples = [{"x": torch.rand(n, generator=generator) + 1e-3, "at": at} for at, n in enumerate(lengths)]
        if duplicates:
            self.examples[-1] = self.examples[0]
        self.run, self.inner, self.step, self.sizes = Run(WorkerContext()), collate, step, []

    def dataset(self, split):
        return self.examples

    def collate(self, examples):
        return self.inner(examples)

    def predict_step(self, batch):
        x = batch if isinstance(batch, torch.Tensor) else pad_packed_sequence(batch, batch_first=True)[0]
        self.sizes.append(len(x))
        return self.step(x)

    def blocks(self, size):
        return list(Split(self, "test", WorkerContext(), size, purpose="prediction").run(self.predict_step))


LENGTHS = {
    "distinct": [3, 7, 2, 5, 6, 4, 9, 1, 8, 10, 12, 11],
    "tied": [3, 7, 3, 7, 3, 3, 7, 3, 3, 7, 7, 3],
    "first batch sorted": [7, 6, 5, 4, 3, 2, 2, 5, 3, 7, 4, 6],
    "first batch level, and the ends in place": [5, 5, 5, 5, 5, 5, 7, 3, 5, 4, 6, 2],
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("collate", KEEPING)
def test_a_collate_that_keeps_the_order_keeps_its_batches(collate, step):
    if collate == "masked" and step in ("class", "text"):
        pytest.skip("Random results that examples share cannot show the order.")
    for lengths, duplicates in itertools.product(LENGTHS.values(), (False, True)):
        blocks = Sequences(KEEPING[collate], STEPS[step], lengths, duplicates).blocks(6)
        assert [len(block.ids) for block, _ in blocks] == [6, 6]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("collate", [name for name in REORDERING if "masked" not in name])
def test_a_collate_that_reorders_mixes_up_no_results(collate, step):
    draw = random.Random(0)
    drawn = [[draw.choice([3, 3, 3, 4, 6]) for _ in range(draw.randrange(8, 20))] for _ in range(8)]
    for lengths, size in itertools.product([*LENGTHS.values(), *drawn], (2, 3, 4, 6)):
        recipe = Sequences(REORDERING[collate], STEPS[step], lengths)
        for block, output in recipe.blocks(size):
            expected = recipe.predict_step(padded([recipe.examples[at] for at in block.ids]))
            assert str(output) == str(expected), (lengths, size)


@pytest.mark.parametrize("lengths", LENGTHS)
def test_sorting_shows_through_random_masks(lengths):
    recipe = Sequences(REORDERING["sorted and masked"], STEPS["number"], LENGTHS[lengths])
    for block, _ in recipe.blocks(6):
        examples = [recipe.examples[at] for at in block.ids]
        assert [example["at"] for example in by_length(examples)] == list(block.ids)


def test_the_check_of_an_ordinary_collate_scores_four_examples_for_each_batch():
    recipe = Sequences(padded, STEPS["number"], [3, 4, 5, 6] * 32)
    recipe.blocks(64)
    assert recipe.sizes == [64, 4, 64, 4]


@pytest.mark.parametrize("collate", ["padded", "sorted", "reversed", "shuffled"])
def test_a_served_model_answers_in_the_order_of_the_request(collate):
    recipe = Sequences((KEEPING | REORDERING)[collate], STEPS["number"], LENGTHS["distinct"])
    expected = [float(example["x"].sum()) for example in recipe.examples]
    assert answer(recipe, recipe.examples, CPU)["sum"] == pytest.approx(expected)
    assert (1 in recipe.sizes) == (collate != "padded")


SORTING = """
    def collate(self, examples):
        examples.sort(key=lambda example: float(example["x"][0]))
        return super().collate(examples)
    def predict_step(self, batch): return {"first": batch["x"][:, 0]}
    def metrics(self, split):
        import torchmetrics
        self.count = torchmetrics.SumMetric()
        return {"count": self.count}
    def eval_step(self, batch):
        self.count.update(len(batch["y"]))
        return super().eval_step(batch)
"""


@pytest.mark.parametrize("options", [{}, {"loader_workers": 1}, {"workers": 2, "strategy": "fsdp", "batch_size": 12}])
def test_results_stay_with_their_ids_when_collate_sorts(project, tmp_path, said, options):
    project.train(recipe=project.add(SORTING), epochs=1)
    project.predict(Location(str(tmp_path / "out")), **options)
    assert pq.read_table(tmp_path / "out").sort_by("id")["first"].to_pylist() == Points(25, 2, False).x[:, 0].tolist()
    evaluation = project.evaluate(**options)
    table = pq.read_table(evaluation.table_file.uri).to_pydict()
    assert table["name"] == [f"point {number}" for number in table["id"]]
    assert evaluation.record.metrics["test_count"] == 25
    assert "workers" in options or "collate seems to reorder" in said()


def test_a_step_may_return_a_list_of_tensors_that_numpy_cannot_read():
    read = functools.partial(per_example, "eval_step", "loss", size=2)
    np.testing.assert_array_equal(read([torch.tensor(n, dtype=torch.bfloat16) for n in (1, 2)]), [1, 2])
