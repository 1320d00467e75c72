"""A loaded model that scores otherwise than the saved one did is refused, and no other is."""

import math

import pytest
import torch

from keepbest.errors import InputError
from keepbest.evaluation import canary
from keepbest.executors import calls
from keepbest.store.manifest import Canary, CanaryResult
from keepbest.system import events
from tests.support import standin
from tests.support.projects import FRUGAL

SCALED = """
    def eval_step(self, batch):
        return super().eval_step(batch | {{"x": batch["x"] * float({})}})
"""
BY_VARIABLE = SCALED.format('os.environ["SCALE"]')
STREAM = """
    def dataset(self, split):
        data = super().dataset(split)
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self): return (data[at] for at in range(len(data)))
        return data if split == "train" else Stream()
"""
METRIC = """
    def metrics(self, split):
        import torchmetrics
        self.mean = torchmetrics.MeanMetric()
        return {{"loss": self.mean}}
    def eval_step(self, batch):
        loss = super().eval_step(batch | {{"x": batch["x"] * float(os.environ["SCALE"])}})["loss"]
        return {}
"""
REFUSED = "gives other results than when it was saved.*accept=state"
FINE = pytest.mark.host_only("On an accelerator the canary refuses only gross differences.")


@pytest.fixture(autouse=True)
def scale(monkeypatch):
    monkeypatch.setenv("SCALE", "1")
    return lambda value: monkeypatch.setenv("SCALE", str(value))


@FINE
@pytest.mark.parametrize("hidden", ["variable", "file", "library"])
def test_state_that_no_snapshot_sees_is_refused_until_it_is_accepted(project, tmp_path, monkeypatch, scale, hidden):
    (file := tmp_path / "scale").write_text("1")
    source = {"variable": 'os.environ["SCALE"]', "file": f"open({str(file)!r}).read()", "library": "np.cbrt(1)"}
    project.train(recipe=project.add(SCALED.format(source[hidden])), epochs=1)
    before = project.evaluate().record
    scale(1.2), file.write_text("1.2"), monkeypatch.setattr("numpy.cbrt", lambda value: 1.2)
    for options in ({}, {"reuse": True}, {"split": "val"}, {"recipe": "stored"}):
        with pytest.raises(InputError, match=REFUSED):
            project.evaluate(**options)
    after = project.evaluate(accept="state", reuse=True).record
    assert (before.accepted, after.accepted) == ((), ("state",)) and after.metrics != before.metrics


@pytest.mark.parametrize(
    ("source", "trained", "evaluated"),
    [
        (BY_VARIABLE, {"workers": 2}, {"workers": 3, "batch_size": 3}),
        (BY_VARIABLE, {"workers": 2, "strategy": "fsdp"}, {"workers": 2, "strategy": "fsdp"}),
        (BY_VARIABLE + STREAM, {"workers": 2}, {"loader_workers": 1}),
        (BY_VARIABLE + "    def example_ids(self, split): return [f'n{n}' for n in range(25)]", {}, {}),
        (BY_VARIABLE + "    def fingerprint(self, split): return 'v1'", {}, {}),
        (METRIC.format('{"loss": loss}'), {}, {}),
        (METRIC.format("self.mean.update(loss) or {}"), {}, {}),
        pytest.param(
            SCALED.format('float(os.environ["SCALE"]) + torch.rand(()) + random.random()'),
            {},
            {"batch_size": 4},
            marks=FINE,
        ),
    ],
    ids=["workers", "fsdp", "stream", "ids", "fingerprint", "metric inputs", "metric state", "seeded noise"],
)
def test_the_canary_holds_until_the_model_changes(project, scale, source, trained, evaluated):
    project.train(recipe=project.add(source), epochs=1, **trained)
    project.evaluate(**evaluated)
    scale(-2 if standin.is_installed() else 2)  # On an accelerator the canary refuses only gross differences.
    with pytest.raises(InputError, match=REFUSED):
        project.evaluate(**evaluated)


def test_results_that_do_not_repeat_make_no_canary(project):
    run = project.train(recipe=project.add(SCALED.format("random.SystemRandom().random()")), epochs=1)
    assert run.best.manifest.canary is None
    project.evaluate()


