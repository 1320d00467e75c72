import pytest

import keepbest
from keepbest.errors import InputError
from keepbest.executors import calls
from tests.support.projects import same_weights

SHIFTED = """
    class Params(Toy.Params):
        shift: float = 1
    def dataset(self, split):
        data = super().dataset("val" if split == "val_far" else split)
        data.x += self.params.shift * (split == "val_far")
        return data
"""
BOTH = {"validation": {"splits": ["val", "val_far"]}}


def test_each_split_is_scored_and_any_may_choose_the_best(project):
    recipe, watched = project.add(SHIFTED), {"metric": "val_far_accuracy", "mode": "max"}
    run = project.train(recipe=recipe, checkpoint=watched, **BOTH)
    project.train(recipe=recipe, run="plain")
    assert same_weights(project.weights(), project.weights("plain"))
    stored = run.best.saved
    for split in ("val", "val_far"):
        record = project.evaluate(run.best.uri, split=split).record
        assert record.metrics == pytest.approx({name: stored.metrics[name] for name in record.metrics})
        assert record.data == stored.data_of(f"{split}_loss")
    assert stored.metrics["val_loss"] != stored.metrics["val_far_loss"] and run.best.manifest.canary.split == "val_far"
    assert len(run.history()["val_far_loss"]) == len(run.history()["val_loss"]) == 2
    decision = calls.promote_here("toy/first", project.storage, {"cpus_per_worker": 1}, None, "champion")
    assert decision["metric"] == "test_accuracy"
    project.average("toy/first@all")
    assert project.run("soup").best.saved.data == stored.data


def test_runs_are_ranked_together_by_a_score_only_if_its_own_split_is_the_same(project):
    recipe = project.add(SHIFTED)
    for name, shift in (("near", 0.1), ("far", 3)):
        project.train(recipe=recipe, run=name, params__shift=shift, epochs=1, **BOTH)
    assert keepbest.resolve("toy@best", project.storage)
    with pytest.raises(InputError, match="differ in their validation data"):
        keepbest.resolve("toy@best:val_far_loss:min", project.storage)


@pytest.mark.parametrize(
    ("splits", "message"),
    [(["val", "nowhere"], "no such split"), (["test"], "never reports"), (["val", "train"], "each split once")],
)
def test_splits_that_cannot_be_scored_are_refused_before_training(project, splits, message):
    with pytest.raises(InputError, match=message):
        project.train(recipe=project.add("    def train_step(self, batch): 1 / 0"), validation={"splits": splits})
