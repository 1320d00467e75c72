"""A job is followed to its end, whatever happens to the connection that carries its log."""

import asyncio
import types

import pytest

from keepbest.executors.launch import submit


class Cluster:
    """Each connection gives the log so far and then meets its fate. The job ends with the last of them."""

    def __init__(self, *fates, refusals=0):
        self.fates, self.refusals, self.log = list(fates), refusals, "first\nsec"

    async def tail_job_logs(self, job):
        fate = self.fates.pop(0) if self.fates else "closed"
        yield self.log
        await asyncio.sleep({"quiet, then cut": 0.15, "dead": 3600}.get(fate, 0))
        if fate != "closed":
            raise ConnectionResetError

    def get_job_info(self, job):
        if (refusals := self.refusals) > 0:
            self.refusals = refusals - 1
            raise ConnectionError
        return types.SimpleNamespace(status=types.SimpleNamespace(is_terminal=lambda: not self.fates), message="")

    def get_job_logs(self, job):
        return self.log + "ond\n"


@pytest.fixture(autouse=True)
def hurry(monkeypatch):
    for name, seconds in (("OUTAGE_SECONDS", 0.1), ("_QUIET_SECONDS", 0.3), ("_POLL_SECONDS", 0.001)):
        monkeypatch.setattr(submit, name, seconds)


@pytest.mark.parametrize("fate", ["quiet, then cut", "dead"])
def test_silence_is_no_outage_and_each_line_comes_once(fate):
    lines = []
    ending = submit.Follower(Cluster(fate, "cut", "closed", refusals=1), "job", lines.append).follow()
    assert ending.startswith("ended as") and lines == ["first\n", "second\n"]


def test_a_cluster_that_stays_away_is_given_up():
    assert "could not be reached" in submit.Follower(Cluster(refusals=10**9), "job", print).follow()
