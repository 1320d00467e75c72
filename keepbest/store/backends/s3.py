"""S3 as the store: uncached, one request per operation, and with one retry policy."""

import itertools
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import aiohttp
import fsspec
from botocore import exceptions as boto
from fsspec.asyn import sync

from keepbest.errors import InputError
from keepbest.store.backends.base import Backend, Chunks
from keepbest.store.backends.s3_bulk import BulkClient
from keepbest.system.home import seconds_setting

T = TypeVar("T")

# A wrong address should fail fast, while an outage in mid-run deserves patience.
_PATIENCE_BEFORE_FIRST_ANSWER = 3.0
_PATIENCE = 60.0
_TRANSIENT_STATUSES = {408, 409, 429, 500, 502, 503, 504}
_TRANSIENT_ERRORS = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    aiohttp.ClientError,
    ConnectionError,
    TimeoutError,
)
_CREDENTIAL_CODES = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_CREDENTIAL_ADVICE = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."


class S3Backend(Backend):
    def __init__(self) -> None:
        given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options = {"max_pool_connections": 32, **given, "retries": {"total_max_attempts": 1}}
        super().__init__(
            fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False, config_kwargs=options)
        )
        self.fs.retries = 1
        self.fs.read_timeout = 60
        self._answered = False
        self._bulk_client: BulkClient | None = None
        self._making_client = threading.Lock()

    def read(self, uri: str, limit: int) -> bytes:
        async def fetch() -> bytes:
            body = (await self.fs._call_s3("get_object", **self._object(uri), **self.fs.req_kw))["Body"]
            data = bytearray()
            try:
                while len(data) < limit and (chunk := await body.read(limit - len(data))):
                    data += chunk
            finally:
                body.close()
            return bytes(data)

        return self._retrying(uri, lambda: sync(self.fs.loop, fetch))  # type: ignore[no-any-return]

    def read_into(self, uri: str, buffers: Sequence[memoryview]) -> bool:
        return self._retrying(uri, lambda: self._bulk().get_into(self._object(uri), buffers))

    def names(self, uri: str) -> list[str]:
        return _visible(itertools.chain.from_iterable(self._pages(uri, Delimiter="/")))

    def first_names(self, uri: str, pattern: str) -> list[str]:
        for page in self._pages(uri, Delimiter="/", MaxKeys=8):
            if found := [name for name in _visible(page) if re.fullmatch(pattern, name)]:
                return found
        return []

    def folders(self, uri: str) -> list[str]:
        return _visible(itertools.chain.from_iterable(self._pages(uri, files=False, Delimiter="/")))

    def walk(self, uri: str) -> list[str]:
        return list(itertools.chain.from_iterable(self._pages(uri)))

    def write(self, uri: str, chunks: Chunks) -> None:
        self._retrying(uri, lambda: self._bulk().put(self._object(uri), chunks))

    def replace(self, uri: str, data: bytes) -> None:
        self._call("put_object", uri, Body=data)

    def create(self, uri: str, data: bytes) -> bool:
        try:
            self._call("put_object", uri, Body=data, IfNoneMatch="*")
        except FileExistsError:  # Perhaps by this very request: aiohttp sends one again without a word.
            return self.read(uri, len(data) + 1) == data
        return True

    def delete(self, uri: str) -> None:
        self._call("delete_object", uri)

    def _bulk(self) -> BulkClient:
        with self._making_client:
            self._bulk_client = self._bulk_client or BulkClient(self.fs)
        return self._bulk_client

    def _object(self, uri: str) -> dict[str, str]:
        bucket, _, key = uri.removeprefix("s3://").partition("/")
        return {"Bucket": bucket, "Key": key}

    def _call(self, method: str, uri: str, **arguments: Any) -> None:
        self._retrying(uri, lambda: self.fs.call_s3(method, **self._object(uri), **arguments))

    def _pages(self, uri: str, *, files: bool = True, **options: Any) -> Iterator[list[str]]:
        bucket, prefix = self._object(uri + "/").values()
        request = {"Bucket": bucket, "Prefix": prefix, **options, **self.fs.req_kw}
        while True:
            page = self._retrying(uri, lambda: self.fs.call_s3("list_objects_v2", **request))
            keys = [entry["Key"] for entry in page.get("Contents", []) if files]
            keys += [entry["Prefix"] for entry in page.get("CommonPrefixes", [])]
            yield [name for key in keys if (name := key[len(prefix) :].rstrip("/"))]
            if not page.get("IsTruncated"):
                return
            request.update(ContinuationToken=page["NextContinuationToken"], MaxKeys=1000)

    def _retrying(self, uri: str, request: Callable[[], T]) -> T:
        failing_since = None
        for tries in itertools.count(1):
            try:
                result = request()
            except Exception as error:
                # s3fs wraps botocore's errors, and the wrapper's type differs between servers.
                cause = error.__cause__ if isinstance(error.__cause__, boto.ClientError) else error
                self._answered |= isinstance(cause, boto.ClientError)
                failing_since = failing_since or time.monotonic()
                if not _transient(cause) or time.monotonic() - failing_since >= self._patience():
                    raise self._explain(uri, cause, tries) from error
                time.sleep(min(0.1 * 2**tries, 5) * _jitter.uniform(0.5, 1))
            else:
                self._answered = True
                return result
        raise AssertionError("unreachable")

    def _patience(self) -> float:
        patience = seconds_setting("KEEPBEST_STORE_RETRY_SECONDS", _PATIENCE)
        return patience if self._answered else min(patience, _PATIENCE_BEFORE_FIRST_ANSWER)

    def _explain(self, uri: str, error: BaseException, tries: int) -> BaseException:
        if isinstance(error, boto.NoCredentialsError | boto.PartialCredentialsError | boto.ProfileNotFound):
            return InputError(f"No usable S3 credentials for {uri} ({error}). {_CREDENTIAL_ADVICE}")
        if isinstance(error, boto.ParamValidationError | ValueError):
            reason = str(error).splitlines()[-1].split(": Bucket name must")[0]
            return InputError(f"Cannot use {uri}: {reason}. Check the bucket's name and AWS_ENDPOINT_URL.")
        if not isinstance(error, boto.ClientError):
            if _transient(error) and not self._answered:
                return InputError(f"Cannot reach S3 for {uri} ({error}). Check AWS_ENDPOINT_URL and the network.")
            return OSError(f"{error} (tried {tries} times)")
        code, status = error.response["Error"].get("Code"), _status(error)
        if code == "NoSuchBucket":
            bucket = self._object(uri)["Bucket"]
            return InputError(f'The bucket "{bucket}" does not exist. Create it, or correct the storage address.')
        if code in _CREDENTIAL_CODES:
            return InputError(f"S3 refused the credentials for {uri} ({code}). {_CREDENTIAL_ADVICE}")
        kind = {403: PermissionError, 404: FileNotFoundError, 412: FileExistsError}.get(status, OSError)
        return kind(f"S3 answered {status} {code}" + (f" (tried {tries} times)" if tries > 1 else ""))


# Its own generator: a retry in a background save must not move the training loop's random state.
_jitter = random.Random()


def _status(error: boto.ClientError) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _transient(error: BaseException) -> bool:
    if isinstance(error, boto.ClientError):
        return _status(error) in _TRANSIENT_STATUSES or error.response["Error"].get("Code") == "RequestTimeout"
    return isinstance(error, _TRANSIENT_ERRORS)


def _visible(names: Iterator[str] | list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))
