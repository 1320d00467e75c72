"""Seeing through DistributedDataParallel and torch.compile: by type, never by editing key strings."""

import contextlib
from collections.abc import Iterator, Mapping

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from keepbest.internals.torch import child_table, inside_compiled


def unwrap(module: nn.Module) -> nn.Module:
    while True:
        if isinstance(module, DistributedDataParallel | DataParallel):
            module = module.module
        elif (original := inside_compiled(module)) is not None:
            module = original
        else:
            return module


@contextlib.contextmanager
def without_wrappers(module: nn.Module) -> Iterator[nn.Module]:
    """The module as if nothing in it had been wrapped. Inner wrappers are put back afterwards."""
    root = unwrap(module)
    replaced: list[tuple[nn.Module, str, nn.Module]] = []
    waiting, seen = [root], {root}
    while waiting:
        parent = waiting.pop()
        for name, child in child_table(parent).items():
            if child is None:
                continue
            inner = unwrap(child)
            if inner is not child:
                replaced.append((parent, name, child))
                child_table(parent)[name] = inner
            if inner not in seen:
                seen.add(inner)
                waiting.append(inner)
    try:
        yield root
    finally:
        for parent, name, child in replaced:
            child_table(parent)[name] = child


def replicated_parameters(module: nn.Module) -> set[int]:
    """The ids of the parameters that DDP keeps equal on every rank."""
    wrappers = (inner for inner in module.modules() if isinstance(inner, DistributedDataParallel))
    return {id(parameter) for wrapper in wrappers for parameter in wrapper.parameters()}


def wrapped_keys(module: nn.Module) -> dict[str, str]:
    """For each key of the state without wrappers, the key that the module as it stands has for it."""
    if all(unwrap(inner) is inner for inner in module.modules()):
        return {}
    with without_wrappers(module) as plain:
        keys = list(plain.state_dict())
    return dict(zip(keys, module.state_dict(), strict=True))


def parameter_names(items: Mapping[str, object]) -> dict[int, str]:
    """`item.parameter` for each parameter of the modules, by id. A shared one takes its first name."""
    names: dict[int, str] = {}
    for item, module in sorted(items.items()):
        if isinstance(module, nn.Module):
            with without_wrappers(module) as plain:
                for name, parameter in plain.named_parameters():
                    names.setdefault(id(parameter), f"{item}.{name}")
    return names
