"""Models, and work for ranks, that several tests share."""

import torch
from torch import nn

from keepbest.recipes.recipe import Run
from keepbest.tensors.saving import Saver
from tests.support.stores import Writer


class Tied(nn.Module):
    """It has a child that is really called "module", which stripping prefixes would damage."""

    def __init__(self):
        super().__init__()
        self.embedding, self.module, self.head = nn.Embedding(11, 4), nn.Linear(4, 4), nn.Linear(4, 11)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.head(self.module(self.embedding(tokens)))


def saver_on_ranks(place, storage, **options):
    writer = Writer(storage) if place.peers.rank == 0 else None
    folder, attempt = place.peers.share(writer and (writer.folder, writer.attempt.attempt))
    return Saver(folder, attempt, writer and writer.attempt.commit, place.peers, **options)


def save_wrapped(place, storage):
    model = Tied()
    model.head = torch.compile(model.head, backend="eager")
    run = Run(place)
    run._trains = True
    wrapped = torch.compile(run.prepare(model), backend="eager")
    wrapped(torch.arange(5) + place.peers.rank).sum().backward()
    torch.optim.SGD(wrapped.parameters(), 0.1).step()
    saver = saver_on_ranks(place, storage)
    saver.save(1, {"model": wrapped})
    saver.wait()
    return model(torch.arange(5)).detach()
