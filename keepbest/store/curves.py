"""What a run has logged, in numbered segments per attempt, so that a follower reads each point once."""

import array
import base64
import logging
import math
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

from pydantic import model_validator

from keepbest.errors import InvalidFileError
from keepbest.store.documents import Document, Record
from keepbest.store.location import Location
from keepbest.store.media import Media
from keepbest.store.names import attempt_tag
from keepbest.store.records import RunState

log = logging.getLogger(__name__)

_AT_ONCE = 16


class Point(NamedTuple):
    step: int
    value: float
    time: float


Curves = dict[str, list[Point]]


class Logged(NamedTuple):
    curves: Curves
    media: list[Media]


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
    media: list[Media] = []
    run: str | None = None  # The run's id. The writer of a deleted run may leave a segment in its successor.


def segment_file(run: Location, attempt: int, number: int) -> Location:
    return run / f"curves/{attempt_tag(attempt)}-{number:06d}.json"


def write_segment(
    run: Location, run_id: str, attempt: int, number: int, curves: Curves, media: Sequence[Media] = ()
) -> bool:
    """False if the number is another run's. A segment that is already there, as it is, counts as written."""
    blocks: dict[tuple[int, ...], Block] = {}
    for name, points in curves.items():
        if (steps := tuple(point.step for point in points)) not in blocks:
            blocks[steps] = Block(steps=list(steps), times=[point.time for point in points], values={})
        blocks[steps].values[name] = _packed([point.value for point in points])
    file = segment_file(run, attempt, number)
    data = Segment(blocks=[*blocks.values()], media=list(media), run=run_id).to_bytes()
    return file.create(data) or file.read() == data


def read_segment(
    run: Location, state: RunState, attempt: int, number: int, wanted: Callable[[str], bool] = lambda name: True
) -> Logged | None:
    """Without what a later attempt has superseded. `wanted` chooses among the curves."""
    if (segment := _segment(run, attempt, number)) is None:
        return None
    if segment.run not in (None, state.id):
        return Logged({}, [])
    last, curves = last_step_of(attempt, state), _curves_in(segment, wanted)
    if last < math.inf:
        curves = {name: [point for point in points if point.step <= last] for name, points in curves.items()}
    return Logged(curves, [one for one in segment.media if one.step <= last])


def segments_of(run: Location) -> list[tuple[int, int]]:
    """The attempt and number of each, in order."""
    found = (re.fullmatch(r"a(\d+)-(\d+)\.json", name) for name in (run / "curves").names())
    return sorted((int(match[1]), int(match[2])) for match in found if match)


def read_segments(
    run: Location, state: RunState, keys: Sequence[tuple[int, int]], wanted: Callable[[str], bool] = lambda name: True
) -> Logged:
    """By name and step. A step that was replayed after a resume appears once."""

    def in_order() -> Iterator[Logged]:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            for some in (keys[start : start + _AT_ONCE] for start in range(0, len(keys), _AT_ONCE)):
                yield from filter(None, pool.map(lambda key: read_segment(run, state, key[0], key[1], wanted), some))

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


def _curves_in(segment: Segment, wanted: Callable[[str], bool]) -> Curves:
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


def last_step_of(attempt: int, state: RunState) -> float:
    """What an attempt logged beyond this step is superseded."""
    if any(other.number == attempt and (other.withdrawn or other.bypassed) for other in state.attempts):
        return -1
    resumes = (later.from_step for later in state.attempts if later.number > attempt)
    return min((step for step in resumes if step is not None), default=math.inf)


def merge(segments: Iterable[Logged]) -> Logged:
    """Of two entries with one name and step, the later counts."""
    by_step: dict[str, dict[int, Point]] = {}
    media: dict[tuple[str, int], Media] = {}
    for segment in segments:
        for name, points in segment.curves.items():
            by_step.setdefault(name, {}).update((point.step, point) for point in points)
        media |= {(one.name, one.step): one for one in segment.media}
    curves = {name: sorted(points.values()) for name, points in sorted(by_step.items()) if points}
    return Logged(curves, [media[key] for key in sorted(media)])
