"""torchmetrics objects that are awkward to cut into parts, and scores that are undefined."""

import math

import numpy as np
import pytest
import torch
import torchmetrics as tm
from sklearn import metrics

import keepbest
from keepbest.data.splits import Split
from keepbest.errors import InputError
from keepbest.evaluation import whole_split
from keepbest.evaluation.intervals import estimate, score_slices
from keepbest.evaluation.score import Division, metric_names, score
from keepbest.recipe.context import WorkerContext
from keepbest.system import devices
from tests.support.ranks import on_ranks

GENERATOR = torch.Generator().manual_seed(0)
Y = torch.randint(2, (200,), generator=GENERATOR)
LOGITS = Y - 0.5 + torch.randn(200, generator=GENERATOR)
THREE = torch.randn(200, 3, generator=GENERATOR).softmax(1)


def split_of(metric, *inputs, context=None, step=None, **more):
    class Scored(keepbest.Recipe):
        def dataset(self, split):
            return list(range(len(inputs[0])))

        def metrics(self, split):
            return metric if isinstance(metric, dict) else {"m": metric}

        def eval_step(self, batch):
            given = tuple(one.to(batch.device)[batch] for one in inputs)
            return {key: one.to(batch.device)[batch] for key, one in more.items()} | (
                step(*given) if step else {"m": given}
            )

    (recipe := Scored()).run = keepbest.Run(context := context or WorkerContext(devices.of_worker(None)))
    return Split(recipe, "t", context, 16, slices=list(more))


def scored(*arguments, slices=(), group_by=None, **options):
    split = split_of(*arguments, **options)
    scores = score(split, None, Division(slices, group_by, lambda batch: None))
    return estimate(scores, "t", split.context), score_slices(scores, slices, "t", split.context)


@pytest.mark.parametrize(
    ("metric", "other"),
    [
        (tm.Accuracy("binary"), lambda y, logits: metrics.accuracy_score(y, logits > 0)),
        (tm.AUROC("binary"), metrics.roc_auc_score),
    ],
)
def test_logits_are_not_taken_for_probabilities_where_a_lot_has_only_small_ones(metric, other):
    whole, slices = scored(metric, LOGITS, Y, site=torch.arange(200) % 2, slices=["site"])
    assert whole.metrics["t_m"] == pytest.approx(other(Y, LOGITS))
    assert slices["site"]["1"].metrics["t_m"] == pytest.approx(other(Y[1::2], LOGITS[1::2]))
    assert whole.intervals["t_m"] == pytest.approx(scored(metric, LOGITS.sigmoid(), Y)[0].intervals["t_m"], rel=1e-5)


def test_the_interval_of_a_summed_metric_is_near_that_of_the_same_mean():
    whole, _ = scored(tm.MeanSquaredError(), LOGITS, Y, step=lambda x, y: {"m": (x, y), "mean": (x - y) ** 2})
    assert whole.intervals["t_m"] == pytest.approx(whole.intervals["t_mean"], rel=0.03)


def test_groups_widen_the_intervals_of_means_and_of_metrics_alike():
    x, y, patient = LOGITS[:40].repeat(5), Y[:40].repeat(5), torch.arange(40).repeat(5)
    options = {"step": lambda x, y: {"m": (x.sigmoid(), y), "mean": (x > 0) == y, "loss": x**2}, "patient": patient}
    grouped, _ = scored(tm.Accuracy("binary"), x, y, group_by="patient", **options)
    once, _ = scored(tm.Accuracy("binary"), x[:40], y[:40], **options)
    assert grouped.groups == 40 and grouped.intervals["t_loss"] == pytest.approx(once.intervals["t_loss"])
    for name in ("t_m", "t_mean"):
        assert grouped.intervals[name] == pytest.approx(once.intervals["t_mean"], abs=0.03)


@pytest.mark.parametrize(
    ("metric", "inputs", "defined"),
    [
        (tm.AUROC("binary"), (LOGITS, Y * 0), False),
        (tm.AUROC("binary"), (LOGITS, Y * 0 + 1), False),
        (tm.AUROC("binary", thresholds=50), (LOGITS, Y * 0), False),
        (tm.AUROC("binary", thresholds=50), (LOGITS, Y), True),
        (tm.AveragePrecision("binary"), (LOGITS, Y * 0), False),
        (tm.AveragePrecision("binary", thresholds=50), (LOGITS, Y * 0 + 1), True),
        (tm.AUROC("multiclass", num_classes=3), (THREE, Y), False),
        (tm.AUROC("multiclass", num_classes=3, average="weighted"), (THREE, Y), True),
    ],
)
def test_a_score_without_positives_or_negatives_is_undefined_on_any_rank(metric, inputs, defined, monkeypatch):
    monkeypatch.setattr(tm.utilities.prints.rank_zero_only, "rank", 1)
    whole, _ = scored(metric, *inputs)
    assert math.isfinite(whole.metrics["t_m"]) == (whole.intervals["t_m"] is not None) == defined
    assert defined or "undefined, since a class has no" in whole.reasons["t_m"]


