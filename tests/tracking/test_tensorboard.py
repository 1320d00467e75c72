"""TensorBoard as a view of the store, read with TensorBoard's own code. Text and images in MLflow are beside it."""

import shutil
from pathlib import Path

import pytest
import torch

import keepbest
from keepbest.errors import WorkerLostError
from keepbest.results.tensorboard import view as views
from keepbest.results.tensorboard.view import View
from keepbest.store.location import Location
from keepbest.store.runs import read_run
from keepbest.tracking.mlflow.client import Mlflow
from keepbest.tracking.mlflow.runs import RunMirror
from tests.support.commands import cli, eventually
from tests.support.stores import flip_a_bit
from tests.support.views import mlflow_client, mlflow_media, mlflow_runs, tensorboard_events

MARKUP = "<script>alert(1)</script> **bold** ![x](https://example.invalid/x.png)\n```\n# title\n````"
LOGGING = """
    def fit(self, run):
        for batch in run.batches():
            run.log(self.train_step(batch))
            if run.step % 4 == 0 or (os.environ.get("TOY_FAULT") and run.step == 13):
                note, weights = f"{run.step} {os.environ.get('TOY_FAULT')}", next(self.model.parameters())
                run.log({"note": note, "grid": keepbest.Image(weights, value_range=(-9, 9))})
                run.log({"layer/weights": keepbest.Histogram(weights)})
            if run.step == 16:  # As if the clock had asked for it just before the kill.
                run._flush()
                run._writer._attempt.curves.write()
            if run.validation_due:
                run.validate()
"""


@pytest.fixture
def view(project, tmp_path):
    return View.set_up(Location(project.storage), str(tmp_path / "board"))


def steps_in(folder):
    return {name: [step for step, _ in found] for name, found in tensorboard_events(folder).items()}


def test_after_a_kill_and_a_resume_each_step_appears_once_everywhere(project, view, home, mlflow_database, monkeypatch):
    recipe, board, client = project.add(LOGGING), view.folder / "toy/first", mlflow_client(home)
    mirror, empty = RunMirror(Mlflow(), project.plan().folder), shutil.copytree(home / "mlflow", home / "empty")
    with monkeypatch.context() as broken, pytest.raises(WorkerLostError):
        broken.setenv("TOY_FAULT", "die:17")
        project.train(recipe=recipe, forked=True)
    mirror.update()
    view.update(project.run().folder)
    assert [step for step, _ in mlflow_media(client, *mlflow_runs(client))["grid"]] == [4, 8, 12, 13, 16]
    assert steps_in(board)["grid"] == [4, 8, 12, 13, 16]

    run, steps = project.train(recipe=recipe), [4, 8, 12, 16, 20]
    notes = [(step, f"{step} {'die:17' if step < 10 else None}") for step in steps]
    assert [(one.step, one.read(run.folder).decode()) for one in run.logged().media if one.name == "note"] == notes
    mirror.update()
    for is_rebuilt in (False, True):
        if is_rebuilt:
            shutil.rmtree(home / "mlflow/artifacts")
            shutil.copyfile(empty / "mlflow.db", home / "mlflow/mlflow.db")
            shutil.rmtree(view.folder)
            assert not mlflow_runs(client)
            assert cli("sync", "--tensorboard", view.folder, "--storage", project.storage, "--json").json["changes"]
        pictures, [shown] = [(step, None) for step in steps], mlflow_runs(client)
        assert mlflow_media(client, shown) == {"note": notes, "grid": pictures, "layer~weights": pictures}
        assert {"lr/optimizer", "system/steps_per_second", "system/cpu_utilization_percentage"} < {*shown.data.metrics}
        found = steps_in(board)
        assert found["note"] == found["grid"] == found["layer/weights"] == steps and found["val_loss"] == [10, 20]
        assert found["train_loss"] == found["lr/optimizer"] == [*range(1, 21)]
        assert [value.tensor.string_val for _, value in tensorboard_events(board)["note"]] == [
            [f"```\n{note}\n```".encode()] for _, note in notes
        ]
    before = {file: file.read_bytes() for file in board.iterdir()}
    assert cli("sync", "--storage", project.storage, "--json").json["changes"] == 0
    assert {file: file.read_bytes() for file in board.iterdir()} == before


