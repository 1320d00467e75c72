"""What `monitor` has found of an alias's holder, day by day."""

import logging
import re
from datetime import datetime
from typing import Any

from keepbest.errors import InvalidFileError
from keepbest.store.aliases import Alias, Holder
from keepbest.store.documents import Document
from keepbest.store.finding import each
from keepbest.store.location import Location
from keepbest.store.runs import json_numbers

log = logging.getLogger(__name__)

_DAYS = 366  # The history is read for this many of the days that have a record.


class Health(Document):
    as_of: datetime
    holder: Holder
    evaluation: str
    metrics: dict[str, float]
    missed_floors: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "as_of": self.as_of.isoformat(),
            "holder": str(self.holder),
            "healthy": not self.missed_floors,
            "missed_floors": list(self.missed_floors),
            "metrics": json_numbers(self.metrics),
        }


def keep_health(alias: Alias, health: Health) -> None:
    """A day's last check replaces its earlier ones."""
    (_folder(alias) / f"{health.as_of.date().isoformat()}.json").replace(health.to_bytes())


def health_history(alias: Alias) -> list[Health]:
    """Oldest first."""

    def read(name: str) -> Health | None:
        try:
            return Health.parse((folder / name).read(), folder / name)
        except InvalidFileError as error:
            log.warning("A day is left out of the history. %s", error)
            return None

    folder = _folder(alias)
    names = sorted(name for name in folder.names() if re.fullmatch(r"\d{4}-\d\d-\d\d\.json", name))
    return list(filter(None, each(folder, read, names[-_DAYS:])))


def _folder(alias: Alias) -> Location:
    return alias.journal.folder.parent / "health"
