"""Real Ray clusters on this machine: one of fixed size, and one with an autoscaler."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from keepbest.executors.ray.cluster import loopback_environment
from keepbest.system.processes import Child
from tests.support.commands import BIN, eventually
from tests.support.ports import Ports

TOKEN = "0123456789abcdef" * 4
CLIENT = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": TOKEN, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
FAKE_NODES = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
HEAD_ID = "f" * 51 + "00000"

# `ray start --address` refuses the setting that keeps Ray on loopback. This is what it would run.
SECOND_NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
sizes = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 2**28, "dashboard_agent_listen_port": 0}
Node(RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", **sizes), head=False)
signal.pause()
"""


class Cluster(contextlib.ExitStack):
    def __init__(self, node_types=None, version=2):
        """With `node_types`, the head has no CPUs, and Ray's autoscaler starts nodes of those types on this machine."""
        super().__init__()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)))
        ports = self.enter_context(Ports())
        port, dashboard = ports.take(), ports.take()
        self.address, self.url = f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard}"
        options = [f"--port={port}", f"--dashboard-port={dashboard}", f"--temp-dir={self._folder}"]
        options += [f"--{name}-port={ports.take()}" for name in ("ray-client-server", "dashboard-agent-listen")]
        options += ["--min-worker-port=0", "--max-worker-port=0", f"--object-store-memory={2**28}"]
        settings = {"RAY_health_check_period_ms": "1000", "RAY_enable_autoscaler_v2": str(version - 1)}
        if node_types:
            options += ["--num-cpus=0", f"--autoscaling-config={self._autoscaling(node_types)}"]
            settings |= {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
            settings |= dict.fromkeys(("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"), HEAD_ID)
        else:
            options += ["--num-cpus=4", "--num-gpus=2"]
        self._node(BIN / "ray", "start", "--head", "--block", "--disable-usage-stats", *options, **settings)
        eventually(lambda: self.nodes(), what="the head node")

    def _autoscaling(self, node_types):
        """Ray's `AutoscalingCluster` would do this too, but it ends every Ray on the machine."""
        provider = {"type": "external", "module": FAKE_NODES, "gcs_address": self.address, "head_node_id": HEAD_ID}
        provider |= dict.fromkeys(("use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"), True)
        kinds = {
            name: {"resources": resources | {"object_store_memory": 2**27}, "node_config": {}, "max_workers": most}
            for name, (resources, most) in ({"ray.head.default": ({"CPU": 0}, 0)} | node_types).items()
        }
        config = {"cluster_name": "test", "max_workers": 8, "idle_timeout_minutes": 30, "upscaling_speed": 1.0}
        config |= {"provider": provider | {"launch_multiple": True}, "head_node_type": "ray.head.default"}
        config |= {
            "available_node_types": kinds,
            "auth": {},
            "docker": {},
            "file_mounts": {},
            "cluster_synced_files": [],
        }
        phases = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
        (file := self._folder / "autoscaling.json").write_text(
            json.dumps(config | {f"{p}_commands": [] for p in phases})
        )
        return file

    def add_node(self):
        known = {node["node_id"] for node in self.nodes()}
        child = self._node(sys.executable, "-c", SECOND_NODE, self.address)
        (added,) = eventually(lambda: [node for node in self.nodes() if node["node_id"] not in known], what="a node")
        return child, added["node_id"]

    def get(self, path):
        return httpx.get(f"{self.url}/api/{path}", headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60).json()

    def nodes(self):
        with contextlib.suppress(httpx.TransportError, KeyError, ValueError):
            return [node for node in self.get("v0/nodes")["data"]["result"]["result"] if node["state"] == "ALIVE"]
        return []

    def jobs(self):
        return sorted((job for job in self.get("jobs/") if job["submission_id"]), key=lambda job: job["start_time"])

    def _node(self, *arguments, **settings):
        # A node has its own credentials, but is not told where the store is.
        environment = (
            os.environ | CLIENT | loopback_environment(self._folder) | {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"}
        )
        environment |= {"AZURE_STORAGE_ENDPOINT": "http://127.0.0.1:1"} | settings
        environment["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        child = Child(arguments, grace=1, env=environment, cwd=self._folder, **quiet)
        self.callback(child.kill)
        return child
