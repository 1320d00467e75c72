"""Metric history, in numbered segments per attempt, so that a follower reads each point once."""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from keepbest.store.documents import Document
from keepbest.store.location import Location
from keepbest.store.names import attempt_tag
from keepbest.store.records import RunState


class Point(NamedTuple):
    step: int
    value: float
    time: float


Curves = dict[str, list[Point]]


class Segment(Document):
    curves: dict[str, list[tuple[int, float, float]]]
    run: str | None = None  # The run's id. The writer of a deleted run may leave a segment in its successor.


def segment_file(run: Location, attempt: int, number: int) -> Location:
    return run / f"curves/{attempt_tag(attempt)}-{number:06d}.json"


def write_segment(run: Location, run_id: str, attempt: int, number: int, curves: Curves) -> bool:
    """False if the number is another run's. A segment that is already there, as it is, counts as written."""
    plain = {name: [tuple(point) for point in points] for name, points in curves.items()}
    file, data = segment_file(run, attempt, number), Segment.model_construct(curves=plain, run=run_id).to_bytes()
    return file.create(data) or file.read() == data


def read_segment(run: Location, run_id: str, attempt: int, number: int) -> Curves | None:
    file = segment_file(run, attempt, number)
    data = file.read_if_present()
    if data is None:
        return None
    segment = Segment.parse(data, file)
    curves = segment.curves if segment.run in (None, run_id) else {}
    return {name: [Point(*point) for point in points] for name, points in curves.items()}


def read_history(run: Location, state: RunState) -> Curves:
    """Every metric by step. A step that was replayed after a resume appears once."""
    found = (re.fullmatch(r"a(\d+)-(\d+)\.json", name) for name in (run / "curves").names())
    keys = sorted((int(match[1]), int(match[2])) for match in found if match)
    with ThreadPoolExecutor(16) as pool:
        segments = pool.map(lambda key: read_segment(run, state.id, *key) or {}, keys)
        return merge(current(segment, attempt, state) for (attempt, _), segment in zip(keys, segments, strict=True))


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
