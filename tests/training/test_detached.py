"""A detached validation gives the scores of an ordinary one, whatever happens to either side."""

import math
import os
import shutil
import signal

import pytest

import keepbest
from keepbest.config.loading import load_config
from keepbest.errors import DivergedError, InputError, KeepbestError, OtherResultsError, RecipeError, StoppedError
from keepbest.executors import gpus
from keepbest.store import curves, late_scores
from keepbest.store.location import Location
from keepbest.store.runs import read_run
from keepbest.tracking.mlflow.client import Mlflow
from keepbest.tracking.mlflow.runs import RunMirror
from keepbest.training.validation import patience_after
from tests.support.commands import cli, eventually, finish, start
from tests.support.projects import CONFIG, same_weights
from tests.support.stores import is_repeatable
from tests.support.views import family, living, mlflow_client, mlflow_runs

DETACHED = {"validation__detached": True, "evaluate__device": "cpu"}
KEEP = {"checkpoint__keep_best": 2, "checkpoint__keep_last": 1}

# Only an evaluation's `run` has no `setup_training` behind it.
STEERED = """
    def eval_step(self, batch):
        if not hasattr(self, "optimizer"):
            while os.path.exists(os.environ.get("HOLD", "")):
                time.sleep(0.05)
            if self.run.step == int(os.environ.get("DIE_AT", 0)) and not os.path.exists(os.environ["TOY_ONCE"] + "2"):
                open(os.environ["TOY_ONCE"] + "2", "w").close()
                os.kill(os.getpid(), 9)
            assert self.run.step != int(os.environ.get("FAIL_AT", 0)), "no good"
        return super().eval_step(batch)
    def strike(self):
        super().strike()
        self.run._pacer._next_step = 0  # So that a stop is heard at once.
"""


def scores_of(run):
    return {saved.step: (saved.metrics, saved.data, saved.data_by_split) for saved in run.state.checkpoints}


def curves_of(run):
    return {name: [point[:2] for point in points] for name, points in run.history(is_repeatable).items()}


def assert_alike(project, run, plain):
    assert run.status == "finished" and not run.state.unscored
    assert scores_of(run) == scores_of(plain) and run.best.saved.step == plain.best.saved.step
    assert curves_of(run) == curves_of(plain)
    assert same_weights(project.weights(run.name), project.weights(plain.name))
    assert sorted((run.folder / "checkpoints").folders()) == sorted((plain.folder / "checkpoints").folders())


@pytest.fixture
def stopped_unscored(project, tmp_path, monkeypatch):
    """A run that was stopped at step 25, before its validation had scored anything; and its overrides."""
    (hold := tmp_path / "hold").touch()
    given = {"recipe": project.add(STEERED), "epochs": 4, **KEEP}
    with monkeypatch.context() as patch, pytest.raises(StoppedError, match="stopped at step 25"):
        patch.setenv("HOLD", str(hold))
        patch.setenv("TOY_FAULT", "stop:25")
        project.train(**given, **DETACHED)
    return given


@pytest.mark.host_only("The validating workers are new programs.")
def test_it_has_the_scores_the_best_and_the_files_of_an_ordinary_run(project, said):
    given = {"epochs": 6, "validation__splits": ["test", "val"], "params__losses": [5, 2, 4, 1, 9, 3], **KEEP}
    run, plain = project.train(**given, **DETACHED), project.train(**given, run="plain")

    assert_alike(project, run, plain)
    assert list(scores_of(run)) == [20, 40, 60] and "Validated step 10: val_" in said()
    assert [one.manifest.canary for one in run.checkpoints] == [one.manifest.canary for one in plain.checkpoints]
    assert run.best.manifest.metrics == run.best.saved.metrics and run.state.pruned == plain.state.pruned


@pytest.mark.slow
def test_either_side_may_die_and_each_has_its_own_number_of_workers(project, tmp_path, monkeypatch, said):
    given = {"recipe": project.add(STEERED), "epochs": 4, "workers": 2, "retries": 1, **KEEP}
    plain = project.train(**given, run="plain")
    for name, value in {"TOY_FAULT": "die:25:1", "TOY_ONCE": tmp_path / "once", "DIE_AT": 20}.items():
        monkeypatch.setenv(name, str(value))
    run = project.train(**given, **DETACHED, evaluate__workers=3)

    assert "Starting the workers again" in said() and "Starting the validation's workers again" in said()
    assert run.best.saved.step == plain.best.saved.step and not run.state.unscored
    assert same_weights(project.weights(), project.weights("plain"))
    assert [point[:2] for point in run.history()["val_loss"]] == [
        (point.step, pytest.approx(point.value)) for point in plain.history()["val_loss"]
    ]


