"""keepbest as a service: one `keepbest up`, real deployments, and a browser."""

import asyncio
import contextlib
import http.server
import json
import os
import pty
import re
import shutil
import signal
import socket
import subprocess
import threading
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import httpx
import pyarrow.parquet as pq
import pytest

import keepbest
from keepbest.executors.calls import run_here
from keepbest.store.location import Location
from keepbest.store.runs import read_run
from tests.support.commands import BIN, REPOSITORY, blocks, cli, command, eventually, finish, start
from tests.support.ports import Ports
from tests.support.projects import Project
from tests.support.views import family, living, mlflow_runs, named

pytestmark = pytest.mark.slow

ENDED = {"state": {"type": {"any_": ["COMPLETED"]}}}


@dataclass
class Service:
    folder: Path
    home: Path
    prefect: str
    mlflow: str
    process: object
    banner: str
    variables: dict

    @property
    def login(self):
        return tuple(self.variables["PREFECT_API_AUTH_STRING"].split(":"))

    def api(self, path, /, **body):
        return self.send("POST", path, body).json()

    def send(self, method, path, body=None):
        """503 is how a Prefect server on SQLite asks its clients to try again."""

        def answered():
            reply = httpx.request(method, f"{self.prefect}/api/{path}", json=body, auth=self.login, timeout=60)
            return reply.status_code != 503 and reply.raise_for_status()

        return eventually(answered)

    def flow_runs(self, flow, deployment):
        names = {"flows": {"name": {"any_": [flow]}}, "deployments": {"name": {"any_": [deployment]}}}
        return self.api("flow_runs/filter", sort="EXPECTED_START_TIME_ASC", **names)

    def ended(self, flow, deployment):
        """The deployment's first flow run to have ended, once there is one."""

        def found():
            return [run for run in self.flow_runs(flow, deployment) if run["end_time"]]

        run = eventually(found, what=f"{flow}/{deployment}")[0]
        assert run["state_type"] == "COMPLETED", run["state"]["message"]
        return run

    def artifacts(self, run):
        return self.api("artifacts/filter", sort="CREATED_DESC", flow_runs={"id": {"any_": [run["id"]]}})

    def replays(self, name):
        """Whether a new subscriber is sent a past event of that name. Those come before any new event."""
        from prefect.events import Event
        from prefect.events.clients import PrefectEventSubscriber
        from prefect.events.filters import EventFilter, EventNameFilter
        from prefect.settings import PREFECT_API_AUTH_STRING, temporary_settings

        async def listen():
            wanted = EventFilter(event=EventNameFilter(name=[name, "test.now"]))
            async with PrefectEventSubscriber(f"{self.prefect}/api", wanted) as events:
                first = asyncio.ensure_future(anext(events))
                while not first.done():
                    now = Event(event="test.now", resource={"prefect.resource.id": "test"})
                    self.send("POST", "events", [now.model_dump(mode="json")])
                    await asyncio.wait([first], timeout=1)
                return first.result().event

        with temporary_settings({PREFECT_API_AUTH_STRING: ":".join(self.login)}):
            return asyncio.run(listen()) == name

    def run_prefect(self, *arguments):
        return start(*arguments, program="prefect", cwd=self.folder, PREFECT_HOME=self.home / "cli", **self.variables)

    def client(self):
        from mlflow import MlflowClient

        return MlflowClient(self.mlflow.replace("://", f"://{':'.join(self.login)}@"))


