"""S3 as the store: uncached, one request per operation, and with one retry policy."""

import contextlib
import itertools
import re
import threading
from collections.abc import Iterator, Sequence
from typing import IO, Any, cast

import aiohttp
import fsspec
import urllib3
from botocore import exceptions as boto
from fsspec.asyn import sync

from keepbest.errors import InputError
from keepbest.internals import s3fs
from keepbest.store.backends.base import Chunks, Listed
from keepbest.store.backends.retrying import SILENT_SECONDS, TRANSIENT_STATUSES, RetryingBackend
from keepbest.store.backends.s3_bulk import BulkClient

_TRANSIENT_ERRORS = (
    boto.ConnectionError,
    boto.HTTPClientError,
    boto.IncompleteReadError,
    boto.CredentialRetrievalError,  # A container's credentials are fetched again from time to time.
    urllib3.exceptions.HTTPError,  # botocore lets a TLS fault within a body through.
    aiohttp.ClientError,
    ConnectionError,
    TimeoutError,
)
# These may come with status 400.
_TRANSIENT_CODES = re.compile(r"Throttl|SlowDown|RequestTimeout|TooManyRequests|(Request|Bandwidth)LimitExceeded")
_FEW_KEYS = 8
_CREDENTIAL_CODES = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_CREDENTIAL_ADVICE = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."


