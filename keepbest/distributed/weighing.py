"""Workers average their gradients. Where a batch does not divide evenly, each must count by its share of it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from keepbest.distributed.parallel import sharded_modules
from keepbest.distributed.shards import is_sharded


class Weighing:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.weight = 1.0
        self._hooked: dict[int, nn.Parameter] = {}
        for module in modules:
            # Just before each use, since FSDP makes whole parameters only then, and a frozen one takes no hook.
            for part in sharded_modules([module]) or [module]:
                part.register_forward_pre_hook(torch.compiler.disable(self._hook_parameters))

    def _hook_parameters(self, module: nn.Module, arguments: Any) -> None:
        for parameter in module.parameters():
            if parameter.requires_grad and id(parameter) not in self._hooked and not is_sharded(parameter):
                self._hooked[id(parameter)] = parameter
                parameter.register_hook(self._weigh)

    def _weigh(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient if self.weight == 1 else gradient * self.weight
