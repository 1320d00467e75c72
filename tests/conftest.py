"""Every test gets a home folder of its own, and nothing that it starts may leave this machine."""

import gc
import os
import shutil
import uuid

import pytest

from tests.support.isolation import isolate

isolate()

S3_SERVERS = ["moto", *(["minio"] if shutil.which("minio") else [])]


def pytest_report_header():
    return f"S3 servers: {', '.join(S3_SERVERS)}"


def pytest_collection_finish():
    gc.freeze()  # Each inline job collects garbage, which need not go through every imported library.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("KEEPBEST_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def s3_servers(tmp_path_factory):
    from tests.support.s3 import Servers

    with Servers(tmp_path_factory.mktemp("s3")) as servers:
        yield servers


def _bucket(kind, request, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", request.getfixturevalue("s3_servers").url(kind))
    return f"s3://keepbest/{uuid.uuid4().hex[:8]}"


@pytest.fixture(params=["folder", *S3_SERVERS])
def storage(request, tmp_path, monkeypatch):
    """An empty store of each kind."""
    return str(tmp_path / "store") if request.param == "folder" else _bucket(request.param, request, monkeypatch)


@pytest.fixture
def bucket(request, monkeypatch):
    """An empty store on one S3 server: MinIO where it is installed."""
    return _bucket(S3_SERVERS[-1], request, monkeypatch)


@pytest.fixture
def proxy(bucket, monkeypatch):
    """Stands between keepbest and `bucket`, to record requests and to fail them."""
    from tests.support.s3 import Proxy

    with Proxy(os.environ["AWS_ENDPOINT_URL"]) as running:
        monkeypatch.setenv("AWS_ENDPOINT_URL", running.url)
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
