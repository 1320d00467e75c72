"""A resumed run is the same run."""

import functools
import math
import shutil
from unittest import mock

import pytest

import keepbest
from keepbest.errors import (
    DamagedCheckpointError,
    DivergedError,
    InputError,
    RecipeError,
    StoppedError,
    SupersededError,
    WorkerLostError,
)
from keepbest.executors.inline import rank
from keepbest.training import attempt
from tests.support.projects import same_weights
from tests.support.stores import Writer, cut_in_half, flip_a_bit, is_repeatable, steps, tensor_file, unreferenced_files


@pytest.fixture
def fault(monkeypatch, tmp_path):
    """Makes the toy recipe fail once: fault("die:7:1") kills rank 1 in step 7."""

    def arm(what):
        monkeypatch.setenv("TOY_FAULT", what)
        monkeypatch.setenv("TOY_ONCE", str(tmp_path / what))

    return arm


def history(run):
    return {name: [point[:2] for point in points] for name, points in run.history(is_repeatable).items()}


@pytest.mark.parametrize(("workers", "loaders"), [(1, 0), (1, 2), (2, 1), pytest.param(3, 1, marks=pytest.mark.slow)])
def test_a_stopped_and_killed_run_ends_bit_identical_to_an_unbroken_one(project, fault, monkeypatch, workers, loaders):
    options = {"workers": workers, "loader_workers": loaders, "forked": True, "checkpoint__every_steps": 4}
    unbroken = project.train(run="unbroken", **options | {"loader_workers": 0})

    fault("stop:3")
    with monkeypatch.context() as slowly:
        slowly.setenv("TOY_STEP_SECONDS", "0.11")  # Slow enough for the ranks to confer at every step.
        with pytest.raises(StoppedError, match="stopped at step 3"):
            project.train(**options)
    stopped = project.run()
    assert (stopped.status, steps(stopped), stopped.best) == ("stopped", [3], None)
    fault(f"die:14:{workers - 1}")
    with pytest.raises(WorkerLostError):
        project.train(**options)
    resumed = project.train(**options)

    assert [attempt.from_step for attempt in resumed.state.attempts] == [0, 3, 12]
    assert same_weights(project.weights(), project.weights("unbroken"))
    assert history(resumed) == history(unbroken)  # The examples, learning rates and losses of every step.
    assert resumed.latest.index("seen").parts == unbroken.latest.index("seen").parts
    assert resumed.latest.item("seen").per_rank == (workers > 1)


@pytest.mark.parametrize("workers", [1, 3])
def test_how_often_you_checkpoint_or_validate_does_not_change_the_weights(project, workers):
    project.train(run="never", workers=workers, checkpoint=None, epochs=1)
    project.train(run="always", workers=workers, checkpoint__every_steps=1, checkpoint__background=False, epochs=1)
    assert same_weights(project.weights("never"), project.weights("always"))


def test_other_workers_continue_with_the_same_global_batches_and_say_so(project, said):
    unbroken = project.train(run="unbroken")
    project.train(workers=2, epochs=None, steps=7)
    resumed = project.train(workers=3)

    indices = [[point.value for point in run.history()["train_index"]] for run in (resumed, unbroken)]
    assert indices[0] == pytest.approx(indices[1]) and len(indices[0]) == 20
    assert "saved with 2 workers and continues with 3" in said() and "no longer bit-identical" in said()


def test_the_best_from_before_a_kill_stays_best_and_the_drawn_seed_is_kept(project, fault):
    options = {"seed": None, "params__losses": [0.2, 0.6], "checkpoint__keep_best": 1, "checkpoint__keep_last": 1}
    fault("die:15")
    with pytest.raises(WorkerLostError):
        project.train(forked=True, **options)
    seed = project.run().start.seed
    resumed = project.train(**options)
    project.train(**options | {"run": "unbroken", "seed": seed})

    assert (resumed.best.saved.step, resumed.start.seed) == (10, seed)
    assert same_weights(project.weights(), project.weights("unbroken"))
    assert project.train(**options | {"run": "another"}).start.seed != seed


