"""Links to MLflow's pages."""

import pytest

from keepbest.tracking.mlflow import names


@pytest.mark.parametrize(("workspace", "query"), [("", ""), (" ", ""), ("team-a", "&workspace=team-a")])
def test_every_link_carries_the_workspace(monkeypatch, workspace, query):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:1")
    monkeypatch.setenv("MLFLOW_WORKSPACE", workspace)
    pages = {
        "experiments/1/runs/a/artifacts/report.html": names.run_url("1", "a", "/artifacts/report.html"),
        "experiments/1/models/m": names.model_url("1", "m"),
        "models/toy/versions/2": names.version_url("toy", "2"),
    }
    assert pages == {path: f"http://127.0.0.1:1/#/{path}?workflowType=machine_learning{query}" for path in pages}
