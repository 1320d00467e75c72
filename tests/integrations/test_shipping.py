"""Models that need no store: MLflow's, exported or promoted, and ONNX."""

import json
import os
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from keepbest.store.location import Location
from keepbest.system.provenance import package_versions
from keepbest.tracking.servers.addresses import mlflow_uri
from tests.support.commands import BIN, cli

pytestmark = pytest.mark.slow

SALES = """
    def setup(self, run):
        self.model = run.prepare(nn.Linear(2, 3))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scale = float(open(__file__.rpartition("/")[0] + "/scale.txt").read())
        self.cities = keepbest.State(names=[])
    def setup_training(self, run): self.cities.names = ["Oslo", "Lima"]
    def dataset(self, split):
        import json
        return [json.loads(line) for line in open(__file__.rpartition("/")[0] + "/rows.jsonl")]
    def collate(self, rows):
        x = [[-1 if row["price"] is None else row["price"], self.cities.names.index(row["city"])] for row in rows]
        return {"x": torch.tensor(x).float() * self.scale, "y": torch.tensor([row.get("y", 0) for row in rows])}
    def train_step(self, batch):
        self.model(batch["x"]).sum().backward(); self.optimizer.step()
    def eval_step(self, batch): return {"loss": self.model(batch["x"]).square().sum(1)}
"""
REQUEST = [{"price": 2.75, "city": "Lima"}, {"price": None, "city": "Oslo"}, {"price": 1, "city": "Oslo"}]
ASK = """
import json, sys
sys.path.append(sys.argv[1])
import mlflow
from mlflow.pyfunc import scoring_server
model = mlflow.pyfunc.load_model(sys.argv[2])
print(scoring_server.invocations(sys.argv[3], sys.argv[4], model, model.metadata.get_input_schema()).response)
"""


def only_the_requirements(model, folder):
    """What installing them would give, without a download."""
    names = re.findall(r"(?m)^[\w-]+", (model / "requirements.txt").read_text())
    folder.mkdir()
    for name in set(package_versions(names)) - {
        "python",
        "keepbest",
        "ray",
        "prefect",
        "s3fs",
        "keras",
        "lightning",
        "transformers",
    }:
        found = metadata.distribution(name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(found.locate_file(top))
    return names


def test_a_champion_answers_as_predict_does_without_its_store_its_project_or_keepbest(project, tmp_path):
    import mlflow

    rows = [{"price": price, "city": "Oslo", "y": 1, "buyer": "Zebulon"} for price in [3, 2, 1, 4] * 3 + [None]]
    (project.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (project.folder / "scale.txt").write_text("0.5")
    (tmp_path / "asked.jsonl").write_text("\n".join(map(json.dumps, REQUEST)))
    project.train(recipe=project.add(SALES), epochs=1)
    store, exported = ["--storage", project.storage], tmp_path / "exported"
    assert cli("promote", "toy", "cpus_per_worker=1", "--inline", *store).status == cli("sync", *store).status == 0
    project.predict(Location(str(tmp_path / "out")), "toy@champion", str(tmp_path / "asked.jsonl"))
    assert cli("export", "toy@champion", exported, "--format", "mlflow", *store).status == 0
    client = mlflow.MlflowClient(mlflow_uri(), mlflow_uri())
    model = client.get_logged_model(
        client.get_model_version_by_alias("toy", "champion").source.removeprefix("models:/")
    )
    promoted = Path(mlflow.artifacts.download_artifacts(model.artifact_location, dst_path=str(tmp_path / "promoted")))
    for folder in (project.storage, project.folder):
        shutil.move(folder, f"{folder}-moved")

    names = only_the_requirements(exported, site := tmp_path / "site-packages")
    assert "torch" in names and not {"keepbest", "keras", "lightning", "ray", "prefect"} & set(names)
    as_json = json.dumps({"dataframe_records": REQUEST}), "application/json"
    for model, request in ((exported, as_json), (promoted, (pd.DataFrame(REQUEST).to_csv(index=False), "text/csv"))):
        arguments = [sys.executable, "-I", "-S", "-c", ASK, site, model, *request]
        done = subprocess.run(arguments, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        answers = [row["logits"] for row in json.loads(done.stdout)["predictions"]]
        np.testing.assert_allclose(answers, np.stack(pd.read_parquet(tmp_path / "out")["logits"]), atol=1e-6)
        files = [file for file in model.rglob("*") if file.is_file()]
        assert not any("optimizer" in file.name or b"Zebulon" in file.read_bytes() for file in files)


def test_onnx_answers_as_predict_does(project, tmp_path):
    from tests.support.recipes.toy import Points

    project.train(epochs=1)
    project.predict(Location(str(tmp_path / "out")))
    done = cli("export", "toy", tmp_path / "onnx", "--format", "onnx", "--storage", project.storage)
    assert done.status == 0, done.err
    (logits,) = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").run(
        None, {"input": Points(25, 2, False).x.numpy()}
    )
    np.testing.assert_allclose(logits, np.stack(pd.read_parquet(tmp_path / "out")["logits"]), atol=1e-5)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        ("x * 2 if x.sum() > 0 else x", "torch cannot export"),
        ("x * 2 if len(x) > 4 else x", "so nothing was exported"),
    ],
)
def test_a_module_that_onnx_would_get_wrong_is_refused(project, tmp_path, forward, message):
    recipe = project.add(f"""
    class Net(nn.Linear):
        def forward(self, x): return super().forward({forward})
    def setup(self, run): self.model = run.prepare(self.Net(8, 3))
""")
    project.train(recipe=recipe, epochs=1)
    done = cli("export", "toy", tmp_path / "onnx", "--format", "onnx", "--storage", project.storage)
    assert done.status == 2 and message in done.err and not (tmp_path / "onnx").exists()


def test_the_onnx_export_leaves_onnxruntimes_telemetry_off(project, tmp_path):
    """With it on, onnxruntime keeps a device's id and a queue of events in the cache."""
    project.train(epochs=1)
    (cache := tmp_path / "cache").mkdir()
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    words = [BIN / "keepbest", "export", "toy", tmp_path / "onnx", "--format", "onnx", "--storage", project.storage]
    subprocess.run(words, env=environment | {"HOME": str(cache), "XDG_CACHE_HOME": str(cache)}, check=True)
    assert not list(cache.rglob("Microsoft"))
