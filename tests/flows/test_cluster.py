"""A real cluster of two Ray nodes on this machine, reached through its Jobs API, with the store on S3."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import keepbest
from keepbest.errors import InputError
from keepbest.executors.launch.running import run_job
from keepbest.planning.jobs import find_checkpoint, plan_evaluation
from keepbest.planning.sweeps.trials import plan_sweep, read_study
from keepbest.store.evaluations import evaluations_of
from keepbest.store.location import Location
from keepbest.store.runs import read_run
from tests.support.clusters import TOKEN, Cluster
from tests.support.commands import REPOSITORY, cli, command, eventually, finish, start
from tests.support.language import write_corpus
from tests.support.leaks import holding
from tests.support.projects import same_weights

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running():
    with Cluster() as cluster:
        yield cluster


@pytest.mark.on("s3")
@pytest.mark.usefixtures("prefect_database", "mlflow_database")
def test_a_job_outlives_its_flow_and_a_preempted_node_and_stops_on_cancel(project, cluster, bucket, home):
    node, node_id = cluster.add_node()
    project.storage = bucket
    settings = {"workers": 2, "placement": "spread", "epochs": 1000, "retries": 4, "checkpoint": None}
    remote = {"address": cluster.url, "runtime_env": {"env_vars": {"TOY_STEP_SECONDS": 0.05}}, "grace_seconds": 90}
    project.config.write_text(json.dumps(json.loads(project.config.read_text()) | settings | {"cluster": remote}))
    arguments = ["train", project.config, "--storage", bucket, "checkpoint.every_epochs=1000"]

    flow = start(*arguments)
    eventually(lambda: flow.poll() or (project.run() and project.run().history()))
    assert flow.poll() is None, finish(flow).err
    flow.kill()
    assert "Submitted the Ray job" in finish(flow).err
    flow = start(*arguments)

    notice = [
        "--reason",
        "DRAIN_NODE_REASON_PREEMPTION",
        "--reason-message",
        "test",
        "--deadline-remaining-seconds",
        600,
    ]
    assert command("drain-node", "--address", cluster.address, "--node-id", node_id, *notice, program="ray").status == 0
    saved = eventually(lambda: project.run().state.step, what="a save on the preemption notice")
    node.kill()
    eventually(lambda: project.run().state.attempts[-1].from_step == saved, what="the workers to be replaced")
    eventually(lambda: project.run().history()["train_loss"][-1].step > saved)
    flow.send_signal(signal.SIGTERM)
    outcome = finish(flow)

    run, (job,) = project.run(), cluster.jobs()
    assert "dashboard_sdk" not in outcome.err  # Ray's own lines go to the log file.
    assert all(text in outcome.err for text in ("Reattached", "about to be taken away", "retry 1 of 4")), outcome.err
    assert run.status == "stopped" and run.state.step > saved
    eventually(lambda: cluster.jobs()[0]["status"] == "STOPPED", 30)
    project.train(run="unbroken", cluster=None, epochs=None, steps=run.state.step, checkpoint__every_epochs=1000)
    assert same_weights(project.weights(), project.weights("unbroken"))

    assert job["runtime_env"]["env_vars"]["AWS_ENDPOINT_URL"] == os.environ["AWS_ENDPOINT_URL"]
    visible = [json.dumps([job, cluster.get(f"jobs/{job['submission_id']}/logs")]).encode(), outcome.err.encode()]
    visible += [path.read_bytes() for path in home.rglob("*") if path.is_file()]
    visible += [(Location(bucket) / path).read() for path in Location(bucket).walk()]
    assert not any(
        secret.encode() in data for secret in (os.environ["AWS_SECRET_ACCESS_KEY"], TOKEN) for data in visible
    )


@pytest.mark.on("azure")
def test_an_elastic_run_goes_on_without_a_killed_node_and_grows_when_another_comes(project, cluster, bucket, tmp_path):
    node, _ = cluster.add_node()
    project.storage, hurry = bucket, tmp_path / "hurry"  # Until then, its steps get slower: they last 5 minutes.
    recipe = project.add(f"""
    def strike(self): time.sleep(0 if os.path.exists({str(hurry)!r}) else self.run.step / 25)
    def train_step(self, batch):
        torch.distributed.all_gather_object(parts := [None] * self.run.world_size, batch["index"].tolist())
        self.batches.all.append(sorted(sum(parts, [])))
        return super().train_step(batch)
    def setup_training(self, run):
        super().setup_training(run)
        self.batches, self.seen = keepbest.State(all=[]), type("Seen", (), {{"indices": Forgetful()}})()
class Forgetful:
    def append(self, _): pass
