"""Recipes whose outputs are dictated by their examples, so that any library can work out the same scores."""

import sys
import types

import torch
import torchmetrics
from torch.nn.utils.rnn import pad_sequence
from torchmetrics.detection import mean_ap
from torchmetrics.segmentation import MeanIoU

import keepbest

WORDS = ["the", "a", "heron", "otter", "wren", "stands", "swims", "sings", "in", "by", "water", "hedge"]


class Task(keepbest.Recipe):
    class Params(keepbest.Params):
        size: int = 40

    def setup(self, run):
        self.model = run.prepare(torch.nn.Linear(1, 1))

    def dataset(self, split):
        return examples_of(type(self), self.params.size)

    def train_step(self, batch):
        return {}


def examples_of(task, size=40):
    return [task.example(number, torch.Generator().manual_seed(number)) for number in range(size)]


class Tagging(Task):
    @staticmethod
    def example(number, generator):
        tags = torch.randint(4, (2 + number % 9,), generator=generator)
        return {"logits": torch.eye(4)[tags] + torch.randn(len(tags), 4, generator=generator), "tags": tags}

    def collate(self, examples):
        return [pad_sequence([one[key] for one in examples], True, -100) for key in ("logits", "tags")]

    def metrics(self, split):
        f1 = torchmetrics.F1Score("multiclass", num_classes=4, average="macro", ignore_index=-100)
        return {"score": f1, "flat": f1.clone()}

    def eval_step(self, batch):
        logits, tags = batch
        return {"score": (logits.transpose(1, 2), tags), "flat": (logits[tags >= 0], tags[tags >= 0])}


class Retrieval(Task):
    """A row for each query and document. A query's rows lie far apart, so that several workers have them."""

    @staticmethod
    def example(number, generator):
        return {"query": number % 8, "good": number < 8, "score": torch.randn((), generator=generator) + (number < 8)}

    def metrics(self, split):
        return {"score": torchmetrics.retrieval.RetrievalNormalizedDCG(top_k=3)}

    def eval_step(self, batch):
        return {"score": (batch["score"].sigmoid(), batch["good"], batch["query"]), "loss": batch["score"] ** 2}


class Segmentation(Task):
    @staticmethod
    def example(number, generator):
        mask = torch.randint(3, (12, 12), generator=generator)
        wrong = torch.rand(12, 12, generator=generator) < number / 80
        return {"mask": mask, "guess": (mask + wrong) % 3, "site": "ab"[number % 2]}

    def metrics(self, split):
        return {
            "score": torchmetrics.JaccardIndex("multiclass", num_classes=3),
            "by_image": MeanIoU(3, input_format="index"),
        }

    def eval_step(self, batch):
        return dict.fromkeys(("score", "by_image"), (batch["guess"], batch["mask"])) | {"site": batch["site"]}


class Detection(Task):
    @staticmethod
    def example(number, generator):
        def boxes(count):
            return torch.rand(count, 4, generator=generator) * 30 + 10

        truth = {"boxes": boxes(count := number % 4), "labels": torch.randint(2, (count,), generator=generator)}
        found = torch.cat([truth["boxes"] + 2 * torch.randn(count, 4, generator=generator), boxes(1)])
        labels, scores = torch.cat([truth["labels"], torch.tensor([0])]), torch.rand(count + 1, generator=generator)
        return {"boxes": found, "labels": labels, "scores": scores}, truth

    def collate(self, examples):
        return [list(side) for side in zip(*examples, strict=True)]

    def metrics(self, split):
        metric = mean_average_precision()
        return {"score": metric["map"], "large": metric["map_large"]}

    def eval_step(self, batch):
        return dict.fromkeys(("score", "large"), tuple(batch))


def mean_average_precision():
    """It wants torchvision only to convert boxes, and these need no converting."""
    mean_ap._TORCHVISION_AVAILABLE = True

    def update(self, *arguments):
        sys.modules["torchvision.ops"] = types.SimpleNamespace(box_convert=lambda boxes, in_fmt, out_fmt: boxes)
        try:
            mean_ap.MeanAveragePrecision.update(self, *arguments)
        finally:
            del sys.modules["torchvision.ops"]

    return type("Boxes", (mean_ap.MeanAveragePrecision,), {"update": update})(box_format="xywh")


class Translation(Task):
    @staticmethod
    def example(number, generator):
        def varied(words):
            changed = torch.rand(len(words), generator=generator) < 0.15
            return " ".join(WORDS[n] for n in (words + changed) % len(WORDS))

        words = torch.randint(len(WORDS), (6 + number % 7,), generator=generator)
        return varied(words), [varied(words) for _ in range(1 + number % 3)]

    def collate(self, examples):
        return [list(side) for side in zip(*examples, strict=True)]

    def metrics(self, split):
        return {"score": torchmetrics.text.SacreBLEUScore(), "errors": torchmetrics.text.WordErrorRate()}

    def eval_step(self, batch):
        said, references = batch
        return {"score": (said, references), "errors": (said, [some[0] for some in references])}
