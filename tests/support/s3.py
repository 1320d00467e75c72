"""Real servers of S3 and of Azure Blob Storage on loopback, and a proxy that makes one misbehave."""

import base64
import contextlib
import email.utils
import hmac
import http.client
import http.server
import os
import socket
import subprocess
import sys
import threading
import time

import botocore.session
import httpx

from keepbest.system.processes import Child
from tests.support.ports import Ports

AZURITE_OPTIONS = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]


def point_at(url, scheme, monkeypatch):
    if scheme == "az":
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"{url}/keepbest")
    else:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)


def _create_container(url):
    """obstore has no call for it."""
    headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    lines = ["PUT", *[""] * 11, *(f"{name}:{value}" for name, value in headers.items())]
    signed = "\n".join([*lines, "/keepbest/keepbest/keepbest", "restype:container"]).encode()
    signature = hmac.digest(base64.b64decode(os.environ["AZURE_STORAGE_ACCOUNT_KEY"]), signed, "sha256")
    headers["Authorization"] = f"SharedKey keepbest:{base64.b64encode(signature).decode()}"
    httpx.put(f"{url}/keepbest/keepbest?restype=container", headers=headers, timeout=60).raise_for_status()


class Servers(contextlib.ExitStack):
    """Each kind is started on first use, with one bucket: keepbest."""

    def __init__(self, folder):
        super().__init__()
        self._folder, self._urls, self._ports = folder, {}, self.enter_context(Ports())

    def url(self, kind):
        if kind not in self._urls:
            self._urls[kind] = self._start(kind, self._ports.take())
        return self._urls[kind]

    def _start(self, kind, port):
        commands = {
            "moto": [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)],
            "minio": ["minio", "server", "--quiet", "--address", f"127.0.0.1:{port}", str(self._folder / "minio")],
            "azurite": ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), *AZURITE_OPTIONS],
        }
        environment = os.environ | {
            "HOME": str(self._folder),
            "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
            "AZURITE_ACCOUNTS": f"keepbest:{os.environ.get('AZURE_STORAGE_ACCOUNT_KEY')}",
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        child = Child(commands[kind], grace=1, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        self.callback(child.kill)
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        url = f"http://127.0.0.1:{port}"
        if kind == "azurite":
            _create_container(url)
        else:
            botocore.session.get_session().create_client("s3", endpoint_url=url).create_bucket(Bucket="keepbest")
        return url


class Proxy(http.server.ThreadingHTTPServer):
    """`rule(method, path)` returns None to pass a request on, a status to answer with, or "lose the answer"."""

    daemon_threads = False  # So that closing the server waits for them.
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream.removeprefix("http://")
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.rule = lambda method, path: None
        self.requests, self._connections = [], []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        for connection in self._connections:  # Clients keep them open, and each has a thread here.
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()

    def process_request(self, request, client_address):
        self._connections.append(request)
        super().process_request(request, client_address)

    def handle_error(self, request, client_address):
        """Clients are killed in mid-request on purpose."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        verdict = self.server.rule(self.command, self.path)
        if isinstance(verdict, int):
            code = {200: "Taken", 403: "AccessDenied", 503: "SlowDown"}[verdict]
            self._answer(
                verdict, [("ETag", '"0"')], f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            )
            return
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            headers = {name: value for name, value in self.headers.items() if name.lower() != "expect"}
            if verdict == "ignore conditions":
                headers.pop("If-None-Match", None)
            upstream.request(self.command, self.path, body, headers)
            reply = upstream.getresponse()
            data = reply.read()
        if verdict == "lose the answer":
            self.close_connection = True
        else:
            self._answer(reply.status, reply.getheaders(), data)

    def _answer(self, status, headers, data):
        self.send_response_only(status)
        length = len(data)
        for name, value in headers:
            if name.lower() == "content-length":
                length = value  # An answer to HEAD has a length and no body.
            elif name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(length))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve
