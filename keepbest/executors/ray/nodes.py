"""What each node of a cluster has, for `keepbest doctor`."""

import importlib.metadata
import os
import platform
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from keepbest.errors import KeepbestError
from keepbest.store.location import Location
from keepbest.store.ownership import check_writable

_PACKAGES = ("ray", "torch", "numpy", "pydantic", "safetensors")
_SECONDS = 180


def examine(marker: str | None) -> list[dict[str, Any]]:
    """For each living node: `name`, `versions` and `troubles`. `marker` is a file that each should see."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    look = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(_look)
    answers = [
        look.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote(
            marker, bool(node["Resources"].get("GPU"))
        )
        for node in nodes
    ]
    ray.wait(answers, num_returns=len(answers), timeout=_SECONDS)
    return [
        {"name": f"{node['NodeManagerHostname']} ({node['NodeID'][-8:]})"} | _outcome(answer)
        for node, answer in zip(nodes, answers, strict=True)
    ]


def _outcome(answer: Any) -> dict[str, Any]:
    try:
        return dict(ray.get(answer, timeout=1))
    except ray.exceptions.GetTimeoutError:
        return {"versions": {}, "troubles": [f"It did not answer within {_SECONDS} seconds."]}
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1][:300]
        return {"versions": {}, "troubles": [f"A worker cannot start: {cause}. Install keepbest in its image."]}


def _look(marker: str | None, has_gpus: bool) -> dict[str, Any]:
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray may hide the GPUs from a task that asks for none.
    import keepbest.executors.ray.worker  # noqa: F401  With all that a worker needs.
    from keepbest.executors import gpus

    troubles = []
    try:
        if marker is not None:
            if not (file := Location(marker)).exists():
                raise KeepbestError(
                    f"It sees another {file.parent.parent} than this machine does. "
                    "Use an object store, or a folder that every node mounts at the same path."
                )
            check_writable(file.parent)
    except KeepbestError as error:
        troubles.append(str(error))
    if has_gpus and (trouble := gpus.trouble_here()):
        troubles.append(f"It has GPUs, which torch cannot use. {trouble}.")
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {"versions": {"python": platform.python_version()} | versions, "troubles": troubles}
