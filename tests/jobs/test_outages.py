"""Training goes on while its views are down."""

from keepbest.processes import free_port
from keepbest.tracking import servers
from tests.support.commands import cli, eventually, finish, start
from tests.support.views import mlflow_client, mlflow_runs, prefect_rows


def test_training_outlasts_a_prefect_restart_and_an_absent_mlflow_and_sync_fills_the_gap(project, home, tmp_path):
    gate, port = tmp_path / "go on", free_port()
    recipe = project.add(f"    def strike(self): time.sleep(0 if os.path.exists({str(gate)!r}) else 0.2)")
    arguments = [
        "train",
        project.config,
        f"recipe={project.folder / recipe}",
        "epochs=50",
        "--storage",
        project.storage,
    ]
    server = servers.start_prefect(port)
    try:
        flow = start(
            *arguments, PREFECT_API_URL=f"{server.url}/api", MLFLOW_TRACKING_URI=f"http://127.0.0.1:{free_port()}"
        )
        before = eventually(lambda: project.run() and project.run().state.step)
        server.child.kill()
        eventually(lambda: project.run().state.step > before)
        server = servers.start_prefect(port)
        gate.touch()
        outcome = finish(flow)
    finally:
        server.child.stop()

    assert (outcome.status, project.run().state.attempt, project.run().state.step) == (0, 1, 500), outcome.err
    assert outcome.err.count("warning:") == 1 and '"keepbest sync" fills the gap' in outcome.err
    assert prefect_rows(home, "select state_type from flow_run") == [("COMPLETED",)]
    assert cli("sync", "--storage", project.storage).status == 0
    (run,) = mlflow_runs(client := mlflow_client(home))
    assert (run.info.status, len(client.get_metric_history(run.info.run_id, "train_loss"))) == ("FINISHED", 500)
