"""Getting any name or value that keepbest accepts through MLflow's limits, and linking to its pages."""

import json
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlencode

from keepbest.store.documents import checksum
from keepbest.tracking.servers import addresses


def key(name: str) -> str:
    """The name itself where MLflow takes it; else what is left of it, with a hash that keeps it distinct."""
    if re.fullmatch(r"[/\w.\- :]{1,240}", name) and posixpath.normpath(name) == name and name[0] not in "./":
        return name
    return _altered(name, r"[^\w\- :]")


def artifact(name: str) -> str:
    """Short enough to be part of a file's name. MLflow's pages show its "~" as "/"."""
    if re.fullmatch(r"\w[\w.\-/ ]{0,99}", name, re.ASCII) and ".." not in name:
        return name.replace("/", "~")
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', name)[:100]}-{checksum([name.encode()])[:6]}"


def model_name(name: str) -> str:
    return name if not re.search(r"[/:.%\"']", name) else _altered(name, r"[/:.%\"']")


def _altered(name: str, forbidden: str) -> str:
    return f"{re.sub(forbidden, '_', name)[:200]}-{checksum([name.encode()])[:6]}"


def value(given: Any) -> str:
    text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    text = text.replace("\0", "\\0")
    return text if len(text) <= 5000 else f"{text[:4950]}... ({checksum([text.encode()])[:8]})"


def flat(values: Mapping[str, Any]) -> dict[str, str]:
    return {key(name): value(inner) for name, inner in _leaves(values, "")}


def _leaves(values: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, inner in values.items():
        if isinstance(inner, Mapping) and inner:
            yield from _leaves(inner, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", inner


def run_url(experiment_id: str, run_id: str, tab: str = "") -> str:
    return _page(f"experiments/{experiment_id}/runs/{run_id}{tab}")


def model_url(experiment_id: str, model_id: str) -> str:
    return _page(f"experiments/{experiment_id}/models/{model_id}")


def version_url(model: str, version: str) -> str:
    return _page(f"models/{model}/versions/{version}")


def _page(path: str) -> str:
    query = {"workflowType": "machine_learning"}  # Without it, the UI opens in its view for generative AI.
    if workspace := os.environ.get("MLFLOW_WORKSPACE", "").strip():  # `mlflow.set_workspace` sets it too.
        query["workspace"] = workspace
    return f"{addresses.mlflow_ui()}/#/{path}?{urlencode(query)}"