@contextlib.contextmanager
def started(root, ports):
    folder, home = root / "my project", root / "home"
    assert cli("init", folder).status == 0
    # A project of an earlier release has the checkout's deployments, with their chain of events.
    chained = (REPOSITORY / "prefect.yaml").read_text().partition("\ndeployments:")[2]
    with (folder / "prefect.yaml").open("a") as file:
        file.write(chained.replace("configs/digits.yaml", "config.yaml"))
    process = start("up", "--prefect-port", ports[0], "--mlflow-port", ports[1], cwd=folder, KEEPBEST_HOME=home)
    try:
        banner = ""
        while "Ctrl-C" not in banner:
            banner += (line := process.stdout.readline())
            assert line, finish(process).err
        variables = command("env", "--json", KEEPBEST_HOME=home).json
        yield Service(folder, home, *(f"http://127.0.0.1:{port}" for port in ports), process, banner, variables)
    finally:
        process.terminate()
        process.wait(90)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Ports() as ports, started(tmp_path_factory.mktemp("service"), [ports.take(), ports.take()]) as service:
        yield service


@pytest.fixture
def service(running, monkeypatch):
    monkeypatch.setenv("KEEPBEST_HOME", str(running.home))
    return running


@pytest.fixture(scope="module")
def notified(running):
    """The messages that the manual's automation has posted so far."""
    messages = []

    class Hook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response_only(204)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hook) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        script = f"webhook_url = 'http://127.0.0.1:{server.server_port}'\n" + blocks("docs/operating.md", "python")[0]
        settings = running.variables | {"PREFECT_HOME": running.home / "cli"}
        assert (outcome := command("-c", script, program="python", **settings)).status == 0, outcome.err
        yield messages
        server.shutdown()


@pytest.fixture(scope="module")
def chain(running, notified):
    """One manual training, and the evaluation and promotion that follow from it."""
    arguments = [
        "-p",
        "config=config.yaml",
        "-p",
        'overrides={"run": "first", "workers": 1}',
        "--watch",
        "--watch-interval",
        "1",
        "--flow-run-name",
        "first-try",
    ]
    watched = finish(running.run_prefect("deployment", "run", "train/manual", *arguments))
    assert watched.status == 0, watched.out + watched.err
    deployments = [("train", "manual"), ("evaluate", "after-train"), ("promote", "after-evaluate")]
    return {flow: running.ended(flow, name) for flow, name in deployments}


def test_up_prints_its_links_and_registers_deployments_with_usable_forms(service):
    assert service.mlflow in service.banner and service.prefect in service.banner
    assert 'eval "$(keepbest env)"' in service.banner and "ticket" not in service.banner  # It may go to a file.
    flows = {flow["id"]: flow["name"] for flow in service.api("flows/filter")}
    deployments = {f"{flows[found['flow_id']]}/{found['name']}": found for found in service.api("deployments/filter")}
    assert deployments["gc/weekly"]["schedules"][0]["active"] is False
    assert set(deployments) == {
        *(f"{flow}/my-project" for flow in ("retrain", "monitor", "predict", "train", "evaluate", "sweep", "gc")),
        "gc/weekly",
        "sweep/manual",
        *("train/manual", "train/nightly", "promote/after-evaluate"),
        *("evaluate/manual", "evaluate/nightly", "evaluate/after-train"),
    }
    for name, wanted in (
        ("train/manual", {"config", "overrides"}),
        ("evaluate/manual", {"ref", "storage", "overrides"}),
    ):
        fields = deployments[name]["parameter_openapi_schema"]["properties"]
        assert wanted <= set(fields) and all(field["description"] for field in fields.values())
    assert deployments["retrain/my-project"]["schedules"][0]["schedule"]["cron"] == "0 2 * * *"


