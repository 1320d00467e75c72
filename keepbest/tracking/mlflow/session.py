"""What the publisher's process does for each request. A failure is reported, and never ends the process."""

import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from keepbest.store.aliases import Alias
from keepbest.store.evaluations import read_evaluation
from keepbest.store.finding import survey
from keepbest.store.location import Location
from keepbest.system.events import Channel
from keepbest.tracking.mlflow.client import Mlflow, explain
from keepbest.tracking.mlflow.evaluations import publish_evaluation
from keepbest.tracking.mlflow.registry import publish_alias
from keepbest.tracking.mlflow.runs import RunMirror
from keepbest.tracking.mlflow.sweeps import publish_sweeps
from keepbest.tracking.mlflow.sync import catch_up, mirror_of, notice_dead_runs
from keepbest.tracking.servers.addresses import without_password

_RETRY_SECONDS = 30


class Session:
    def __init__(self) -> None:
        self.channel = Channel(sys.stdout)
        self._mlflow: Any = None
        self._mirrors: dict[str, Any] = {}
        self._announced: str | None = None
        self._retry_at = 0.0

    def attempt(self, work: Callable[[], dict[str, Any]], *, now: bool) -> dict[str, Any]:
        if not now and time.monotonic() < self._retry_at:
            return {}
        try:
            result = work()
        except Exception as error:
            print(without_password(traceback.format_exc()), file=sys.stderr)
            self._mlflow, self._mirrors, self._retry_at = None, {}, time.monotonic() + _RETRY_SECONDS
            self.channel.send("trouble", reason=explain(error))
            return {}
        if self._retry_at:
            self._retry_at = 0
            self.channel.send("recovered")
        return result

    def connect(self) -> Any:
        self._mlflow = self._mlflow or Mlflow(lambda text: self.channel.send("notice", text=text))
        return self._mlflow

    def run(self, uri: str, *, final: bool = True) -> dict[str, Any]:
        if uri not in self._mirrors:
            notice_dead_runs(self.connect(), Location(uri).parent.parent)
            catch_up(self.connect(), Location(uri).parent)
            self._mirrors[uri] = RunMirror(self.connect(), Location(uri))
        mirror = self._mirrors[uri]
        mirror.update(final=final)
        if not final and mirror.url != self._announced:
            self._announced = mirror.url
            self.channel.send("link", url=mirror.url)
        return {"run": mirror.url}

    def evaluation(self, uri: str, folder: str) -> dict[str, Any]:
        self.run(uri)
        mirror = self._mirrors[uri]
        stored = read_evaluation(mirror.run, Location(folder))
        assert stored is not None
        return dict(publish_evaluation(self.connect(), mirror, stored))

    def alias(self, storage: str, experiment: str, name: str) -> dict[str, Any]:
        mlflow = self.connect()
        return publish_alias(mlflow, Alias(Location(storage), experiment, name), lambda run: mirror_of(mlflow, run))

    def trial(self, uri: str) -> dict[str, Any]:
        self._mirrors[uri] = self._mirrors.get(uri) or RunMirror(self.connect(), Location(uri))
        self._mirrors[uri].update(final=True)
        return {}

    def sweep(self, uri: str, name: str) -> dict[str, Any]:
        runs = survey(Location(uri), f"{name}-*").runs
        for run in (run for run in runs if run.state.trial and run.state.trial.sweep == name):
            if (
                (mirror := self._mirrors.get(run.folder.uri)) is None
                or mirror.run is None
                or mirror.run.state != run.state
            ):
                self.trial(run.folder.uri)
        return {"run": publish_sweeps(self.connect(), runs).get(name)}

    def changes(self, uri: str) -> dict[str, Any]:
        catch_up(self.connect(), Location(uri))
        return {}

    def check(self) -> dict[str, Any]:
        self.connect().client.search_experiments(max_results=1)
        return {}
