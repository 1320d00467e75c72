"""The JSON documents of the store: frozen records, strict JSON, and a format version."""

import json
from typing import Annotated, ClassVar, Self

import xxhash
from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from keepbest.errors import InputError, InvalidFileError, NewerFormatError
from keepbest.store.backends.base import Chunks
from keepbest.store.location import MAX_DOCUMENT_BYTES

FORMAT = 3  # Every document is written in this format, and the earlier ones are still read.


class Record(BaseModel):
    """NaN and the infinities are written as strings, which keeps the JSON strict."""

    max_bytes: ClassVar[int] = MAX_DOCUMENT_BYTES
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings", defer_build=True)

    def but(self, **changes: object) -> Self:
        return self.model_copy(update=changes)

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()

    def readable_bytes(self, what: str) -> bytes:
        """For the store: refuses to give what `parse` would not take back. `what` names it for the user."""
        try:
            data = self.to_bytes()
            if len(data) <= self.max_bytes:
                self.model_validate_json(data)
                return data
            problem = f"it is {len(data) >> 20} MiB as JSON, and the limit is {self.max_bytes >> 20}"
            advice = "Keep large data in tensors, NumPy arrays or files of your own"
        except ValueError as error:
            problem = (error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error))[:200]
            if "surrogates not allowed" in problem:
                problem = "it holds half of a character, or a byte that is not UTF-8"
            advice = "Keep text that is not Unicode, and whole numbers of over 4,300 digits, as bytes; and nest less"
        raise InputError(f"Cannot store {what}, since it could not be read back: {problem}. {advice}.")

    @classmethod
    def parse(cls, data: bytes, source: object) -> Self:
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            _refuse_newer_format(data, source)
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))[:120]
            raise InvalidFileError(
                f"{source} is not a valid keepbest file: {first['msg']}{f' ({where})' * bool(where)}."
            ) from None


class Document(Record):
    """A record that is a file of its own."""

    format: int = FORMAT

    @classmethod
    def parse(cls, data: bytes, source: object) -> Self:
        document = super().parse(data, source)
        if document.format > FORMAT:
            _refuse_newer_format(data, source)
        return document


def _refuse_newer_format(data: bytes, source: object) -> None:
    try:
        version = int(json.loads(data)["format"])
    except (ValueError, TypeError, KeyError, RecursionError):
        return
    if version > FORMAT:
        raise NewerFormatError(
            f"{source} has format {version}, and this keepbest reads up to {FORMAT}. Upgrade keepbest."
        )


def storable(text: str) -> str:
    """A message may quote a file's name that is not Unicode, and JSON cannot hold that."""
    return text.encode(errors="backslashreplace").decode()


def _inside(path: str) -> str:
    if "\\" in path or "\0" in path or {"", ".", ".."} & set(path.split("/")):
        raise ValueError(f'the path "{path[:120]}" leaves the run\'s folder')
    return path


RelativePath = Annotated[str, AfterValidator(_inside)]


def checksum(chunks: Chunks) -> str:
    """XXH3-128. It catches damage at memory speed; it is no defence against forgery."""
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
