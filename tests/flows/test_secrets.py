"""Made-up secrets, planted wherever people keep them, on their way through Prefect and Ray."""

import argparse
import json
import uuid

import pytest
from omegaconf import OmegaConf
from torch import nn

import keepbest
from tests.support.commands import command
from tests.support.leaks import git, holding
from tests.support.views import mlflow_client, mlflow_runs, prefect_rows

PLACES = (
    *("variable", "declared", "override", "config", "url", "error", "argument", "interpolated"),
    *("diff", "module", "ignored", "closed", "column"),
)
RECIPE = """
import json, logging, os, sys
import keepbest, pydantic
import local
from toy import Toy

def planted(place):
    return json.loads(os.environ["BACKWARDS"])[place][::-1]

class Leaky(Toy):
    class Params(Toy.Params):
        hf_token: str = os.environ["HF_TOKEN"]
        login: pydantic.SecretStr
        wandb_api_key: str
        password: str
        database: str
        pad_token: str = "endoftext-marker"

    def snapshot(self):
        return {"source": self.params.database}

    def setup(self, run):
        super().setup(run)
        given = dict(self.params) | {"login": self.params.login.get_secret_value()}
        for name, place in dict(hf_token="variable", login="declared", wandb_api_key="override").items():
            assert given[name] == planted(place)
        assert given["password"] == planted("config") and planted("url") in run.snapshot["source"]
        self.session = keepbest.State(login=given["login"])
        print("printed", *given.values())
        print("on standard error", *given.values(), file=sys.stderr)
        logging.getLogger(__name__).info("logged %s", given)
        for name in ("settings.json", "closed.txt", "config.yaml"):
            open(name).close()

    def dataset(self, split):
        data = super().dataset(split)
        return [data[number] | {"patient": planted("column")} for number in range(len(data))]

    def train_step(self, batch):
        if self.run.step == 13 and os.environ.get("FAILS"):
            raise OSError(f"No answer from https://rows.invalid/a?sig={planted('error')} for {self.session.login}")
        return super().train_step(batch)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("prefect_database", "mlflow_database")
def test_no_secret_reaches_the_store_the_home_folder_mlflow_or_prefect(project, home, monkeypatch):
    secret, folder = {place: f"made-up-{uuid.uuid4().hex}" for place in PLACES}, project.folder
    (folder / "leaky.py").write_text(RECIPE)
    (folder / "compose.yaml").write_text("POSTGRES_PASSWORD: fill-me-in\n")
    (folder / ".gitignore").write_text("local.py\nsettings.json\n")
    for step in (["init"], ["add", "."], ["commit", "-m", "all"]):
        git(folder, *step)
    files = {"compose.yaml": "diff", "local.py": "module", "settings.json": "ignored", "closed.txt": "closed"}
    for name, place in files.items():
        (folder / name).write_text(repr(secret[place]))
    (folder / "closed.txt").chmod(0o600)
    own = {"recipe": "leaky.py:Leaky", "params": {"password": secret["config"]}}
    project.config.write_text(json.dumps(json.loads(project.config.read_text()) | own))
    monkeypatch.chdir(folder)
    monkeypatch.setenv("BACKWARDS", json.dumps({place: text[::-1] for place, text in secret.items()}))
    monkeypatch.setenv("HF_TOKEN", secret["variable"])
    monkeypatch.setenv("KEEPBEST_STORAGE", project.storage)
    train = ["train", "config.yaml", f"params.login={secret['declared']}", f"params.wandb_api_key={secret['override']}"]
    train += [f"params.database=mysql://me:{secret['url']}@db.invalid/rows", "--json"]
    again = {"LOGIN": "declared", "WANDB_API_KEY": "override", "PASSWORD": "config", "DATABASE_PASSWORD": "url"}

    failed, resumed = command(*train, FAILS=1), command(*train)
    scored = command("evaluate", "toy", "recipe=stored", "--json", **{name: secret[again[name]] for name in again})
    monkeypatch.setenv("ANY_NAME", secret["interpolated"])
    loops = argparse.Namespace(lr=0.1, api_key=secret["argument"]), OmegaConf.create({"source": "${oc.env:ANY_NAME}"})
    for number, params in enumerate(loops):
        with keepbest.open_run(f"loops/{number}", params=params) as run:
            run.save(1, model=nn.Linear(1, 1))
    assert command("sync").status == 0

    assert failed.status == 1 and "rows.invalid/a?sig=${secret} for ${secret:LOGIN}" in failed.err, failed.err
    assert resumed.json["step"] == 20 and scored.json["examples"] == 25
    assert prefect_rows(home, "select state_type from flow_run order by created") == [
        ("FAILED",),
        *[("COMPLETED",)] * 2,
    ]
    log = "\n".join(message for (message,) in prefect_rows(home, "select message from log"))
    assert all(text in log for text in ("printed", "logged", "No answer from"))
    assert holding(["on standard error"], home / "logs") and holding(["Worst examples"], home / "mlflow")
    training, _ = mlflow_runs(mlflow_client(home))
    assert training.data.params.items() >= {"pad_token": "endoftext-marker", "login": "${secret:LOGIN}"}.items()
    assert mlflow_runs(mlflow_client(home), "loops")[0].data.params == {"lr": "0.1", "api_key": "${secret:API_KEY}"}

    shown = "".join(outcome.out + outcome.err for outcome in (failed, resumed, scored))
    found = {place: holding([text], project.storage, home) or text in shown for place, text in secret.items()}
    assert not any(found.values()), found
