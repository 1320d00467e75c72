"""`keepbest up`: the servers and a worker, for as long as it runs. `keepbest env`: how to reach them."""

import contextlib
import functools
import shlex
import signal
import sys
import time
from collections.abc import Callable
from json import dumps
from pathlib import Path
from typing import Annotated

import psutil
from cyclopts import Parameter
from filelock import Timeout

from keepbest.cli import terminal
from keepbest.cli.options import Json
from keepbest.errors import InputError, KeepbestError
from keepbest.system.home import home
from keepbest.system.logs import log_file
from keepbest.system.processes import Child
from keepbest.tracking.mlflow import database
from keepbest.tracking.servers import addresses, passwords, start

_SECONDS_BETWEEN_LOOKS = 20  # For flows that were lost together with their guard.
_signals: list[int] = []


def up(
    *,
    prefect_port: Annotated[int, Parameter(help="Default: 4200.")] = addresses.PREFECT_PORT,
    mlflow_port: Annotated[int, Parameter(help="Default: 5000.")] = addresses.MLFLOW_PORT,
) -> None:
    """Start Prefect, a worker and MLflow on 127.0.0.1, and register the deployments of ./prefect.yaml."""
    addresses.keep_libraries_quiet()
    pools = _work_pools(Path("prefect.yaml"))
    addresses.forget_mlflow_of_up()
    own_mlflow = addresses.own_mlflow()
    _signals.clear()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        try:
            stack.enter_context(addresses.up_lock().acquire(timeout=1))
        except Timeout:
            raise InputError(
                f"keepbest up already runs for this home folder, at {addresses.last_address('prefect')}."
            ) from None
        _check_port(prefect_port, "--prefect-port")
        if not own_mlflow:
            _check_port(mlflow_port, "--mlflow-port", taken=prefect_port)
        addresses.note_addresses({})  # Until the servers answer, commands use their own.
        print(f"Starting. Log: {log_file()}", flush=True)

        ready = stack.enter_context(contextlib.closing(_Ready()))
        credentials, started = passwords.renew_credentials(), []
        if not own_mlflow:
            database.create_if_absent()
            started.append(start.start_mlflow(mlflow_port, credentials, f"http://127.0.0.1:{prefect_port}/"))
            stack.callback(started[0].child.stop)
        started.append(prefect := start.start_prefect(prefect_port, credentials, started[0].url if started else None))
        stack.callback(prefect.child.stop)
        for server in started:
            server.wait_until_ready()
        addresses.note_addresses({server.name.lower(): server.url for server in started})
        parts = {f"{server.name} server": server.child for server in started}

        environment = addresses.prefect_client_environment(prefect.url, credentials)
        for pool in pools:
            arguments = ["prefect", "worker", "start", "--pool", pool, "--type", "process", "--install-policy", "never"]
            parts[f'worker of "{pool}"'] = worker = start.start_module(arguments, environment)
            stack.callback(_stop_worker, worker)
        if pools:
            _wait(parts, lambda: all(prefect.answers(f"/api/work_pools/{pool}") for pool in pools))
            _deploy(environment)
        _announce(prefect.url, bool(pools))
        stack.callback(print, "Stopping.", flush=True)
        _watch(parts, prefect, ready)


def env(
    *,
    link: Annotated[bool, Parameter(help="Print a link that signs one browser in to both UIs instead.")] = False,
    json: Json = False,
) -> None:
    """Print the variables, password included, that point other clients at the servers of keepbest up."""
    prefect, credentials = addresses.running_service("prefect"), passwords.credentials()
    if not prefect or not credentials:
        raise InputError(
            f'No "keepbest up" is ready for {home()}. Start it in another terminal, and wait for its addresses.'
        )
    if link:
        found = {"link": passwords.link(prefect)}
    else:
        found = addresses.client_variables(credentials, prefect, addresses.running_service("mlflow"))
    # This is the one place that shows the password, so it goes past whatever hides secrets in other output.
    if json:
        print(dumps(found, indent=2))
    else:
        print("\n".join(value if link else f"export {name}={shlex.quote(value)}" for name, value in found.items()))


