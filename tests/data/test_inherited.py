"""keepbest reads examples, and imports the recipe, before it forks. What that opened must not be shared afterwards."""

import http.server
import os
import socket
import threading

import pytest

from tests.support.projects import same_weights

RECORDS = """
    class Records:
        handle = None
        def __init__(self, points): self.points = points
        def __len__(self): return len(self.points)
        def __getitem__(self, index):
            assert self.read(index) == index, "another example's record"
            return self.points[index]
        def read(self, index):
            {read}
    def dataset(self, split): return self.Records(super().dataset(split))
"""
FROM_FILE = "self.handle.seek(index * 2**14); time.sleep(0.005); return int(self.handle.read(2**14))"


@pytest.fixture
def records(tmp_path):
    (file := tmp_path / "records").write_bytes(b"".join(b"%-16384d" % index for index in range(62)))
    return f"open({str(file)!r}, 'rb')"


def test_a_file_that_is_opened_at_the_first_example_is_each_loaders_own(project, records):
    recipe = project.add(RECORDS.format(read=f"self.handle = self.handle or {records}; {FROM_FILE}"))
    project.train(recipe=recipe, epochs=1, loader_workers=2)
    project.train(recipe=recipe, epochs=1, run="alone")
    assert same_weights(project.weights(), project.weights("alone"))


def test_a_file_that_is_opened_on_import_is_each_workers_own(project, records, said):
    recipe = project.add(RECORDS.format(read=FROM_FILE) + f"    Records.handle = {records}")
    assert project.train(recipe=recipe, epochs=1, workers=2).status == "finished" and "differ" not in said()


@pytest.mark.parametrize("rows", [60, 3000])
def test_an_iterator_over_an_open_file_begins_at_its_start_in_each_loader(project, tmp_path, rows):
    (file := tmp_path / "rows").write_text("".join(f"{index:05}\n" for index in range(rows)))
    recipe = project.add(f"""
    def dataset(self, split):
        from streams import example
        return (example(int(line)) for line in open({str(file)!r})) if split == "train" else super().dataset(split)
""")
    project.train(recipe=recipe, epochs=None, steps=10, loader_workers=2)
    assert project.weights(item="seen")["indices"] == [list(range(at, at + 6)) for at in range(0, 60, 6)]


class Echo(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(self.path) - 1))
        self.end_headers()
        self.wfile.write(self.path[1:].encode())


def test_a_session_makes_a_connection_of_its_own_in_each_loader(project):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        read = f"return int(self.session.get({url!r} + str(index), timeout=20).text)"
        recipe = project.add(
            RECORDS.format(read=read) + "    import requests\n    Records.session = requests.Session()"
        )
        try:
            assert project.train(recipe=recipe, epochs=1, loader_workers=2).status == "finished"
        finally:
            server.shutdown()


def test_the_callers_own_sockets_stay_as_they_were(project):
    recipe = project.add("    import socket; socket.setdefaulttimeout(60)")
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as near:
        try:
            project.train(recipe=recipe, epochs=1, loader_workers=2)
        finally:
            socket.setdefaulttimeout(None)
        with server.accept()[0] as far:
            far.sendall(b"here")
            assert os.get_blocking(near.fileno()) and near.recv(4) == b"here"
