import pytest
import torch
from torch import nn

from keepbest.distributed.parallel import refuse_drift
from keepbest.errors import InputError
from tests.support.ranks import on_ranks


def _compare_channels_last_weights(context):
    torch.manual_seed(0)
    model = nn.Conv2d(128, 128, 3).to(memory_format=torch.channels_last)
    model.scale, model.empty = nn.Parameter(torch.tensor(1j)), nn.Parameter(torch.empty(0, 3))
    items = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        refuse_drift(items, context.peers)
    model.weight.data += context.peers.rank
    with pytest.raises(InputError, match=r"model\.weight differs between the workers"):
        refuse_drift(items, context.peers)
    return max(event.cpu_memory_usage for event in profile.events()) / model.weight.nbytes


def test_drift_is_noticed_without_a_copy_of_any_weight():
    assert max(on_ranks(2, _compare_channels_last_weights)) < 0.05
