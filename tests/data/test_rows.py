"""What a resume repeats of a stream, with a list in place of Ray Data."""

import random
from collections import Counter

import pytest

from keepbest.data.ray_data import column_sums
from keepbest.data.splits import Split
from keepbest.errors import InputError
from keepbest.evaluation.score import score
from keepbest.executors.inline import rank
from keepbest.recipe.base import Recipe
from keepbest.recipe.context import WorkerContext
from tests.support.recipes.toy import Points


class Rows:
    """Each pass has another order, which all workers agree on, and each worker gets an equal part of it."""

    def __init__(self, make, seed=0, part=0, parts=1):
        self._make, self.total = make, len(make())
        self._chance, self._part, self._parts = random.Random(seed), part, parts

    def rows(self, count):
        rows = self._chance.sample(self._make(), self.total)[: self.total // self._parts * self._parts]
        mine = rows[self._part :: self._parts]
        return (mine[start : start + count] for start in range(0, len(mine), count))

    def column_sums(self, number):
        return column_sums(self._make())


def plain():
    return [Points(31, 0, False)[index] for index in range(31)]


def with_twins():
    return [plain()[index % 5] for index in range(30)]


def augmented():
    return [row | {"x": row["x"] + random.SystemRandom().random()} for row in plain()]


def augmented_with_ids():
    return [row | {"id": row["index"]} for row in augmented()]


LOGGING = """
    def train_step(self, batch):
        with open(os.environ["SEEN"], "a") as log: print(*batch["index"].tolist(), file=log)
        return super().train_step(batch)
"""


@pytest.fixture
def train(project, monkeypatch):
    """Gives how often each row has been trained on so far."""
    monkeypatch.setenv("SEEN", str(log := project.folder / "seen.log"))
    recipe = project.add(LOGGING)

    def train(make, steps, **options):
        def context(device, peers, *rest, **fields):
            streams = {"train": Rows(make, steps, peers.rank, peers.size)}
            return WorkerContext(device, peers, *rest, **fields, streams=streams)

        monkeypatch.setattr(rank, "WorkerContext", context)
        project.train(recipe=recipe, epochs=None, steps=steps, **options)
        return Counter(log.read_text().split())

    return train


@pytest.mark.parametrize(("make", "times"), [(plain, [1] * 30), (with_twins, [6] * 5), (augmented_with_ids, [1] * 30)])
def test_resumes_within_an_epoch_train_on_each_row_once(train, make, times):
    assert [list(train(make, steps).values()) for steps in (1, 3, 5)][-1] == times


@pytest.mark.slow
def test_each_row_is_trained_on_once_though_the_workers_change(train):
    for steps, workers in [(1, 2), (2, 3), (5, 2)]:
        seen = train(with_twins, steps, workers=workers)
    assert list(seen.values()) == [6] * 5


def test_rows_that_cannot_be_known_again_resume_at_an_epochs_end_or_when_accepted(train):
    train(augmented, 5)
    train(augmented, 7)
    with pytest.raises(InputError, match=r'(?s)no "id" column.*accept=state'):
        train(augmented, 10)
    assert train(augmented, 10, accept="state").total() == 60


@pytest.mark.parametrize("make", [plain, augmented_with_ids])
def test_an_exchange_of_two_labels_is_noticed(train, make):
    def exchanged():
        first, *rest = make()
        other = next(row for row in rest if row["y"] != first["y"])
        first["y"], other["y"] = other["y"], first["y"]
        return [first, *rest]

    train(make, 2)
    with pytest.raises(InputError, match="trained on other data"):
        train(exchanged, 4)


@pytest.mark.parametrize(
    ("rows", "message"), [([{"x": 1}], 'no "id" column'), ([{"id": 1, "x": 1}] * 2, "the same id")]
)
def test_scored_rows_need_ids_of_their_own(rows, message):
    class Echo(Recipe):
        def eval_step(self, batch):
            return {"x": batch["x"]}

    with pytest.raises(InputError, match=message):
        score(Split(Echo(), "val", WorkerContext(streams={"val": Rows(lambda: rows)}), 4))
