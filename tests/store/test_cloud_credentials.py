"""Where Azure's and Google's tokens come from, and where they go. Every endpoint that is asked is on loopback."""

import functools
import http.server
import json
import sys
import threading
from urllib.parse import parse_qs

import pytest

from keepbest.errors import InputError, StoreError
from keepbest.store import location
from keepbest.store.backends import blobs
from keepbest.store.location import Location


class Cloud(http.server.BaseHTTPRequestHandler):
    """Gives out tokens, with the statuses in `refusals` first, and the file "there" to those who have one."""

    def answer(self):
        server, sent = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        if "token" not in self.path:
            is_allowed = self.headers["Authorization"] == "Bearer granted"
            status, body = 401 if not is_allowed else 200 if self.path.endswith("there") else 404, "content"
        elif server.refusals:
            status, body = server.refusals.pop(0), json.dumps({"error": "invalid_grant", "error_description": "Stale."})
        else:
            server.granted.append(parse_qs(sent))
            grant = {"access_token": "granted", "expires_in": server.lifetime, "token_type": "Bearer"}
            status, body = 200, json.dumps(grant)
        self.send_response_only(status)
        for name, value in {
            "Content-Length": len(body),
            "ETag": '"0"',
            "Last-Modified": self.date_time_string(),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_PUT = do_POST = do_DELETE = answer


@pytest.fixture
def cloud(monkeypatch):
    monkeypatch.setenv("KEEPBEST_STORE_RETRY_SECONDS", "0.05")
    monkeypatch.setattr(location, "_backend", functools.cache(location._backend.__wrapped__))
    monkeypatch.setattr(
        blobs, "_options", lambda silence, allow_http, usual=blobs._options: usual(silence, allow_http=True)
    )
    with http.server.HTTPServer(("127.0.0.1", 0), Cloud) as server:
        server.url, server.refusals, server.granted = f"http://127.0.0.1:{server.server_port}", [], []
        server.lifetime = 3600
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def signed_in(cloud, monkeypatch, tmp_path):
    """Sets up one way to get a token from `cloud`, and returns a folder that needs it."""
    (subject := tmp_path / "subject").write_text("who-i-am")
    federation = {
        "type": "external_account",
        "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/a/providers/b",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{cloud.url}/token",
        "credential_source": {"file": str(subject)},
    }
    (tmp_path / "federation.json").write_text(json.dumps(federation))
    application = {"AZURE_CLIENT_ID": "me", "AZURE_TENANT_ID": "us", "AZURE_AUTHORITY_HOST": cloud.url}
    ways = {
        "az secret": application | {"AZURE_CLIENT_SECRET": "c2VjcmV0"},
        "az federation": application | {"AZURE_FEDERATED_TOKEN_FILE": str(subject)},
        "az machine": {"AZURE_MSI_ENDPOINT": f"{cloud.url}/token"},
        "gs federation": {"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "federation.json")},
        "gs machine": dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), cloud.url.removeprefix("http://")),
    }

    def by(way):
        monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY" if way.startswith("az") else "GOOGLE_SERVICE_ACCOUNT_KEY")
        for name, value in (
            ways[way] | dict.fromkeys(("AZURE_STORAGE_ENDPOINT", "GOOGLE_BASE_URL"), cloud.url)
        ).items():
            monkeypatch.setenv(name, value)
        return Location(f"{way[:2]}://box/prefix")

    return by


def test_googles_federated_credentials_are_exchanged_for_one_token(cloud, signed_in):
    folder = signed_in("gs federation")
    assert (folder / "there").read() == b"content" and not (folder / "absent").exists()
    (exchange,) = cloud.granted
    assert exchange["subject_token"] == ["who-i-am"] and exchange["scope"][0].endswith("/cloud-platform")


def test_federated_credentials_that_cannot_be_used_say_why(signed_in, tmp_path, monkeypatch):
    folder = signed_in("gs federation")
    (tmp_path / "federation.json").write_text('{"type": "passport"}')
    with pytest.raises(InputError, match=r"Cannot open .* Type is passport"):
        folder.exists()
    monkeypatch.setitem(sys.modules, "google.auth", None)
    with pytest.raises(InputError, match=r'need google-auth.*"keepbest\[gcs\]"'):
        folder.exists()


