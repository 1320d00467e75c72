"""What a config may hold, whether it comes from a file, an override or a mapping."""

import sys
from typing import Any

MAX_BYTES = 256 * 2**10
MAX_DEPTH = 32
MAX_BASES = 100
# These two count whatever an alias, or an object that is used twice, repeats.
MAX_VALUES = 100_000
MAX_CHARACTERS = 4_000_000

TOO_DEEP = f"nested over {MAX_DEPTH} levels deep, the limit for a config"


class UnfitError(Exception):
    """Its text is the problem, to which the reader adds the place."""


class Allowance:
    """A reader shows it every value and key as it goes, and so stops before a small text has become huge."""

    def __init__(self, repeats: str) -> None:
        """`repeats` begins the sentence that says how large it has become."""
        self._repeats, self._values, self._characters = repeats, 0, 0

    def count(self, depth: int) -> None:
        self._values += 1
        if depth > MAX_DEPTH:
            raise UnfitError(TOO_DEEP)
        if self._values > MAX_VALUES:
            raise UnfitError(f"{self._repeats} over {MAX_VALUES} values, the limit for a config")

    def checked(self, value: Any) -> Any:
        """A single value or key, in a form that can be stored."""
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise UnfitError("the number is over 1.8e308, the limit for a config")
        if isinstance(value, str | bytes):
            self.spend(len(value))
        return whole_characters(value) if isinstance(value, str) else value

    def spend(self, characters: int) -> None:
        self._characters += characters
        if self._characters > MAX_CHARACTERS:
            raise UnfitError(f"{self._repeats} over {MAX_CHARACTERS:,} characters, the limit for a config")


def whole_characters(text: str) -> str:
    """JSON writes an emoji as two surrogates, which are joined here. One alone cannot be written to any file."""
    if text.isascii():
        return text
    try:
        joined = text.encode("utf-16-le", "surrogatepass").decode("utf-16-le")
    except UnicodeDecodeError as error:
        half = int.from_bytes(error.object[error.start : error.start + 2], "little")
        raise UnfitError(
            f"the text holds \\u{half:04x}, which is half of a character, or a byte that is not UTF-8. "
            "Write the character itself"
        ) from None
    return text if joined == text else joined