def test_both_servers_want_the_password_and_refuse_other_origins(service):
    from websockets.exceptions import ConnectionClosedError, InvalidStatus
    from websockets.sync.client import connect

    for method, url, body in (
        ("GET", f"{service.prefect}/v2/", None),
        ("POST", f"{service.prefect}/api/deployments/count", {}),
        ("GET", f"{service.mlflow}/", None),
        ("POST", f"{service.mlflow}/api/2.0/mlflow/experiments/search", {"max_results": 1}),
    ):
        asked = [{}, {"auth": service.login, "headers": {"Origin": "http://127.0.0.1:1"}}, {"auth": service.login}]
        statuses = [httpx.request(method, url, json=body, timeout=60, **one).status_code for one in asked]
        assert statuses == [401, 403, 200], url
    assert httpx.get(f"{service.mlflow}/get-artifact?path=report.html&run_id=0", timeout=60).status_code == 401

    events = f"{service.prefect.replace('http', 'ws')}/api/events/in"
    with pytest.raises(InvalidStatus, match="403"):
        connect(events, open_timeout=60)
    with connect(events, subprotocols=["prefect"], open_timeout=60) as stream, pytest.raises(ConnectionClosedError):
        stream.send(json.dumps({"type": "auth", "token": "keepbest-up:wrong"}))
        stream.recv(60)


def test_a_shell_that_has_run_env_serves_mlflow_and_keepbest_and_the_password_is_kept_nowhere(service, chain):
    script = 'eval "$(keepbest env)"; mlflow experiments search; keepbest sync'
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["sh", "-ec", script], cwd=service.folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("digits") >= 2, done.stderr

    password = service.login[1]
    files = [file for file in service.home.parent.rglob("*") if file.is_file()]
    assert [file for file in files if password.encode() in file.read_bytes()] == [service.home / "up/password"]
    assert not named(family(service.process.pid), password) and password not in service.banner + done.stdout


def test_a_second_up_and_a_busy_port_get_clear_messages(service, tmp_path):
    again = command("up", cwd=tmp_path)
    assert again.status == 2 and f"already runs for this home folder, at {service.prefect}" in again.err
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        refused = command("up", "--prefect-port", port, cwd=tmp_path, KEEPBEST_HOME=tmp_path)
    assert refused.status == 2 and f"Port {port} is not free" in refused.err and "--prefect-port" in refused.err


def test_a_manual_training_is_followed_by_its_evaluation_and_a_champion(service, chain):
    best = keepbest.resolve("digits/first@best")
    assert chain["evaluate"]["parameters"]["ref"] == best.uri and keepbest.resolve("digits@champion") == best

    artifacts = service.artifacts(chain["train"])
    assert {"progress", "table", "image", "markdown"} == {artifact["type"] for artifact in artifacts}
    bests = [json.loads(artifact["data"])[0] for artifact in artifacts if artifact["key"] == "digits--first-best"]
    assert [row["uri"] for row in bests] == [best.uri]  # Each new best has taken the place of the one before.
    assert [artifact["data"] for artifact in artifacts if artifact["type"] == "progress"] == [100]
    assert any(service.mlflow in artifact["data"] for artifact in artifacts if artifact["type"] == "markdown")
    assert "artifacts/report.html" in service.artifacts(chain["evaluate"])[0]["data"]
    tasks = service.api(
        "task_runs/filter", sort="EXPECTED_START_TIME_ASC", flow_runs={"id": {"any_": [chain["train"]["id"]]}}
    )
    assert [(task["name"].rpartition("-")[0], task["state_type"]) for task in tasks] == [
        (name, "COMPLETED") for name in ("check-config", "train-on-ray", "record-run", "announce-run")
    ]
    training, evaluation = mlflow_runs(service.client(), "digits")  # Promotion reused the evaluation.
    assert evaluation.inputs.model_inputs[0].model_id in {model.model_id for model in training.outputs.model_outputs}


def test_flow_runs_have_names_and_a_decision_and_a_failure_are_notified(service, chain, notified, project, monkeypatch):
    from keepbest import flows

    best = f"digits/first@step={keepbest.resolve('digits/first@best').step}"
    assert [run["name"] for run in chain.values()] == ["first-try", best, best]
    assert (scored := mlflow_runs(service.client(), "digits")[1].info).end_time > scored.start_time
    monkeypatch.setattr("keepbest.tasks.training.run_job", lambda job, meanwhile: run_here(job))
    monkeypatch.setenv("TOY_FAULT", "raise:2")
    with pytest.raises(keepbest.KeepbestError):
        flows.train(str(project.config), {"storage": project.storage})
    eventually(lambda: len(notified) == 2, 60, "two notifications")
    assert notified[0].startswith(f"{best} is now digits@champion. It is the first candidate")
    assert notified[1] == "toy/first failed: ValueError: the toy broke"


