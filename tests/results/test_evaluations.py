"""Stored evaluations, and what is made of them."""

import base64
import io
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn import metrics

from keepbest.cli.promotion import show_comparison
from keepbest.errors import InputError
from keepbest.results.comparison import compare
from keepbest.results.report import render_report
from keepbest.store.aliases import Alias, Verdict
from keepbest.store.location import Location
from tests.support.stores import record

RICH = """
    def metrics(self, split):
        import torchmetrics as tm
        self.spread = tm.MaxMetric()
        f1 = tm.F1Score("multiclass", num_classes=3, average="macro")
        return {"auroc": tm.AUROC("multiclass", num_classes=3), "f1": f1, "spread": self.spread}
    def eval_step(self, batch):
        out, inputs = super().eval_step(batch), (self.model(batch["x"]).softmax(1), batch["y"])
        self.spread.update(batch["x"])
        tokens = batch["index"] % 4
        return out | {"auroc": inputs, "f1": inputs, "token_loss": (out["loss"] * tokens, tokens)}
"""


def table_of(evaluation):
    return pq.read_table(io.BytesIO(evaluation.table_file.read())).sort_by("id").to_pydict()


@pytest.mark.slow
def test_whole_split_and_token_weighted_scores_match_scikit_learn_at_any_number_of_workers(project):
    from tests.support.recipes.toy import Points

    project.train(recipe=project.add(RICH), epochs=1, params__scored=40)
    one, three = project.evaluate(), project.evaluate(workers=3, batch_size=7)
    table = table_of(three)
    labels, probabilities = table["auroc:input1"], np.array(table["auroc:input0"])

    assert table["id"] == list(range(40)) and table["name"][7] == "point 7"
    for scored in (one.record, three.record):
        assert scored.metrics == pytest.approx(
            {
                "test_auroc": metrics.roc_auc_score(labels, probabilities, multi_class="ovr"),
                "test_f1": metrics.f1_score(labels, probabilities.argmax(1), average="macro"),
                "test_accuracy": metrics.accuracy_score(labels, table["prediction"]),
                "test_loss": np.mean(table["loss"]),
                "test_token_loss": np.average(table["loss"], weights=np.arange(40) % 4),
                "test_spread": Points(40, 2, False).x.max().item(),
            },
            rel=1e-5,
        )
        assert scored.intervals["test_spread"] is None  # It has no per-example inputs.
        assert all(found[0] <= scored.metrics[name] <= found[1] for name, found in scored.intervals.items() if found)
    assert one.record.intervals["test_auroc"] == pytest.approx(three.record.intervals["test_auroc"])
    assert compare(one, three).differences["test_f1"].interval == (0, 0)  # The resamples are paired.


def test_known_data_is_not_scored_again_and_changed_data_is(project, monkeypatch):
    project.train(epochs=1)
    known = project.evaluate().record
    assert project.evaluate(reuse=True, workers=2).record.id == known.id
    monkeypatch.setenv("TOY_DATA", "7")
    assert project.evaluate(reuse=True).record.data != known.data


def test_compare_gives_the_paired_difference_and_the_examples_that_changed_most(project, capsys):
    project.train(run="good", params__scored=200)
    project.train(run="poor", params__scored=200, params__lr=1e-4)
    good, poor = project.evaluate("toy/good"), project.evaluate("toy/poor", workers=2)
    change = np.subtract(table_of(good)["loss"], table_of(poor)["loss"])

    result = compare(good, poor).to_json()
    loss = result["metrics"]["test_loss"]
    assert loss["difference"] == pytest.approx(change.mean()) and loss["interval"][1] < 0
    assert [found["id"] for found in result["changed"]] == np.argsort(-abs(change))[:10].tolist()
    show_comparison(result)
    assert re.search(r"test_loss .* lower", capsys.readouterr().out)


@pytest.mark.slow
def test_examples_that_cannot_be_paired_are_refused_unless_the_recipe_names_them(project):
    project.train(epochs=1)
    with pytest.raises(InputError, match=r"cannot be paired.*sees 25.*sees 30.*params\.scored"):
        compare(project.evaluate(), project.evaluate(params__scored=30))

    named = "    def example_ids(self, split): return [f'p{n}' for n in range(25)]\n"
    scaled = "    def dataset(self, split):\n        data = super().dataset(split); data.x *= 2; return data\n"
    with pytest.raises(InputError, match="cannot be paired"):
        compare(project.evaluate(), project.evaluate(recipe=project.add(scaled)))
    paired = compare(project.evaluate(recipe=project.add(named)), project.evaluate(recipe=project.add(named + scaled)))
    assert paired.changed[0]["id"].startswith("p")


def test_the_report_is_whole_self_contained_and_keeps_users_text_as_text(project):
    hostile = "</td><script>alert(1)</script>"
    recipe = project.add(f"""
    class Params(Toy.Params):
        note: str = {hostile!r}
    def train_step(self, batch): return super().train_step(batch) | {{{hostile!r}: 1}}
    def eval_step(self, batch):
        texts = [{hostile!r}] * len(batch["y"])
        return super().eval_step(batch) | {{{hostile!r}: batch["y"], "name": texts, "label": texts}}
""")
    run = project.train(recipe=recipe)
    first, last = run.checkpoints
    alias = Alias(Location(project.storage), "toy", "champion")
    record(alias, first, Verdict(promoted=True, reason=""), forced=True)
    evaluation = project.evaluate(last.uri, show_examples=True)
    assert "has not been scored on this data" in render_report(evaluation)
    project.evaluate(first.uri)

    page = render_report(evaluation)
    assert re.findall("<h2>(.*)</h2>", page)[:5] == [
        "Scores",
        "Against the champion",
        "Learning curve",
        "Worst examples",
        "Confusion matrix",
    ]
    assert "Paired, on the same examples, with toy/first@step=10" in page
    assert "chosen: step 20" in base64.b64decode(re.findall(r'svg\+xml;base64,([^"]+)', page)[0]).decode()
    assert (
        "<script" not in page
        and page.count("&lt;script&gt;") > 10
        and not re.search(r'\b(src|href)=(?!"data:image/)', page)
    )
