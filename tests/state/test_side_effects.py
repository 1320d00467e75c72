"""What a recipe does once, what it swaps in to score, and what its data set does by itself."""

import numpy as np
import pytest
import torch

from keepbest.errors import InputError, RecipeError
from tests.support.projects import same_weights


def train(project, recipe, steps, **options):
    """In a new process each time, as a real resume is."""
    return project.train(recipe=recipe, epochs=None, steps=steps, forked=True, **options)


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("HooksAParameter", "hook 1 of self.model.0.weight"),
        ("HooksTheOptimizer", "hook 1 of self.optimizer"),
        ("HooksWithAPartial", "hook 1 of self.model.0"),
        ("RemovesAHook", "hook 1 of self.model.0"),
        ("SwapsAFunction", "self.shape"),
        ("GuardedByACount", "hook 1 of self.model.0.weight"),
        ("CountsBesideALog", "self.journal"),
    ],
)
def test_what_cannot_be_saved_is_named_early_and_refuses_a_resume_until_it_is_accepted(project, said, name, lost):
    recipe = f"once.py:{name}"
    before = train(project, recipe, 4, checkpoint=None).state
    assert f"{lost} changed during training and cannot be saved" in said()
    for options in ({}, {"run": "fork", "fork_from": "toy/first@latest"}):
        with pytest.raises(InputError, match=rf"(?s){lost} changed during training.*Add accept=state to"):
            train(project, recipe, 8, checkpoint=None, **options)
    assert (project.run().status, project.run().state.checkpoints) == ("finished", before.checkpoints)

    after = train(project, recipe, 8, checkpoint=None, accept="state").state
    assert (after.step, [change.what["state"].then for change in after.changes]) == (8, [lost])


def test_a_loss_is_named_within_the_first_steps_and_not_only_at_the_first_save(project, said):
    recipe = project.add("""
    def train_step(self, batch):
        if self.run.step == 1: self.model[0].weight.register_hook(torch.sign)
        assert self.run.step < 4, "no save has been made"
        return super().train_step(batch)
""")
    with pytest.raises(RecipeError, match="no save has been made"):
        project.train(recipe=recipe)
    assert "hook 1 of self.model.0.weight changed during training" in said()


def test_a_method_that_was_swapped_in_comes_back(project, said):
    train(project, "once.py:SwapsAMethod", 8, run="unbroken", checkpoint=None)
    for steps in (3, 8):
        train(project, "once.py:SwapsAMethod", steps)
    assert same_weights(project.weights(), project.weights("unbroken")) and "cannot be saved" not in said()


def test_a_hook_that_the_first_check_added_is_not_added_again(project):
    train(project, "once.py:HooksInEitherStep", 5, run="never", checkpoint=None)
    train(project, "once.py:HooksInEitherStep", 5)
    assert same_weights(project.weights(), project.weights("never"))


@pytest.mark.parametrize("name", ["SwitchesItsOptimizer", "SwapsAnAverageIn"])
def test_weights_that_the_recipe_swaps_in_and_out_are_left_to_it(project, said, name):
    recipe = f"swapping.py:{name}"
    train(project, recipe, 12, run="never", checkpoint=None)
    train(project, recipe, 12, run="unbroken", checkpoint__every_steps=4)
    for steps in (4, 12):
        latest = train(project, recipe, steps, checkpoint__every_steps=4).latest
    assert same_weights(project.weights(), project.weights("unbroken")) and "they are left so" in said()
    if name == "SwitchesItsOptimizer":
        torch.testing.assert_close(project.weights(), project.weights("never"))
    else:  # The average is stored, under its own score.
        scored = project.evaluate(latest.uri, split="val", recipe="untidy.py:Base", accept="state")
        assert scored.record.metrics == latest.saved.metrics


def test_weights_that_scoring_overwrites_are_put_back_with_a_word(project, said):
    train(project, "swapping.py:OverwritesItsWeights", 6, run="never", checkpoint=None)
    train(project, "swapping.py:OverwritesItsWeights", 6, checkpoint__every_steps=2)
    assert same_weights(project.weights(), project.weights("never")) and "they are put back" in said()


def test_weights_that_are_swapped_in_and_out_within_a_step_are_refused_and_the_steps_are_kept(project, said):
    with pytest.raises(InputError, match=r"(?s)scores other weights than the model's.*accept=state"):
        train(project, "swapping.py:SwapsWithinTheStep", 6, checkpoint__every_steps=3)
    assert (project.run().latest.saved.step, project.run().best) == (3, None)
    assert train(project, "swapping.py:SwapsWithinTheStep", 6, accept="state").best.saved.step == 6


