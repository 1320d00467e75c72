"""Recipes as people write them come back whole, and scoring leaves no trace on them."""

import pytest

from keepbest.errors import InputError
from tests.support.projects import same_weights

EXACT = [
    "WarmUpByHand",
    "AccumulatesOverSteps",
    "AverageInAHelper",
    "MeanTeacher",
    "GlobalMixup",
    "QueueInTheModel",
    "ReplaysOldBatches",
    "HardExamplesFirst",
    "WrappedOptimizer",
    "SchedulerInFit",
    "TwoStages",
    "AugmenterWithItsOwnGenerator",
    "KeepsItsBestWeights",
    "Curriculum",
    "ReplacesItsLoss",
    "KeepsAnObjectOfEachCall",
    "Scripted",
]


def train(project, name, steps, **options):
    """In a new process each time, as a real resume is."""
    return project.train(recipe=f"untidy.py:{name}", epochs=None, steps=steps, forked=True, **options)


@pytest.mark.parametrize(
    ("name", "workers"),
    [
        *((name, 1) for name in EXACT),
        *(
            pytest.param(name, 2, marks=pytest.mark.slow)
            for name in ("AccumulatesOverSteps", "HardExamplesFirst", "MeanTeacher")
        ),
    ],
)
def test_it_resumes_twice_in_mid_epoch_to_the_bits_of_a_run_that_was_never_scored(project, said, name, workers):
    train(project, name, 24, run="unbroken", workers=workers, checkpoint=None)
    for steps in (7, 13, 24):
        train(project, name, steps, workers=workers, checkpoint__every_steps=3)
    assert same_weights(project.weights(), project.weights("unbroken"))
    assert "cannot be saved" not in said()


def test_loader_processes_see_what_the_recipe_tells_its_data_set_in_mid_epoch(project):
    train(project, "AugmenterWithItsOwnGenerator", 24, run="alone")
    for steps in (7, 24):
        train(project, "AugmenterWithItsOwnGenerator", steps, loader_workers=2)
    assert same_weights(project.weights(), project.weights("alone"))


def test_a_collate_that_reads_the_step_is_not_given_to_loader_processes(project, said):
    recipe = project.add("""
    def collate(self, examples):
        batch = super().collate(examples)
        return batch | {"x": batch["x"] * (1 + self.run.step / 10)}
""")
    project.train(recipe=recipe, run="alone", epochs=1)
    project.train(recipe=recipe, loader_workers=1, epochs=1)
    assert same_weights(project.weights(), project.weights("alone")) and "loader_workers has no effect" in said()


def test_an_evaluation_gets_loose_state_back_and_so_gives_the_stored_score(project):
    stored = train(project, "QueueInTheModel", 13).latest
    assert project.evaluate(stored.uri, split="val").record.metrics == stored.saved.metrics


@pytest.mark.parametrize(("name", "lost"), [("SecondLoader", "unlabelled"), ("LeavesItsSchedulerBehind", "optimizer")])
def test_what_no_resume_could_make_again_is_refused(project, name, lost):
    train(project, name, 3)
    with pytest.raises(InputError, match=rf"self\.{lost} changed during training and could not be saved"):
        train(project, name, 6)


def test_an_optimizer_that_was_replaced_by_another_kind_is_not_given_its_state(project):
    train(project, "SwitchesOptimizer", 7)
    with pytest.raises(InputError, match=r"self\.optimizer was replaced by a SGD during fit"):
        train(project, "SwitchesOptimizer", 13, accept="state")
    assert project.run().status == "finished"


def test_a_tidy_recipe_has_no_loose_state(project):
    assert set(train(project, "Base", 3).latest.manifest.items) == {"model", "optimizer", "keepbest-loop"}
