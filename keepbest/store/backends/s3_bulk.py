"""Tensor files to and from S3, straight between a socket and tensor memory.

s3fs moves every byte through one event loop in small pieces, which makes it three times slower than the
network. These are the same requests on botocore's blocking client, which threads can run side by side.
The client is made from the s3fs file system's own settings.
"""

import bisect
import io
import itertools
from collections.abc import Sequence
from typing import Any

import botocore.session
from botocore import UNSIGNED
from botocore.config import Config

from keepbest.internals.s3fs import client_options
from keepbest.store.backends.base import Chunks

_READ_BYTES = 2**20  # Small enough to stay in the processor's cache on its way.


class BulkClient:
    def __init__(self, fs: Any) -> None:
        options = client_options(fs) | ({"signature_version": UNSIGNED} if fs.anon else {})
        if "read_timeout" not in fs.config_kwargs:  # Megabytes may still be on their way when the wait begins.
            options["read_timeout"] = 60
        session = botocore.session.Session(profile=fs.kwargs.get("profile"))
        # S3 checks an upload by its CRC32, or by its signature where that is off. The manifest checks a download.
        checksums = options.get("request_checksum_calculation") or session.get_config_variable(
            "request_checksum_calculation"
        )
        options["s3"] = {"payload_signing_enabled": checksums == "when_required", **options.get("s3", {})}
        options["response_checksum_validation"] = "when_required"
        given = {
            "aws_access_key_id": fs.key,
            "aws_secret_access_key": fs.secret,
            "aws_session_token": fs.token,
            "endpoint_url": fs.endpoint_url,
            "use_ssl": fs.use_ssl,
        }
        config = Config(**{name: value for name, value in options.items() if name in Config.OPTION_DEFAULTS})
        self._client = session.create_client("s3", config=config, **given | fs.client_kwargs)
        self._fs = fs

    def put(self, where: dict[str, str], chunks: Chunks) -> None:
        body = _Joined(chunks)
        self._call("PutObject", self._client.put_object, **where, Body=body, ContentLength=body.size)

    def get_into(self, where: dict[str, str], buffers: Sequence[memoryview]) -> bool:
        reply = self._call("GetObject", self._client.get_object, **where)
        with reply["Body"]:
            if reply["ContentLength"] != sum(map(len, buffers)):
                return False
            for buffer in buffers:
                while buffer:
                    chunk = reply["Body"].read(min(len(buffer), _READ_BYTES))  # Raises if the answer ends early.
                    buffer[: len(chunk)] = chunk
                    buffer = buffer[len(chunk) :]
        return True

    def _call(self, operation: str, method: Any, **arguments: Any) -> Any:
        accepted = self._client.meta.service_model.operation_model(operation).input_shape.members
        extra = self._fs.s3_additional_kwargs | self._fs.req_kw  # Such as server-side encryption.
        return method(**{name: value for name, value in extra.items() if name in accepted}, **arguments)


class _Joined(io.RawIOBase):
    """Chunks of memory as one file that can be read again, as a checksum and a retry need."""

    def __init__(self, chunks: Chunks) -> None:
        self._chunks = [memoryview(chunk) for chunk in chunks]
        self._starts = [0, *itertools.accumulate(map(len, chunks))]
        self.size = self._starts[-1]
        self._position = 0

    def read(self, size: int = -1) -> bytes:
        end = self.size if size < 0 else min(self.size, self._position + size)
        parts = []
        while self._position < end:
            index = bisect.bisect_right(self._starts, self._position) - 1
            parts.append(self._chunks[index][self._position - self._starts[index] : end - self._starts[index]])
            self._position += len(parts[-1])
        return b"".join(parts)

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
