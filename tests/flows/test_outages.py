"""Training goes on while its views are down."""

import contextlib
import os

import httpx
import pytest

from keepbest.tracking.servers.start import start_module, start_prefect
from tests.support.commands import command, eventually, finish, start
from tests.support.views import mlflow_runs, prefect_rows

pytestmark = pytest.mark.slow


@pytest.mark.usefixtures("prefect_database")
def test_training_outlasts_a_prefect_restart_and_an_absent_mlflow_and_sync_fills_the_gap(
    project, home, ports, tmp_path
):
    gate, port = tmp_path / "go on", ports.take()
    recipe = project.add(f"""
    def strike(self):
        while self.run.step > 100 and not os.path.exists({str(gate)!r}):
            time.sleep(0.1)
        time.sleep(0.04 * (self.run.step < 100))
""")
    arguments = [
        "train",
        project.config,
        f"recipe={project.folder / recipe}",
        "epochs=20",
        "--storage",
        project.storage,
    ]
    server = start_prefect(port)
    try:
        flow = start(
            *arguments,
            PREFECT_API_URL=f"{server.url}/api",
            PREFECT_API_AUTH_STRING=server.credentials,
            MLFLOW_TRACKING_URI=f"http://127.0.0.1:{ports.take()}",
        )
        before = eventually(lambda: project.run() and project.run().state.step)
        server.child.kill()
        eventually(lambda: project.run().state.step > before)
        server = start_prefect(port, server.credentials)
        gate.touch()
        outcome = finish(flow)
    finally:
        server.child.stop()

    assert (outcome.status, project.run().state.attempt, project.run().state.step) == (0, 1, 200), outcome.err
    assert outcome.err.count("warning:") == 1 and '"keepbest sync" fills the gap' in outcome.err
    assert prefect_rows(home, "select state_type from flow_run") == [("COMPLETED",)]

    # An empty server of a team's own, which keeps the artifacts itself.
    from mlflow import MlflowClient

    arguments = ["mlflow", "server", "--workers", "1", "--port", str(port := ports.take())]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    mlflow, url = start_module(arguments, environment, cwd=tmp_path), f"http://127.0.0.1:{port}"

    def answers():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health").is_success

    try:
        eventually(answers)
        assert command("sync", "--storage", project.storage, "--json", MLFLOW_TRACKING_URI=url).json["changes"]
        (run,) = mlflow_runs(client := MlflowClient(url))
        assert (run.info.status, len(client.get_metric_history(run.info.run_id, "train_loss"))) == ("FINISHED", 200)
    finally:
        mlflow.kill()
    assert run.info.artifact_uri.startswith("mlflow-artifacts:") and list(tmp_path.glob("mlartifacts/**/MLmodel"))
