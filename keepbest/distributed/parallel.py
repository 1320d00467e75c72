"""Modules on several workers: DDP and FSDP, scoring with them, and noticing weights that drift apart."""

import contextlib
import copy
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from keepbest.distributed.peers import Peers
from keepbest.distributed.shards import is_sharded
from keepbest.distributed.wrappers import parameter_names
from keepbest.errors import InputError
from keepbest.internals.torch import accumulation_hooks, never_compiled, rebuild_reducer
from keepbest.system import devices

_SAMPLE = 64


class Replicated(DistributedDataParallel):
    """DDP that shows the module's own attributes, so that a recipe is the same at any number of workers."""

    local = False  # While scoring: workers take different numbers of batches, so none may wait for another.
    _is_built = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._all = list(self.module.parameters())
        self._averaged = [parameter.requires_grad for parameter in self._all]
        self._is_built = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.local:
            return self.module(*args, **kwargs)
        if torch.is_grad_enabled():
            self._follow_freezing()
        return super().forward(*args, **kwargs)  # type: ignore[no-untyped-call]

    @never_compiled
    def _follow_freezing(self) -> None:
        """DDP averages the parameters that were trained when it was built, and waits for each of them."""
        trained = [parameter.requires_grad for parameter in self._all]
        if trained == self._averaged or not any(trained):
            return
        thawed = any(now and not then for now, then in zip(trained, self._averaged, strict=True))
        if thawed or not self.find_unused_parameters:
            rebuild_reducer(self)
            self._averaged = trained

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        own = name.startswith("_") or name in vars(self) or name == "module" or hasattr(type(self), name)
        if self._is_built and not own:
            setattr(self.module, name, value)
        else:
            super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy, such as an average of the weights, is not trained and needs no wrapper."""
        return copy.deepcopy(self.module, memo)


def prepare(
    module: nn.Module, device: torch.device, workers: int, strategy: str, trains: bool, options: Mapping[str, Any]
) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise InputError(f"run.prepare takes a torch.nn.Module, not a {type(module).__name__}.")
    if workers > 1 and strategy == "fsdp":
        return _shard(module, device, workers)
    module.to(device)
    if workers == 1 or not trains:
        return module
    if not any(parameter.requires_grad for parameter in module.parameters()):  # DDP refuses a frozen module.
        module.register_forward_pre_hook(_average_if_thawed)
        return module
    # DDP regroups its gradient buckets after the first step, which changes the order of a sum over three or
    # more workers. A resumed run would then drift from the unbroken one. This option keeps the buckets fixed.
    defaults: dict[str, Any] = {"find_unused_parameters": workers > 2 and device.type == "cpu"}
    return Replicated(module, device_ids=devices.ddp_ids(device), **(defaults | dict(options)))


@never_compiled
def _average_if_thawed(module: nn.Module, arguments: Any) -> None:
    for parameter in module.parameters() if torch.is_grad_enabled() else ():
        if parameter.requires_grad and _average not in accumulation_hooks(parameter):
            parameter.register_post_accumulate_grad_hook(_average)


def _average(parameter: Any) -> None:
    torch.distributed.all_reduce(parameter.grad.div_(torch.distributed.get_world_size()))


def _shard(module: nn.Module, device: torch.device, workers: int) -> nn.Module:
    """Each layer of a stack is gathered on its own; the rest, tied weights included, with the root."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    for parameter in module.parameters():  # FSDP refuses any other, such as a channels-last convolution's.
        parameter.data = parameter.data.contiguous()
    mesh = init_device_mesh(device.type, (workers,))
    uses = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
    layers = [layer for layer in _layers(module) if all(uses[id(parameter)] == 1 for parameter in layer.parameters())]
    for layer in [*layers, module]:
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)
    return module


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_layer = isinstance(module, nn.ModuleList | nn.Sequential) and not isinstance(
            child, nn.ModuleList | nn.ModuleDict
        )
        if not is_layer:
            yield from _layers(child)
        elif any(True for _ in child.parameters()):
            yield child


def sharded_modules(modules: Iterable[nn.Module]) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [inner for module in modules for inner in module.modules() if fsdp and isinstance(inner, fsdp.FSDPModule)]


@contextlib.contextmanager
def no_gradient_sync(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Only DDP waits. FSDP goes on reducing each micro-batch, since waiting would keep whole gradients."""
    with contextlib.ExitStack() as stack:
        for module in modules:
            if isinstance(module, DistributedDataParallel):
                stack.enter_context(module.no_sync())
        yield


@contextlib.contextmanager
def scoring_mode(modules: Iterable[nn.Module], peers: Peers) -> Iterator[None]:
    """Evaluation mode with rank 0's buffers, which are the ones that get saved. All is put back afterwards."""
    roots = list(modules)
    modes = {inner: inner.training for module in roots for inner in module.modules()}
    wrappers = [inner for inner in modes if isinstance(inner, Replicated)]
    buffers = list(dict.fromkeys(buffer for module in roots for buffer in module.buffers())) if peers.size > 1 else []
    own = [buffer.to(devices.CPU, copy=True) for buffer in buffers] if peers.rank else []
    with torch.no_grad():
        for buffer in buffers:
            shared = buffer.contiguous()
            peers.share_tensor(shared)
            buffer.copy_(shared)
        for module in roots:
            module.eval()
        for wrapper in wrappers:
            wrapper.local = True
        try:
            yield
        finally:
            for wrapper in wrappers:
                wrapper.local = False
            for module in roots:  # A module's own `train` may have more to undo than a flag.
                module.train(modes[module])
            for inner, training in modes.items():
                inner.training = training
            for buffer, value in zip(buffers, own, strict=False):
                if buffer.shape != value.shape:  # An observer takes its shape from the first batch.
                    buffer.resize_(value.shape)
                buffer.copy_(value)


class Weighing:
    """Scales a worker's gradients by `weight` before they are averaged, since shares of a batch may be uneven."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.weight = 1.0
        self._hooked: dict[int, nn.Parameter] = {}
        for module in modules:
            # Hooks are added before each use: FSDP makes whole parameters only then, and a frozen one takes no hook.
            for part in sharded_modules([module]) or [module]:
                part.register_forward_pre_hook(torch.compiler.disable(self._hook_parameters))

    def _hook_parameters(self, module: nn.Module, arguments: Any) -> None:
        for parameter in module.parameters():
            if parameter.requires_grad and id(parameter) not in self._hooked and not is_sharded(parameter):
                self._hooked[id(parameter)] = parameter
                parameter.register_hook(self._weigh)

    def _weigh(self, gradient: torch.Tensor) -> torch.Tensor:
        return gradient if self.weight == 1 else gradient * self.weight


def refuse_drift(items: Mapping[str, Any], peers: Peers) -> None:
    """A checkpoint of workers that differ would be of no model at all. A few values of each parameter are compared."""
    groups = (
        group for item in items.values() if isinstance(item, torch.optim.Optimizer) for group in item.param_groups
    )
    trained = [parameter for group in groups for parameter in group["params"] if not is_sharded(parameter)]
    if peers.size == 1 or not trained:
        return
    samples = [_sample(parameter.detach()) for parameter in trained]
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


def _sample(weight: torch.Tensor) -> torch.Tensor:
    """A slice of `reshape` would keep a whole copy of a channels-last weight alive. Indexing copies only the sample."""
    weight = torch.atleast_1d(weight)
    places = np.unravel_index(np.arange(0, weight.numel(), 1 + weight.numel() // _SAMPLE), weight.shape)
    return weight[tuple(map(torch.from_numpy, places))].real.float()
