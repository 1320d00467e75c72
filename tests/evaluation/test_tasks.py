"""The usual tasks' scores, against other libraries'."""

import numpy as np
import pytest
import sacrebleu
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn import metrics

from keepbest.evaluation import whole_split
from tests.support.recipes import tasks


def column(examples, key):
    return torch.cat([torch.as_tensor(one[key]).flatten() for one in examples])


def tagging(examples):
    return metrics.f1_score(column(examples, "tags"), column(examples, "logits").view(-1, 4).argmax(1), average="macro")


def retrieval(examples):
    return metrics.ndcg_score(*(column(examples, key).view(-1, 8).T for key in ("good", "score")), k=3)


def segmentation(examples):
    return metrics.jaccard_score(column(examples, "mask"), column(examples, "guess"), average="macro")


def detection(examples):
    def listed(side):
        return [
            {
                "image_id": image,
                "bbox": box,
                "area": box[2] * box[3],
                "category_id": label,
                "score": score,
                "iscrowd": 0,
            }
            for image, one in enumerate(pair[side] for pair in examples)
            for box, label, score in zip(
                one["boxes"].tolist(), one["labels"].tolist(), one.get("scores", one["labels"]).tolist(), strict=True
            )
        ]

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": number} for number in range(len(examples))],
        "categories": [{"id": 0}, {"id": 1}],
        "annotations": [one | {"id": number} for number, one in enumerate(listed(1), 1)],
    }
    truth.createIndex()
    scorer = COCOeval(truth, truth.loadRes(listed(0)), "bbox")
    for stage in (scorer.evaluate, scorer.accumulate, scorer.summarize):
        stage()
    return scorer.stats[0]


def translation(examples):
    references = [[some[at] if at < len(some) else None for _, some in examples] for at in range(3)]
    return sacrebleu.corpus_bleu([said for said, _ in examples], references).score / 100


def trained(project, task, **overrides):
    return project.train(
        recipe=f"tasks.py:{task}", epochs=1, checkpoint={"metric": "val_score", "mode": "max"}, **overrides
    )


@pytest.mark.parametrize("workers", [1, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("other", [tagging, retrieval, segmentation, detection, translation])
def test_a_score_equals_another_librarys_and_lies_in_its_interval(project, other, workers):
    task = other.__name__.title()
    expected = pytest.approx(other(tasks.examples_of(getattr(tasks, task))), rel=1e-5)
    assert trained(project, task, workers=workers).best.saved.metrics["val_score"] == expected
    found = project.evaluate(workers=workers, batch_size=7 * workers).to_json()
    low, high = found["intervals"]["test_score"]
    assert found["metrics"]["test_score"] == expected and low < found["metrics"]["test_score"] < high < low + 0.8

    if task == "Tagging":
        assert (
            found["metrics"]["test_flat"] == expected and "one entry for each example" in found["reasons"]["test_flat"]
        )
    if task == "Retrieval":
        assert found["groups"] == 8
    if task == "Detection":
        assert found["metrics"]["test_large"] is None and "no true object" in found["reasons"]["test_large"]


@pytest.mark.parametrize("task", ["Tagging", "Segmentation", "Translation", "Retrieval"])
def test_inputs_that_are_too_many_to_hold_give_the_same_scores_and_intervals(project, monkeypatch, task):
    trained(project, task)
    slices = ["site"] * (task == "Segmentation")
    held = project.evaluate(slices=slices).record
    monkeypatch.setattr(whole_split, "_HELD_BYTES", 200)
    streamed = project.evaluate(slices=slices).record
    assert held.metrics == pytest.approx(streamed.metrics, rel=1e-5) and held.reasons == streamed.reasons
    assert np.allclose(held.intervals["test_score"], streamed.intervals["test_score"], rtol=1e-4)
    if slices:
        expected = segmentation(tasks.examples_of(tasks.Segmentation)[::2])
        assert streamed.slices["site"]["a"].metrics["test_score"] == pytest.approx(expected)