@pytest.mark.slow
def test_a_killed_command_leaves_no_process_and_its_resume_scores_what_was_left(project, tmp_path):
    (hold := tmp_path / "hold").touch()
    given = {"recipe": project.add(STEERED), "epochs": 4, **KEEP}
    arguments = [f"{key}={value}" for key, value in project._dotted(given | DETACHED).items()]
    command = start(
        "train", project.config, "--inline", "--storage", project.storage, "cpus_per_worker=1", *arguments, HOLD=hold
    )
    eventually(lambda: (run := project.run()) and len(run.state.unscored) == 4)
    eventually(lambda: any("inline.worker" in " ".join(one.cmdline()) for one in living(family(command.pid))))
    processes = family(command.pid)
    os.kill(command.pid, signal.SIGKILL)
    finish(command)
    eventually(lambda: not living(processes), 30)

    assert_alike(project, project.train(**given, **DETACHED), project.train(**given, run="plain"))


def test_unscored_checkpoints_outlast_retention_and_upkeep_and_any_resume_scores_them(project, stopped_unscored):
    cli("gc", "--storage", project.storage, "--yes", "--json").json  # noqa: B018
    assert [saved.step for saved in project.run().state.unscored] == [10, 20]
    assert cli("ls", "toy/first", "--storage", project.storage).out.count("awaits its scores") == 2
    latest = keepbest.resolve("toy/first@step=20", project.storage)

    run = project.train(**stopped_unscored | {"checkpoint__keep_best": None})
    plain = project.train(**stopped_unscored | {"checkpoint__keep_best": None}, run="plain")
    assert_alike(project, run, plain)
    assert keepbest.resolve(latest.uri).metrics == plain.newest_at(20).metrics


@pytest.mark.parametrize("has_written", [False, True])
def test_a_score_that_was_cut_off_before_the_journal_is_among_the_curves_once(
    project, stopped_unscored, monkeypatch, has_written
):
    def cut_off(*arguments):
        if has_written and not curves.write_segment(*arguments):
            return False
        raise KeepbestError("Cut off.")

    with monkeypatch.context() as patch, pytest.raises(KeepbestError, match="Cut off"):
        patch.setattr(late_scores, "write_segment", cut_off)
        project.train(**stopped_unscored)
    run = project.train(**stopped_unscored)

    # Segment by segment, as a live view reads them.
    segments = [curves.read_segment(run.folder, run.state, *key) for key in curves.segments_of(run.folder)]
    assert sorted(point.step for one in segments for point in one.curves.get("val_loss", ())) == [10, 20, 30, 40]


def test_best_names_what_is_not_scored_and_a_resume_that_fails_keeps_the_scores_that_it_took(
    project, stopped_unscored, monkeypatch
):
    def best():
        return cli("resolve", "toy@best", "--storage", project.storage)

    assert best().status == 2 and "Not scored yet: steps 10, 20 of toy/first. Resume" in best().err
    monkeypatch.setenv("FAIL_AT", "20")
    with pytest.raises(RecipeError, match=r"(?s)Steps 20 await their scores.*accept=state.*no good"):
        project.train(**stopped_unscored)
    assert "step-00000010" in best().out and "Not scored yet: steps 20 of toy/first" in best().err

    run = project.train(**stopped_unscored, accept="state")
    assert not run.state.unscored and [point.step for point in run.history()["val_loss"]] == [10, 30, 40]


@pytest.mark.slow
def test_training_that_diverges_waits_for_the_scores_of_what_it_saved(project, monkeypatch):
    monkeypatch.setenv("TOY_FAULT", "nan:25")
    with pytest.raises(DivergedError, match="toy/first@step=10 is kept"):
        project.train(epochs=4, params__losses=[1, 2, 3, 4], **DETACHED)
    assert project.run().status == "failed" and not project.run().state.unscored


def test_mlflow_gets_the_scores_of_a_model_that_it_already_has(project, stopped_unscored, home, mlflow_database):
    client = mlflow_client(home)
    (mirror := RunMirror(Mlflow(), project.run().folder)).update()
    run = project.train(**stopped_unscored)
    for one in (mirror, RunMirror(Mlflow(), run.folder)):
        one.update(final=True)

    [logged] = mlflow_runs(client)
    points = sorted(client.get_metric_history(logged.info.run_id, "val_loss"), key=lambda point: point.step)
    assert [(point.step, point.value) for point in points] == curves_of(run)["val_loss"]
    models = client.search_logged_models([logged.info.experiment_id])
    assert {int(model.params["checkpoint_step"]) for model in models if model.metrics} == {10, 20, 30, 40}


def test_a_copy_and_a_rebuilt_journal_keep_the_late_scores(project, stopped_unscored, tmp_path):
    run = project.train(**stopped_unscored | {"checkpoint__keep_best": None})
    assert cli("copy", "toy/first", tmp_path / "other", "--storage", project.storage).status == 0
    shutil.rmtree(tmp_path / "other/toy/runs/first/journal")
    assert cli("repair", "toy/first", "--storage", tmp_path / "other").status == 0

    copy = read_run(Location(str(tmp_path / "other/toy/runs/first")))
    assert scores_of(copy) == scores_of(run) and copy.checkpoints[1].manifest.canary is not None


