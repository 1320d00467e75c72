"""A sweep through Prefect and Ray."""

import json
import signal

import pytest

from tests.support.commands import command, eventually, finish, start
from tests.support.projects import same_weights
from tests.support.views import artifact_rows, family, living, mlflow_client, mlflow_runs, prefect_rows

pytestmark = pytest.mark.slow

NOTES_ITS_PROCESS = """
    def setup(self, run):
        if self.params.lr == 0.03: raise RuntimeError("not this one")
        super().setup(run)
    def train_step(self, batch):
        time.sleep(0.1)
        return super().train_step(batch) | {"pid": os.getpid()}
"""


@pytest.mark.usefixtures("prefect_database", "mlflow_database")
def test_trials_run_side_by_side_on_workers_that_stay_and_a_stopped_sweep_goes_on(project, home):
    recipe = project.add(NOTES_ITS_PROCESS)
    block = {"name": "s", "space": {"params.lr": [0.01, 0.02, 0.03, 0.04, 0.05, 0.06]}, "parallel": 2}
    words = ["sweep", project.config, f"sweep={json.dumps(block)}", f"recipe={project.folder / recipe}", "epochs=4"]
    words += ["--storage", project.storage, "--json"]
    flow = start(*words)
    eventually(
        lambda: flow.poll() or all(project.run(name) and project.run(name).latest for name in ("s-000", "s-001"))
    )
    processes = family(flow.pid)
    flow.send_signal(signal.SIGINT)
    assert finish(flow).status == 1 and eventually(lambda: not living(processes))
    assert "stopped" in {project.run(name).status for name in ("s-000", "s-001")} <= {"stopped", "finished"}

    result = command(*words).json
    assert [one["status"] for one in result["trials"]] == ["finished"] * 2 + ["failed"] + ["finished"] * 3
    runs = [project.run(one["run"]) for one in result["trials"] if one["status"] == "finished"]
    assert len({run.history()["train_pid"][-1].value for run in runs[2:]}) == 2
    for number, rate in ((1, 0.02), (5, 0.06)):
        project.train(run=f"alone-{number}", params__lr=rate, epochs=4)
        assert same_weights(project.weights(f"alone-{number}"), project.weights(f"s-00{number}"))

    assert artifact_rows(home, "toy--s-sweep")[0]["runs"] == result["best"]["run"]
    assert prefect_rows(home, "select type from artifact where key = 'toy--s-sweep-chart'") == [("image",)]
    shown = {run.info.run_name: run for run in mlflow_runs(mlflow_client(home))}
    parent = shown.pop("sweep s")
    assert {run.data.tags["mlflow.parentRunId"] for run in shown.values()} == {parent.info.run_id} and len(shown) == 6
    assert parent.info.status == "FINISHED" and parent.data.tags["keepbest.best"] == result["best"]["uri"]
