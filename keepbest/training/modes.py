"""Training mode for what is trained. `from_pretrained` leaves a model in evaluation mode, with its dropout off."""

from collections.abc import Iterable, Iterator

from torch import nn
from torch.optim import Optimizer


class Modes:
    def __init__(self) -> None:
        self._woken: list[tuple[nn.Module, dict[nn.Module, bool]]] = []

    def wake(self, module: nn.Module) -> None:
        """Each part in evaluation mode that has trainable weights. A frozen backbone in a wrapper stays as it is."""
        for part in _asleep(module, is_root=True):
            if any(parameter.requires_grad for parameter in part.parameters()):
                self._woken.append((part, {inner: inner.training for inner in part.modules()}))
                part.train()

    def keep_for(self, items: Iterable[object]) -> None:
        """Once the optimizers exist, a part that none of them trains, such as a teacher, gets its own mode back."""
        optimizers = [item for item in items if isinstance(item, Optimizer)]
        trained = {id(weight) for one in optimizers for group in one.param_groups for weight in group["params"]}
        for part, modes in self._woken if optimizers else ():
            if trained.isdisjoint(map(id, part.parameters())):
                for inner, was_training in modes.items():
                    inner.training &= was_training
        self._woken = []


def _asleep(module: nn.Module, *, is_root: bool = False) -> Iterator[nn.Module]:
    """A single layer within a module in training mode, such as a BatchNorm, can only have been set so by hand."""
    if module.training:
        for child in module.children():
            yield from _asleep(child)
    elif is_root or list(module.children()):
        yield module
