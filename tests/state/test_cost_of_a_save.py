import torch
from torch import nn

from keepbest.checkpoint import digest
from keepbest.state.authors import OwnCode
from keepbest.state.loose import LooseState
from keepbest.state.snapshot import Scope


def test_looking_for_loose_state_reads_no_weight_that_an_item_saves(monkeypatch):
    model, count = nn.Linear(4, 4), torch.zeros(1)
    items = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    loose = LooseState({**items, "count": count}, lambda: items, Scope(OwnCode()), prefix="")
    loose.restore({}, torch.device("cpu"))
    model(torch.ones(4)).sum().backward()
    items["optimizer"].step()
    items["optimizer"].param_groups[0]["lr"] = 0.5
    count += 1
    read, array_digest = [], digest.array_digest
    monkeypatch.setattr(digest, "array_digest", lambda array, *more: read.append(array) or array_digest(array, *more))
    assert list(loose.collect()["contents"]) == ["count"]
    assert {id(array) for array in read} == {id(count)}
