"""Showing the errors of a user's code without keepbest's own frames."""

import contextlib
import traceback
from collections.abc import Iterator

from keepbest.errors import KeepbestError, RecipeError
from keepbest.state.authors import is_keepbest_file


@contextlib.contextmanager
def users_code(what: str) -> Iterator[None]:
    try:
        yield
    except KeepbestError:
        raise
    except (Exception, SystemExit) as error:
        raise RecipeError(f"{what} failed:\n{user_traceback(error)}") from from_users_frames(error)


def user_traceback(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in summary.stack if not _is_ours(frame.filename)]
    summary.stack = traceback.StackSummary.from_list(frames or summary.stack)
    return "".join(summary.format()).rstrip()


def from_users_frames(error: BaseException) -> BaseException:
    """The error, with a traceback that begins where the user's code was entered."""
    entry = error.__traceback__
    while entry is not None and _is_ours(entry.tb_frame.f_code.co_filename):
        entry = entry.tb_next
    return error.with_traceback(entry or error.__traceback__)


def _is_ours(filename: str) -> bool:
    return is_keepbest_file(filename) or "importlib" in filename or filename.endswith("contextlib.py")
