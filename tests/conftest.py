"""Every test gets a home folder of its own, and nothing that it starts may leave this machine."""

import gc
import os
import shutil
import sys
import uuid

import absl.logging
import pytest

from tests.support.isolation import isolate
from tests.support.ports import Ports

isolate()
# Keras logs through absl, whose handler keeps the standard error that it was imported under. Importing Prefect closes
# every handler, and absl then closes a stream that is no longer `sys.stderr`, which here would be pytest's capture.
absl.logging.get_absl_handler().python_handler.stream = sys.__stderr__

S3_SERVERS = ["moto", *(["minio"] if shutil.which("minio") else [])]
AZURE_SERVERS = ["azurite"] if shutil.which("azurite-blob") else []
OBJECT_STORES = S3_SERVERS + AZURE_SERVERS
FROZEN_MODULES = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--standin", action="store_true", help="Put inline workers on the stand-in accelerator.")


def pytest_configure(config):
    config.addinivalue_line("markers", "standin: needs the stand-in accelerator, and is left out without --standin")
    config.addinivalue_line("markers", "host_only(reason): cannot run on the stand-in, and is skipped with --standin")
    if config.getoption("standin"):
        from tests.support import standin

        standin.install()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("standin"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("standin")])
        items[:] = [item for item in items if not item.get_closest_marker("standin")]


def pytest_report_header():
    return f"Object stores: {', '.join(OBJECT_STORES)}"


def pytest_runtest_setup(item):
    # Each inline job ends by collecting garbage, which need not go through the libraries that earlier tests imported.
    if len(sys.modules) > item.config.stash.get(FROZEN_MODULES, 0):
        item.config.stash[FROZEN_MODULES] = len(sys.modules)
        gc.collect()
        gc.freeze()
    if item.config.getoption("standin") and (mark := item.get_closest_marker("host_only")):
        pytest.skip(mark.args[0])
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPBEST_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def databases(tmp_path_factory):
    from tests.support.databases import Databases

    return Databases(tmp_path_factory.mktemp("databases"))


@pytest.fixture
def prefect_database(home, databases):
    databases.copy_to(home, "prefect")


@pytest.fixture
def mlflow_database(home, databases):
    """Inline jobs publish to MLflow only in a home that has this."""
    databases.copy_to(home, "mlflow")


@pytest.fixture
def ports():
    with Ports() as held:
        yield held


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    from tests.support.s3 import Servers

    with Servers(tmp_path_factory.mktemp("s3")) as servers:
        yield servers


def _end_heartbeats_with(test, monkeypatch):
    """A claim that a test leaves open would go on beating, through the proxy of a later test that counts requests."""
    from keepbest.system.heartbeat import Heartbeat

    start = Heartbeat.__init__

    def start_for_now(heartbeat, *arguments):
        start(heartbeat, *arguments)
        test.addfinalizer(heartbeat.stop)

    monkeypatch.setattr(Heartbeat, "__init__", start_for_now)


def _bucket(kind, request, monkeypatch):
    from tests.support.s3 import point_at

    _end_heartbeats_with(request.node, monkeypatch)
    scheme = "az" if kind == "azurite" else "s3"
    point_at(request.getfixturevalue("servers").url(kind), scheme, monkeypatch)
    return f"{scheme}://keepbest/{uuid.uuid4().hex[:8]}"


def _one_quick(kinds):
    """A test that runs on several servers is quick on one of them at most."""
    return [pytest.param(kind, marks=() if kind == S3_SERVERS[-1] else pytest.mark.slow) for kind in kinds]


@pytest.fixture(params=["folder", *_one_quick(OBJECT_STORES)])
def storage(request, tmp_path, monkeypatch):
    """An empty store of each kind."""
    return str(tmp_path / "store") if request.param == "folder" else _bucket(request.param, request, monkeypatch)


@pytest.fixture
def bucket(request, monkeypatch):
    """An empty store on one server of each protocol, or of the one that the mark `on` names."""
    return _bucket(request.param, request, monkeypatch)


def pytest_generate_tests(metafunc):
    if "bucket" in metafunc.fixturenames:
        kinds, only = {"s3": S3_SERVERS[-1:], "azure": AZURE_SERVERS}, metafunc.definition.get_closest_marker("on")
        wanted = kinds[only.args[0]] if only else _one_quick(kinds["s3"] + kinds["azure"])
        metafunc.parametrize("bucket", wanted, indirect=True)


@pytest.fixture
def proxy(bucket, monkeypatch):
    """Stands between keepbest and `bucket`, to record requests and to fail them."""
    from tests.support.s3 import Proxy, point_at

    scheme = bucket.partition(":")[0]
    endpoint = os.environ["AZURE_STORAGE_ENDPOINT" if scheme == "az" else "AWS_ENDPOINT_URL"]
    with Proxy(endpoint.removesuffix("/keepbest")) as running:
        point_at(running.url, scheme, monkeypatch)
        yield running


@pytest.fixture
def project(tmp_path):
    from tests.support.projects import Project

    return Project(tmp_path / "project", tmp_path / "store")


@pytest.fixture
def said(caplog):
    """What keepbest has told the user so far."""
    caplog.set_level("INFO", "keepbest")
    return lambda: "\n".join(record.getMessage() for record in caplog.records if record.name.startswith("keepbest"))


@pytest.fixture
def nights(tmp_path, monkeypatch):
    from tests.support.nights import Nights

    found = Nights(tmp_path / "nights")
    monkeypatch.chdir(found.folder)
    monkeypatch.setenv("KEEPBEST_STORAGE", str(tmp_path / "store"))
    return found
