import socket

import pytest

from keepbest.system.processes import reserved_port


def test_a_reserved_port_stays_taken_until_its_server_listens():
    address = "127.0.0.1", reserved_port()
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(address)
    with (
        socket.create_server(address) as server,
        socket.create_connection(address) as client,
        server.accept()[0] as accepted,
    ):
        assert accepted.getpeername() == client.getsockname()