""")
    settings = {"recipe": recipe, "epochs": 12, "checkpoint": None, "checkpoint.every_steps": 10}
    elastic = {"workers": {"min": 1, "max": 2}, "placement": "strict_spread", "cluster.address": cluster.url}

    def saves_on(workers):
        def saved():
            assert not job.done(), job.result()
            run = project.run()
            return run and run.latest and run.latest.manifest.workers == workers

        eventually(saved, what=f"a save on {workers} workers")

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(run_job, project.plan(**settings, **elastic, retries=1))
        try:
            saves_on(2)
            node.kill()
            saves_on(1)
            node, _ = cluster.add_node()
            eventually(lambda: job.done() or len(project.run().state.attempts) == 3, what="the run to grow")
        finally:
            hurry.touch()
        job.result()
    node.kill()

    run = project.run()
    assert run.status == "finished" and [attempt.workers for attempt in run.state.attempts] == [2, 1, 2]
    project.storage = str(tmp_path / "store")
    project.train(**settings)
    assert keepbest.resolve(run.latest.uri).state_dict("batches") == project.weights(item="batches")


def test_a_job_gets_a_secret_from_the_environment_of_the_nodes(project, cluster, monkeypatch):
    """The nodes have their own value, and that of the flow's machine stays there."""
    recipe = project.add("""
    class Params(Toy.Params):
        api_key: str
    def setup(self, run):
        super().setup(run)
        print("The key is", self.params.api_key, "or", self.params.api_key[::-1])
        assert self.params.api_key == os.environ["AWS_SECRET_ACCESS_KEY"]
""")
    theirs, ours = os.environ["AWS_SECRET_ACCESS_KEY"], "made-up-5Tg7Yh9Uj1Ik"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", ours)
    run_job(project.plan(recipe=recipe, epochs=1, params__api_key=ours, cluster__address=cluster.url))

    assert project.run().state.params["api_key"] == "${secret:AWS_SECRET_ACCESS_KEY}"
    logs = json.dumps(cluster.get(f"jobs/{cluster.jobs()[-1]['submission_id']}/logs"))
    assert theirs[::-1] in logs and theirs not in logs and not holding([ours, theirs], project.storage)


def test_a_sweep_is_one_job_whose_trials_take_the_room_that_there_is(project, cluster):
    recipe = project.add("    def train_step(self, batch): return super().train_step(batch) | {'pid': os.getpid()}")
    block = {"space": {"params.lr": [0.01, 0.02, 0.03]}, "parallel": 3}
    given = {"sweep": block, "recipe": str(project.folder / recipe), "cpus_per_worker": 3, "epochs": 1}
    before = len(cluster.jobs())
    run_job(job := plan_sweep(project.config, given | {"storage": project.storage, "cluster.address": cluster.url}))

    runs = read_study(job).runs.values()  # The cluster has room for one at a time, and the others never held it up.
    assert [run.status for run in runs] == ["finished"] * 3 and len(cluster.jobs()) == before + 1
    assert len({run.history()["train_pid"][-1].value for run in runs}) == 1


SUBMIT = """
import sys
from keepbest.planning.jobs import plan_training
from keepbest.executors.launch.running import run_job
run_job(plan_training(sys.argv[1], {"storage": sys.argv[2], "epochs": 10**6, "checkpoint": None}).named("unnamed"))
"""


def test_a_job_whose_flow_stays_away_saves_and_stops_and_needs_only_the_shipped_code(project, cluster):
    remote = {"address": cluster.url, "grace_seconds": 4, "runtime_env": {"env_vars": {"TOY_STEP_SECONDS": 0.05}}}
    project.config.write_text(json.dumps(json.loads(project.config.read_text()) | {"cluster": remote}))
    before = len(cluster.jobs())
    flow = start("-c", SUBMIT, project.config, project.storage, program="python")
    eventually(lambda: len(cluster.jobs()) > before)
    shutil.rmtree(project.folder)
    eventually(lambda: project.run() and project.run().state.attempts)
    flow.kill()
    finish(flow)

    eventually(lambda: project.run().status == "stopped", 60)
    assert project.run().state.step > 0 and Location(project.storage).walk()[0].startswith("toy/")


PLACEMENT = """
import json, os, ray
from keepbest.config.schema import Resources
from keepbest.executors.ray import capacity
from keepbest.executors.ray import autoscaler
from keepbest.executors.ray import trainer
from ray.train.torch import TorchTrainer
ray.init()
settled = capacity.settle(Resources(workers=2, backend="gloo"), autoscaler.Cluster().nodes())
scaling, backend = trainer.ray_configs(settled)
def where():
    import torch.distributed as dist
    dist.all_gather_object(found := [None, None], ray.get_gpu_ids())
    return found
run = ray.train.RunConfig(storage_path=os.getcwd())
result = TorchTrainer(where, scaling_config=scaling, torch_config=backend, run_config=run).fit()
print(json.dumps(result.return_value), flush=True)
os._exit(0)
"""