def test_a_finished_run_returns_at_once_and_more_epochs_extend_it(project):
    finished = project.train(epochs=1)
    assert project.train(epochs=1).state == finished.state
    assert project.train(epochs=2).state.step == 20
    assert project.train(epochs=1).state.step == 20
    project.train(run="unbroken")
    assert same_weights(project.weights(), project.weights("unbroken"))


@pytest.mark.parametrize("epochs", [1, 2], ids=["finished", "extended"])
def test_a_changed_run_is_refused_with_the_difference_and_left_as_it_was(project, monkeypatch, epochs):
    before = project.train(epochs=1).state

    def refused(message, **overrides):
        with pytest.raises(InputError, match=message):
            project.train(epochs=epochs, **overrides)
        assert project.run().state == before

    refused(r"params.lr: 0.05 then, 0.1 now", params__lr=0.1)
    refused("seed: 1 then, 2 now", seed=2)
    refused("batch_size: 6 then, 12 now", batch_size=12)
    refused("checkpoint.mode: 'min' then, 'max' now", checkpoint__mode="max")
    with monkeypatch.context() as patch:
        patch.setenv("TOY_DATA", "5")
        refused(r"trained on other data \(its content differs\)")
    file = project.folder / "toy.py"
    file.write_text(file.read_text().replace("Dropout(0.2)", "Dropout(0.3)"))
    refused(r"(?s)code of .*toy.py:Toy has changed.*-.*Dropout\(0.2\).*\+.*Dropout\(0.3\)")


def test_a_run_that_never_saved_may_start_again_with_a_fix(project, fault):
    fault("raise:2")
    with pytest.raises(RecipeError, match="the toy broke"):
        project.train()
    assert project.run().status == "failed"
    assert project.train(params__lr=0.01).status == "finished"


TWO_MODULES = """
    def setup(self, run):
        super().setup(run)
        self.extra = nn.Linear(2, 2)
"""


@pytest.mark.parametrize(("items", "copied"), [(None, True), (["model"], False)])
def test_init_from_starts_from_another_runs_weights_and_records_its_parent(project, items, copied):
    recipe = project.add(TWO_MODULES)
    parent = project.train(recipe=recipe).latest
    init_from = {"ref": "toy/first@latest", "items": items}
    child = project.train(recipe=recipe, run="child", seed=2, params__lr=0.0, epochs=1, init_from=init_from)

    assert (child.start.parent.uri, child.start.parent.id, child.state.step) == (parent.uri, parent.saved.id, 10)
    assert project.weights("child")["0.weight"].equal(project.weights()["0.weight"])
    assert same_weights(project.weights("child", "extra"), project.weights("first", "extra")) == copied


def test_init_from_nothing_is_an_error_unless_it_is_optional(project):
    with pytest.raises(InputError, match="init_from: There is no experiment"):
        project.train(init_from="toy@best")
    assert project.train(init_from={"ref": "toy@best", "optional": True}).start.parent is None


@pytest.mark.parametrize("damage", [cut_in_half, flip_a_bit])
def test_resume_marks_a_damaged_checkpoint_and_uses_the_one_before(project, said, damage):
    file = tensor_file(project.train(workers=2).latest)
    damage(file)
    resumed = project.train(workers=2, epochs=3)
    unbroken = project.train(run="unbroken", workers=2, epochs=3)

    assert file.name in said() and "marked as damaged" in said()
    assert [entry.checkpoint.step for entry in resumed.state.damaged] == [20] and file.read()
    assert same_weights(project.weights(), project.weights("unbroken"))
    assert history(resumed) == history(unbroken)


def test_a_writer_whose_successor_prunes_what_it_is_restoring_says_that_it_was_taken_over(project, monkeypatch):
    project.train()
    restore = attempt.restore

    def take_over_first(*arguments, **options):
        with mock.patch("keepbest.store.liveness.is_alive", return_value=False):
            successor = Writer(project.storage, keep_last=1, keep_best=1)
        successor.save(0.0)
        successor.claim.finish("finished")
        restore(*arguments, **options)

    monkeypatch.setattr(attempt, "restore", take_over_first)
    with pytest.raises(SupersededError, match="taken over"):
        project.train(epochs=3)
    assert (project.run().status, project.run().latest.saved.step, project.run().state.damaged) == ("finished", 21, ())


