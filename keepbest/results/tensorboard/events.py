"""What a run has logged, as the records of an event file."""

import itertools
import re
import struct
import time
from collections.abc import Iterator
from typing import Any

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.types_pb2 import DT_STRING

from keepbest.store.curves import Logged
from keepbest.store.location import Location
from keepbest.store.media import Bins, Media


def opening() -> bytes:
    """A TensorBoard that has read the run's earlier file forgets that when it meets this start."""
    start = Event(wall_time=time.time(), step=0, session_log=SessionLog(status=SessionLog.START))
    return _record(Event(wall_time=time.time(), file_version="brain.Event:2")) + _record(start)


def records(run: Location, logged: Logged) -> Iterator[bytes]:
    points = sorted((step, name, value, when) for name, some in logged.curves.items() for step, value, when in some)
    for step, same in itertools.groupby(points, lambda point: point[0]):
        event = Event(step=step)
        for _, name, value, event.wall_time in same:
            event.summary.value.add(tag=name, simple_value=value)
        yield _record(event)
    for media in logged.media:
        if (data := media.read(run)) is not None:
            event = Event(step=media.step, wall_time=media.time)
            _fill(event.summary.value.add(tag=media.name), media, data)
            yield _record(event)


def _fill(value: Any, media: Media, data: bytes) -> None:
    if media.kind == "image":
        value.image.width, value.image.height = struct.unpack_from(">II", data, 16)  # From the PNG's header.
        value.image.encoded_image_string = data
    elif media.kind == "text":
        # TensorBoard takes text for Markdown, and shows only a block of code as it is.
        fence = b"`" * max(3, max(map(len, re.findall(b"`+", data)), default=0) + 1)
        value.metadata.plugin_data.plugin_name, value.tensor.dtype = "text", DT_STRING
        value.tensor.string_val.append(b"\n".join([fence, data, fence]))
    else:
        bins = Bins.parse(data, media.file)
        value.histo.min, value.histo.max, value.histo.num = bins.low, bins.high, sum(bins.counts)
        value.histo.bucket_limit.extend(bins.edges[1:])
        value.histo.bucket.extend(bins.counts)


def _record(event: Any) -> bytes:
    """TensorBoard's own writer works its checksums out in Python, which takes a second for a large image."""
    data = event.SerializeToString()
    return b"".join(part + _masked_checksum(part) for part in (struct.pack("<Q", len(data)), data))


def _masked_checksum(data: bytes) -> bytes:
    plain = google_crc32c.value(data)
    return struct.pack("<I", ((plain >> 15 | plain << 17) + 0xA282EAD8) & 0xFFFFFFFF)
