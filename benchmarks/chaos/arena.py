"""What all rounds share: the project, the stores' servers, the unbroken endings and the counts."""

import contextlib
import dataclasses
import itertools
import os
import signal
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.chaos.census import Census
from benchmarks.chaos.commands import Command, start_fork_server, wait_for
from benchmarks.chaos.endings import Ending, read_ending
from benchmarks.chaos.verdicts import Tally
from benchmarks.chaos.workloads import Workload, make_project
from keepbest.store.location import Location
from keepbest.system.startup import SAME_HASHES
from tests.support.isolation import isolate
from tests.support.ports import Ports
from tests.support.s3 import Servers

PROGRAMS = {"minio": "minio", "azurite": "azurite-blob"}
FLOW_VARIABLES = {"TOY_STEP_SECONDS": "0.04"}
STORES = ("folder", *PROGRAMS)


def pointing_at(store: str, url: str) -> dict[str, str]:
    return {"AZURE_STORAGE_ENDPOINT": f"{url}/keepbest"} if store == "azurite" else {"AWS_ENDPOINT_URL": url}


class Arena:
    def __init__(self, folder: Path, stores: Collection[str], stack: contextlib.ExitStack) -> None:
        self.project, self.tally = folder / "project", Tally()
        self._folder, self._numbers = folder, itertools.count()
        self._unbroken: dict[Workload, Ending] = {}
        make_project(self.project)
        for name in ("logs", "scratch"):
            (folder / name).mkdir()
        isolate()
        os.environ.update(SAME_HASHES, KEEPBEST_HOME=str(folder / "home"))
        servers = stack.enter_context(Servers(folder))
        self.urls: dict[str, str] = {store: servers.url(store) for store in stores if store in PROGRAMS}
        for store, url in self.urls.items():
            os.environ.update(pointing_at(store, url))
        start_fork_server()
        self.census = Census()
        stack.callback(self.census.end_strays)

    def new_storage(self, store: str) -> Location:
        roots = {"folder": f"{self._folder}/stores", "minio": "s3://keepbest", "azurite": "az://keepbest"}
        return Location(f"{roots[store]}/{next(self._numbers)}")

    def storage_for(self, workload: Workload, store: str) -> Location:
        storage = self.new_storage(store)
        if workload.is_night:
            self.fork(workload.first_night(self.project, storage.uri), {}).expect(0)
        return storage

    @contextlib.contextmanager
    def beside_up(self) -> Iterator[None]:
        """Flows that are launched meanwhile use its servers, and their drivers are forks of its ready process."""
        with Ports() as ports:
            chosen = ("--prefect-port", str(ports.take()), "--mlflow-port", str(ports.take()))
            up = self.launch(["up", *chosen], FLOW_VARIABLES)
            try:
                wait_for(lambda: up.has_ended or "Ctrl-C" in up.output, "keepbest up")
                wait_for((self._folder / "flows-home/up/ready").exists, "the ready process of keepbest up")
                with self.census.allowing(up.family()):
                    yield
            finally:
                os.kill(up.pid, signal.SIGTERM)
                up.wait()
        self.census.check(60)

    def fork(
        self, arguments: Sequence[str], environment: Mapping[str, str], fault: tuple[int, str] | None = None
    ) -> Command:
        scratch = {"TMPDIR": str(self._folder / "scratch")}
        return Command(arguments, {**scratch, **environment}, self._new_log(), is_forked=True, fault=fault)

    def launch(self, arguments: Sequence[str], environment: Mapping[str, str]) -> Command:
        """With a home of its own, or a flow would publish every inline run to MLflow."""
        home = {"KEEPBEST_HOME": str(self._folder / "flows-home")}
        return Command(arguments, {**home, **environment}, self._new_log(), is_forked=False)

    def unbroken(self, workload: Workload) -> Ending:
        """Inline and in a folder, whatever it is compared with."""
        workload = dataclasses.replace(workload, background=True)
        if workload not in self._unbroken:
            storage = self.storage_for(workload, "folder")
            self.fork([*workload.arguments(self.project, storage.uri), "--inline"], {}).expect(0)
            self._unbroken[workload] = read_ending(storage, workload)
        return self._unbroken[workload]

    def _new_log(self) -> Path:
        return self._folder / f"logs/{next(self._numbers)}.log"
