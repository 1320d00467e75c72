"""The manual's Secret blocks and pull steps, on a Prefect worker that has no credentials and no project of its own."""

import contextlib
import json
import os
import uuid

import httpx
import pytest
import s3fs

import keepbest
from keepbest.tracking.servers import addresses, passwords, start
from tests.support.commands import blocks, command
from tests.support.leaks import git, holding
from tests.support.projects import Project
from tests.support.views import mlflow_client, mlflow_runs

PAGE = "docs/operating.md"
WORKER = ["worker", "start", "--pool", "keepbest", "--type", "process", "--install-policy", "never", "--run-once"]
# The page warns against this. It uses a block of its own, since that value ends up in Prefect's database.
CARELESS = """
  - name: careless
    entrypoint: keepbest.flows.training:train
    work_pool: {name: keepbest, job_variables: {env: {TOKEN: "{{ prefect.blocks.secret.careless }}"}}}
"""
PRINTS = """
    def setup(self, run):
        super().setup(run)
        print("given", os.environ["AWS_SECRET_ACCESS_KEY"], os.environ["MLFLOW_TRACKING_PASSWORD"])
"""


def example(language, text):
    (block,) = (block for block in blocks(PAGE, language) if text in block)
    return block


@pytest.fixture
def shared(prefect_database, mlflow_database, ports):
    """Prefect and MLflow, each with a password. Their files are in the test's home folder."""
    with contextlib.ExitStack() as stack:
        mlflow = start.start_mlflow(ports.take(), passwords.new_credentials())
        stack.callback(mlflow.child.stop)
        prefect = start.start_prefect()
        stack.callback(prefect.child.stop)
        mlflow.wait_until_ready()
        yield prefect, mlflow


@pytest.mark.slow
@pytest.mark.on("s3")
def test_a_worker_clones_and_trains_with_secret_blocks_whose_values_are_kept_nowhere(shared, bucket, home, tmp_path):
    prefect, mlflow = shared
    user, password = mlflow.credentials.split(":")
    token, keys = f"made-up-{uuid.uuid4().hex}", ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")

    toy = Project(tmp_path / "models/my-project", bucket)
    toy.config.write_text(json.dumps(json.loads(toy.config.read_text()) | {"recipe": toy.add(PRINTS), "epochs": 1}))
    for step in (["init", "--initial-branch", "main"], ["add", "."], ["commit", "-m", "all"]):
        git(toy.folder.parent, *step)
    # Only with the token in it does the page's URL lead to this repository, and git may use no network.
    url = f"https://{token}@git.example.com/team/models.git"
    (tmp_path / "gitconfig").write_text(f'[url "{toy.folder.parent.as_uri()}"]\ninsteadOf = {url}\n')

    (laptop := tmp_path / "laptop").mkdir()
    (laptop / "prefect.yaml").write_text(
        (example("yaml", "git_clone") + example("yaml", "name: keepbest\n") + CARELESS)
        .replace("s3://bucket/prefix", bucket)
        .replace("https://mlflow.example.com", mlflow.url)
        .replace("USERNAME: keepbest", f"USERNAME: {user}")
    )
    client = addresses.client_variables(prefect.credentials, prefect.url) | {"PREFECT_HOME": tmp_path / "worker"}
    worker = client | dict.fromkeys(keys) | {"KEEPBEST_HOME": tmp_path / "worker/home"}
    worker |= {"GIT_CONFIG_GLOBAL": tmp_path / "gitconfig", "GIT_ALLOW_PROTOCOL": "file"}
    output = []

    def run(program, *arguments, **environment):
        outcome = command(*arguments, program=program, cwd=laptop, **environment)
        output.append(outcome.out + outcome.err)
        assert outcome.status == 0, output[-1]

    def api(method, path, **body):
        login = tuple(prefect.credentials.split(":"))
        return httpx.request(method, f"{prefect.url}/api/{path}", json=body, auth=login).raise_for_status().json()

    run("prefect", *WORKER, **worker)  # It creates the pool.
    script = example("python", "# save_secrets.py") + "Secret(value='in plain text').save('careless')"
    run("python", "-c", script, GIT_TOKEN=token, MLFLOW_TRACKING_PASSWORD=password, **client)
    run("prefect", "--no-prompt", "deploy", "--all", **client)
    started = api("POST", f"deployments/{api('GET', 'deployments/name/train/my-project')['id']}/create_flow_run")
    run("prefect", *WORKER, **worker)

    assert api("GET", f"flow_runs/{started['id']}")["state_type"] == "COMPLETED", output[-1]
    assert keepbest.resolve("toy/first@latest", bucket).step == 10
    assert [run.info.status for run in mlflow_runs(mlflow_client(home))] == ["FINISHED"]
    assert api("GET", "deployments/name/train/careless")["job_variables"] == {"env": {"TOKEN": "in plain text"}}

    s3fs.S3FileSystem(skip_instance_cache=True).get(bucket, str(tmp_path / "copy"), recursive=True)
    (tmp_path / "worker/output").write_text("\n".join(output))
    places = home, tmp_path / "worker", tmp_path / "copy", laptop
    assert holding(["given ${secret:AWS_SECRET_ACCESS_KEY} ${secret:MLFLOW_TRACKING_PASSWORD}"], home / "prefect")
    assert holding(["class Variant"], tmp_path / "copy")
    assert not holding([token, password, os.environ["AWS_SECRET_ACCESS_KEY"]], *places)
