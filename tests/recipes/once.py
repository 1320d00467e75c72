"""Recipes that do something once, and note that they have. Done twice or not at all, it gives other weights."""

import functools
import io
import os
import tempfile
from pathlib import Path

import torch
from untidy import Base


def halved(module, inputs, output, by=0.5):
    return output * by


class Once(Base):
    def more(self):
        self.done, self.shape = False, torch.tanh

    def is_first(self):
        first, self.done = not self.done, True
        return first

    def train_step(self, batch):
        if self.is_first():
            self.act()
        return super().train_step((self.shape(batch[0]), batch[1]))


class HooksAParameter(Once):
    def act(self):
        self.model[0].weight.register_hook(torch.sign)


class HooksTheOptimizer(Once):
    def act(self):
        self.optimizer.register_step_post_hook(lambda *arguments: self.model[0].weight.data.mul_(0.9))


class HooksWithAPartial(Once):
    def act(self):
        self.model[0].register_forward_hook(functools.partial(halved, by=0.25))


class RemovesAHook(Once):
    def more(self):
        super().more()
        self.handle = self.model[0].register_forward_hook(halved)

    def act(self):
        self.handle.remove()


class SwapsAFunction(Once):
    def act(self):
        self.shape = torch.sin


class SwapsAMethod(Once):
    def doubled(self, x):
        return x * 2

    def act(self):
        self.shape = self.doubled


class GuardedByText(Base):
    def more(self):
        self.phase, self.scale = "a", 1.0

    def train_step(self, batch):
        if self.phase != "b":
            self.phase = "b"
            self.scale *= 2
            self.model[0].weight.register_hook(lambda gradient: gradient.relu())
        return super().train_step((batch[0] * self.scale, batch[1]))


class GuardedByACount(Base):
    def more(self):
        self.calls = 0

    def train_step(self, batch):
        if self.calls == 0:
            self.model[0].weight.register_hook(torch.sign)
        self.calls += 1
        return super().train_step(batch)


class GuardedByASet(Base):
    def more(self):
        self.hooked = set()

    def train_step(self, batch):
        for name, weight in self.model.named_parameters():
            if name not in self.hooked:
                self.hooked.add(name)
                weight.register_hook(torch.sign)
        return super().train_step(batch)


class HooksInEitherStep(HooksAParameter):
    def act(self):
        self.model[0].weight.register_hook(lambda gradient: gradient + 0.01)

    def eval_step(self, batch):
        if self.is_first():
            self.act()
        return super().eval_step(batch)


class HasAScratchFolder(Once):
    """Each process has a temporary folder of its own, which is gone by the next."""

    def more(self):
        super().more()
        self.scratch = None

    def act(self):
        self.scratch = Path(tempfile.mkdtemp(dir=os.environ["SCRATCH"]))

    def train_step(self, batch):
        super().train_step(batch)
        (self.scratch / "step.txt").write_text(str(self.run.step))


class CountsBesideALog(Base):
    """The counter has nothing to do with the object that cannot be saved."""

    def more(self):
        self.count, self.journal = 0, None

    def train_step(self, batch):
        if self.journal is None:
            self.journal = io.StringIO()
        self.count += 1
        if self.count % 2 == 0:
            super().train_step(batch)
