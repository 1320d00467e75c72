"""Which server gets which password. Small recording servers stand in for `keepbest up`'s and the user's own."""

import base64
import contextlib
import http.server
import os
import shlex
import threading
from types import SimpleNamespace

import pytest

from keepbest.tracking.servers import addresses, passwords
from tests.support.commands import cli


@contextlib.contextmanager
def recording():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            heard.add(base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode())
            self.send_response_only(200)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"{}")

        do_POST = do_GET

    heard = set()
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", heard=heard)
        server.shutdown()


@pytest.fixture
def own():
    with recording() as server:
        yield server


@pytest.fixture
def up(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with recording() as server:
        server.lock = addresses.up_lock()
        server.lock.acquire()
        server.credentials = passwords.renew_credentials()
        addresses.note_addresses({"prefect": server.url, "mlflow": server.url})
        yield server
        server.lock.release()


def ask_prefect(url=None, credentials=None):
    from prefect.client.orchestration import get_client
    from prefect.settings import PREFECT_API_AUTH_STRING, PREFECT_API_URL, temporary_settings

    from keepbest.tracking.prefect.runtime import connected

    given = {PREFECT_API_URL: url and f"{url}/api", PREFECT_API_AUTH_STRING: credentials}
    with temporary_settings(given), connected(), get_client(sync_client=True) as client:
        assert client.api_healthcheck() is None


def test_env_prints_quoted_exports_and_the_same_as_json(up):
    addresses.note_addresses({"prefect": up.url, "mlflow": "http://it's odd"})
    lines = [shlex.split(line) for line in cli("env").out.splitlines()]
    assert {first for first, _ in lines} == {"export"}
    assert dict(rest.split("=", 1) for _, rest in lines) == cli("env", "--json").json
    assert cli("env", "--json").json == {
        "PREFECT_API_URL": f"{up.url}/api",
        "PREFECT_API_AUTH_STRING": up.credentials,
        "MLFLOW_TRACKING_URI": "http://it's odd",
        "MLFLOW_TRACKING_USERNAME": "keepbest-up",
        "MLFLOW_TRACKING_PASSWORD": up.credentials.partition(":")[2],
    }


def test_env_leaves_the_users_own_mlflow_alone_and_refuses_once_up_has_ended(up):
    addresses.note_addresses({"prefect": up.url})
    assert "MLFLOW" not in cli("env").out
    up.lock.release()
    outcome = cli("env")
    assert (outcome.status, outcome.out) == (2, "") and "Start it" in outcome.err


def test_the_password_is_private_and_new_at_each_start_unless_a_flow_relies_on_it(up, home):
    assert (home / "up/password").stat().st_mode & 0o777 == 0o600
    with passwords.lasting_credentials() as relied_on:
        assert passwords.renew_credentials() == relied_on == up.credentials
    assert passwords.renew_credentials() != up.credentials


def test_a_flow_gives_ups_server_its_password_whatever_the_shell_says(up):
    ask_prefect()
    ask_prefect(None, "me:mine")
    ask_prefect(up.url)
    ask_prefect(up.url.replace("127.0.0.1", "localhost"), "keepbest-up:earlier")
    assert up.heard == {up.credentials}


def test_a_flow_gives_the_users_prefect_the_users_password_and_never_ups(up, own):
    ask_prefect(own.url, "me:mine")
    assert own.heard == {"me:mine"}
    ask_prefect(own.url)
    ask_prefect(own.url, up.credentials)
    assert own.heard == {"me:mine", ""} and not up.heard


def test_variables_left_from_an_up_that_has_ended_lead_to_the_embedded_servers(up, own, monkeypatch):
    os.environ.update(cli("env", "--json").json)
    addresses.note_addresses({})  # As a later one does that fails to start.
    up.lock.release()
    embedded = SimpleNamespace(url=own.url, credentials="keepbest-up:lean")
    monkeypatch.setattr("keepbest.tracking.prefect.runtime._embedded_server", lambda home: embedded)
    ask_prefect(up.url, up.credentials)
    assert (up.heard, own.heard) == (set(), {"keepbest-up:lean"})
    assert addresses.mlflow_uri() == addresses.embedded_mlflow_uri()


def test_the_users_own_servers_may_take_over_the_ports_of_an_up_that_has_ended(up):
    up.lock.release()
    os.environ["MLFLOW_TRACKING_URI"] = up.url
    ask_prefect(up.url, "me:mine")
    assert up.heard == {"me:mine"} and addresses.mlflow_uri() == up.url


@pytest.mark.parametrize("mine", [{}, {"MLFLOW_TRACKING_USERNAME": "me", "MLFLOW_TRACKING_PASSWORD": "mine"}])
def test_the_users_mlflow_gets_the_users_password_and_never_ups(up, own, mine):
    import mlflow

    from keepbest.tracking.mlflow.client import Mlflow

    os.environ.update(cli("env", "--json").json)
    assert addresses.mlflow_uri() == addresses.embedded_mlflow_uri() and addresses.mlflow_ui() == up.url
    os.environ.update(mine, MLFLOW_TRACKING_URI=own.url)
    try:
        Mlflow().client.search_experiments()
    finally:
        mlflow.set_tracking_uri(None)
    assert own.heard == {":".join(mine.values())} and not up.heard
