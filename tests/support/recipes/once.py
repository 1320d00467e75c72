"""Recipes that do something once, and note that they have. Done twice or not at all, it gives other weights."""

import functools
import io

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


class GuardedByACount(Base):
    def more(self):
        self.calls = 0

    def train_step(self, batch):
        if self.calls == 0:
            self.model[0].weight.register_hook(torch.sign)
        self.calls += 1
        return super().train_step(batch)


class HooksInEitherStep(HooksAParameter):
    def act(self):
        self.model[0].weight.register_hook(lambda gradient: gradient + 0.01)

    def eval_step(self, batch):
        if self.is_first():
            self.act()
        return super().eval_step(batch)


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
