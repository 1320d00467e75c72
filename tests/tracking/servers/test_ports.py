"""Nobody else can listen on a server's port while it starts, and so be taken for it."""

import socket
from urllib.parse import urlsplit

import pytest

from keepbest.errors import InputError
from keepbest.tracking.servers import passwords, start


def test_a_servers_port_is_taken_from_the_moment_that_it_starts():
    server = start.start_mlflow(0, passwords.new_credentials())
    try:
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", urlsplit(server.url).port))
    finally:
        server.child.kill()


def test_a_port_that_another_has_taken_is_refused_before_anything_is_sent_to_it():
    with socket.create_server(("127.0.0.1", 0)) as other:
        other.setblocking(False)
        with pytest.raises(InputError, match="is not free"):
            start.start_prefect(other.getsockname()[1])
        with pytest.raises(BlockingIOError):
            other.accept()
