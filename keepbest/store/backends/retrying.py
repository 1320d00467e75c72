"""The one retry policy of the object stores."""

import itertools
import random
import time
from collections.abc import Callable
from typing import TypeVar

from keepbest.store.backends.base import Backend
from keepbest.system.home import seconds_setting

T = TypeVar("T")

TRANSIENT_STATUSES = {408, 409, 429, 500, 502, 503, 504}

SILENT_SECONDS = 15  # How long a request other than an upload may go without a byte of its answer.

# A wrong address should fail fast, while an outage in mid-run deserves patience.
_PATIENCE_BEFORE_FIRST_ANSWER = 3.0
_PATIENCE = 60.0

# Its own generator: a retry in a background save must not move the training loop's random state.
_jitter = random.Random()


class RetryingBackend(Backend):
    _answered = False

    def _is_an_answer(self, error: Exception) -> bool:
        """Whether it comes from the server."""
        raise NotImplementedError

    def _may_pass(self, error: Exception) -> bool:
        raise NotImplementedError

    def _explain(self, uri: str, error: Exception, tries: int) -> Exception:
        raise NotImplementedError

    def _retrying(self, uri: str, request: Callable[[], T]) -> T:
        began, failing_since = time.monotonic(), None
        for tries in itertools.count(1):
            try:
                result = request()
            except Exception as error:
                self._answered |= self._is_an_answer(error)
                failing_since = failing_since or (time.monotonic() if self._answered else began)
                if not self._may_pass(error) or time.monotonic() - failing_since >= self._patience():
                    raise self._explain(uri, error, tries) from None
                time.sleep(min(0.1 * 2**tries, 5) * _jitter.uniform(0.5, 1))
            else:
                self._answered = True
                return result
        raise AssertionError("unreachable")

    def _patience(self) -> float:
        patience = seconds_setting("KEEPBEST_STORE_RETRY_SECONDS", _PATIENCE)
        return patience if self._answered else min(patience, _PATIENCE_BEFORE_FIRST_ANSWER)
