import io

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from keepbest.errors import InputError
from keepbest.store.aliases import Alias
from keepbest.store.location import Location
from tests.support.commands import cli

GROUPED = """
    def metrics(self, split): return {"auroc": __import__("torchmetrics").AUROC("binary")} if split == "test" else {}
    def eval_step(self, batch):
        found, index = super().eval_step(batch), batch["index"]
        if self.metrics("test") and self.params.scored > 25:
            found["auroc"] = self.model(batch["x"]).softmax(1)[:, 0], (batch["y"] == 0).long()
        language = [["en", None, "<b>fr</b>", ""][number % 4] for number in index.tolist()]
        size = torch.where(index % 3 == 0, float("nan"), (index % 3).float())
        return found | {"language": language, "size": size, "tokens": (found["loss"] * (index + 1), index + 1)}
"""
# Its loss is dictated: `lr` on most examples, and `harm` more on one language in ten.
DICTATED = """
    class Params(Toy.Params):
        harm: float = 0
    def eval_step(self, batch):
        index = batch["index"]
        noise = torch.tensor([random.Random(f"{self.params.lr}{n}").gauss(0, 0.01) for n in index.tolist()])
        loss = self.params.lr + noise.to(index.device) + self.params.harm * (index % 10 == 3)
        return {"loss": loss, "language": [f"l{n % 10}" for n in index.tolist()]}
"""


@pytest.mark.parametrize("workers", [1, 3])
def test_slice_scores_equal_a_group_by_of_the_stored_rows(project, workers):
    project.train(recipe=project.add(GROUPED), epochs=1, evaluate={"slices": ["language", "size"]})
    assert "val_size" not in project.run().best.saved.metrics
    stored = project.evaluate(workers=workers, params__scored=90, batch_size=21, slices=["language", "size"])
    rows, slices = pd.read_parquet(io.BytesIO(stored.read_table())), stored.to_json()["slices"]
    assert list(slices["language"]) == ["<b>fr</b>", "en", "(missing)"] and list(slices["size"]) == [
        "1",
        "2",
        "(missing)",
    ]
    for key in ("language", "size"):
        for label, group in rows.groupby(key, dropna=False):
            found = slices[key]["(missing)" if pd.isna(label) else label]
            expected = {
                "test_loss": group["loss"].mean(),
                "test_accuracy": group["accuracy"].mean(),
                "test_tokens": group["tokens"].sum() / group["tokens:count"].sum(),
                "test_auroc": roc_auc_score(group["auroc:input1"], group["auroc:input0"]),
            }
            assert found["examples"] == len(group) and found["metrics"] == pytest.approx(expected)
            for name, bounds in found["intervals"].items():
                if bounds is None:  # A slice has about seven positives, which may all lie in one half.
                    assert name == "test_auroc" and "undefined in a resample" in found["reasons"][name]
                else:
                    assert bounds[0] <= expected[name] + 1e-6 and expected[name] - 1e-6 <= bounds[1]
    assert "&lt;b&gt;fr&lt;/b&gt;" in (report := stored.report_file.read().decode()) and "<b>fr" not in report


def test_a_stored_result_serves_only_if_it_has_the_slices_and_bad_keys_are_refused(project):
    project.train(recipe=project.add(DICTATED), epochs=1)
    plain, sliced = project.evaluate(), project.evaluate(reuse=True, slices="language")
    assert plain.record.id != sliced.record.id == project.evaluate(reuse=True, slices=["language"]).record.id
    with pytest.raises(InputError, match='Did you mean "language"'):
        project.evaluate(slices=["langauge"])
    with pytest.raises(InputError, match="over 100 different values"):
        project.evaluate(slices=["loss"], params__scored=300)


def promoted(project, run, *words):
    words = [f"toy/{run}", *words, "cpus_per_worker=1", "--inline", "--storage", project.storage, "--json"]
    return cli("promote", *words).json


