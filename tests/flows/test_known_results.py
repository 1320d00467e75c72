"""An evaluation whose result is stored starts Ray only if something that it depends on has changed."""

import os

import pytest

from keepbest.executors.launch.running import ask, keeping_workers, run_job
from keepbest.planning.jobs import find_checkpoint, plan_evaluation
from keepbest.planning.spec import DriverOrder
from tests.support.views import family, named

pytestmark = pytest.mark.slow

SCALED = """
    def dataset(self, split):
        if "USES_RAY" in os.environ:
            import ray
            assert ray.is_initialized()
        inner, scale = super().dataset(split), float(os.environ["SCALE"])
        return [{**inner[index], "x": inner[index]["x"] * scale} for index in range(len(inner))]
"""


def test_ray_starts_only_when_the_data_has_changed_or_the_recipe_needs_it(project, monkeypatch):
    monkeypatch.setenv("SCALE", "1")
    project.train(recipe=project.add(SCALED), epochs=1)
    stored = project.evaluate(workers=2)
    job = plan_evaluation(find_checkpoint("toy", project.storage), None, {"workers": 2, "device": "cpu"})

    def as_the_command_does():
        with keeping_workers():
            ask(DriverOrder(do="check", job=job))
            return run_job(job), bool(named(family(os.getpid()), "raylet"))

    result, has_ray = as_the_command_does()
    assert (result["reused"], result["folder"], has_ray) == (True, stored.folder.uri, False)
    monkeypatch.setenv("SCALE", "2")
    result, has_ray = as_the_command_does()
    assert (result["reused"], has_ray) == (False, True)
    monkeypatch.setenv("USES_RAY", "1")
    result, has_ray = as_the_command_does()
    assert (result["reused"], has_ray) == (True, True)