def test_a_score_that_is_undefined_in_a_resample_has_no_interval():
    whole, _ = scored(tm.AUROC("binary"), LOGITS, (torch.arange(200) < 2).long())
    assert math.isfinite(whole.metrics["t_m"]) and whole.intervals["t_m"] is None
    assert "undefined in a resample" in whole.reasons["t_m"]


def test_a_perfect_score_is_not_called_certain():
    low, high = scored(tm.F1Score("binary"), Y, Y)[0].intervals["t_m"]
    assert 0.95 < low < 0.99 and high == 1


def test_queries_that_straddle_groups_give_no_interval():
    query, user = torch.arange(200) // 5, torch.arange(200) // 10
    inputs = (tm.retrieval.RetrievalMRR(), LOGITS.sigmoid(), Y, query)
    assert scored(*inputs, user=user, group_by="user")[0].groups == 20
    assert "within one group" in scored(*inputs, user=torch.arange(200) % 7, group_by="user")[0].reasons["t_m"]


def test_a_large_state_is_not_copied_for_every_lot(monkeypatch):
    monkeypatch.setattr(whole_split, "_BYTES_OF_LOTS", 100)
    whole, slices = scored(
        tm.MatthewsCorrCoef("binary"), LOGITS.sigmoid(), Y, site=torch.arange(200) % 2, slices=["site"]
    )
    assert "too large" in whole.reasons["t_m"]
    assert slices["site"]["0"].metrics["t_m"] == pytest.approx(metrics.matthews_corrcoef(Y[::2], LOGITS[::2] > 0))


class Undeclared(tm.Metric):
    """It keeps what it has seen where no merge would find that."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def reset(self):
        super().reset()
        self.seen = []

    def update(self, values, _):
        self.seen.append(values)

    def compute(self):
        return torch.cat(self.seen).median()


def streamed(context):
    whole_split._HELD_BYTES = 300
    every = {
        "median": Undeclared(),
        "r": tm.PearsonCorrCoef(),
        "rank": tm.SpearmanCorrCoef(),
        "mse": tm.MeanSquaredError(),
    }
    return scored(every, LOGITS, Y.float(), context=context, step=lambda *inputs: dict.fromkeys(every, inputs))[0]


def test_on_several_workers_inputs_are_let_go_only_where_states_can_be_merged():
    first, second = on_ranks(2, streamed)
    expected = {
        "t_median": LOGITS.median(),
        "t_r": np.corrcoef(LOGITS, Y)[0, 1],
        "t_rank": tm.functional.spearman_corrcoef(LOGITS, Y.float()),
        "t_mse": ((LOGITS - Y) ** 2).mean(),
    }
    assert first == second and first.metrics == pytest.approx({k: float(v) for k, v in expected.items()}, rel=1e-5)
    assert all(low < first.metrics[name] < high for name, (low, high) in first.intervals.items())


def test_several_outputs_of_one_object_that_the_step_updates():
    both = tm.ClasswiseWrapper(tm.Recall("multiclass", num_classes=3, average=None), labels=list("abc"), prefix="of_")
    picked = {"a": both["of_a"], "b": both["of_b"]}
    whole, _ = scored(picked, THREE, Y, step=lambda *inputs: both.update(*inputs) or {})
    assert list(whole.metrics.values()) == pytest.approx(metrics.recall_score(Y, THREE.argmax(1), average=None)[:2])
    assert "eval_step updates it" in whole.reasons["t_a"]


@pytest.mark.parametrize(
    ("metric", "step", "message"),
    [
        (tm.ClasswiseWrapper(tm.Recall("multiclass", num_classes=3, average=None)), None, "has the outputs .*Pick one"),
        (tm.ConfusionMatrix("multiclass", num_classes=3), None, "must compute one number"),
        (tm.MeanMetric(), lambda x, y: {"m": x.mean()}, "such as a batch mean"),
        (tm.MeanMetric(), lambda x, y: {"loss": x[:, 0]}, "got no data"),
        (tm.Accuracy("binary"), lambda x, y: {"m": (x.flatten(), y)}, r"lengths \[48, 16\]"),
    ],
)
def test_what_cannot_be_scored_is_refused_by_the_check_before_training(metric, step, message):
    with pytest.raises(InputError, match=message):
        metric_names(split_of(metric, THREE, Y, step=step))


def test_a_metric_that_needs_more_than_a_batch_passes_that_check():
    class Many(tm.SumMetric):
        def compute(self):
            if super().compute() < 100:
                raise ValueError("too few")
            return super().compute()

    assert metric_names(split_of(Many(), torch.ones(200))) == ["t_m"]


def test_a_metric_that_forgets_nothing_has_its_score_and_no_false_interval(monkeypatch):
    class Remembering(Undeclared):
        reset = tm.Metric.reset

        def compute(self):
            return torch.cat(self.seen).mean()

    monkeypatch.setattr(whole_split, "_HELD_BYTES", 300)
    whole, _ = scored(Remembering(), LOGITS, Y)
    assert whole.metrics["t_m"] == pytest.approx(LOGITS.mean().item()) and "after a reset" in whole.reasons["t_m"]
