"""What a recipe does once, what it swaps in to score, and what its data set does by itself."""

import shutil

import numpy as np
import pytest
import torch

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
        ("GuardedByText", "self.phase"),
        ("GuardedByACount", "self.calls"),
        ("GuardedByASet", "hook 1 of self.model.0.bias"),
        ("CountsBesideALog", "self.journal changed during training"),
    ],
)
def test_a_guard_does_not_come_back_without_what_it_stands_for(project, said, name, lost):
    train(project, f"once.py:{name}", 8, run="unbroken", checkpoint=None)
    for steps in (3, 8):
        train(project, f"once.py:{name}", steps)
    assert same_weights(project.weights(), project.weights("unbroken")) and lost in said()


def test_a_method_that_was_swapped_in_comes_back_and_its_flag_is_named(project, said):
    train(project, "once.py:SwapsAMethod", 8, run="unbroken", checkpoint=None)
    for steps in (3, 8):
        train(project, "once.py:SwapsAMethod", steps)
    assert same_weights(project.weights(), project.weights("unbroken"))
    assert "Restored self.done = True" in said() and "cannot be saved" not in said()


def test_a_hook_that_the_first_check_added_is_not_added_again(project):
    train(project, "once.py:HooksInEitherStep", 5, run="never", checkpoint=None)
    train(project, "once.py:HooksInEitherStep", 5)
    assert same_weights(project.weights(), project.weights("never"))


def test_a_folder_that_is_gone_is_made_again(project, said, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(scratch := tmp_path / "scratch"))
    for steps in (3, 6):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        train(project, "once.py:HasAScratchFolder", steps)
    assert [file.read_text() for file in scratch.glob("*/step.txt")] == ["6"]
    assert "self.scratch stays as setup left it" in said()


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
        scored = project.evaluate(latest.uri, split="val", recipe="untidy.py:Base")
        assert scored.record.metrics == latest.saved.metrics


def test_weights_that_scoring_overwrites_are_put_back_with_a_word(project, said):
    train(project, "swapping.py:OverwritesItsWeights", 6, run="never", checkpoint=None)
    train(project, "swapping.py:OverwritesItsWeights", 6, checkpoint__every_steps=2)
    assert same_weights(project.weights(), project.weights("never")) and "they are put back" in said()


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


def test_an_evaluation_names_what_could_not_be_saved(project, said):
    project.evaluate(train(project, "once.py:HooksWithAPartial", 2).latest.uri)
    assert "hook 1 of self.model.0, self.done could not be saved, so results differ" in said().replace(" and ", ", ")