@pytest.mark.parametrize("status", [400, 404])
@pytest.mark.parametrize("way", ["az secret", "az federation", "az machine", "gs federation", "gs machine"])
def test_a_refused_token_is_an_error_of_the_credentials_and_says_nothing_of_a_file(cloud, signed_in, way, status):
    file, cloud.refusals = signed_in(way) / "there", [status] * 100
    for use in (file.exists, file.names, file.delete, lambda: file.create(b"content")):
        with pytest.raises(InputError, match=r"Cannot get credentials for .*Stale.* Set (AZURE|GOOGLE)_") as refusal:
            use()
        assert "c2VjcmV0" not in str(refusal.value) and "who-i-am" not in str(refusal.value)


@pytest.mark.parametrize("way", ["az federation", "gs federation"])
def test_a_missing_token_file_is_an_error_of_the_credentials(signed_in, tmp_path, way):
    (tmp_path / "subject").unlink()
    with pytest.raises(InputError, match="Cannot get credentials"):
        (signed_in(way) / "there").exists()


@pytest.mark.parametrize("way", ["az secret", "gs federation"])
def test_an_outage_of_the_token_endpoint_in_mid_run_is_waited_out(cloud, signed_in, monkeypatch, way):
    file, cloud.lifetime = signed_in(way) / "there", 0
    assert file.exists()
    cloud.refusals = [503] * 100
    with pytest.raises(StoreError, match="could not be renewed"):
        file.exists()
    monkeypatch.delenv("KEEPBEST_STORE_RETRY_SECONDS")
    cloud.refusals = [503]
    assert file.exists() and not cloud.refusals


CHINA = "https://acme.blob.core.chinacloudapi.cn", "https://login.chinacloudapi.cn"
PUBLIC = "https://login.microsoftonline.com"


@pytest.mark.parametrize(
    ("place", "connection", "expected"),
    [
        ("box@acme.dfs.core.chinacloudapi.cn", "", CHINA),
        ("box@acme.blob.core.chinacloudapi.cn", "", CHINA),
        ("box", "AccountName=acme;EndpointSuffix=core.chinacloudapi.cn", CHINA),
        ("box@acme", "EndpointSuffix=core.chinacloudapi.cn", CHINA),
        ("box@acme.dfs.core.windows.net", "", ("https://acme.blob.core.windows.net", PUBLIC)),
        ("box@acme.z12.dfs.storage.azure.net", "", ("https://acme.z12.blob.storage.azure.net", PUBLIC)),
        ("box@acme.dfs.stack.invalid", "EndpointSuffix=stack.invalid", ("https://acme.blob.stack.invalid", None)),
        ("box@acme.dfs.stack.invalid", "BlobEndpoint=http://127.0.0.1:1", ("http://127.0.0.1:1", None)),
    ],
)
def test_azures_endpoint_follows_the_address(monkeypatch, place, connection, expected):
    """Only the client's settings are read. It makes no request."""
    monkeypatch.delenv("AZURE_STORAGE_ENDPOINT")
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
    config = blobs._open_azure(place, 1).config
    assert (config.get("endpoint"), config.get("authority_host")) == expected


def test_an_authority_that_the_user_names_is_kept(monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_ENDPOINT")
    monkeypatch.setenv("AZURE_AUTHORITY_HOST", "http://127.0.0.1:1")
    assert blobs._open_azure("box@acme.dfs.core.chinacloudapi.cn", 1).config["authority_host"] == "http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("place", "connection", "message"),
    [
        ("box@acme.dfs.stack.invalid", "", "or set AZURE_STORAGE_ENDPOINT"),
        ("box@acme.invalid", "", "or set AZURE_STORAGE_ENDPOINT"),
        ("box@acme.dfs.core.windows.net", "AccountName=other", 'names the account "acme", .* is for "other"'),
    ],
)
def test_an_address_in_no_known_cloud_or_of_another_account_is_refused(monkeypatch, place, connection, message):
    monkeypatch.delenv("AZURE_STORAGE_ENDPOINT")
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
    with pytest.raises(InputError, match=message):
        blobs._open_azure(place, 1)