def test_the_champion_predicts_through_mlflow_in_a_new_process_and_through_the_flow(service, chain, tmp_path):
    script = """
import mlflow, pandas, sklearn.datasets
x, y = sklearn.datasets.load_digits(return_X_y=True)
model = mlflow.pyfunc.load_model("models:/digits@champion")
frame = pandas.DataFrame({"pixels": list(x / 16)})
frame.to_parquet("input.parquet", row_group_size=500)
digits = model.predict(x / 16)["digit"]
assert (digits == y).mean() > 0.95 and (model.predict(frame)["digit"] == digits).all()
print(digits.tolist())
"""
    expected = command("-c", script, program="python", cwd=tmp_path, **service.variables).json
    arguments = ["digits@champion", "workers=2", "--input", "input.parquet", "--out", "out", "--json"]
    assert command("predict", *arguments, cwd=tmp_path).json["rows"] == 1797

    table = pq.read_table(tmp_path / "out").sort_by("id")
    assert (table["id"].to_pylist(), table["digit"].to_pylist()) == (list(range(1797)), expected)
    assert service.api("flow_runs/filter", flows={"name": {"any_": ["predict"]}})  # The command used the server.
    assert "is not empty" in cli("predict", "digits", "--out", tmp_path / "out").err


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_a_browser_walks_from_a_score_to_its_checkpoint_training_run_and_flow_run(service, chain):
    from playwright.sync_api import expect, sync_playwright

    _, evaluation = mlflow_runs(service.client(), "digits")
    best = keepbest.resolve("digits/first@best")
    page_of = f"{service.mlflow}/#/experiments/{evaluation.info.experiment_id}/runs/{evaluation.info.run_id}"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        page = browser.new_page(viewport={"width": 1400, "height": 900})

        def follow(name):
            link = page.get_by_role("link", name=name).first
            expect(link).to_be_visible()
            page.goto(page.evaluate("link => link.href", link.element_handle()))

        page.goto(cli("env", "--link").out.strip())
        expect(page.get_by_text("Active Work Pools")).to_be_visible()
        assert page.url.startswith(service.prefect)

        page.goto(f"{page_of}?workflowType=machine_learning")
        expect(page.get_by_text("test_accuracy", exact=True).first).to_be_visible()
        follow(f"Checkpoint digits/first@step={best.step}")
        expect(page.get_by_text(best.id).first).to_be_visible()
        follow(re.compile("^first$"))
        expect(page.get_by_text("train_loss", exact=True).first).to_be_visible()
        follow(f"Prefect flow run {chain['train']['name']}")
        expect(page.get_by_text(chain["train"]["name"]).first).to_be_visible()
        assert page.url.startswith(service.prefect)

        champion = f"{service.mlflow}/#/models/digits/versions/1?workflowType=machine_learning"
        for link, text in (("Code of Digits", "class Digits"), ("The decision that", "It is the first candidate")):
            page.goto(champion)
            follow(link)
            expect(page.get_by_text(text).first).to_be_visible()

        page.goto(f"{page_of}/artifacts/report.html?workflowType=machine_learning")
        expect(page.frame_locator("iframe").get_by_role("heading", name="Confusion matrix")).to_be_visible()

        # The same browser now opens a page on another port of this machine.
        heard = []

        class Neighbour(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                heard.append(self.headers["Authorization"] or self.headers["Cookie"] or "")
                self.send_response_only(200)
                self.send_header("Content-Type", "text/html")
                self.end_headers()
                self.wfile.write(f'<a href="{service.prefect}/v2/dashboard">Prefect</a>'.encode())

        with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as neighbour:
            threading.Thread(target=neighbour.serve_forever, daemon=True).start()
            page.goto(f"http://127.0.0.1:{neighbour.server_port}")
            neighbour.shutdown()
        assert heard and not any("Basic" in text or service.login[1] in text for text in heard)
        post = "url => fetch(url, {method: 'POST', mode: 'no-cors', credentials: 'include'}).catch(() => null)"
        with page.expect_response(url := f"{service.prefect}/api/deployments/count") as answer:
            page.evaluate(post, url)
        assert answer.value.status == 403
        page.get_by_role("link", name="Prefect").click()
        expect(page.get_by_text("Active Work Pools")).to_be_visible()


def test_a_night_has_three_subflows_starts_no_chain_and_tells_of_a_decision_a_poor_champion_and_a_failure(
    service, notified, nights, monkeypatch
):
    from keepbest import flows

    monkeypatch.setattr("keepbest.tasks.training.run_job", lambda job, meanwhile: run_here(job))
    monkeypatch.setattr("keepbest.tasks.evaluation.run_job", run_here)
    nights.add(1, 2, 3)
    night = flows.retrain("daily.yaml", {"run": "night-{as_of}", "as_of": "2026-03-04"})
    (parent,) = service.api("flow_runs/filter", flows={"name": {"any_": ["retrain"]}}, flow_runs=ENDED)
    parts = service.api("flow_runs/filter", flow_runs={"parent_flow_run_id": {"any_": [parent["id"]]}})
    assert parent["name"] == "daily/night-2026-03-04" and [part["state_type"] for part in parts] == ["COMPLETED"] * 3

    def logged():
        found = service.api("logs/filter", logs={"flow_run_id": {"any_": [part["id"] for part in parts]}})
        return "\n".join(line["message"] for line in found)

    eventually(lambda: night["promote"]["message"] in logged() and "examples of test: test_loss" in logged(), 60)
    nights.add(4, turn=90)
    health = flows.monitor("daily@champion")
    with pytest.raises(keepbest.InputError):
        flows.retrain("daily.yaml", {"epoch": 3})

    def told():
        return [text for text in notified if "daily" in text or "retrain" in text]

    eventually(lambda: len(told()) >= 3, 60, "three notifications")
    assert told()[:2] == [night["promote"]["message"], health["message"]] and "is unhealthy" in health["message"]
    assert re.fullmatch(r"The retrain flow \S+ failed: .*epoch.*", told()[2]) and len(told()) == 3
    wanted = {"event": {"name": ["keepbest.run.finished"]}, "resource": {"labels": {"keepbest.experiment": "daily"}}}
    assert service.api("events/filter", filter=wanted)["total"] == 0


def test_a_schedule_fires_piled_up_runs_give_one_and_a_cancel_saves_for_the_retry(service, tmp_path):
    toy = Project(tmp_path / "toy", tmp_path / "store")
    gate = tmp_path / "hurry"
    recipe = toy.add(f"    def strike(self): time.sleep(0 if os.path.exists({str(gate)!r}) else 0.3)")
    overrides = {
        "run": None,
        "epochs": 40,
        "storage": toy.storage,
        "recipe": str(toy.folder / recipe),
        "checkpoint": None,
    }
    (nightly,) = service.api(
        "deployments/filter", flows={"name": {"any_": ["train"]}}, deployments={"name": {"any_": ["nightly"]}}
    )
    # While the pool is paused, scheduled runs pile up as they do while its worker is down.
    service.send("PATCH", "work_pools/keepbest", {"is_paused": True})
    schedule = {"schedule": {"interval": 3}, "parameters": {"config": str(toy.config), "overrides": overrides}}
    (created,) = service.send("POST", f"deployments/{nightly['id']}/schedules", [schedule]).json()

    def fired(*states):
        return [run for run in service.flow_runs("train", "nightly") if run["state_name"] in states]

    eventually(lambda: len(fired("Late")) >= 2, what="late runs")
    service.send("PATCH", "work_pools/keepbest", {"is_paused": False})
    (run,) = eventually(lambda: fired("Cancelled") and fired("Running"), what="one run to start")
    service.send("DELETE", f"deployments/{nightly['id']}/schedules/{created['id']}")
    runs = Location(toy.storage) / "toy/runs"
    eventually(lambda: runs.names() and (runs / runs.names()[0] / "curves").names())
    for waiting in fired("Scheduled", "Late"):  # By now the scheduler has added the last of them.
        with contextlib.suppress(httpx.HTTPStatusError):  # The server may have removed it with its schedule.
            service.send("DELETE", f"flow_runs/{waiting['id']}")

    assert finish(service.run_prefect("flow-run", "cancel", run["id"])).status == 0
    eventually(lambda: run["id"] in {found["id"] for found in fired("Cancelled")})
    stopped = eventually(lambda: (found := read_run(runs / runs.names()[0])).status != "running" and found)
    assert stopped.status == "stopped" and stopped.state.step == stopped.history()["train_loss"][-1].step

    # Told of the cancel again, a worker ends the retry, but only if the event comes just after the process has started.
    assert not service.replays("prefect.flow-run.Cancelling")
    gate.touch()
    assert finish(service.run_prefect("flow-run", "retry", run["id"])).status == 0
    ends = "Completed", "Failed", "Crashed", "Cancelled"
    (retried,) = eventually(lambda: [found for found in fired(*ends) if found["id"] == run["id"]], what="the retry")
    assert retried["state_name"] == "Completed", retried["state"]["message"]
    (name,) = runs.names()
    assert toy.run(name).state.as_of == datetime.fromisoformat(run["expected_start_time"]).replace(microsecond=0)
    assert [attempt.from_step for attempt in toy.run(name).state.attempts] == [0, stopped.state.step]
    assert not service.api("task_runs/filter", task_runs={"state": {"type": {"any_": ["PENDING", "RUNNING"]}}})


NAMING = """
import json, sys
from prefect.client.orchestration import get_client
from prefect.flow_engine import run_flow
from keepbest.tracking.prefect.runtime import current_flow_run, flow, name_flow_run

@flow
def label():
    name_flow_run("ours-first")
    name_flow_run("ours-second")
    return current_flow_run().id

with get_client(sync_client=True) as client:
    ids = [label(), label.with_options(flow_run_name="nightly-train")()]
    ids += [run_flow(label, flow_run=client.read_flow_run(one)) for one in sys.argv[1:]]
    print(json.dumps([client.read_flow_run(one).name for one in ids]))
"""


def test_a_flow_run_is_named_once_and_only_if_nobody_can_have_named_it(service, tmp_path):
    (tmp_path / "naming.py").write_text(NAMING)
    deployment = service.api("deployments/", name="one", flow_id=service.api("flows/", name="label")["id"])["id"]
    by_hand = service.api(f"deployments/{deployment}/create_flow_run", name="brave-otter", state={"type": "PENDING"})
    schedule = {"schedule": {"interval": 3600}, "max_scheduled_runs": 1}
    (created,) = service.send("POST", f"deployments/{deployment}/schedules", [schedule]).json()
    scheduled = eventually(lambda: [run for run in service.flow_runs("label", "one") if run["auto_scheduled"]])[0]
    service.api(f"flow_runs/{scheduled['id']}/set_state", state={"type": "PENDING"}, force=True)  # It is not due yet.
    outcome = command("naming.py", by_hand["id"], scheduled["id"], program="python", cwd=tmp_path, **service.variables)
    service.send("DELETE", f"deployments/{deployment}/schedules/{created['id']}")
    assert outcome.json == ["ours-first", "nightly-train", "brave-otter", "ours-first"]


HOLDING = """
import pathlib, time
from keepbest.store.location import Location
from keepbest.tracking.prefect.runtime import flow, name_flow_run, task

@task
def wait():
    name_flow_run("toy/held", Location("/store/toy/runs/held"))
    pathlib.Path("waiting").touch()
    time.sleep(600)

@flow
def hold():
    wait()

if __name__ == "__main__":
    hold()
"""


def test_a_flow_that_is_killed_becomes_crashed_and_frees_its_slot(service, notified, tmp_path):
    (tmp_path / "holding.py").write_text(HOLDING)
    limited = {"concurrency_limit": 1, "entrypoint": "holding.py:hold", "path": str(tmp_path)}
    deployment = service.api("deployments/", name="one", flow_id=service.api("flows/", name="hold")["id"], **limited)
    run = service.api(f"deployments/{deployment['id']}/create_flow_run")
    service.api(f"flow_runs/{run['id']}/set_state", state={"type": "PENDING"})
    settings = service.variables | {"PREFECT__FLOW_RUN_ID": run["id"]}
    process = start("-m", "prefect.engine", program="python", cwd=tmp_path, **settings)

    def slots():
        return service.send("GET", f"deployments/{deployment['id']}").json()["global_concurrency_limit"]["active_slots"]

    eventually(lambda: (tmp_path / "waiting").exists() or process.poll() is not None)
    assert process.poll() is None and slots() == 1, finish(process).err
    for member in family(process.pid):
        member.kill()
    finish(process)
    eventually(lambda: service.send("GET", f"flow_runs/{run['id']}").json()["state_type"] == "CRASHED", 60)
    assert slots() == 0
    eventually(lambda: any(text.startswith("toy/held was lost") for text in notified), 60)


def test_doctor_passes_what_works_and_says_how_to_fix_the_rest(service, ports):
    good = command("doctor", "config.yaml", "--json", cwd=service.folder, **service.variables).json
    assert [(found["check"], found["ok"]) for found in good] == [
        (name, True) for name in ("storage", "ray", "mlflow", "prefect")
    ]
    assert "2 workers" in good[1]["detail"]

    dead = f"127.0.0.1:{ports.take()}"
    wrong = {
        "MLFLOW_TRACKING_URI": f"http://me:hush@{dead}",
        "PREFECT_API_URL": f"http://{dead}/api",
        "RAY_ADDRESS": dead,
    }
    bad = command("doctor", "--storage", "/proc/keepbest", **wrong)
    assert bad.status == 1 and bad.out.count("FAIL") == 4 and "hush" not in bad.out
    assert all(name in bad.out for name in wrong)


@pytest.mark.usefixtures("prefect_database", "mlflow_database")
def test_ctrl_c_stops_everything_and_the_next_up_has_a_new_password(tmp_path, ports):
    numbers = ports.take(), ports.take()
    with started(tmp_path, numbers) as first:
        processes = family(first.process.pid)
        first.process.send_signal(signal.SIGINT)
        assert first.process.wait(90) == 0
        eventually(lambda: not living(processes), 10)
    assert cli("env").status == 2

    # This one is on a terminal, whose shell still has the first one's variables.
    screen, terminal = pty.openpty()
    arguments = [BIN / "keepbest", "up", f"--prefect-port={numbers[0]}", f"--mlflow-port={numbers[1]}"]
    with (
        open(screen) as lines,
        subprocess.Popen(arguments, cwd=tmp_path, env=os.environ | first.variables, stdout=terminal) as second,
    ):
        try:
            os.close(terminal)
            link = next(line.strip() for line in lines if "ticket=" in line)
            assert [httpx.get(link, timeout=60).status_code for _ in range(2)] == [303, 401]
            assert httpx.get(first.mlflow, auth=first.login, timeout=60).status_code == 401
            assert cli("env", "--json").json["MLFLOW_TRACKING_URI"] == first.mlflow
        finally:
            second.terminate()
