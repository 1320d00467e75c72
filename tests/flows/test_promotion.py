"""The promote and compare flows against a real Prefect server. Their jobs run here, without Ray, for speed."""

import pytest

import keepbest
from keepbest.errors import InputError
from keepbest.executors.calls import run_here
from keepbest.store.aliases import Alias, Verdict
from keepbest.store.location import Location
from tests.support.stores import record
from tests.support.views import mlflow_client, mlflow_runs, prefect_rows

pytestmark = pytest.mark.slow

GROWING = """
    def snapshot(self): return int(os.environ["EXAMPLES"])
    def dataset(self, split):
        from toy import Points
        return Points(self.run.snapshot, 2, False) if split == "test" else super().dataset(split)
"""


@pytest.fixture
def jobs(monkeypatch, tmp_path_factory):
    """The checkpoints that were scored, by run. A job that finds a stored result still holding is left out."""
    started = []

    def run_job(job):
        result = run_here(job)
        sides = [side for one in result.get("rounds", ()) for side in one]
        scored = [found for side in sides for found in side.values()] + result.get("parts", [])
        started.extend(found["folder"].split("/")[-4] for found in scored if not found["reused"])
        return result

    monkeypatch.setenv("KEEPBEST_HOME", str(tmp_path_factory.getbasetemp() / "promotion-home"))
    monkeypatch.setattr("keepbest.tasks.evaluation.run_job", run_job)
    monkeypatch.setenv("EXAMPLES", "200")
    return started


def test_a_champion_is_made_defended_replaced_and_rolled_back(project, jobs, monkeypatch):
    from keepbest.flows import promote
    from keepbest.system.home import home

    recipe = project.add(GROWING)
    for run, lr in [("poor", 1e-4), ("twin", 1e-4), ("good", 0.05)]:
        project.train(run=run, recipe=recipe, params__lr=lr, promote={"floors": {"test_accuracy": 0.1}})

    def attempt(ref, **options):
        result = promote(ref, project.storage, **options)
        return result["promoted"], result["reason"]

    assert attempt("toy/poor") == (True, "It is the first candidate, and meets the floors.")
    assert "does not show it to be better" in attempt("toy/twin")[1]
    assert jobs == ["poor", "twin"]  # The champion's stored result served.
    assert "below the floor of 0.999" in attempt("toy/good", overrides={"floors.test_accuracy": 0.999}, dry_run=True)[1]

    monkeypatch.setenv("EXAMPLES", "220")  # New data has arrived, so the champion is scored on it too.
    assert attempt("toy/good")[0] and jobs[-2:] == ["good", "poor"]
    assert str(mlflow_client(home()).get_model_version_by_alias("toy", "champion").version) == "2"

    assert attempt("toy", rollback=True)[0] and keepbest.resolve("toy@champion", project.storage).run == "poor"
    assert str(mlflow_client(home()).get_model_version_by_alias("toy", "champion").version) == "1"
    assert "only --force" in attempt("toy/good")[1]
    assert attempt("toy/good", force=True) == (True, "Forced.")


def test_of_two_promotions_at_once_the_loser_compares_again_with_the_new_champion(project, jobs, monkeypatch):
    from keepbest import flows
    from keepbest.tasks import evaluation

    project.train(run="fair", experiment="race", params__lr=1e-3, params__scored=200)
    good = project.train(run="good", experiment="race", params__scored=200).best
    alias, run_job = Alias(Location(project.storage), "race", "champion"), evaluation.run_job

    def while_the_other_wins(job):
        if not jobs:
            record(alias, good, Verdict(promoted=True, reason="It came first."))
        return run_job(job)

    monkeypatch.setattr(evaluation, "run_job", while_the_other_wins)
    assert not flows.promote("race/fair", project.storage)["promoted"]  # With no champion, it would have been.
    assert jobs == ["fair", "good"] and [found.action for found in alias.history()] == ["promote", "reject"]


def test_compare_scores_both_on_one_snapshot_and_refuses_what_cannot_be_paired(project, jobs):
    from keepbest.flows import compare

    changing = project.add(GROWING.replace('int(os.environ["EXAMPLES"])', "20 + time.time_ns() // 1000 % 1000"))
    for run, recipe, scored in [("a", changing, 25), ("b", changing, 25), ("c", "toy.py:Toy", 7)]:
        project.train(run=run, recipe=recipe, params__scored=scored, epochs=1)

    assert compare("toy/a", "toy/b", project.storage)["metrics"]["test_loss"]["interval"] == [0, 0]
    with pytest.raises(InputError, match="cannot be paired"):
        compare("toy/a", "toy/c", project.storage)


def test_the_flows_score_the_champion_with_its_own_code_too(project, jobs):
    from keepbest.flows import compare, promote

    source = """
    def train_step(self, batch): return super().train_step(batch | {"x": 1 * batch["x"]})
    def eval_step(self, batch): return super().eval_step(batch | {"x": 1 * batch["x"]})
"""
    good = project.train(run="good", recipe=(recipe := project.add(source))).best
    alias = Alias(Location(project.storage), "toy", "champion")
    record(alias, good, Verdict(promoted=True, reason=""), forced=True)
    (file := project.folder / "variant0.py").write_text(file.read_text().replace("1 *", "-1 *"))
    project.train(run="untrained", recipe=recipe, params__lr=1e-6)

    refused = promote("toy/untrained", project.storage)
    assert (refused["promoted"], refused["code"]) == (False, "stored") and "kept with its run" in refused["reason"]
    assert compare("toy/untrained", "toy/good", project.storage)["code"] == {"a": "current", "b": "stored"}


def test_the_flows_of_a_suite_an_average_and_gc(project, jobs):
    from keepbest import flows
    from keepbest.system.home import home

    for run, lr in (("a", 0.03), ("b", 0.04), ("old", 1e-4), ("c", 0.05)):
        project.train(experiment="soups", run=run, params__lr=lr)
    suite = flows.evaluate("soups@top=2", project.storage, {"split": ["val", "test"], "slices": ["label"]})
    assert len(suite["evaluations"]) == len(jobs) == 4
    assert prefect_rows(home(), "select type from artifact where key like 'soups-suite%' order by type") == [
        ("image",),
        ("markdown",),
    ]

    soup = flows.average(["soups@top=2"], "soups/soup", project.storage)
    assert flows.gc("soups", project.storage, keep_runs=2)["removed"]
    assert "old" not in [run.name for run in keepbest.runs("soups", project.storage)]
    shown = {run.info.run_name: run for run in mlflow_runs(mlflow_client(home()), "soups")}
    assert len(shown["soup"].inputs.model_inputs) == len(soup["ingredients"]) == 2
    first = suite["evaluations"][0]
    name = f"evaluate {first['checkpoint']['run']}@step={first['checkpoint']['step']} on val"
    (scored,) = (run for shown_as, run in shown.items() if shown_as.startswith(name))
    assert scored.data.metrics["label/0/val_loss"] == first["slices"]["label"]["0"]["metrics"]["val_loss"]
