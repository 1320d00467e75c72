"""Azure Blob Storage and Google Cloud Storage as the store, through obstore."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from typing import IO, Any, cast

from fsspec.spec import AbstractBufferedFile
from obstore import exceptions
from obstore.store import AzureStore, GCSStore

from keepbest.errors import InputError
from keepbest.store.backends.base import Chunks, Listed
from keepbest.store.backends.retrying import SILENT_SECONDS, TRANSIENT_STATUSES, RetryingBackend

_FIRST_PROCESS = os.getpid()
_READ_BYTES = 2**20
_CONNECTION_KEYS = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}
# Azure's clouds, by the end of their hosts' names, and where each gives out tokens.
_AUTHORITIES = {
    "core.windows.net": "https://login.microsoftonline.com",
    "storage.azure.net": "https://login.microsoftonline.com",
    "fabric.microsoft.com": "https://login.microsoftonline.com",
    "core.chinacloudapi.cn": "https://login.chinacloudapi.cn",
    "core.usgovcloudapi.net": "https://login.microsoftonline.us",
}
_AZURE_ADVICE = (
    "Set AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY, or AZURE_STORAGE_CONNECTION_STRING, "
    "or give this machine an identity that may use the container."
)
_GOOGLE_ADVICE = 'Set GOOGLE_APPLICATION_CREDENTIALS, or run "gcloud auth application-default login".'


class BlobBackend(RetryingBackend):
    def __init__(self, *, is_google: bool) -> None:
        if os.getpid() != _FIRST_PROCESS:  # obstore would wait for ever for threads that a fork does not have.
            raise InputError(
                "A process that was forked after its parent had used Azure or Google Cloud Storage cannot use them. "
                'Start it with "spawn" or "forkserver".'
            )
        super().__init__(None)
        self._is_google = is_google
        self._service, self._advice = ("GCS", _GOOGLE_ADVICE) if is_google else ("Azure", _AZURE_ADVICE)
        self._stores: dict[tuple[str, int], Any] = {}

    def read(self, uri: str, limit: int) -> bytes:
        def fetch() -> bytes:
            data = bytearray()
            for chunk in self._get(uri).stream(min(limit, _READ_BYTES)):
                data += memoryview(chunk)[: limit - len(data)]
                if len(data) == limit:
                    break
            return bytes(data)

        return self._retrying(uri, fetch)

    def read_into(self, uri: str, buffers: Sequence[memoryview]) -> bool:
        def fetch() -> bool:
            reply = self._get(uri)
            if reply.meta["size"] != sum(map(len, buffers)):
                return False
            chunks, chunk = reply.stream(_READ_BYTES), memoryview(b"")
            for buffer in buffers:
                while buffer:
                    chunk = chunk or memoryview(next(chunks))
                    count = min(len(buffer), len(chunk))
                    buffer[:count] = chunk[:count]
                    buffer, chunk = buffer[count:], chunk[count:]
            return True

        return self._retrying(uri, fetch)

    def open(self, uri: str) -> IO[bytes]:
        store, key = self._place(uri)
        size = self._retrying(uri, lambda: store.head(key))["size"]

        def fetch(start: int, end: int) -> bytes:
            return bytes(self._retrying(uri, lambda: store.get_range(key, start=start, end=end)))

        return cast(IO[bytes], _Ranges(uri, size, fetch))

    def names(self, uri: str) -> list[str]:
        return self._listed(uri, files=True)

    def folders(self, uri: str) -> list[str]:
        return self._listed(uri, files=False)

    def files(self, uri: str) -> list[Listed]:
        store, key = self._place(uri)
        found = self._retrying(uri, lambda: store.list(key or None, chunk_size=5000).collect())
        return [
            Listed(
                entry["path"][len(key) :].lstrip("/"),
                entry["size"],
                entry["last_modified"].timestamp(),
                version=str(entry["e_tag"]).strip('"'),
            )
            for entry in found
        ]

    def write(self, uri: str, chunks: Chunks) -> None:
        self._put(uri, b"".join(chunks), "overwrite")

    def replace(self, uri: str, data: bytes) -> None:
        self._put(uri, data, "overwrite")

    def create(self, uri: str, data: bytes) -> bool:
        try:
            self._put(uri, data, "create")
        except FileExistsError:  # Perhaps by this very request, whose first answer was lost.
            return self.read(uri, len(data) + 1) == data
        return True

    def delete(self, uri: str) -> None:
        store, key = self._place(uri)
        with contextlib.suppress(FileNotFoundError):
            self._retrying(uri, lambda: store.delete(key))

    def _get(self, uri: str) -> Any:
        store, key = self._place(uri)
        return store.get(key)

    def _put(self, uri: str, data: bytes, mode: str) -> None:
        store, key = self._place(uri, uploads=len(data) > _READ_BYTES)
        self._retrying(uri, lambda: store.put(key, data, mode=mode, use_multipart=False))

    def _listed(self, uri: str, *, files: bool) -> list[str]:
        store, key = self._place(uri)
        found = self._retrying(uri, lambda: store.list_with_delimiter(key or None))
        paths = [*found["common_prefixes"], *(entry["path"] for entry in found["objects"] if files)]
        names = {path[len(key) :].strip("/") for path in paths}
        return sorted(name for name in names if name)

    def _place(self, uri: str, *, uploads: bool = False) -> tuple[Any, str]:
        bucket, _, key = uri.partition("://")[2].partition("/")
        silence = 300 if uploads else SILENT_SECONDS  # The wait for an answer includes the upload.
        if (bucket, silence) not in self._stores:
            try:
                self._stores[bucket, silence] = (_open_google if self._is_google else _open_azure)(bucket, silence)
            except (exceptions.BaseError, ValueError) as error:
                raise InputError(f"Cannot open {uri}: {_first_line(error)}. {self._advice}") from None
        return self._stores[bucket, silence], key

    def _is_an_answer(self, error: Exception) -> bool:
        return _status(error) is not None and not _has_no_token(error)

    def _may_pass(self, error: Exception) -> bool:
        if isinstance(error, exceptions.GenericError) or _has_no_token(error):
            return _status(error) in (None, *TRANSIENT_STATUSES)
        return isinstance(error, StopIteration)  # An answer that ended early.

    def _explain(self, uri: str, error: Exception, tries: int) -> Exception:
        status, code = _status(error), "".join(re.findall(r"<Code>(\w+)<", str(error))[:1])
        if isinstance(error, InputError):
            return error
        if _has_no_token(error):  # Its status is the token endpoint's, and says nothing of the file.
            cause = _first_line(error, 600)
            if self._answered and self._may_pass(error):
                return OSError(f"The credentials for {self._service} could not be renewed in {tries} tries: {cause}")
            return InputError(f"Cannot get credentials for {uri} ({cause}). {self._advice}")
        if code in ("ContainerNotFound", "NoSuchBucket"):
            kind, name = "bucket" if self._is_google else "container", re.split("[/@]", uri)[2]
            return InputError(f'The {kind} "{name}" does not exist. Create it, or correct the storage address.')
        if status == 401 or code in ("AuthenticationFailed", "InvalidAuthenticationInfo"):
            return InputError(f"{self._service} refused the credentials for {uri} ({code or status}). {self._advice}")
        if isinstance(error, exceptions.InvalidPathError | ValueError):
            return InputError(f"Cannot use {uri}: {_first_line(error)}. Choose another name.")
        if status is None and not self._answered:
            return InputError(
                f"Cannot reach {self._service} for {uri} ({_first_line(error)}). Check the network. {self._advice}"
            )
        said = f"{self._service} answered {status} {code}".strip() if status else _first_line(error)
        exists = (
            isinstance(error, exceptions.AlreadyExistsError) and code in ("", "BlobAlreadyExists")
        ) or status == 412
        failure = (
            FileExistsError if exists else {403: PermissionError, 404: FileNotFoundError}.get(status or 0, OSError)
        )
        return failure(said + (f" (tried {tries} times)" if tries > 1 else ""))


class _Ranges(AbstractBufferedFile):  # type: ignore[misc]
    def __init__(self, uri: str, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._fetch_range = fetch
        super().__init__(None, uri, size=size)


def _open_azure(place: str, silence: int) -> AzureStore:
    """`place` is a container, or container@account.dfs.core.windows.net."""
    container, _, host = place.partition("@")
    pairs = (part.partition("=") for part in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
    given = {name.strip(): value.strip() for name, _, value in pairs}
    config: Any = {key: given[name] for name, key in _CONNECTION_KEYS.items() if name in given}
    account, _, domain = host.lower().partition(".")
    if account and config.setdefault("account_name", account) != account:
        raise InputError(
            f'The address names the account "{account}", and AZURE_STORAGE_CONNECTION_STRING is for '
            f'"{config["account_name"]}". Correct one of them.'
        )
    endpoint = config.get("endpoint") or _setting("ENDPOINT")
    if not endpoint:
        account = config.get("account_name") or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME", "")
        config |= _cloud_of(account, domain, given.get("EndpointSuffix"))
    return AzureStore(container, config=config, **_options(silence, allow_http=endpoint.startswith("http://")))


def _cloud_of(account: str, domain: str, suffix: str | None) -> dict[str, str]:
    """The settings for the cloud that an address's `domain` names, or else a connection string's `suffix`."""
    if not (domain or suffix):
        return {}
    found = re.fullmatch(r"((?:[a-z\d-]+\.)?)(?:dfs|blob)\.(.+)", domain or f"blob.{suffix}")
    if not found or found[2] not in (*_AUTHORITIES, suffix):  # An address alone must not send a token just anywhere.
        raise InputError(
            f"{account}.{domain} is not in a cloud of Azure's that keepbest knows. Correct the address, "
            "or set AZURE_STORAGE_ENDPOINT to the account's blob endpoint."
        )
    authority = _setting("AUTHORITY_HOST") or _AUTHORITIES.get(found[2])
    endpoint = f"https://{account}.{found[1]}blob.{found[2]}"
    return {"endpoint": endpoint} | ({"authority_host": authority} if authority else {})


def _setting(name: str) -> str:
    """obstore reads both spellings."""
    return os.environ.get(f"AZURE_STORAGE_{name}") or os.environ.get(f"AZURE_{name}", "")


def _open_google(bucket: str, silence: int) -> GCSStore:
    options = _options(silence, allow_http=False)
    try:
        return GCSStore(bucket, **options)
    except exceptions.GenericError as error:
        # obstore has chosen the application default credentials, and reads only two of the types that they declare.
        if not (kind := re.search(r"unknown variant `(\w+)`", str(error))):
            raise
    return GCSStore(bucket, credential_provider=_from_google_auth(kind[1]), **options)


def _from_google_auth(kind: str) -> Any:
    try:
        import google.auth
        import google.auth.transport.requests
        from obstore.auth.google import GoogleCredentialProvider
    except ImportError:
        raise InputError(f'Credentials of type {kind} need google-auth. Run: pip install "keepbest[gcs]".') from None
    try:
        # Given scopes here, it would also ask another of Google's services for the project, which is of no use.
        found, _ = google.auth.default()
    except google.auth.exceptions.GoogleAuthError as error:
        raise ValueError(error.args[0]) from None
    scopes = ["https://www.googleapis.com/auth/cloud-platform"]
    scoped = google.auth.credentials.with_scopes_if_required(found, scopes)  # type: ignore[no-untyped-call]
    return GoogleCredentialProvider(scoped)


def _options(silence: int, *, allow_http: bool) -> dict[str, Any]:
    """By default a request may take 30 seconds in all, which a file of weights on a slow line does not meet."""
    client = {"timeout": "1h", "read_timeout": f"{silence}s", "connect_timeout": "10s"} | (
        {"allow_http": True} if allow_http else {}
    )
    return {"client_options": client, "retry_config": {"max_retries": 0}}


def _status(error: Exception) -> int | None:
    """obstore has it only in the message."""
    if isinstance(error, FileNotFoundError):
        return 404
    found = re.search(r"(?:status |\()code: (\d{3})", str(error))
    return int(found[1]) if found else None


def _has_no_token(error: Exception) -> bool:
    """Whether the request was never sent, for want of credentials. obstore names the cause only in the message."""
    return bool(re.search(r"^ +source: (Token\w+|FederatedTokenFile|AzureCli\w*|PyErr)\b", str(error), re.MULTILINE))


def _first_line(error: Exception, length: int = 300) -> str:
    """Without any URL's query, which may be a signature."""
    return re.sub(r"\?\S+", "", str(error).partition("\n")[0])[:length].rstrip(".")