def test_a_running_loop_keeps_it_up_to_date_and_a_step_logged_twice_ends_up_once(project, view, monkeypatch):
    monkeypatch.setattr(views, "_POLL_SECONDS", 0.02)
    with keepbest.open_run("toy/own", storage=project.storage) as run:
        for count, (step, loss) in enumerate([(1, 5), (2, 4), (2, 3)], 1):
            run.log(step, {"loss": loss})
            run.save(step, model=torch.nn.Linear(1, 1))
            eventually(lambda: len(steps_in(view.folder / "toy/own").get("train_loss", ())) == count)  # noqa: B023
    found = tensorboard_events(view.folder / "toy/own")["train_loss"]
    assert [(step, value.simple_value) for step, value in found] == [(1, 5), (2, 3)]


def test_markup_stays_text_and_any_name_will_do(project, view, home, mlflow_database):
    from tensorboard.plugin_util import markdown_to_safe_html

    names = ["../../up", "<b>a+step+b%</b>", "損" * 200, "."]
    recipe = project.add(f"""
    def after_validation(self, metrics):
        self.run.log(dict.fromkeys({names!r}, {MARKUP!r}))
        self.run.log({{name[::-1][:199] + "!": keepbest.Image(torch.ones(2, 2)) for name in {names!r}}})
""")
    project.train(recipe=recipe, epochs=1)
    page = markdown_to_safe_html(tensorboard_events(view.folder / "toy/first")["."][0][1].tensor.string_val[0])
    assert page == f"<pre><code>{MARKUP.replace('<', '&lt;').replace('>', '&gt;')}\n</code></pre>"
    report = project.evaluate().report_file.read().decode()
    assert report.count("&lt;script&gt;alert(1)") == 4 and "<script" not in report and "<b>a" not in report
    assert cli("sync", "--storage", project.storage).status == 0
    found = mlflow_media(client := mlflow_client(home), mlflow_runs(client)[0])
    assert sorted(found.values(), key=str) == [[(10, MARKUP)]] * 4 + [[(10, None)]] * 4


def test_damage_to_the_view_is_mended_and_damage_to_one_file_costs_only_that(project, view, said):
    with keepbest.open_run("toy/own", storage=project.storage) as run:
        for step in (1, 2):
            run.log(step, {"note": "text"})
    [file] = (view.folder / "toy/own").glob("events.*")
    file.write_bytes(file.read_bytes()[:-3])
    flip_a_bit(Location(run.uri) / read_run(Location(run.uri)).logged().media[0].file)
    view.update(Location(run.uri))
    assert steps_in(file.parent)["note"] == [2] and "step 1 has no text there" in said()
    assert [other.name > file.name for other in file.parent.glob("events.*")] == [True]


def test_a_removed_run_leaves_it_and_the_files_of_others_stay(project, view, mlflow_database):
    for name in ("toy/a", "toy/b", "other/c"):
        with keepbest.open_run(name, storage=project.storage) as run:
            run.log(1, {"loss": 1})
    (view.folder / "toy/a/events.out.tfevents.1700000000.mine").touch()
    assert cli("rm", "toy/a", "--yes", "--storage", project.storage).status == 0
    assert [file.suffix for file in (view.folder / "toy/a").iterdir()] == [".mine"]
    shutil.rmtree(Path(project.storage, "other"))
    assert cli("sync", "--storage", project.storage).status == 0
    assert not (view.folder / "other/c").exists() and steps_in(view.folder / "toy/b")["train_loss"] == [1]


def test_a_view_that_is_deleted_or_cannot_be_written_never_fails_a_job(project, view, said):
    (view.folder / "toy").touch()
    assert project.train(epochs=1).status == "finished" and said().count("TensorBoard is behind") == 1
    shutil.rmtree(view.folder)
    assert project.train().status == "finished" and not view.folder.exists()


def test_a_folder_that_will_not_do_is_refused(view, tmp_path):
    (tmp_path / "file").touch()
    for folder, cause in [
        (view.folder, "shows the store"),
        ("s3://a/b", "on this machine"),
        (tmp_path / "file", "Cannot"),
    ]:
        outcome = cli("sync", "--tensorboard", folder, "--storage", tmp_path / "another")
        assert outcome.status == 2 and cause in outcome.err
