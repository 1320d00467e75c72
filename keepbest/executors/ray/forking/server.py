"""The process that Ray's workers are forks of. It is itself a fork of a driver that has not yet read its job."""

import os
import sys

from keepbest.executors import preloading
from keepbest.executors.ray.forking.asking import socket_path
from keepbest.system import forks


def start() -> None:
    """It stays in the driver's session, as do its forks, and so they all end with the driver."""
    import keepbest.jobs.dispatch  # noqa: F401  The driver needs it too, so once will do for both.

    with forks.listen(socket_path()) as listener:
        if os.fork():
            return
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        can_fork = preloading.preload()
        from keepbest.internals.ray import needs_only_variables, run_worker

        arguments = forks.serve(listener, lambda _, asked: can_fork and needs_only_variables(asked), new_session=False)
    preloading.draw_apart()
    run_worker(arguments)
    sys.exit()
