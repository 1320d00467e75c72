"""What a resume repeats of a stream, with a list in place of Ray Data."""

import functools

import pytest

from keepbest.data.splits import Split
from keepbest.errors import InputError
from keepbest.evaluation.score import score
from keepbest.executors.inline import rank
from keepbest.recipe.base import Recipe
from keepbest.recipe.context import WorkerContext
from tests.support.recipes.toy import Points


class Rows:
    def __init__(self, rows):
        self._rows, self.total = rows, len(rows)

    def rows(self, count):
        return (self._rows[start : start + count] for start in range(0, self.total, count))


def test_a_resume_reads_the_epoch_again_and_skips_the_batches_already_taken(project, monkeypatch):
    streams = {"train": Rows([Points(20, 0, False)[index] for index in range(20)])}
    monkeypatch.setattr(rank, "WorkerContext", functools.partial(WorkerContext, streams=streams))
    for steps in (4, 7):
        project.train(epochs=None, steps=steps)
    assert [batch[0] for batch in project.weights(item="seen")["indices"]] == [0, 6, 12, 0, 6, 12, 0]


@pytest.mark.parametrize(
    ("rows", "message"), [([{"x": 1}], 'no "id" column'), ([{"id": 1, "x": 1}] * 2, "the same id")]
)
def test_scored_rows_need_ids_of_their_own(rows, message):
    class Echo(Recipe):
        def eval_step(self, batch):
            return {"x": batch["x"]}

    with pytest.raises(InputError, match=message):
        score(Split(Echo(), "val", WorkerContext(streams={"val": Rows(rows)}), 4))
