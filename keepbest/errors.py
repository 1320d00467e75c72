"""The one family of exceptions. A message says what was asked, what was found and what to do."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches


class KeepbestError(Exception):
    """Any failure that keepbest can explain. The command line exits with status 1."""

    details: str | None = None  # The whole story, where the message is only its summary.


class InputError(KeepbestError):
    """A bad config, recipe, reference or setting. The command line exits with status 2."""


class StoreError(KeepbestError):
    """The store failed or refused. This says nothing about whether its files are whole."""


class MissingFileError(StoreError):
    """The store answered that a file does not exist."""


class InvalidFileError(StoreError):
    """A file of the store was read, and is not what keepbest wrote."""


class NewerFormatError(InputError):
    """A later release of keepbest wrote it."""


class OtherResultsError(InputError):
    """The loaded model is not the one that was saved. No other way to a score may hide that."""


class AccessDeniedError(StoreError):
    """The store answered that this user may not do that. An outage or a full disk is never this."""


class DamagedCheckpointError(KeepbestError):
    """A checkpoint's file has the wrong checksum or is confirmed absent."""


class SupersededError(KeepbestError):
    """Another process has taken over the run, so this one may no longer write to it."""


class RecipeError(KeepbestError):
    """The user's code raised. The message holds its traceback."""


class DivergedError(KeepbestError):
    """Training produced NaN and cannot recover."""


class WorkerLostError(KeepbestError):
    """A worker died or stopped answering."""


class HungError(WorkerLostError):
    """A step took so long that its workers were given up."""


class StoppedError(KeepbestError):
    """The job was asked to stop, and did."""

    by_keyboard = False


def is_full(error: StoreError) -> bool:
    return getattr(error.__cause__, "errno", None) in (errno.ENOSPC, errno.EDQUOT)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the closest choice; or nothing."""
    close = get_close_matches(word, list(choices), n=1, cutoff=0.7)
    return f' Did you mean "{close[0]}"?' if close else ""


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Names for a message: comma-separated, and cut short when there are many."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return (", ".join(texts[:limit]) or "none") + more


def shortened(text: str, width: int) -> str:
    """A value for display. It loses its middle, since paths and names tend to differ at their ends."""
    end = (width - 3) // 2
    return text if len(text) <= width else f"{text[: width - 3 - end]}...{text[-end:]}"
