"""torch's private names."""

import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer
from torch.utils import _pytree

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def has_lost_cuda_to_a_fork() -> bool:
    """The public way to find out is to start CUDA, which takes seconds and memory on a GPU."""
    return bool(torch.cuda._is_in_bad_fork())


def process_groups() -> list[Any]:
    """All of this process's. Only the default one has a public name."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


# Tensors


def writes_to(tensor: torch.Tensor) -> int:
    """How often it was changed in place. The only public way to notice a change is to read all of it."""
    return tensor._version


def base_of(value: object) -> object | None:
    """The tensor that this one is a view of, which no public name tells."""
    return getattr(value, "_base", None)


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Indices and values as they stand. The public methods refuse a tensor until its repeated entries are summed."""
    return tensor._indices(), tensor._values()


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that a subclass such as torchao's is made of. Only the compiler's protocol lists them."""
    names = tensor.__tensor_flatten__()[0] if hasattr(type(tensor), "__tensor_flatten__") else ()  # type: ignore[attr-defined]
    return [getattr(tensor, name) for name in names]


# Modules


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """The table itself. `named_children` skips None and second names, and assigning runs a user's `__setattr__`."""
    return module._modules


def parameter_table(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The table itself. `named_parameters` skips None, and assigning runs a user's `__setattr__`."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, torch.Tensor | None]:
    """The table itself. `named_buffers` skips None, and assigning runs a user's `__setattr__`."""
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """`state_dict` would tell, but not of a buffer that is still None."""
    return buffer not in module._non_persistent_buffers_set


def persistent_buffers(module: nn.Module, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    """With their paths. A buffer that two layers share is given for each."""
    for path, inner in module.named_modules(prefix=prefix):
        for name, buffer in inner.named_buffers(recurse=False):
            if is_persistent(inner, name):
                yield f"{path}.{name}", buffer


def copy_module_versions(source: Mapping[str, Any], target: Any) -> None:
    """From one state dict to another. Without them, `load_state_dict` converts the state as if from an old torch."""
    target._metadata = getattr(source, "_metadata", None)


def is_extra_state(key: str) -> bool:
    """Whether a state dict's entry is from `get_extra_state`. Only its key tells, and the ending has no public name."""
    return key.endswith("_extra_state")


def is_batch_norm(module: nn.Module) -> bool:
    """The kinds of BatchNorm, other libraries' included, have no public base class."""
    return isinstance(module, _BatchNorm)


# Hooks, which torch has public ways to add and to remove, and none to list


def tensor_hooks(tensor: torch.Tensor) -> Iterator[Any]:
    """Those of `register_hook`, then those of `register_post_accumulate_grad_hook`."""
    yield from (tensor._backward_hooks or {}).values()
    yield from accumulation_hooks(tensor)


def accumulation_hooks(tensor: torch.Tensor) -> list[Any]:
    return list((getattr(tensor, "_post_accumulate_grad_hooks", None) or {}).values())


def module_hooks(module: object) -> list[Any]:
    return [hook for name in _MODULE_HOOKS for hook in vars(module).get(name, {}).values()]


def step_hooks(optimizer: Optimizer) -> list[Any]:
    return [hook for name in _STEP_HOOKS for hook in vars(optimizer).get(name, {}).values()]


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """A wrapper that never ran `Optimizer.__init__` has the method that adds a hook, and no table for it."""
    return "_optimizer_step_post_hooks" in vars(optimizer)


def count_global_hooks() -> int:
    """Those on every module and on every optimizer."""
    from torch.optim import optimizer

    tables = [getattr(nn.modules.module, f"_global{name}", {}) for name in _MODULE_HOOKS]
    tables += [getattr(optimizer, f"_global_optimizer_{when}_hooks", {}) for when in ("pre", "post")]
    return sum(map(len, tables))


# Schedulers


def inner_schedulers(scheduler: object) -> list[Any]:
    """The parts of a SequentialLR or a ChainedScheduler, which neither shows."""
    return list(getattr(scheduler, "_schedulers", ()))


# The compiler


def never_compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Unlike `torch.compiler.disable`, this does not import the compiler until the function is called."""
    return _disable_dynamo(function)


def inside_compiled(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` made this one from, if it did. Its wrapper has no public name."""
    compiler = sys.modules.get("torch._dynamo.eval_frame")
    is_compiled = compiler is not None and isinstance(module, compiler.OptimizedModule)
    return module._orig_mod if is_compiled else None  # type: ignore[return-value]


def uncompiled_key(key: str) -> str:
    """A state dict's key without what the wrappers of `torch.compile` add. No public function takes that out."""
    return re.sub(r"(^|(?<=\.))_orig_mod\.", "", key)


def has_compiled_anything() -> bool:
    """Nothing public tells, and `torch.compiler.reset` imports the whole compiler even if there is nothing to reset."""
    return bool((frames := sys.modules.get("torch._dynamo.convert_frame")) and frames.input_codes.seen)


# Processes


def native_library() -> str:
    """The file through which the OpenMP runtime that torch has loaded can be reached. torch has no call to end it."""
    return torch._C.__file__


def rebuild_reducer(ddp: Any) -> None:
    """Have DDP average the parameters that are trained now. The public way is a new wrapper, which no holder sees."""
    ddp._remove_autograd_hooks()
    parameters, are_sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, are_sparse, names, ddp.static_graph)
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)


def forget_persistent_workers(loader: Any) -> None:
    """Its next pass then starts new processes. Accelerate's loader keeps torch's inside it."""
    for one in (loader, getattr(loader, "base_dataloader", None)):
        if getattr(one, "persistent_workers", False) and "_iterator" in vars(one):
            vars(one)["_iterator"] = None


def flattened_nesting(nesting: Any) -> tuple[list[Any], Any]:
    """Its leaves, and the shape that `nested_again` takes."""
    return _pytree.tree_flatten(nesting)


def nested_again(leaves: list[Any], shape: Any) -> Any:
    return _pytree.tree_unflatten(leaves, shape)
