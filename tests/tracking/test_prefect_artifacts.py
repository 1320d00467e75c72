"""Prefect's artifacts, against a stand-in for a server whose database is busy."""

from tests.support.commands import command

SCRIPT = """
import http.server, os, threading, time, uuid

class Busy(http.server.BaseHTTPRequestHandler):
    answers = [204, 503, 503]
    def do_DELETE(self):
        self.send_response(self.answers.pop())
        self.end_headers()

server = http.server.HTTPServer(("127.0.0.1", 0), Busy)
threading.Thread(target=server.serve_forever, daemon=True).start()
os.environ["PREFECT_API_URL"] = f"http://127.0.0.1:{server.server_port}/api"
os.environ |= {"PREFECT_CLIENT_CSRF_SUPPORT_ENABLED": "false", "PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED": "false"}
from keepbest.tracking.prefect.artifacts import delete_artifact

time.sleep = (waits := []).append
delete_artifact(uuid.uuid4())
print(Busy.answers, waits)
"""


def test_a_refused_deletion_is_tried_again_without_a_long_wait(tmp_path):
    outcome = command("-c", SCRIPT, program="python", cwd=tmp_path, PREFECT_HOME=tmp_path)
    assert outcome.out.strip() == "[] [0.1, 0.1]", outcome.err
