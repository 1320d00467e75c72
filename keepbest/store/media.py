"""Text, images and histograms that a run has logged. Each is a file, which a segment of the curves lists."""

import io
import logging
import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from keepbest.store.documents import Record, checksum, storable
from keepbest.store.location import Location
from keepbest.store.names import MEDIA_FILE, attempt_tag
from keepbest.system.secrets import redact

log = logging.getLogger(__name__)

Kind = Literal["text", "image", "histogram"]
_KINDS: dict[str, Kind] = {"txt": "text", "png": "image", "json": "histogram"}


class Bins(Record):
    """Of equal width, from the lowest finite value to the highest."""

    low: float
    high: float
    counts: list[int]
    not_finite: int

    @property
    def edges(self) -> list[float]:
        shares = (number / len(self.counts) for number in range(len(self.counts) + 1))
        return [self.low * (1 - share) + self.high * share for share in shares]


class Unsaved(NamedTuple):
    name: str
    step: int
    time: float
    content: Any  # Text, `Bins`, or an array of bytes by row, column and channel.


class Media(Record):
    name: str
    step: int
    time: float
    file: Annotated[str, Field(pattern=f"^{MEDIA_FILE}$")]

    @property
    def kind(self) -> Kind:
        return _KINDS[self.file.rpartition(".")[2]]

    @property
    def digest(self) -> str:
        return self.file.rpartition("-")[2].partition(".")[0]

    def read(self, run: Location) -> bytes | None:
        """None for a file that is missing or damaged, since all else of the run is still worth seeing."""
        data = (run / self.file).read_if_present()
        if data is not None and checksum([data]).startswith(self.digest):
            return data
        log.warning("%s is missing or damaged, so step %d has no %s there.", run / self.file, self.step, self.kind)
        return None


def write_media(run: Location, attempt: int, unsaved: Unsaved) -> Media:
    name, step, time, content = unsaved
    if isinstance(content, str):
        suffix, data = "txt", storable(redact(content)).encode()
    elif isinstance(content, Bins):
        suffix, data = "json", content.to_bytes()
    else:
        from PIL import Image

        picture = Image.fromarray(content[..., 0] if content.shape[2] == 1 else content)
        picture.save(file := io.BytesIO(), "png", compress_level=1)  # The cores are for training.
        suffix, data = "png", file.getvalue()
    path = f"media/{attempt_tag(attempt)}-s{step:08d}-{checksum([data])[:16]}.{suffix}"
    (run / path).create(data)  # One that is there already has the same content.
    return Media(name=name, step=step, time=time, file=path)


def attempt_and_step(path: str) -> tuple[int, int] | None:
    """None for any other file of a run."""
    found = re.fullmatch(MEDIA_FILE, path)
    return (int(found[1]), int(found[2])) if found else None
