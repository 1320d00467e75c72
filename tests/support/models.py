"""Models, and work for ranks, that several tests share."""

import torch
from torch import nn

from keepbest.checkpoint.saving import Saver
from keepbest.recipe.base import Run
from tests.support.stores import Writer


class Tied(nn.Module):
    """It has a child that is really called "module", which stripping prefixes would damage."""

    def __init__(self):
        super().__init__()
        self.embedding, self.module, self.head = nn.Embedding(11, 4), nn.Linear(4, 4), nn.Linear(4, 11)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.module(self.embedding(tokens)))


def saver_on_ranks(context, storage, **options):
    writer = Writer(storage) if context.peers.rank == 0 else None
    folder, attempt = context.peers.share(writer and (writer.folder, writer.attempt.attempt))
    return Saver(folder, attempt, writer and writer.attempt.commit, context.peers, **options)


def save_wrapped(context, storage):
    model = Tied()
    model.head = torch.compile(model.head, backend="eager")
    run = Run(context)
    run._trains = True
    wrapped = torch.compile(run.prepare(model), backend="eager")
    wrapped(torch.arange(5) + context.peers.rank).sum().backward()
    torch.optim.SGD(wrapped.parameters(), 0.1).step()
    saver = saver_on_ranks(context, storage)
    saver.save(1, {"model": wrapped})
    saver.wait()
    return model(torch.arange(5)).detach()
