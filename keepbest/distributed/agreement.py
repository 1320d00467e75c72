"""Noticing workers whose weights have drifted apart. A checkpoint of those would be of no model at all."""

from collections.abc import Mapping
from typing import Any

import torch

from keepbest.distributed.peers import Peers
from keepbest.distributed.shards import is_sharded
from keepbest.distributed.wrappers import parameter_names
from keepbest.errors import InputError

_SAMPLE = 64


def refuse_drift(items: Mapping[str, Any], peers: Peers) -> None:
    """Compares a few values of each trained parameter, which takes milliseconds."""
    groups = (
        group for item in items.values() if isinstance(item, torch.optim.Optimizer) for group in item.param_groups
    )
    trained = [parameter for group in groups for parameter in group["params"] if not is_sharded(parameter)]
    if peers.size == 1 or not trained:
        return
    samples = [
        parameter.detach().reshape(-1)[:: 1 + parameter.numel() // _SAMPLE].real.float() for parameter in trained
    ]
    first, *others = map(
        torch.from_numpy, peers.gather(torch.cat([s.to(samples[0].device) for s in samples]).numpy(force=True))
    )
    for other in others:
        apart = ((first - other).abs() > 1e-6 + 1e-4 * first.abs()).split([len(sample) for sample in samples])
        for parameter, differs in zip(trained, apart, strict=True) if any(map(torch.any, apart)) else ():
            if differs.any():
                raise InputError(
                    f"{parameter_names(items)[id(parameter)]} differs between the workers, so its gradients are not "
                    "being averaged. Pass its module through run.prepare, and in train_step call that module itself, "
                    "not one of its parts or other methods."
                )
