"""MLflow as a view of the store, against a real SQLite database."""

import contextlib
import math
import re
import shutil
import signal
import sqlite3
import subprocess
from pathlib import Path

import pytest

from keepbest.errors import KeepbestError, RecipeError
from keepbest.store.aliases import Alias, Verdict
from keepbest.store.location import Location
from keepbest.tracking import markdown
from keepbest.tracking.mlflow.client import Mlflow
from keepbest.tracking.mlflow.runs import RunMirror
from keepbest.tracking.mlflow.sync import notice_dead_runs
from keepbest.tracking.prefect.artifacts import artifact_key
from keepbest.tracking.servers import addresses
from tests.support.commands import cli, command
from tests.support.stores import Writer, is_repeatable, own_run, pause, promote, record
from tests.support.views import mlflow_client, mlflow_runs


@pytest.fixture
def client(home, mlflow_database):
    return mlflow_client(home)


def dump(home):
    with contextlib.closing(sqlite3.connect(home / "mlflow/mlflow.db")) as database:
        return list(database.iterdump())


def models_by_step(client, run):
    return {
        int(model.params["checkpoint_step"]): model for model in client.search_logged_models([run.info.experiment_id])
    }


def test_sync_rebuilds_the_whole_lineage_and_a_second_sync_changes_nothing(project, home, client):
    for step in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m all"):
        subprocess.run(["git", *step.split()], cwd=project.folder, check=True, capture_output=True)
    keep = {"checkpoint__keep_best": 1, "checkpoint__keep_last": 1}
    stored = project.train(epochs=3, params__losses=[0.5, 0.2, math.nan], **keep)
    project.evaluate()
    alias = Alias(Location(project.storage), "toy", "champion")
    record(alias, stored.best, Verdict(promoted=True, reason="Why not."), forced=True)

    first = cli("sync", "--storage", project.storage, "--json").json
    before = dump(home)
    assert first["experiments"] == {"toy": {"runs": 1, "evaluations": 1, "aliases": 1}} and first["changes"]
    assert cli("sync", "--storage", project.storage, "--json").json["changes"] == 0 and dump(home) == before

    training, evaluation = mlflow_runs(client)
    assert {"lr": "0.05", "batch_size": "6", "seed": "1"}.items() <= training.data.params.items()
    assert training.data.tags["mlflow.source.git.commit"] == stored.start.git["commit"]
    assert {found.dataset.name for found in training.inputs.dataset_inputs} == {"train", "val"}
    assert [found.path for found in client.list_artifacts(training.info.run_id)] == ["code", "config.yaml"]
    models = models_by_step(client, training)
    assert {step: "pruned" in model.params for step, model in models.items()} == {10: True, 20: False, 30: False}
    assert models[20].params["checkpoint_uri"] == stored.best.uri
    assert "val_loss" not in {metric.key for metric in models[30].metrics}  # MLflow would have made its NaN a 0.
    assert [found.model_id for found in evaluation.inputs.model_inputs] == [models[20].model_id]
    assert client.get_model_version_by_alias("toy", "champion").source == f"models:/{models[20].model_id}"
    copies = list((home / "mlflow").rglob("*.safetensors"))
    assert copies and all(models[20].model_id in file.parts for file in copies)  # Only the champion's weights.


def test_a_followed_run_has_each_step_once_through_a_failure_and_an_extension(project, client, monkeypatch):
    mirror = RunMirror(Mlflow(), project.plan().folder)
    with monkeypatch.context() as broken, pytest.raises(RecipeError, match="broke"):
        broken.setenv("TOY_FAULT", "raise:18")
        broken.setattr("keepbest.training.pacing._FLUSH_SECONDS", 0)  # So that steps past the checkpoint are logged.
        project.train()
    mirror.update()
    (run,) = mlflow_runs(client)
    assert run.info.status == "FAILED" and len(client.get_metric_history(run.info.run_id, "train_loss")) > 10

    for epochs in (2, 3):
        project.train(epochs=epochs)
        mirror.update()
    (run,) = mlflow_runs(client)
    assert (run.info.status, run.data.tags["epochs"]) == ("FINISHED", "3")
    for metric, every in (("train_loss", 1), ("val_loss", 10)):
        assert sorted(point.step for point in client.get_metric_history(run.info.run_id, metric)) == [
            *range(every, 31, every)
        ]