def test_a_damaged_checkpoint_is_marked_and_the_others_are_scored(project, stopped_unscored, said):
    first = project.run().checkpoints[0]
    (first.run.folder / first.item("model").index).replace(b"{}")
    run = project.train(**stopped_unscored)
    assert [mark.checkpoint.step for mark in run.state.damaged] == [10] and "has no scores" in said()
    assert [point.step for point in run.history()["val_loss"]] == [20, 30, 40]


@pytest.mark.slow
def test_early_stopping_acts_on_the_scores_as_they_arrive_and_all_come_in(project, monkeypatch):
    monkeypatch.setenv("TOY_STEP_SECONDS", "0.03")
    given = {"epochs": 2000, "early_stopping__patience": 2, "params__losses": [3, 1, 2] + [4] * 1997, **DETACHED}
    run = project.train(**given)

    assert run.status == "finished" and run.state.message.endswith("val_loss had not improved for 2 validations.")
    assert run.best.saved.step == 20 and 40 <= run.state.step < 20_000 and not run.state.unscored
    assert [point.step for point in run.history()["val_loss"]] == list(range(10, run.state.step + 1, 10))
    again = project.train(**given | {"epochs": 2001})
    assert (again.status, again.state.step, again.state.message) == ("finished", run.state.step, run.state.message)


def test_late_scores_are_counted_as_the_loop_counts_them():
    config = load_config(CONFIG | {"early_stopping": {"patience": 2, "min_delta": 0.1}}).config

    def runs_out(*values, changes=()):
        return patience_after(dict(enumerate(values, 1)), changes, config).has_run_out(config)

    assert not runs_out(3, 4, 2, 4) and runs_out(3, 2.95, math.nan)
    assert runs_out(3, 4, 4, 1)  # The last was trained only because the verdict was late.
    assert not runs_out(3, 4, 4, 4, changes=[3]) and runs_out(3, 4, 4, 4, 4, changes=[3])


@pytest.mark.slow
def test_a_validation_that_fails_stops_training_with_a_save(project, monkeypatch):
    given = {"recipe": project.add(STEERED), "epochs": 2000, **DETACHED}
    monkeypatch.setenv("FAIL_AT", "20")
    monkeypatch.setenv("TOY_STEP_SECONDS", "0.03")
    with pytest.raises(RecipeError, match=r"(?s)The detached validation failed.*no good"):
        project.train(**given)
    run = project.run()
    assert run.status == "failed" and run.state.step == run.history()["train_loss"][-1].step < 20_000
    assert run.state.unscored[0].step == 20 and run.best.saved.step == 10


@pytest.mark.slow
def test_a_model_that_loads_as_another_is_refused_and_not_scored(project):
    recipe = project.add("""
    def setup_training(self, run):
        super().setup_training(run)
        os.environ["SCALE"] = "5"
    def eval_step(self, batch):
        return super().eval_step(batch | {"x": batch["x"] * float(os.environ.get("SCALE", 1))})
""")
    with pytest.raises(OtherResultsError, match="gives other results than when it was saved"):
        project.train(recipe=recipe, **DETACHED)
    assert project.run().best is None


def test_a_recipe_that_acts_on_its_scores_is_refused(project):
    with pytest.raises(InputError, match=r"Variant\.after_validation acts on the scores.*validation\.detached=false"):
        project.train(recipe=project.add("    def after_validation(self, metrics): pass"), **DETACHED)
    assert project.run() is None

    recipe = project.add("""
    def fit(self, run):
        for batch in run.batches():
            run.log(self.train_step(batch))
            if run.validation_due and run.validate()["val_loss"] < 0:
                break
""")
    with pytest.raises(InputError, match=r"fit reads what run\.validate\(\) returns"):
        project.train(recipe=recipe, **DETACHED)
    assert project.train(recipe=recipe).status == "finished"

    recipe = project.add("    def fit(self, run):\n        run.validate()\n        super().fit(run)")
    with pytest.raises(InputError, match="fit validates before its loop"):
        project.train(recipe=recipe, run="baseline", **DETACHED)


def test_a_machine_without_gpus_for_both_sides_is_refused_at_once(project, monkeypatch):
    monkeypatch.setattr(gpus, "visible", lambda must=False: ["GPU-a", "GPU-b"])
    with pytest.raises(
        KeepbestError, match=r"1 beside training's 2, and this machine has 2\. Set evaluate\.device=cpu"
    ):
        project.train(device="gpu", workers=2, validation__detached=True)
    assert project.run() is None


def test_a_trial_validates_on_its_own_workers(project):
    project.sweep({"space": {"params.lr": [0.1]}}, **DETACHED)
    [name] = (runs := Location(project.storage) / "toy/runs").folders()
    assert read_run(runs / name).best and not (runs / name / "scores").names()
