"""What is particular to Azure and to Google Cloud Storage. The other suites of the store run on Azurite too."""

import importlib.util
import os
import signal

import pytest

import keepbest
from keepbest.errors import InputError, StoreError
from keepbest.store import location
from keepbest.store.location import Location, absolute_uri
from keepbest.store.ownership import check_writable
from tests.support.isolation import google_account
from tests.support.projects import same_weights
from tests.support.s3 import Proxy
from tests.support.stores import write_run

pytestmark = pytest.mark.on("azure")


def test_each_spelling_of_an_azure_address_finds_the_same_run(bucket):
    write_run(bucket, "first", [0.5, 0.2])
    prefix = bucket.rpartition("/")[2]
    for root in ("AZ://keepbest/", "abfs://keepbest", "abfss://keepbest@keepbest.dfs.core.windows.net"):
        assert keepbest.resolve("toy", f"{root}/{prefix}/").state_dict()["bias"].item() == 2


def test_a_connection_string_is_enough(bucket, monkeypatch):
    write_run(bucket, "first", [0.5])
    key, endpoint = os.environ["AZURE_STORAGE_ACCOUNT_KEY"], os.environ["AZURE_STORAGE_ENDPOINT"]
    text = f"DefaultEndpointsProtocol=http;AccountName=keepbest;AccountKey={key};BlobEndpoint={endpoint};"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "d3Jvbmc=")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", "http://127.0.0.1:1")
    assert keepbest.resolve("toy", bucket).step == 1


def test_a_missing_container_and_a_wrong_key_are_explained(bucket, monkeypatch):
    for use in (check_writable, Location.names, Location.exists):
        with pytest.raises(InputError, match='container "no-such" does not exist'):
            use(Location("az://no-such/prefix"))
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "d3Jvbmc=")
    with pytest.raises(InputError, match=r"403.*permissions"):
        check_writable(Location(bucket))


def test_an_endpoint_that_never_answered_is_bad_input_and_no_signature_is_shown(monkeypatch):
    monkeypatch.setenv("KEEPBEST_STORE_RETRY_SECONDS", "0.1")
    text = "BlobEndpoint=http://127.0.0.1:1/keepbest;SharedAccessSignature=sv=2023-11-03&sig=c2VjcmV0"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    with pytest.raises(InputError, match="Cannot reach Azure") as refusal:
        keepbest.resolve("toy", "az://keepbest/prefix")
    assert "c2VjcmV0" not in str(refusal.value)


@pytest.mark.parametrize("given", ["az://box/out?sv=1&sig=c2VjcmV0", "gs:/bucket/out", "gs://", "abfs://box/../out"])
def test_an_unusable_address_is_refused_without_repeating_a_signature(given):
    with pytest.raises(InputError) as refusal:
        absolute_uri(given)
    assert "c2VjcmV0" not in str(refusal.value)


def test_names_that_urls_escape_come_back_as_they_were(bucket):
    names = sorted(["100%", "a#b", "a+b c", "a?b", "{x}[1]~", "a%20b"])
    for name in names:
        (Location(bucket) / name).write([name.encode()])
    assert Location(bucket).names() == names == [(Location(bucket) / name).read().decode() for name in names]


def test_without_obstore_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(location, "_backend", location._backend.__wrapped__)
    with pytest.raises(InputError, match=r'pip install "keepbest\[gcs\]"'):
        Location("gs://bucket/prefix").names()


@pytest.mark.slow
def test_two_workers_train_and_resume_on_it(project, bucket):
    project.train(run="unbroken", workers=2)
    unbroken, project.storage = project.weights("unbroken"), bucket
    project.train(workers=2, epochs=1)
    project.train(workers=2)
    assert same_weights(project.weights(), unbroken)


class Careless(Proxy):
    """Takes every request of Google's XML API, whatever its condition."""

    def __init__(self, status):
        super().__init__("")
        self.rule = lambda method, path: status


def test_the_probe_guards_google_cloud_storage(monkeypatch):
    from keepbest.store.backends import blobs

    monkeypatch.setattr(
        blobs, "_options", lambda silence, allow_http, usual=blobs._options: usual(silence, allow_http=True)
    )
    monkeypatch.setattr(location, "_backend", location._backend.__wrapped__)
    with Careless(200) as server:
        monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", google_account(server.url))
        with pytest.raises(InputError, match="two writers could overwrite each other"):
            check_writable(Location("gs://bucket/prefix"))
        server.rule = lambda method, path: 403
        with pytest.raises(StoreError, match="GCS answered 403"):
            Location("gs://bucket/prefix").read()


def test_a_forked_process_is_told_that_it_cannot_use_it(bucket):
    check_writable(Location(bucket))
    if not (child := os.fork()):
        try:
            signal.alarm(20)
            Location(bucket).names()
        except InputError as error:
            os._exit(7 if "spawn" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
