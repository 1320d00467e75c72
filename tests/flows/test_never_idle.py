"""A hung step and a detached validation, on Ray."""

import json

import pytest

from tests.support.commands import command
from tests.support.projects import same_weights
from tests.support.views import mlflow_client, mlflow_runs, prefect_rows

pytestmark = pytest.mark.slow

TROUBLED = """
    def strike(self):
        if self.run.step == 24 and self.once(f"hang-{self.run.rank}"):
            time.sleep(3600)
    def eval_step(self, batch):
        if self.run.step == 20 and not hasattr(self, "optimizer") and self.once("die"):
            os.kill(os.getpid(), 9)
        return super().eval_step(batch)
    def once(self, name):
        if (folder := os.environ.get("MARKS")) and not os.path.exists(f"{folder}/{name}"):
            open(f"{folder}/{name}", "w").close()
            return True
"""
THROUGH_RAY_DATA = """
    @classmethod
    def ray_dataset(cls, params, split):
        import ray.data
        from toy import Points
        points = Points(62 if split == "train" else 25, 1, False)
        pairs = enumerate(zip(points.x.numpy(), points.y.tolist()))
        rows = [{"id": n, "x": x, "y": y, "index": n, "name": str(n)} for n, (x, y) in pairs]
        return ray.data.from_items(rows, override_num_blocks=1)
"""


@pytest.mark.usefixtures("prefect_database", "mlflow_database")
def test_a_run_whose_step_hangs_and_whose_validation_dies_finishes_by_itself(project, home, tmp_path):
    options = {"recipe": project.add(TROUBLED), "workers": 2, "epochs": 4, "cpus_per_worker": 1}
    given = project._dotted(options) | {"timeouts.step_seconds": 5, "validation.detached": "true"}
    arguments = [f"{key}={value}" for key, value in given.items()]
    outcome = command("train", project.config, "--storage", project.storage, "--json", *arguments, MARKS=tmp_path)
    plain = project.train(run="unbroken", **options)

    assert outcome.json["status"] == "finished" and outcome.json["best"]["step"] == plain.best.saved.step
    assert same_weights(project.weights(), project.weights("unbroken"))
    assert "Workers 0, 1:" in outcome.err and "in strike" in outcome.err and "Step 24 hung" in outcome.err
    assert "Starting the validation's workers again" in outcome.err
    [(payload,)] = prefect_rows(home, "select payload from events where event = 'keepbest.run.hung'")
    assert json.loads(payload)["uri"] == outcome.json["uri"] and "retry 1 of 2" in payload
    (run,) = mlflow_runs(client := mlflow_client(home))
    assert sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, "val_loss")) == [
        (point.step, pytest.approx(point.value)) for point in plain.history()["val_loss"]
    ]


def test_a_detached_validation_reads_through_ray_data(project):
    run = project.train(recipe=project.add(THROUGH_RAY_DATA), validation__detached=True)
    assert [saved.data.partition("-")[0] for saved in run.state.checkpoints] == ["25", "25"]
    assert run.best.saved.metrics["val_loss"] == pytest.approx(project.evaluate(split="val").record.metrics["val_loss"])