class _Ready:
    """The process that jobs' drivers are forks of. Jobs only start more slowly without it, so it is replaced."""

    def __init__(self) -> None:
        self._child: Child | None = None
        self.keep()

    def keep(self) -> None:
        from keepbest.executors.launch.running import driver_environment

        if sys.platform == "linux" and (self._child is None or self._child.process.poll() is not None):
            self.close()
            self._child = start.start_module(["keepbest.executors.ready_process"], driver_environment())

    def close(self) -> None:
        from keepbest.executors.launch import ready

        ready.socket_path().unlink(missing_ok=True)
        if self._child:
            self._child.kill()


def _interrupt(number: int, _frame: object) -> None:
    """It is noted too, since an interrupt that lands in an import or a finalizer may be swallowed there."""
    _signals.append(number)
    raise KeyboardInterrupt


def _work_pools(file: Path) -> list[str]:
    from keepbest.config import parsing

    if not file.exists():
        return []
    document, _ = parsing.parse(parsing.read(file), str(file))
    try:
        return sorted({str(deployment["work_pool"]["name"]) for deployment in document["deployments"]})
    except (TypeError, KeyError):
        raise InputError(f'{file} must list "deployments", each with a work_pool name. See "keepbest init".') from None


def _check_port(port: int, option: str, taken: int | None = None) -> None:
    if port == taken or not 0 < port < 65536:
        raise InputError(f"Port {port} is not free (it is no port, or is given twice). Choose another with {option}.")
    start.listen(port, f"Stop what uses it, or choose another with {option}.").close()


def _wait(parts: dict[str, Child], until: Callable[[], bool]) -> None:
    while not until():
        if _signals:
            raise KeyboardInterrupt
        for name, child in parts.items():
            if child.process.poll() is not None:
                raise KeepbestError(f"The {name} has ended. Its output is in {log_file()}.")
        time.sleep(0.25)


def _watch(parts: dict[str, Child], prefect: start.Server, ready: _Ready) -> None:
    from keepbest.tracking.prefect.lost import report_lost_flows
    from keepbest.tracking.prefect.runtime import pointed_at

    terminal.send_chatter_to_file()
    with pointed_at(prefect.url, prefect.credentials):
        while True:
            report_lost_flows()
            ready.keep()
            _wait(parts, functools.partial(_has_come, time.monotonic() + _SECONDS_BETWEEN_LOOKS))


def _has_come(moment: float) -> bool:
    return time.monotonic() > moment


def _deploy(environment: dict[str, str]) -> None:
    child = start.start_module(["prefect", "--no-prompt", "deploy", "--all"], environment)
    try:
        if child.process.wait():
            raise InputError(
                f'"prefect deploy --all" failed on prefect.yaml. Its output is at the end of {log_file()}.'
            )
    finally:
        child.kill()


def _announce(prefect_url: str, has_deployments: bool) -> None:
    print()
    terminal.show_table([("Prefect", prefect_url), ("MLflow", addresses.mlflow_ui())], indent="  ")
    if sys.stdout.isatty():  # Anywhere else it would be kept, and whoever read it first could sign in.
        print(f"\nThis link signs one browser in:\n\n  {passwords.link(prefect_url)}")
    print('\nThey want a password. "keepbest env --link" prints a link that signs a browser in.')
    print("keepbest commands need nothing more. For prefect, mlflow and other clients:\n")
    print('  eval "$(keepbest env)"')
    if has_deployments:
        print("  prefect deployment ls")
    else:
        print('\nThere is no prefect.yaml in this folder, so there are no deployments. "keepbest init DIR" writes one.')
    print("\nCtrl-C stops everything.", flush=True)


def _stop_worker(worker: Child) -> None:
    """A worker that is stopped kills its flows outright, so they are asked first, to save and to report."""
    flows = []
    with contextlib.suppress(psutil.Error):
        flows = psutil.Process(worker.process.pid).children()
    for flow in flows:
        with contextlib.suppress(psutil.Error):
            flow.terminate()
    try:
        psutil.wait_procs(flows, timeout=35)
    finally:
        worker.stop()
