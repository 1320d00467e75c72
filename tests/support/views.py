"""Reading what a command left in Prefect and MLflow, and which of its processes are left."""

import contextlib
import json
import sqlite3
from pathlib import Path

import psutil


def prefect_rows(home, query):
    with contextlib.closing(sqlite3.connect(home / "prefect/prefect.db", timeout=30)) as database:
        return database.execute(query).fetchall()


def artifact_rows(home, key):
    """The rows of the newest table artifact with this key."""
    ((data,),) = prefect_rows(home, f"select data from artifact_collection where key = '{key}'")
    return json.loads(json.loads(data))


def mlflow_client(home):
    from mlflow import MlflowClient

    return MlflowClient(f"sqlite:///{home}/mlflow/mlflow.db")


def mlflow_runs(client, experiment="toy"):
    """Those of training, sweeps and evaluation, oldest first."""
    found = client.get_experiment_by_name(experiment)
    runs = client.search_runs([found.experiment_id], order_by=["attributes.start_time"]) if found else []
    return [client.get_run(run.info.run_id) for run in runs if "keepbest.decision" not in run.data.tags]


def family(pid):
    """A process and all that it has started so far."""
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def named(processes, text):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found += [process] if text in " ".join(process.cmdline()) else []
    return found


def living(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found += [process] if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else []
    return found


def mlflow_media(client, run):
    """The steps of each name, as MLflow's pages would find them, and the content of each text."""
    folder, found = Path(run.info.artifact_uri.removeprefix("file://")), {}
    for file in sorted(folder.glob("text/*/*.txt")):
        found.setdefault(file.parent.name, []).append((int(file.name[5:13]), file.read_text()))
    for file in folder.glob("images/*.png"):
        assert file.with_name(f"{file.stem}+compressed.webp").exists() and run.data.tags["mlflow.loggedImages"]
        name, _, step, *_ = file.name.split("+")
        found[name] = sorted([*found.get(name, []), (int(step), None)])
    return found


def tensorboard_events(folder):
    """Every value in the folder's files by its tag, as TensorBoard's own reader gives them, with nothing purged."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    found = {}
    for file in sorted(Path(folder).glob("events.*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value))
    return found