@pytest.mark.parametrize(
    ("name", "workers"),
    [
        ("SwapsAroundTheValidation", 1),
        ("PrunesAfterValidation", 1),
        pytest.param("SwapsAroundTheValidation", 2, marks=pytest.mark.slow),
        pytest.param("SwapsModulesAroundTheValidation", 1, marks=pytest.mark.slow),
        pytest.param("ValidatesBeforeItsStep", 1, marks=pytest.mark.slow),
        pytest.param("ResetsItsStatistics", 1, marks=pytest.mark.slow),
    ],
)
def test_weights_that_change_between_a_validation_and_its_save_are_scored_again(project, said, name, workers):
    recipe, options = f"swapping.py:{name}", {"checkpoint__every_steps": 3, "workers": workers}
    train(project, recipe, 6, run="unbroken", **options)
    for steps in (3, 6):
        run = train(project, recipe, steps, **options)
    assert project.evaluate(run.latest.uri, split="val").record.metrics == pytest.approx(run.latest.saved.metrics)
    assert same_weights(project.weights(), project.weights("unbroken")) and "scored again" in said()
    curve = run.history()["val_loss"]
    assert [point.step for point in curve] == [3, 6] and curve[-1].value == run.latest.saved.metrics["val_loss"]


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"workers": 2, "strategy": "fsdp"}, marks=pytest.mark.slow)], ids=["alone", "fsdp"]
)
def test_a_recipe_that_acts_on_its_scores_and_leaves_its_weights_is_scored_once(project, said, options):
    train(project, "swapping.py:LeavesItsWeights", 6, checkpoint__every_steps=3, **options)
    assert "scored again" not in said()


def test_what_only_validation_filled_is_not_given_to_an_evaluation(project):
    for steps in (3, 6):
        uri = train(project, "fetching.py:CachesWhileScoring", steps).latest.uri
        fresh = project.evaluate(uri, recipe="fetching.py:NeverCaches").record.metrics
        assert project.evaluate(uri).record.metrics == fresh
        assert project.weights(item="keepbest-loose")["entries"]["self.centre"]["scoring"]


def test_a_data_sets_memo_is_neither_saved_nor_warned_of(project, said):
    for steps in (3, 6):
        items = train(project, "fetching.py:HasAMemo", steps).latest.manifest.items
    assert "keepbest-loose" not in items and "cannot be saved" not in said()


@pytest.mark.parametrize(("name", "loaders"), [("CountsItsReads", 0), ("OpensShards", 0), ("MakesItsGeneratorLate", 1)])
def test_a_data_set_that_changes_as_it_is_read_resumes_exactly(project, name, loaders):
    train(project, f"fetching.py:{name}", 8, run="unbroken", loader_workers=loaders)
    for steps in (3, 8):
        train(project, f"fetching.py:{name}", steps, loader_workers=loaders)
    assert same_weights(project.weights(), project.weights("unbroken"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SeedsEachEpoch", "ReplacesEachEpoch"])
def test_a_generator_that_the_recipe_seeds_each_epoch_runs_on_from_that_seed(project, said, name):
    for steps in (4, 10, 13, 20):
        run = train(project, f"fetching.py:{name}", steps)
    drawn = np.concatenate([np.random.RandomState(epoch).rand(60)[::6] for epoch in (1, 2)])
    assert [point.value for point in run.history()["train_noise"]] == pytest.approx(drawn, abs=1e-5)
    assert "Loader processes" not in said()
    train(project, f"fetching.py:{name}", 2, run="loaders", loader_workers=1)
    assert "Loader processes cannot share dataset.noise" in said()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["EditsAnArrayEachEpoch", "EditsAnArrayAfterValidation", "EditsAClosure"])
def test_loader_processes_see_changes_in_place(project, said, name):
    for run, loaders in (("alone", 0), ("first", 1)):
        train(project, f"fetching.py:{name}", 14, run=run, loader_workers=loaders, checkpoint__every_steps=7)
    assert same_weights(project.weights(), project.weights("alone")) and "has no effect" not in said()


@pytest.mark.parametrize(("other", "named"), [("iter(range(99))", True), ("batches", False)])
def test_an_iterator_in_fit_is_named_unless_it_is_the_loop(project, said, other, named):
    recipe = project.add(f"""
    def fit(self, run):
        batches = enumerate(run.batches())
        other = {other}
        for _, batch in batches:
            self.train_step(batch)
""")
    project.train(recipe=recipe, epochs=1, checkpoint=None)
    assert "other in fit changed during training" in said() if named else "cannot be saved" not in said()


@pytest.mark.host_only("On an accelerator the canary refuses only gross differences.")
def test_an_evaluation_that_needs_what_could_not_be_saved_is_refused_by_its_canary(project, said):
    with pytest.raises(InputError, match="gives other results than when it was saved"):
        project.evaluate(train(project, "once.py:HooksWithAPartial", 2).latest.uri)
    assert "hook 1 of self.model.0 could not be saved, so results differ" in said()


def test_a_canary_is_checked_with_what_validation_had_left(project):
    """The cache comes from a first batch of 12, and the canary has only 8 examples."""
    latest = train(project, "fetching.py:CachesWhileScoring", 2, batch_size=12).latest
    assert latest.manifest.canary and project.evaluate(latest.uri).record.examples == 36
