"""Recipes that score other weights than they train."""

import torch
from untidy import Base


class ScheduleFree(torch.optim.Optimizer):
    """The model holds one point for training and another for scoring, and a flag says which."""

    def __init__(self, parameters):
        super().__init__(parameters, {"train_mode": True})

    @torch.no_grad()
    def switch(self, training):
        for group in self.param_groups:
            for weight in group["params"] if group["train_mode"] != training else ():
                if "z" in self.state[weight]:
                    weight.lerp_(self.state[weight]["z"], 0.1 if training else -1 / 9)
            group["train_mode"] = training

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            assert group["train_mode"]
            for weight in group["params"]:
                z = self.state[weight].setdefault("z", weight.clone())
                weight.lerp_(z.sub_(weight.grad, alpha=0.2), 0.3)


class SwitchesItsOptimizer(Base):
    def more(self):
        self.optimizer = ScheduleFree(self.model.parameters())

    def eval_step(self, batch):
        self.optimizer.switch(training=False)
        return super().eval_step(batch)

    def after_validation(self, metrics):
        self.optimizer.switch(training=True)


class SwapsAnAverageIn(Base):
    """The average goes in with the first batch that is scored, and out again at the next step."""

    def more(self):
        self.average, self.swapped = [weight.detach().clone() for weight in self.model.parameters()], False

    def swap(self, swapped):
        for at, weight in enumerate(self.model.parameters()) if self.swapped != swapped else ():
            weight.data, self.average[at] = self.average[at], weight.data
        self.swapped = swapped

    def train_step(self, batch):
        self.swap(False)
        super().train_step(batch)
        for average, weight in zip(self.average, self.model.parameters(), strict=True):
            average.lerp_(weight.data, 0.2)

    def eval_step(self, batch):
        self.swap(True)
        return super().eval_step(batch)


class SwapsWithinTheStep(SwapsAnAverageIn):
    def eval_step(self, batch):
        try:
            return super().eval_step(batch)
        finally:
            self.swap(False)


class OverwritesItsWeights(Base):
    def eval_step(self, batch):
        self.model[0].weight.data.clamp_(-0.1, 0.1)
        return super().eval_step(batch)


class SwapsAroundTheValidation(SwapsAnAverageIn):
    def eval_step(self, batch):
        return Base.eval_step(self, batch)

    def fit(self, run):
        for batch in run.batches():
            self.train_step(batch)
            if run.validation_due:
                self.swap(True)
                run.validate()
                self.swap(False)


class SwapsModulesAroundTheValidation(Base):
    def more(self):
        self.other = self.network().to(self.run.device)

    def fit(self, run):
        for batch in run.batches():
            self.train_step(batch)
            if run.validation_due:
                self.model, self.other = self.other, self.model
                run.validate()
                self.model, self.other = self.other, self.model
                run.save()


class ValidatesBeforeItsStep(Base):
    def fit(self, run):
        for batch in run.batches():
            if run.validation_due:
                run.validate()
            self.train_step(batch)


class PrunesAfterValidation(Base):
    def after_validation(self, metrics):
        for weight in self.model.parameters():
            weight.data.mul_(weight.data.abs() > 0.2)


class ResetsItsStatistics(Base):
    def network(self):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(8), super().network())

    def after_validation(self, metrics):
        for layer in self.model.modules():
            if isinstance(layer, torch.nn.BatchNorm1d):
                layer.reset_running_stats()


class LeavesItsWeights(Base):
    def more(self):
        import torchmetrics  # It takes seconds, which the other recipes need not pay.

        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3).to(self.run.device)

    def train_step(self, batch):
        self.accuracy.update(batch[1], batch[1])
        return super().train_step(batch)

    def after_validation(self, metrics):
        self.accuracy.reset()
        self.optimizer.param_groups[0]["lr"] /= 2
