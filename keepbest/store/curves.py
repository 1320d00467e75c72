"""Metric history, in numbered segments per attempt, so that a follower reads each point once."""

import array
import base64
import logging
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

from pydantic import model_validator

from keepbest.errors import InvalidFileError
from keepbest.store.documents import Document, Record
from keepbest.store.location import Location
from keepbest.store.names import attempt_tag
from keepbest.store.records import RunState

log = logging.getLogger(__name__)

_AT_ONCE = 16


class Point(NamedTuple):
    step: int
    value: float
    time: float


Curves = dict[str, list[Point]]


class Block(Record):
    """Metrics that were logged at the same steps."""

    steps: list[int]
    times: list[float]
    values: dict[str, str]  # Base64 of little-endian floats: of 32 bits where those are exact, else of 64.

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        sizes = {len(base64.b64decode(text)) for text in self.values.values()}
        if len(self.times) != len(self.steps) or sizes - {4 * len(self.steps), 8 * len(self.steps)}:
            raise ValueError("its values and its steps differ in number")
        return self


class Segment(Document):
    curves: dict[str, list[tuple[int, float, float]]] = {}  # Only format 1 has these, in place of `blocks`.
    blocks: list[Block] = []
    run: str | None = None  # The run's id. The writer of a deleted run may leave a segment in its successor.


def segment_file(run: Location, attempt: int, number: int) -> Location:
    return run / f"curves/{attempt_tag(attempt)}-{number:06d}.json"


def write_segment(run: Location, run_id: str, attempt: int, number: int, curves: Curves) -> bool:
    """False if the number is another run's. A segment that is already there, as it is, counts as written."""
    blocks: dict[tuple[int, ...], Block] = {}
    for name, points in curves.items():
        if (steps := tuple(point.step for point in points)) not in blocks:
            blocks[steps] = Block(steps=list(steps), times=[point.time for point in points], values={})
        blocks[steps].values[name] = _packed([point.value for point in points])
    file, data = segment_file(run, attempt, number), Segment(blocks=[*blocks.values()], run=run_id).to_bytes()
    return file.create(data) or file.read() == data


def read_segment(run: Location, run_id: str, attempt: int, number: int) -> Curves | None:
    segment = _segment(run, attempt, number)
    return None if segment is None else _curves_in(segment, run_id, lambda name: True)


def segments_of(run: Location) -> list[tuple[int, int]]:
    """The attempt and number of each, in order."""
    found = (re.fullmatch(r"a(\d+)-(\d+)\.json", name) for name in (run / "curves").names())
    return sorted((int(match[1]), int(match[2])) for match in found if match)


def read_history(run: Location, state: RunState, wanted: Callable[[str], bool]) -> Curves:
    """These metrics by step. A step that was replayed after a resume appears once."""

    def in_order() -> Iterator[Curves]:
        keys = segments_of(run)
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            for some in (keys[start : start + _AT_ONCE] for start in range(0, len(keys), _AT_ONCE)):
                for (attempt, _), segment in zip(some, pool.map(lambda key: _segment(run, *key), some), strict=True):
                    yield current(_curves_in(segment, state.id, wanted), attempt, state) if segment else {}

    return merge(in_order())


def run_id_in(run: Location) -> str | None:
    """As the newest segment that can be read has it."""
    segments = (_segment(run, *key) for key in reversed(segments_of(run)))
    return next((segment.run for segment in segments if segment and segment.run), None)


def _segment(run: Location, attempt: int, number: int) -> Segment | None:
    file = segment_file(run, attempt, number)
    data = file.read_if_present()
    try:
        return None if data is None else Segment.parse(data, file)
    except InvalidFileError as error:
        log.warning("%s The curves have a gap there.", error)
        return Segment()


def _curves_in(segment: Segment, run_id: str, wanted: Callable[[str], bool]) -> Curves:
    if segment.run not in (None, run_id):
        return {}
    return {name: [Point(*point) for point in points] for name, points in segment.curves.items() if wanted(name)} | {
        name: list(map(Point, block.steps, _unpacked(text, len(block.steps)), block.times))
        for block in segment.blocks
        for name, text in block.values.items()
        if wanted(name)
    }


def _packed(values: list[float]) -> str:
    is_narrow = all(a == b or a != a for a, b in zip(values, array.array("f", values), strict=True))
    return base64.b64encode(struct.pack(f"<{len(values)}{'f' if is_narrow else 'd'}", *values)).decode()


def _unpacked(text: str, count: int) -> tuple[float, ...]:
    data = base64.b64decode(text)
    return struct.unpack(f"<{count}{'f' if len(data) == 4 * count else 'd'}", data)


def current(curves: Curves, attempt: int, state: RunState) -> Curves:
    """Without the points that a later attempt has superseded."""
    if any(other.number == attempt and other.withdrawn for other in state.attempts):
        return {}
    resumes = [later.from_step for later in state.attempts if later.number > attempt and later.from_step is not None]
    if not resumes:
        return curves
    last = min(resumes)
    return {name: [point for point in points if point.step <= last] for name, points in curves.items()}


def merge(segments: Iterable[Curves]) -> Curves:
    by_step: dict[str, dict[int, Point]] = {}
    for name, point in _points(segments):
        by_step.setdefault(name, {})[point.step] = point
    return {name: sorted(points.values()) for name, points in sorted(by_step.items())}


def _points(segments: Iterable[Curves]) -> Iterator[tuple[str, Point]]:
    return ((name, point) for segment in segments for name, points in segment.items() for point in points)