def test_the_canary_holds_no_label_and_no_content(project):
    saved = project.train(epochs=1).best.manifest.canary
    assert (set(saved.results), len(saved.keys)) == ({"loss:value", "accuracy:value"}, 6)


@pytest.mark.parametrize("change", ["data", "gone", "params", "code"])
def test_nothing_is_checked_once_the_examples_or_the_recipe_are_others(project, monkeypatch, scale, change):
    gone = """
    def dataset(self, split):
        return open("/no/such/file") if split == "val" and os.environ.get("GONE") else super().dataset(split)
"""
    project.train(recipe=(recipe := project.add(BY_VARIABLE + gone)), epochs=1)
    scale(2)
    if change == "code":
        (file := project.folder / recipe.partition(":")[0]).write_text(file.read_text() + "    more = 1\n")
    elif change != "params":
        monkeypatch.setenv("TOY_DATA" if change == "data" else "GONE", "1")
    project.evaluate(**{"params": {"params__lr": 1}, "code": {"recipe": "current"}}.get(change, {}))


def test_opening_the_validation_data_leaves_the_evaluated_split_as_it_was(project):
    recipe = project.add("""
    def dataset(self, split):
        if not self.run._trains or split == "val":
            self.opened = split
        return super().dataset(split)
    def eval_step(self, batch):
        return super().eval_step(batch) | {"is_test": torch.full((len(batch["y"]),), self.opened == "test")}
""")
    project.train(recipe=recipe, epochs=1)
    assert project.evaluate().record.metrics == project.evaluate(accept="state").record.metrics


def test_no_earlier_score_stands_in_for_a_champion_that_is_refused(project, scale):
    def promote(ref, **overrides):
        return calls.promote_here(ref, project.storage, FRUGAL | overrides, None, "champion", False, False)

    project.train(recipe=(recipe := project.add(BY_VARIABLE)), epochs=1)
    promote("toy/first")
    scale(2)
    (file := project.folder / recipe.partition(":")[0]).write_text(file.read_text() + "    more = 1\n")
    project.train(recipe=recipe, run="second", epochs=1)
    with pytest.raises(InputError, match=REFUSED):
        promote("toy/second", workers=2)
    with pytest.raises(InputError, match=REFUSED):
        calls.compare_here("toy/second", "toy/first", project.storage, FRUGAL, None)
    calls.compare_here("toy/second", "toy/first", project.storage, FRUGAL | {"accept": "state"}, None)
    promote("toy/second", accept="state")


def test_the_refusal_keeps_its_kind_on_the_way_from_a_worker():
    refusal = canary.OtherResultsError("Other results.")
    assert type(events.rebuild_error(events.describe_error(refusal))) is type(refusal)


def scored(values, arithmetic="here", **facts):
    result = CanaryResult(values=values, is_whole=all(float(value).is_integer() for value in values))
    found = Canary(size=len(values), keys=(), results={"score:value": result}, arithmetic=arithmetic, **facts)
    return Canary.model_validate_json(found.to_bytes())


@pytest.mark.parametrize(
    ("then", "now", "differs"),
    [
        (scored([0.5, math.nan, math.inf]), scored([0.5, math.nan, math.inf]), False),
        (scored([0.5, 0.6]), scored([0.5, math.nan]), True),
        (scored([1, 0, 1]), scored([1, 1, 1]), True),
        (scored([1]), scored([0], None), False),
        (scored([0.5, 0.6, 0.7], None), scored([0.5, 0.6, 0.1], None), False),
        (scored([0.5, 0.6, 0.7]), scored([0.9, 0.6, 0.1], None), True),
        (scored([0.5, 0.6], is_random=True), scored([0.9, 0.1], None), False),
    ],
    ids=["nan", "new nan", "hit", "near tie", "one odd example", "most examples", "other random numbers"],
)
def test_what_another_device_explains(then, now, differs):
    assert bool(canary._difference(then, now)) == differs


def test_another_precision_is_no_false_alarm(project):
    project.train(epochs=3)
    with torch.autocast("cpu", torch.bfloat16):
        project.evaluate()