def test_with_nothing_whole_left_the_run_fails_rather_than_start_over(project):
    for checkpoint in project.train().checkpoints:
        flip_a_bit(tensor_file(checkpoint, "optimizer"))
    for _ in range(2):
        with pytest.raises(DamagedCheckpointError, match="no whole checkpoint left"):
            project.train(epochs=3)


def test_a_rank_that_dies_after_another_has_written_lists_nothing_and_leaves_nothing(project, tmp_path):
    recipe = project.add(f"""
    def setup(self, run):
        super().setup(run)
        if run.rank == 1 and not os.path.exists({str(tmp_path / "died")!r}):
            from keepbest.store.location import Location
            write = Location.write
            def die_in_write(file, chunks):
                while not any(name.endswith("safetensors") for name in file.parent.names()):
                    time.sleep(0.02)
                open({str(tmp_path / "died")!r}, "w").close()
                os._exit(1)
            Location.write = die_in_write
""")
    with pytest.raises(WorkerLostError):
        project.train(recipe=recipe, workers=2)
    assert (tmp_path / "died").exists() and not project.run().checkpoints

    resumed = project.train(recipe=recipe, workers=2)
    assert steps(resumed) == [10, 20] and not unreferenced_files(resumed)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_run_that_diverges_stops_and_keeps_its_best(project, fault, workers):
    fault("nan:13")
    with pytest.raises(DivergedError, match="weights are NaN"):
        project.train(workers=workers, epochs=5, checkpoint__keep_last=1)
    assert steps(project.run()) == [10] and math.isfinite(keepbest.resolve("toy", project.storage).metrics["val_loss"])


def test_nan_weights_are_never_committed_even_if_no_logged_number_shows_them(project, fault):
    fault("nan:13")
    with pytest.raises(DivergedError, match=r"model\.0\.weight holds NaN at step 20"):
        project.train(recipe=project.add("    def train_step(self, batch): super().train_step(batch)"), checkpoint=None)
    assert steps(project.run()) == [10]


def test_a_nan_score_with_sound_weights_does_not_stop_the_run(project):
    assert project.train(params__losses=[math.nan, 0.5]).best.saved.step == 20


def test_early_stopping_survives_a_resume(project, fault):
    options = {"epochs": 6, "params__losses": [0.5, 0.4, 0.6, 0.399, 0.1, 0.1]}
    options["early_stopping"] = {"patience": 2, "min_delta": 0.01}
    fault("raise:35")
    with pytest.raises(RecipeError, match="broke"):
        project.train(**options)
    run = project.train(**options)

    assert (run.status, run.state.step) == ("finished", 40) and "Stopped early" in run.state.message
    assert project.train(**options | {"epochs": 7}).state.step == 40


def test_a_save_by_the_clock_has_no_score(project, monkeypatch):
    monkeypatch.setenv("TOY_STEP_SECONDS", "0.01")
    run = project.train(epochs=1, checkpoint__every_minutes=1e-5, checkpoint__keep_last=None)
    assert steps(run)[0] == 1 and [saved.step for saved in run.state.checkpoints if saved.metrics] == [10]


def test_a_preemption_notice_saves_and_carries_on(project, said, monkeypatch):
    monkeypatch.setattr(rank, "WorkerContext", functools.partial(rank.WorkerContext, preempted=lambda: True))
    run = project.train(checkpoint__keep_last=None)
    assert (run.status, steps(run)) == ("finished", [1, 10, 20]) and "about to be taken away" in said()


def test_a_collective_does_not_wait_for_ever(project):
    recipe = project.add("""
    def train_step(self, batch):
        time.sleep(3600 * self.run.rank)
""")
    with pytest.raises(WorkerLostError, match=r"longer than timeouts\.collective_seconds"):
        project.train(recipe=recipe, workers=2, timeouts__collective_seconds=2)


def test_pruning_goes_on_after_a_checkpoints_folder_was_deleted(project):
    shutil.rmtree(project.train(checkpoint=None).latest.uri)
    run = project.train(checkpoint=None, epochs=5)
    assert steps(run) == [40, 50] and not unreferenced_files(run)
