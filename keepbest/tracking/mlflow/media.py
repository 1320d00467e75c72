"""A run's text, images and histograms, as artifacts. MLflow has no histograms, so those are pictures too."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from keepbest.results.pictures import fitted, picture_of
from keepbest.store.location import Location
from keepbest.store.media import Media
from keepbest.tracking.mlflow import names
from keepbest.tracking.mlflow.client import Mlflow, milliseconds

# Users may add artifacts of their own. The names of images are the ones that MLflow's pages look for.
_OURS = re.compile(
    r"(images/.+)\+timestamp\+\d+\+keepbest-\w+(?:\.png|\+compressed\.webp)|(text/.+/step-\d+)\.[0-9a-f]{16}\.txt"
)
_PREVIEW_SIDE = 512


class MediaMirror:
    """An artifact's name has its step and its content, so a listing tells what is missing and what is superseded."""

    def __init__(self, mlflow: Mlflow, run: Any, folder: Location) -> None:
        self._mlflow, self._run, self._folder = mlflow, run, folder
        self._there: dict[str, set[str]] | None = None  # By name and step.

    def add(self, media: Iterable[Media]) -> None:
        for one in media:
            paths = _paths(one)
            there = self._listing().setdefault(_place(paths[0]), set())
            if not there.issuperset(paths) and (data := one.read(self._folder)) is not None:
                self._delete(there - set(paths))
                self._upload(one, data, paths)
                there.clear()
                there.update(paths)

    def keep_only(self, media: Iterable[Media]) -> None:
        for place in self._listing().keys() - {_place(_paths(one)[0]) for one in media}:
            self._delete(self._listing().pop(place))

    def _listing(self) -> dict[str, set[str]]:
        if self._there is None:
            there: dict[str, set[str]] = {}
            for path in filter(_OURS.fullmatch, self._files(None)):
                there.setdefault(_place(path), set()).add(path)
            self._there = there
        return self._there

    def _files(self, folder: str | None) -> Iterator[str]:
        for found in self._mlflow.client.list_artifacts(self._run.info.run_id, folder):
            if not found.is_dir:
                yield found.path
            elif folder or found.path in ("images", "text"):
                yield from self._files(found.path)

    def _upload(self, media: Media, data: bytes, paths: list[str]) -> None:
        contents, client, run_id = [data], self._mlflow.client, self._run.info.run_id
        if media.kind != "text":
            picture = picture_of(media, data)
            whole = data if media.kind == "image" else fitted(picture, max(picture.size), "png")
            contents = [whole, fitted(picture, _PREVIEW_SIDE, "webp")]
            if "mlflow.loggedImages" not in self._run.data.tags:
                client.set_tag(run_id, "mlflow.loggedImages", "True")
                self._run = client.get_run(run_id)
        with tempfile.TemporaryDirectory() as temporary:
            for path, content in zip(paths, contents, strict=True):
                folder, _, name = path.rpartition("/")
                Path(temporary, name).write_bytes(content)
                client.log_artifact(run_id, str(Path(temporary, name)), folder)
        self._mlflow.changes += 1

    def _delete(self, paths: Iterable[str]) -> None:
        for path in paths:
            try:
                get_artifact_repository(self._run.info.artifact_uri, self._mlflow.uri).delete_artifacts(path)
                self._mlflow.changes += 1
            except MlflowException as error:  # A server may let an account add artifacts, and not delete them.
                if error.get_http_status_code() != 403:
                    raise
                self._mlflow.tell(f"MLflow does not let this account delete {path}, which a resume has superseded.")


def _paths(media: Media) -> list[str]:
    key = names.artifact(media.name)
    if media.kind == "text":
        return [f"text/{key}/step-{media.step:08d}.{media.digest}.txt"]
    stem = f"images/{key}+step+{media.step}+timestamp+{milliseconds(media.time)}+keepbest-{media.digest}"
    return [f"{stem}.png", f"{stem}+compressed.webp"]


def _place(path: str) -> str:
    found = _OURS.fullmatch(path)
    assert found is not None
    return found[1] or found[2]