def test_a_run_killed_with_its_publisher_is_marked_once_noticed(tmp_path, client):
    writer = Writer(tmp_path)
    RunMirror(Mlflow(), writer.folder).update()
    notice_dead_runs(Mlflow(), writer.folder.parent.parent)
    assert mlflow_runs(client)[0].info.status == "RUNNING"
    pause(writer)
    notice_dead_runs(Mlflow(), writer.folder.parent.parent)
    assert mlflow_runs(client)[0].info.status == "KILLED"


def test_any_name_that_keepbest_accepts_gets_through(project, client):
    names = ["top@5 (%)", "top#5 (%)", "../up", "a//b", "损失", "x" * 200]
    recipe = project.add(f"""
    class Params(Toy.Params):
        extra: dict
    def train_step(self, batch): return super().train_step(batch) | dict.fromkeys({names}, 1.0)
    def eval_step(self, batch): return super().eval_step(batch) | dict.fromkeys({names}, batch["y"])
""")
    extra = {"long": "y" * 9000, 'we\'ird "key"': [1], "k" * 300: None} | {f"many{n}": n for n in range(150)}
    project.train(recipe=recipe, experiment="Ünï.code+1", run="v1.0=été", params__extra=extra, epochs=1)
    project.evaluate("Ünï.code+1")
    assert cli("sync", "--storage", project.storage).status == 0

    training, evaluation = mlflow_runs(client, "Ünï.code+1")
    assert (
        training.info.run_name == "v1.0=été"
        and len([*filter(is_repeatable, training.data.metrics)]) == 2 * len(names) + 6
    )
    assert sum(name.startswith("extra") for name in evaluation.data.params) == len(extra)
    keys = {
        artifact_key("best", *parts)
        for parts in [("Ünï.code+1", "é"), ("a_b",), ("a-b",), ("a", "b"), ("a--b",), ("A-B",)]
    }
    assert len(keys) == 6 and all(re.fullmatch("[a-z0-9-]+", key) for key in keys)


def test_sync_with_mlflow_down_fails_clearly(project, ports, monkeypatch):
    project.train(epochs=1)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{ports.take()}")
    outcome = cli("sync", "--storage", project.storage)
    assert outcome.status == 1 and "it does not answer. Check MLFLOW_TRACKING_URI" in outcome.err


def test_users_text_stays_text_in_markdown():
    from markdown_it import MarkdownIt
    from markupsafe import Markup

    hostile = "<img src=x onerror=alert(1)> **b** _i_ [l](http://x) | `c` www.example.com \\ &amp;"
    render = MarkdownIt("commonmark").enable("table").render
    for source, tags in [
        (markdown.text(hostile), {"p", "code"}),
        (markdown.code(hostile), {"p", "code"}),
        (markdown.link(hostile, "http://host/a b)"), {"p", "a", "code"}),
        (markdown.table(["h"], [[hostile]]), {"table", "thead", "tbody", "tr", "th", "td", "code"}),
    ]:
        assert set(re.findall(r"<(\w+)", render(source))) == tags and hostile in Markup(render(source)).striptags()
    assert markdown.text(plain := "digits/first@step=46: test_loss 0.35 (95% interval)") == plain
    assert all(markdown.text(marked) == f"`{marked}`" for marked in ("_a_", "a __b__", "www.a.org", "a@b.org", "- a"))