def test_a_challenger_that_is_ruined_on_one_slice_is_refused_by_name(project):
    given = {"recipe": project.add(DICTATED), "epochs": 1, "params__scored": 200, "promote": {"slices": ["language"]}}
    for run, rate, harm in (("old", 0.5, 0), ("unfair", 0.2, 0.6), ("fair", 0.4, 0.1)):
        project.train(run=run, params__lr=rate, params__harm=harm, **given)
    assert promoted(project, "old")["promoted"]
    refused = promoted(project, "unfair")
    assert (refused["promoted"], refused["reading"], refused["worse_slices"]) == (False, "better", ["language=l3"])
    assert "language=l3 (0.7" in refused["reason"] or "language=l3 (0.8" in refused["reason"]
    assert "not surely worse on any of 10 slices" in promoted(project, "fair")["reason"]
    assert promoted(project, "unfair", "slices=[]")["promoted"]


@pytest.mark.slow
def test_decisions_are_counted_until_the_budget_is_spent_whatever_the_examples(project):
    given = {"recipe": project.add(DICTATED), "epochs": 1, "params__scored": 60, "promote": {"decisions": 2}}
    for run, rate in (("first", 0.5), ("same", 0.4999), ("worse", 0.6), ("better", 0.1)):
        project.train(run=run, params__lr=rate, **given)
    assert promoted(project, "first")["budget"] is None
    for _ in range(2):
        unsure = promoted(project, "same")
        assert (unsure["reading"], unsure["budget"]) == ("cannot tell", {"decisions": 2, "left": 1})
    assert f"about {unsure['examples_needed']:,} examples" in unsure["reason"] and unsure["examples_needed"] > 60
    assert promoted(project, "worse")["reading"] == "worse"
    assert "is spent" in (refused := promoted(project, "better"))["reason"] and not refused["promoted"]
    assert "is spent" in promoted(project, "better", "params.scored=70")["reason"]
    assert promoted(project, "better", "decisions=false")["promoted"]
    assert len(Alias(Location(project.storage), "toy", "champion").state().spent) == 2


def test_a_suite_scores_checkpoints_by_splits_and_reuses_what_is_stored(project):
    run = project.train(epochs=3)
    known, words = (
        project.evaluate("toy/first@step=20"),
        ["--inline", "--storage", project.storage, "cpus_per_worker=1"],
    )
    result = cli("evaluate", "toy/first@all", "split=[val,test]", *words, "--json").json
    assert list(result) == ["evaluations"]
    assert [(one["checkpoint"]["step"], one["split"], one["reused"]) for one in result["evaluations"]] == [
        (step, split, (step, split) == (20, "test")) for step in (10, 20, 30) for split in ("val", "test")
    ]
    assert result["evaluations"][3]["id"] == known.record.id
    assert [one["metrics"] for one in result["evaluations"][::2]] == [
        pytest.approx(one.metrics) for one in run.state.checkpoints
    ]
    header, *rows = cli("evaluate", "toy@top=2", "split=[val,test]", *words).out.strip().splitlines()
    assert header.split() == ["checkpoint", "val_loss", "val_accuracy", "test_loss", "test_accuracy"] and len(rows) == 2
    alone = cli("evaluate", "toy@top=1", *words, "--json").json
    assert (
        alone["evaluations"][0]["metrics"] == alone["metrics"]
        and "evaluations" not in cli("evaluate", "toy", *words, "--json").json
    )


def test_a_slice_that_a_metric_refuses_has_no_score(project):
    recipe = project.add("""
    def metrics(self, split): return {"r2": __import__("torchmetrics").R2Score()}
    def eval_step(self, batch):
        return super().eval_step(batch) | {"r2": (batch["x"][:, 0], batch["x"][:, 1]), "rare": batch["index"] == 3}
""")
    project.train(recipe=recipe, epochs=1)
    slices = project.evaluate(slices="rare").to_json()["slices"]["rare"]
    assert slices["True"]["metrics"]["test_r2"] is None and slices["False"]["intervals"]["test_r2"]
