"""What a command with no servers listens on while it trains: a lean Prefect server, Ray, and torch's workers."""

import contextlib
import ipaddress
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import psutil
import pytest

from tests.support.commands import eventually, finish, start
from tests.support.views import family, named, prefect_rows

pytestmark = pytest.mark.slow


def listening(processes):
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            found |= {one.laddr for one in process.net_connections() if one.status == psutil.CONN_LISTEN}
    return found


def ask_ray(address, method, token=None):
    with grpc.insecure_channel(f"127.0.0.1:{address.port}", [("grpc.enable_http_proxy", 0)]) as channel:
        metadata = [("authorization", f"Bearer {token}")] if token else []
        try:
            channel.unary_unary(f"/ray.rpc.{method}")(b"", metadata=metadata, timeout=60)
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def answers_of(processes, ask, *arguments):
    """All ports are asked at once, since gRPC waits 20 seconds on each one that speaks another protocol."""
    addresses = listening(processes)
    with ThreadPoolExecutor(len(addresses)) as pool:
        return set(pool.map(lambda address: ask(address, *arguments), addresses))


def ask_agent(address):
    with contextlib.suppress(httpx.TransportError):  # The port speaks gRPC.
        return httpx.get(f"http://127.0.0.1:{address.port}/", timeout=60).status_code


def test_its_servers_are_on_loopback_and_want_their_passwords(project, home, tmp_path):
    waiting, gate = tmp_path / "waiting", tmp_path / "go on"
    recipe = project.add(f"""
    def strike(self):
        open({str(waiting)!r}, "w").close()
        while not os.path.exists({str(gate)!r}):
            time.sleep(0.1)
""")
    process = start(
        "train", project.config, f"recipe={project.folder / recipe}", "workers=2", "--storage", project.storage
    )
    try:
        eventually(lambda: waiting.exists() or process.poll() is not None)
        assert process.poll() is None, finish(process).err
        members = family(process.pid)

        (lean,) = listening(named(members, "keepbest.tracking.servers.process"))
        assert httpx.post(f"http://127.0.0.1:{lean.port}/api/flow_runs/count", timeout=60).status_code == 401

        (head,) = named(members, "gcs_server")
        token = head.environ()["RAY_AUTH_TOKEN"]
        for name, method in {
            "gcs_server": "NodeInfoGcsService/GetAllNodeInfo",
            "raylet/raylet": "NodeManagerService/GetSystemConfig",
            "ray::RayTrainWorker": "CoreWorkerService/GetCoreWorkerStats",
        }.items():
            answers = answers_of(named(members, name), ask_ray, method)
            assert "UNAUTHENTICATED" in answers and "OK" not in answers
        assert ask_ray(*listening([head]), "NodeInfoGcsService/GetAllNodeInfo", token) == "OK"
        assert not named(members, token)
        for name in "ray::DashboardAgent", "ray::RuntimeEnvAgent":  # These can start jobs, and install packages.
            statuses = answers_of(named(members, name), ask_agent)
            assert 401 in statuses and statuses <= {401, None}, (name, statuses)

        for address in listening(members):
            host = ipaddress.ip_address(address.ip)
            assert (getattr(host, "ipv4_mapped", None) or host).is_loopback, address
    finally:
        gate.touch()
        outcome = finish(process)
    assert outcome.status == 0, outcome.err
    assert set(prefect_rows(home, "select state_type from task_run")) == {("COMPLETED",)}
