"""`keepbest doctor`: whether the store, Ray, MLflow and Prefect would serve a job."""

import contextlib
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata, resources
from typing import Annotated, Any

from cyclopts import Parameter

from keepbest.cli import terminal
from keepbest.cli.options import Json, Storage
from keepbest.errors import KeepbestError, listing
from keepbest.store.finding import experiments
from keepbest.store.location import Location, open_storage
from keepbest.store.ownership import check_writable
from keepbest.system.logs import log_file
from keepbest.tracking.servers import addresses


def doctor(
    config: Annotated[str | None, Parameter(help="A config whose recipe, store and resources to check.")] = None,
    /,
    *,
    storage: Storage = None,
    json: Json = False,
) -> int:
    """Check the store, Ray's resources, a cluster's nodes, MLflow and Prefect, and say how to fix what fails."""
    from keepbest.config.loading import load_config

    addresses.keep_libraries_quiet()
    root = open_storage(storage or (load_config(config).config.storage if config else None))

    def check_storage() -> str:
        check_writable(root)
        return f"{root} is writable, with atomic creation, and has {len(experiments(root))} experiments"

    nodes: list[dict[str, Any]] = []
    checks: dict[str, Callable[[], str]] = {
        "storage": check_storage,
        "ray": lambda: _check_ray(config, root if results[0]["ok"] else None, nodes),
        "nodes": lambda: judge_nodes(nodes),
        "mlflow": _check_mlflow,
        "prefect": _check_prefect,
    }
    results: list[dict[str, Any]] = []
    for name, check in checks.items():
        if name == "nodes" and not nodes:
            continue
        try:
            ok, detail = True, check()
        except KeepbestError as error:
            ok, detail = False, str(error)
        results.append({"check": name, "ok": ok, "detail": detail})
        if not json:
            print(
                f"{'ok  ' if ok else 'FAIL'}  {name:8} {terminal.printable(detail)}".replace("\n", "\n" + " " * 15),
                flush=True,
            )
    terminal.show_json(results) if json else print(f"Log: {log_file()}")
    return 0 if all(result["ok"] for result in results) else 1


def _check_ray(config: str | None, store: Location | None, nodes: list[dict[str, Any]]) -> str:
    """On a cluster, it adds to `nodes` what it finds on each."""
    from keepbest.executors.launch.running import ask
    from keepbest.planning.jobs import plan_training
    from keepbest.planning.spec import DriverOrder
    from keepbest.system.home import home_folder

    overrides = {"storage": str(home_folder("."))} | ({} if config else {"workers": 1, "device": "auto"})
    job = plan_training(config or str(resources.files("keepbest") / "configs/digits.yaml"), overrides).named("doctor")
    marker = store / f".jobs/doctor-{uuid.uuid4().hex}" if store and job.ray_address else None
    with contextlib.ExitStack() as stack:
        if marker:
            stack.callback(marker.parent.remove_if_empty)
            stack.callback(marker.delete)
            marker.replace(b"")
        if job.is_submitted:
            terminal.send_rays_chatter_to_file()
        if job.ray_address:
            stack.enter_context(terminal.messages())
        found = ask(DriverOrder(do="describe", job=job, marker=marker.uri if marker else None))
    nodes += found.get("nodes", ())
    room = f"{job.ray_address or 'the embedded Ray'} has room for {found['description']}"
    return room + ("; the recipe imports" if config else "")


def judge_nodes(nodes: Sequence[Mapping[str, Any]]) -> str:
    """Raises what is wrong with them. Their versions must agree with each other, and Ray's with this machine's."""
    suffering: dict[str, list[str]] = defaultdict(list)
    versions: dict[str, dict[str, str]] = defaultdict(dict)
    versions["ray"][metadata.version("ray")] = "this machine"
    for node in nodes:
        for trouble in node["troubles"]:
            suffering[trouble].append(node["name"])
        for name, version in node["versions"].items():
            versions[name].setdefault(version.partition("+")[0], node["name"])
    lines = [f"{listing(names, 3)}: {trouble}" for trouble, names in suffering.items()]
    for name, found in versions.items():
        if len(found) > 1:
            lines.append(f"{name} is {listing(f'{v} on {where}' for v, where in found.items())}. Install one version.")
    if lines:
        raise KeepbestError("\n".join(lines))
    return f"{len(nodes)} examined, with {listing(f'{name} {next(iter(found))}' for name, found in versions.items())}"


def _check_mlflow() -> str:
    from keepbest.tracking.mlflow.publisher import Publisher

    uri = addresses.without_password(addresses.mlflow_uri())
    with Publisher(warn=False) as mlflow:
        if trouble := mlflow.check():
            raise KeepbestError(f"{uri}: {trouble}. Start it, or unset MLFLOW_TRACKING_URI to use the embedded one.")
    return f"{uri} answers"


def _check_prefect() -> str:
    from keepbest.tracking.prefect.runtime import check_server, connected

    terminal.send_chatter_to_file()
    with connected():
        return f"{check_server()} answers"
