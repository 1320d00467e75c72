"""The run's copies of the small files that its recipe reads beside its code."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from keepbest.errors import listing
from keepbest.recipe.data_stamps import stamps_of
from keepbest.recipe.importing import UsersCode
from keepbest.recipe.private_files import private_among
from keepbest.recipe.source import source_checksum, tell_of_withheld
from keepbest.store.manifest import OpenedFile
from keepbest.store.records import opened_path
from keepbest.system.secrets import holds_secret
from keepbest.training.assignment import Assignment

log = logging.getLogger(__name__)


class OpenedCopies:
    def __init__(self, job: Assignment, code: UsersCode) -> None:
        self._job, self._code = job, code
        self._stored: dict[str, OpenedFile] = {}

    def data_stamps(self, of_examples: Iterable[str]) -> dict[str, str]:
        """Of what the recipe has read so far, and `of_examples`. Files that count as code are compared as such."""
        root, opened, code = self._code.root, self._code.opened, self._job.start.code
        small = opened.small_files(root, _absolute_paths(self._job.config.params)) if root else {}
        as_code = {*(code.files if code else ()), *(path for path, is_data in small.items() if not is_data)}
        return stamps_of([*opened.inputs(), *of_examples], root, as_code)

    def store(self) -> dict[str, OpenedFile]:
        """On rank 0, before a save. Returns the manifest's list."""
        root, code = self._code.root, self._job.start.code
        if root is None or code is None:
            return {}
        # What a parameter names is data, and a copy could not stand in for it.
        found = self._code.opened.small_files(root, _absolute_paths(self._job.config.params))
        news, withheld = [], []
        for path, is_data in found.items():
            if path in code.files:
                continue
            if self._code.opened.was_read_again(root / path) or path not in self._stored:
                content = (root / path).read_bytes()
                checksum = source_checksum(content)
                if path not in self._stored or self._stored[path].checksum != checksum:
                    if holds_secret(content) or private_among(root, [path]):
                        withheld.append(path)
                    else:
                        (self._job.folder / opened_path(path, checksum)).create(content)
                        news.append(path)
                self._stored[path] = OpenedFile(checksum=checksum, is_data=is_data)
        if news:
            log.info("The recipe reads %s, so the run keeps a copy.", listing(news, 5))
        tell_of_withheld(withheld)
        return {path: self._stored[path] for path in found if path in self._stored}


def _absolute_paths(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _absolute_paths(inner)
    elif isinstance(value, str) and value.startswith("/") and len(value) > 1:
        yield value
