"""A real autoscaler, whose head has no CPUs, and which starts with no other node."""

import json

import pytest

from keepbest.errors import InputError
from keepbest.executors.launch.running import run_job
from keepbest.planning.jobs import find_checkpoint, plan_evaluation
from keepbest.store.evaluations import evaluations_of
from tests.support.clusters import Cluster
from tests.support.commands import command

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def running():
    with Cluster({"small": ({"CPU": 1}, 1), "large": ({"CPU": 2, "GPU": 1}, 1)}) as cluster:
        yield cluster


def test_what_no_node_type_has_is_refused_as_soon_as_the_autoscaler_says_so(project, cluster):
    with pytest.raises(InputError, match=r"2 workers with 1 CPU, 1 GPU each.*cannot add what is missing"):
        run_job(project.plan(device="gpu", workers=2, cluster__address=cluster.url))
    assert len(cluster.nodes()) == 1 and project.run() is None


def test_train_and_evaluate_run_on_nodes_that_it_adds_and_auto_takes_a_gpu_that_is_not_there_yet(project, cluster):
    run_job(project.plan(cluster__address=cluster.url))
    assert project.run().status == "finished" and len(cluster.nodes()) == 2
    best = find_checkpoint("toy@best", project.storage)
    with pytest.raises(
        InputError, match="Ray gave the workers GPUs, but their torch cannot"
    ):  # They are only logical ones.
        run_job(plan_evaluation(best, None, {}))
    run_job(plan_evaluation(best, None, {"device": "cpu", "workers": {"min": 1, "max": 5}}))
    (found,) = evaluations_of(project.run())
    assert (found.record.examples, len(found.record.workers), len(cluster.nodes())) == (25, 3, 3)


@pytest.mark.on("azure")
def test_doctor_examines_the_nodes(project, cluster, bucket, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.url)
    outcome = command("doctor", project.config, "--storage", bucket, "--json", PREFECT_API_URL="http://127.0.0.1:1")
    found = {line["check"]: line for line in json.loads(outcome.out)}
    assert found["ray"]["ok"] and not found["nodes"]["ok"], found
    assert found["nodes"]["detail"].endswith(
        "which torch cannot use. Install a CUDA build of torch on the cluster's nodes."
    )
    assert "\n" not in found["nodes"]["detail"]  # Every node may use the store.
