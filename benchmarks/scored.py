"""Recipes whose models cost next to nothing, so that scoring is nearly all that there is to measure."""

import random

import torch
import torchmetrics

import keepbest


class Scored(keepbest.Recipe):
    class Params(keepbest.Params):
        size: int = 8

    def setup(self, run):
        self.model = run.prepare(self.network())

    def network(self):
        return torch.nn.Linear(8, 1)

    def train_step(self, batch):
        return {}


class Masks(Scored):
    class Images:
        def __init__(self, size):
            self.size = size

        def __len__(self):
            return self.size

        def __getitem__(self, index):
            image = torch.rand(1, 256, 256, generator=torch.Generator().manual_seed(index))
            return image, (image[0] * 4).long()

    def network(self):
        return torch.nn.Conv2d(1, 1, 1)

    def dataset(self, split):
        return self.Images(self.params.size)

    def metrics(self, split):
        return {"m": torchmetrics.JaccardIndex("multiclass", num_classes=4)}

    def eval_step(self, batch):
        return {"m": ((self.model(batch[0])[:, 0] * 16).long() % 4, batch[1])}


class Logits(Scored):
    def network(self):
        return torch.nn.Sequential(torch.nn.Embedding(8000, 16), torch.nn.Linear(16, 8000))

    def dataset(self, split):
        return torch.randint(8000, (self.params.size, 65), generator=torch.Generator().manual_seed(0))

    def metrics(self, split):
        return {"m": torchmetrics.text.Perplexity()}

    def eval_step(self, batch):
        return {"m": (self.model(batch[:, :-1]), batch[:, 1:])}


class PaddedLogits(Logits):
    """With a collate of its own, whose order keepbest checks."""

    def collate(self, examples):
        return torch.stack(examples)


class Bleu(Scored):
    def dataset(self, split):
        chance = random.Random(0)
        references = ([f"w{chance.randrange(500)}" for _ in range(20)] for _ in range(self.params.size))
        return [(" ".join(word if chance.random() < 0.8 else "x" for word in one), " ".join(one)) for one in references]

    def metrics(self, split):
        return {"m": torchmetrics.text.BLEUScore()}

    def eval_step(self, batch):
        return {"m": (list(batch[0]), [[reference] for reference in batch[1]])}


class Auroc(Scored):
    def dataset(self, split):
        x = torch.randn(self.params.size, 8, generator=torch.Generator().manual_seed(0))
        return torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())

    def metrics(self, split):
        return {"m": torchmetrics.AUROC("binary")}

    def eval_step(self, batch):
        return {"m": (self.model(batch[0])[:, 0].sigmoid(), batch[1])}
