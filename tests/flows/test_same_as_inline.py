"""The default path and `--inline` are one job, and a command needs one group of workers."""

import pytest

from tests.support.commands import command
from tests.support.projects import same_weights
from tests.support.views import mlflow_client, mlflow_runs

pytestmark = pytest.mark.slow


def shape_of(value):
    return {key: shape_of(entry) for key, entry in value.items()} if isinstance(value, dict) else None


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.usefixtures("prefect_database")
def test_a_run_passes_between_inline_and_ray_and_ends_at_the_same_bits(project, home, workers):
    def train(*words):
        return command("train", project.config, f"workers={workers}", *words, "--storage", project.storage, "--json")

    project.train(run="unbroken", workers=workers, epochs=3, cpus_per_worker=None)
    inline = train("epochs=1", "--inline").json
    assert shape_of(train("epochs=2").json) == shape_of(inline)
    run = project.train(workers=workers, epochs=3, cpus_per_worker=None)

    assert [attempt.from_step for attempt in run.state.attempts] == [0, 10, 20]
    assert same_weights(project.weights(), project.weights("unbroken"))
    assert sorted(found.info.run_name for found in mlflow_runs(mlflow_client(home))) == ["first", "unbroken"]


@pytest.mark.usefixtures("prefect_database")
def test_compare_scores_both_sides_on_one_group_of_workers(project):
    recipe = project.add("    def setup(self, run): super().setup(run); print('set up in', os.getpid())")
    for run, lr in (("a", 0.05), ("b", 1e-4)):
        project.train(run=run, recipe=recipe, params__lr=lr)
    words = ["compare", "toy/a", "toy/b", "--storage", project.storage, "--json"]
    outcome = command(*words)

    processes = [line.split()[-1] for line in outcome.err.splitlines() if "set up in" in line]
    assert len(processes) == 2 and len(set(processes)) == 1
    assert outcome.json == command(*words, "--inline").json


@pytest.mark.parametrize("change", ["params.lr=0.5", "params.lrr=1", "recipe=absent.py:Toy"])
def test_bad_input_is_refused_before_any_server_starts(project, home, change):
    project.train(epochs=1)
    outcome = command("train", project.config, change, "--storage", project.storage)
    assert outcome.status == 2 and change.split("=")[0].split(".")[-1] in outcome.err.lower()
    assert not list(home.rglob("*.db")) and not any("Ray instance" in log.read_text() for log in home.rglob("*.log"))
