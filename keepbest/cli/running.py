"""The two ways in which a command runs its job: in this process, or as a flow."""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from keepbest.cli import terminal
from keepbest.system.logs import log_file
from keepbest.system.stopping import as_a_command

if TYPE_CHECKING:
    from keepbest.planning.spec import Job, SweepJob, TrainJob

log = logging.getLogger(__name__)


@contextlib.contextmanager
def here(json: bool) -> Iterator[Any]:
    """Progress comes as plain lines, which a debugger's prompt can come between."""
    from keepbest.executors import calls

    terminal.stop_on_signals()
    with as_a_command(), terminal.messages(), _output_to_stderr() if json else contextlib.nullcontext():
        yield calls


@contextlib.contextmanager
def as_training_flows(plan: "Callable[[], TrainJob | SweepJob]") -> Iterator[Any]:
    """The flow runs the very job that is planned here."""
    from keepbest.planning.jobs import handing_over, unique_run_name

    terminal.stop_on_signals()
    with terminal.messages():
        job = plan()
    # The flow names an unnamed run, which is new under any name.
    with handing_over(job), _checked(job.named(unique_run_name()) if job.kind == "train" else job) as flows:
        yield flows


@contextlib.contextmanager
def as_flows(plan: "Callable[[], Job | None]") -> Iterator[Any]:
    """For a job that uses checkpoints. The flow resolves their references itself, and so plans the job anew."""
    terminal.stop_on_signals()
    logging.disable(logging.WARNING)  # The flow will give the warnings.
    try:
        job = plan()
    finally:
        logging.disable(logging.NOTSET)
    with _checked(job) as flows:
        yield flows


@contextlib.contextmanager
def _checked(job: "Job | None") -> Iterator[Any]:
    """Bad input is refused before any server starts. The driver that checks the job then starts the flow's workers."""
    from keepbest.executors.launch.running import ask, keeping_workers
    from keepbest.planning.spec import DriverOrder
    from keepbest.tracking.servers.addresses import keep_libraries_quiet

    keep_libraries_quiet()  # Now, so that the driver has the same variables as that of a deployment.
    with terminal.messages(with_bar=True), keeping_workers():
        if "keepbest.flows" not in sys.modules:
            log.info("Log: %s", log_file())
        if job is not None and not job.is_submitted:  # What a cluster's job imports may not be installed here.
            ask(DriverOrder(do="check", job=job), meanwhile=_import_flows)
        flows = _import_flows()
        if job is not None and job.is_submitted:
            terminal.send_rays_chatter_to_file()
        yield flows


@functools.cache
def _import_flows() -> Any:
    from keepbest import flows

    terminal.send_chatter_to_file()
    return flows


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """That of libraries and child processes too."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.nullcontext() if sys.stdout is sys.__stdout__ else contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