def test_databricks_is_refused_by_name_before_it_is_contacted(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks://profile")
    with pytest.raises(KeepbestError, match="Databricks' MLflow is not supported"):
        Mlflow()


def test_what_was_removed_or_tagged_shows(project, client, monkeypatch):
    monkeypatch.setenv("KEEPBEST_STORAGE", project.storage)
    for name in ("stays", "goes", "by-hand"):
        own_run(project.storage, f"toy/{name}", 0.2, 0.1)
    cli("sync")
    with monkeypatch.context() as later:  # These are left for the next command that reaches MLflow.
        later.setattr(addresses, "mlflow_is_in_use", lambda: False)
        cli("tag", "toy/stays", "team=vision"), cli("rm", "toy/stays@step=1", "--yes")
    cli("rm", "toy/goes", "--yes")
    stays, goes, _ = mlflow_runs(client)
    assert stays.data.tags["tag.team"] == "vision" and "keepbest.removed" not in stays.data.tags
    assert (
        goes.data.tags["keepbest.removed"] == "true"
        and "removed from the store" in goes.data.tags["mlflow.note.content"]
    )
    models = client.search_logged_models([stays.info.experiment_id])
    assert {model.name for model in models if "removed" in model.params} == {
        "stays-step-1",
        "goes-step-1",
        "goes-step-2",
    }

    shutil.rmtree(f"{project.storage}/toy/runs/by-hand")
    assert cli("sync", "--json").json["changes"] and not cli("sync", "--json").json["changes"]
    assert mlflow_runs(client)[2].data.tags["keepbest.removed"] == "true"


def test_sync_copes_with_a_trimmed_journal_and_an_unreadable_run(project, client):
    run, broken = own_run(project.storage, "toy/first", 0.3, 0.2, 0.1), own_run(project.storage, "toy/broken", 0.5)
    for _ in range(3):
        promote(run.best), promote(run.checkpoints[0])
    for journal in (run.folder / "journal", Location(project.storage) / "toy/aliases/champion/journal"):
        for name in journal.names()[2:]:
            (journal / name).delete()
    (run.folder / "curves/a0001-000000.json").delete()
    (broken.folder / "journal" / (broken.folder / "journal").names()[0]).replace(b"")
    assert "keepbest repair toy/broken" in cli("sync", "--storage", project.storage).err
    (shown,) = mlflow_runs(client)
    assert shown.info.status == "FINISHED" and sorted(models_by_step(client, shown)) == [1, 2, 3]
    assert [point.step for point in client.get_metric_history(shown.info.run_id, "train_loss")] == [2, 3]
    assert client.get_model_version_by_alias("toy", "champion").source.endswith(
        models_by_step(client, shown)[1].model_id
    )


def test_an_experiment_and_its_model_belong_to_one_store(tmp_path, client):
    def champion_of(name):
        return client.get_run(client.get_model_version_by_alias(name, "champion").run_id).info.run_name

    def sync(store, *words):
        done = cli("sync", "toy", "--storage", tmp_path / store, *words)
        assert done.status == 0, done.err
        return done.err

    for store in ("production", "scratch"):
        promote(own_run(str(tmp_path / store), f"toy/{store}", 0.5).best)
    sync("production")
    (other,) = set(re.findall(r'"(toy-\w{6})"', sync("scratch")))
    assert (champion_of("toy"), champion_of(other)) == ("production", "scratch")
    assert [run.info.run_name for run in mlflow_runs(client)] == ["production"]

    # An earlier release left no tag, and its runs still say whose it is.
    client.delete_experiment_tag(client.get_experiment_by_name("toy").experiment_id, "keepbest.store")
    assert other in sync("scratch") and champion_of("toy") == "production"

    (tmp_path / "production").rename(tmp_path / "moved")
    promote(own_run(str(tmp_path / "moved"), "toy/next", 0.4).best)
    sync("moved", "--take-over")
    assert champion_of("toy") == "next" and "belongs to" not in sync("moved")


@pytest.mark.slow
def test_a_registered_champion_links_to_its_whole_lineage(nights, client):
    nights.add(1, 2, 3, 4, 5)
    nights.night(5, "epochs=1", "params.lr=1e-3", "promote.floors.test_accuracy=null")
    nights.night(6, "init_from=daily@champion")
    nights.train("junk", None, "epochs=1", "params.lr=1e-6")
    nights.run("promote", "daily/junk")
    nights.run("monitor", "daily@champion", "as_of=2026-03-07")
    assert cli("sync", "--json").json["changes"] and not cli("sync", "--json").json["changes"]

    version = client.get_model_version_by_alias("daily", "champion")
    links = dict(re.findall(r"\[`?(.*?)`?\]\(<?(.*?)>?\)", version.description))

    def followed(start):
        (url,) = (url for label, url in links.items() if re.match(start, label))
        run_id, artifact = re.search(r"/runs/(\w+)(?:/artifacts/([^?]*))?", url).groups()
        if artifact:
            return Path(client.download_artifacts(run_id, artifact, str(nights.folder))).read_text()
        return client.get_run(run_id)

    assert followed("Training run").info.run_name == "n06" and followed("Parent").info.run_name == "n05"
    assert followed("Code of Daily") == nights.recipe.read_text()
    assert "2026-03-05.parquet" in followed("Data as of 2026-03-06T02:00:00: 5 files")
    assert followed("The decision").data.params["against"].startswith("n05@")
    assert "below the floor" in followed(".* rejected junk").data.tags["mlflow.note.content"]
    assert followed("evaluate n06.* as of 2026-03-06").data.metrics["test_accuracy"] > 0.8
    assert followed("Its scores by day").data.metrics["healthy"] == 1
    names = [run.info.run_name for run in mlflow_runs(client, "daily")]
    assert len(set(names)) == len(names)

    nights.run("promote", "daily", "--rollback")
    cli("sync")
    left = client.get_model_version("daily", version.version)
    assert "rolled back from champion" in left.tags and "rolled back to n05" in left.description


KILLED_WHILE_MAKING_TABLES = """
import os, signal, sqlalchemy
from keepbest.tracking.mlflow.client import Mlflow
@sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
def die(connection, cursor, statement, *rest):
    if "CREATE TABLE _alembic_tmp" in statement: os.kill(os.getpid(), signal.SIGKILL)
Mlflow()
"""


@pytest.mark.slow
def test_a_kill_while_the_database_is_first_made_does_not_spoil_it(project, home):
    assert command("-c", KILLED_WHILE_MAKING_TABLES, program="python").status == -signal.SIGKILL
    own_run(project.storage, "toy/first", 0.3)
    assert cli("sync", "--storage", project.storage, "--json").json["changes"]
    assert [run.info.status for run in mlflow_runs(mlflow_client(home))] == ["FINISHED"]
    assert {path.name for path in (home / "mlflow").iterdir()} == {"mlflow.db", "artifacts", "locks"}


def test_the_publishers_process_imports_mlflow_only_once_its_telemetry_is_off():
    script = "import sys, keepbest.tracking.mlflow.publisher_process; print('mlflow' in sys.modules)"
    assert command("-c", script, program="python").out == "False\n"


def test_an_average_names_the_validation_split_that_it_was_scored_on(project, client):
    recipe = project.add('    def dataset(self, split): return super().dataset(split.replace("far", "test"))')
    project.train(recipe=recipe, validation__splits="val,far", checkpoint={"metric": "far_loss", "mode": "min"})
    project.average("toy/first@all")
    cli("sync", "--storage", project.storage)
    trained, averaged = (
        {found.dataset.name: found.dataset.digest for found in run.inputs.dataset_inputs} for run in mlflow_runs(client)
    )
    assert trained["val"] != trained["far"] == averaged.get("far") and "val" not in averaged