class S3Backend(RetryingBackend):
    def __init__(self) -> None:
        given = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options = {"max_pool_connections": 32, **given, "retries": {"total_max_attempts": 1}}
        super().__init__(
            fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False, config_kwargs=options)
        )
        self.fs.retries = 1
        self.fs.read_timeout = SILENT_SECONDS
        self._bulk_client: BulkClient | None = None
        self._making_client = threading.Lock()

    def read(self, uri: str, limit: int) -> bytes:
        return self.read_with_version(uri, limit)[0]

    def read_with_version(self, uri: str, limit: int) -> tuple[bytes, str]:
        async def fetch() -> tuple[bytes, str]:
            reply = await s3fs.call(self.fs, "get_object", **self._object(uri), **self.fs.req_kw)
            body, data = reply["Body"], bytearray()
            try:
                while len(data) < limit and (chunk := await body.read(limit - len(data))):
                    data += chunk
            finally:
                body.close()
            return bytes(data), _version(reply)

        return self._retrying(uri, lambda: sync(self.fs.loop, fetch))  # type: ignore[no-any-return]

    def read_into(self, uri: str, buffers: Sequence[memoryview]) -> bool:
        return self._retrying(uri, lambda: self._bulk().get_into(self._object(uri), buffers))

    def open(self, uri: str) -> IO[bytes]:
        """With s3fs's own retries, which the requests of an open file go through."""
        return cast(IO[bytes], fsspec.filesystem("s3", skip_instance_cache=True).open(uri, "rb"))

    def names(self, uri: str) -> list[str]:
        return sorted(itertools.chain.from_iterable(self._pages(uri, Delimiter="/")))

    def first_names(self, uri: str, pattern: str) -> list[str]:
        if not self._lists_in_order(uri):
            return super().first_names(uri, pattern)
        for page in self._pages(uri, Delimiter="/", MaxKeys=_FEW_KEYS):
            if found := [name for name in sorted(page) if re.fullmatch(pattern, name)]:
                return found
        return []

    def first_files(self, uri: str, folders: Sequence[str], inner: str, pattern: str, bulk: str) -> dict[str, Listed]:
        """Each page begins before the next folder's `inner`, so its first match in a folder is the first of all."""
        bucket, top = self._object(uri + "/").values()
        wanted, found = re.compile(f"([^/]+)/({re.escape(inner)}/(?:{pattern}))"), dict[str, Listed]()
        left = list(folders) if self._lists_in_order(uri) else []
        while left:
            start = f"{top}{left[0]}/{inner}/"
            alone = {"Prefix": start, "Delimiter": "/", "MaxKeys": _FEW_KEYS}
            request = {"Prefix": top, "Delimiter": bulk, "StartAfter": start} if left[1:] else alone
            page = self._unless_refused(uri, "list_objects_v2", Bucket=bucket, **request, **self.fs.req_kw)
            if page is None:
                break
            for entry in sorted(page.get("Contents", []), key=lambda entry: entry["Key"]):
                if (match := wanted.fullmatch(entry["Key"], len(top))) and match[1] in left and match[1] not in found:
                    found[match[1]] = _listed(match[2], entry)
            left = [folder for folder in left[1:] if folder not in found]
        return found

    def folders(self, uri: str) -> list[str]:
        return sorted(itertools.chain.from_iterable(self._pages(uri, files=False, Delimiter="/")))

    def files(self, uri: str) -> list[Listed]:
        start = len(self._object(uri + "/")["Key"])
        entries = (entry for page in self._answers(uri) for entry in page.get("Contents", []))
        return [_listed(entry["Key"][start:], entry) for entry in entries if not entry["Key"].endswith("/")]

    def unfinished_uploads(self, uri: str) -> list[Listed]:
        bucket, prefix = self._object(uri + "/").values()
        request, found = {"Bucket": bucket}, []  # MinIO takes a prefix for a whole key.
        while True:
            page = self._retrying(uri, lambda: self.fs.call_s3("list_multipart_uploads", **request))
            found += [
                Listed(entry["Key"][len(prefix) :], 0, entry["Initiated"].timestamp(), entry["UploadId"])
                for entry in page.get("Uploads", [])
                if entry["Key"].startswith(prefix)
            ]
            if not page.get("IsTruncated"):
                return found
            request.update(KeyMarker=page["NextKeyMarker"], UploadIdMarker=page["NextUploadIdMarker"])

    def abort_upload(self, uri: str, upload: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("abort_multipart_upload", uri, UploadId=upload)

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

    def delete_together(self, uris: Sequence[str]) -> bool:
        keys = {"Objects": [{"Key": self._object(uri)["Key"]} for uri in uris], "Quiet": True}
        reply = self._unless_refused(uris[0], "delete_objects", Bucket=self._object(uris[0])["Bucket"], Delete=keys)
        return reply is not None and not reply.get("Errors")

    def _unless_refused(self, uri: str, method: str, **arguments: Any) -> dict[str, Any] | None:
        """For a request that only saves others. Some vendors lack it, and some policies forbid it."""

        def request() -> dict[str, Any] | None:
            try:
                return self.fs.call_s3(method, **arguments)  # type: ignore[no-any-return]
            except Exception as error:
                if self._is_an_answer(error) and not self._may_pass(error):
                    return None
                raise

        return self._retrying(uri, request)

    def _lists_in_order(self, uri: str) -> bool:
        return not self._object(uri)["Bucket"].endswith("--x-s3")  # A directory bucket does not.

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
        start = len(self._object(uri + "/")["Key"])
        for page in self._answers(uri, **options):
            keys = [entry["Key"] for entry in page.get("Contents", []) if files]
            keys += [entry["Prefix"] for entry in page.get("CommonPrefixes", [])]
            yield [name for key in keys if (name := key[start:].rstrip("/"))]

    def _answers(self, uri: str, **options: Any) -> Iterator[dict[str, Any]]:
        bucket, prefix = self._object(uri + "/").values()
        request = {"Bucket": bucket, "Prefix": prefix, **options, **self.fs.req_kw}
        while True:
            yield (page := self._retrying(uri, lambda: self.fs.call_s3("list_objects_v2", **request)))
            if not page.get("IsTruncated"):
                return
            request.update(ContinuationToken=page["NextContinuationToken"], MaxKeys=1000)

    def _is_an_answer(self, error: Exception) -> bool:
        return isinstance(_unwrapped(error), boto.ClientError)

    def _may_pass(self, error: Exception) -> bool:
        return _transient(_unwrapped(error))

    def _explain(self, uri: str, error: Exception, tries: int) -> Exception:
        error = _unwrapped(error)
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


def _version(answer: dict[str, Any]) -> str:
    return str(answer.get("ETag", "")).strip('"')


def _listed(path: str, entry: dict[str, Any]) -> Listed:
    return Listed(path, entry["Size"], entry["LastModified"].timestamp(), version=_version(entry))


def _unwrapped(error: Exception) -> Exception:
    """s3fs wraps botocore's errors, and the wrapper's type differs between servers."""
    return error.__cause__ if isinstance(error.__cause__, boto.ClientError) else error


def _status(error: boto.ClientError) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _transient(error: BaseException) -> bool:
    if isinstance(error, boto.ClientError):
        return _status(error) in TRANSIENT_STATUSES or bool(
            _TRANSIENT_CODES.search(error.response["Error"].get("Code") or "")
        )
    return isinstance(error, _TRANSIENT_ERRORS)
