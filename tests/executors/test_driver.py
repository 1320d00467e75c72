"""What the driver lets out. No Ray is started."""

import pytest

from tests.support.commands import command

LIBRARY = """
import logging, sys
from keepbest.executors import driver
from keepbest.system import secrets

log = logging.getLogger(sys.argv[1])
log.addHandler(logging.StreamHandler())  # As a library does when it is imported, before the driver starts.

def serve(*_):
    secrets.learn({"correct-horse": "<hidden>"})
    log.warning("Signing in with correct-horse.")

driver._serve = serve
driver.main()
"""


@pytest.mark.parametrize("logger", ["library", "root"])
def test_a_log_handler_that_is_older_than_the_driver_shows_no_secret(logger):
    assert "Signing in with <hidden>." in command("-c", LIBRARY, logger, program="python").err