def test_each_gpu_worker_gets_a_gpu_of_its_own_and_too_many_are_refused(project, cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    placed = command("-c", PLACEMENT, program="python", cwd=tmp_path, RAY_TRAIN_HEALTH_CHECK_INTERVAL_S=0.1)
    assert placed.status == 0, placed.err
    assert sorted(json.loads(next(line for line in placed.out.splitlines() if line.startswith("[[")))) == [[0], [1]]

    with pytest.raises(InputError, match=r"Asked for 3 workers with 1 CPU, 1 GPU each.* 2 GPU.* Set workers=2"):
        run_job(project.plan(device="gpu", workers=3))
    assert not Location(project.storage).walk()


@pytest.mark.on("s3")
def test_roberta_learns_from_ray_data_and_scores_every_row_at_any_number_of_workers(project, cluster, bucket, tmp_path):
    small = {"data": tmp_path, "tokenizer": str(write_corpus(tmp_path)), "length": 16, "width": 32, "layers": 1}
    project.config, project.storage = REPOSITORY / "configs/roberta.yaml", bucket
    overrides = {
        "params": small,
        "steps": 60,
        "checkpoint.every_steps": 20,
        "device": "cpu",
        "cluster.address": cluster.address,
    }
    job = project.plan(**overrides)
    run_job(job)
    run = read_run(job.folder)
    losses = [point.value for point in run.history()["val_loss"]]
    assert run.state.training_data.length < 60 * 8 and losses[-1] < losses[0]  # So it has crossed an epoch's end.

    best = find_checkpoint("roberta@best", bucket)
    run_job(plan_evaluation(best, None, {"workers": 3, "batch_size": 6, "device": "cpu"}))
    (record,) = (found.record for found in evaluations_of(run))
    assert record.metrics == pytest.approx(best.saved.metrics, rel=1e-5) and record.data == best.saved.data
    assert sum(bool(worker["examples"]) for worker in record.workers) > 1
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(small["tokenizer"])(
        (tmp_path / "valid.txt").read_text(), add_special_tokens=False
    )
    assert record.examples == -(-len(tokens.input_ids) // 14)
    weights = keepbest.resolve(best.uri).state_dict()
    assert weights["lm_head.decoder.weight"] is weights["roberta.embeddings.word_embeddings.weight"]


OWN_TRAINER = """
import os, sys, tempfile, keepbest, ray.train, torch
from ray.train import Checkpoint
from ray.train.torch import TorchTrainer
layout, folder, storage = sys.argv[1:]
def loop():
    model = torch.nn.Linear(1, 1)
    with keepbest.open_run(f"own/{layout}", storage=storage) as run:
        for step, loss in [(100, 0.5), (200, 0.1), (300, 0.3)]:
            model.bias.data.fill_(step)
            run.save(step, {"val_loss": loss}, model=model)
            with tempfile.TemporaryDirectory() as local:
                torch.save(model.state_dict(), f"{local}/model.pt")
                ray.train.report({"val_loss": loss, "step": step}, checkpoint=Checkpoint.from_directory(local))
TorchTrainer(loop, run_config=ray.train.RunConfig(layout, folder)).fit()
os._exit(0)
"""


def test_a_users_own_torch_trainer_saves_into_a_run_and_rays_checkpoints_import_in_both_layouts(
    project, cluster, tmp_path
):
    settings = {"RAY_ADDRESS": cluster.address, "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": 0.1, "RAY_USAGE_STATS_ENABLED": 0}
    started = {
        layout: start(
            "-c", OWN_TRAINER, layout, tmp_path, project.storage, program="python", RAY_TRAIN_V2_ENABLED=v2, **settings
        )
        for layout, v2 in (("present", 1), ("older", 0))
    }
    for layout, process in started.items():
        assert (outcome := finish(process)).status == 0, outcome.err
        options = ["--metric", "val_loss", "--mode", "min", "--storage", project.storage, "--json"]
        found = cli("import", tmp_path / layout, f"imported/{layout}", *options).json["checkpoints"]
        assert [(one["step"], one["metrics"]) for one in found] == [
            (s, {"val_loss": v}) for s, v in ((100, 0.5), (200, 0.1), (300, 0.3))
        ]
        for ref in (f"imported/{layout}@best", f"own/{layout}@best:val_loss:min"):
            assert keepbest.resolve(ref, project.storage).state_dict()["bias"].item() == 200
    assert list(tmp_path.glob("older/TorchTrainer_*/checkpoint_000002"))
