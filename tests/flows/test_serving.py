"""The champion behind `mlflow models serve`, started by the lines that `promote` prints."""

import json
import os
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pyarrow.parquet as pq
import pytest

from keepbest.store.location import Location
from keepbest.system.processes import Child
from tests.support.commands import BIN, cli, eventually
from tests.support.recipes import served

pytestmark = pytest.mark.slow

REQUESTS = {
    "Images": lambda examples: [{"inputs": [image.tolist() for image, _ in examples]}],
    "Texts": lambda examples: [
        {"inputs": [text for text, _ in examples]},
        {"dataframe_records": [{"text": text} for text, _ in examples]},
    ],
    "Rows": lambda examples: [
        {
            kind: [
                {"age": float(row["age"]), "city": row["city"], "history": row["history"].tolist()} for row in examples
            ]
        }
        for kind in ("dataframe_records", "inputs")
    ],
}


def answers(url, body):
    found = httpx.post(f"{url}/invocations", json=body, timeout=60)
    assert found.status_code == 200, found.text
    said = found.json()["predictions"]
    return said if isinstance(said, dict) else {key: [row[key] for row in said] for key in said[0]}


def is_up(url):
    try:
        return httpx.get(f"{url}/ping").status_code == 200
    except httpx.TransportError:
        return False


def test_an_array_a_table_and_text_are_answered_as_predict_answers_them(project, ports, tmp_path):
    import mlflow

    for name in REQUESTS:
        project.train(experiment=name, recipe=f"served.py:{name}", epochs=1)
        outcome = cli("promote", name, "cpus_per_worker=1", "--inline", "--storage", project.storage)
        sync, export, serve = (line.strip() for line in outcome.out.partition("To serve it\n")[2].splitlines())
        assert cli(*sync.split()[1:]).status == 0
        project.predict(Location(str(tmp_path / name)), name)
        expected, examples = (
            pq.read_table(tmp_path / name).sort_by("id").to_pydict(),
            getattr(served, name).dataset(object.__new__(getattr(served, name)), "test"),
        )

        port, environment = ports.take(), os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
        with (tmp_path / "server.log").open("w") as log:
            script = f"{export}\n{serve.replace('5001', str(port))}"
            server = Child(["bash", "-c", script], grace=1, env=environment, stdout=log, stderr=subprocess.STDOUT)
        try:
            url = f"http://127.0.0.1:{port}"
            eventually(lambda url=url, server=server: server.process.poll() is not None or is_up(url))
            assert is_up(url), (tmp_path / "server.log").read_text()
            folder = mlflow.artifacts.download_artifacts(
                f"models:/{name}@champion", dst_path=str(tmp_path / f"model-{name}")
            )
            for body in REQUESTS[name](examples):
                found = answers(url, body)
                assert found["answer"] == expected["answer"]
                np.testing.assert_allclose(found["logits"], expected["logits"], atol=1e-6)
            assert not Path(folder, "serving_input_example.json").exists()
            assert mlflow.models.Model.load(folder).signature.inputs
            project.evaluate(name, show_examples=True)
            assert cli(*sync.split()[1:]).status == 0
            mlflow.artifacts.download_artifacts(f"models:/{name}@champion", dst_path=folder)
            assert len(answers(url, json.loads(Path(folder, "serving_input_example.json").read_text()))["answer"]) == 1
        finally:
            server.kill()
        signature = mlflow.models.Model.load(folder).signature
        assert (
            signature.outputs.input_names() == ["logits", "answer"]
            and "torch==" in Path(folder, "requirements.txt").read_text()
        )
    assert signature.inputs.input_names() == ["age", "city", "history"]
