"""Changes to how a recipe computes that are no values: hooks, and torch's settings for the whole process."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from keepbest.internals.torch import count_global_hooks, module_hooks, step_hooks, tensor_hooks


def hooks_of(holder: Any, is_own: Callable[[str | None], bool]) -> Iterator[Any]:
    """Libraries hook modules and optimizers for their own ends, so there only the user's hooks count."""
    if isinstance(holder, torch.Tensor):
        yield from (hook for hook in tensor_hooks(holder) if not _is_ours(hook))
        return
    if isinstance(holder, Optimizer):
        hooks = step_hooks(holder) + [vars(holder)[name] for name in ("step", "zero_grad") if name in vars(holder)]
    else:
        hooks = module_hooks(holder)
    yield from (hook for hook in hooks if _is_users(hook, is_own))


def process_settings() -> dict[str, Any]:
    """By the name under which a message shows each."""
    return {
        "torch's global hooks": count_global_hooks(),
        "torch's default dtype": torch.get_default_dtype(),
        "torch's choice of deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
    }


def _is_users(hook: Any, is_own: Callable[[str | None], bool]) -> bool:
    while isinstance(hook, functools.partial):
        hook = hook.func
    namespace = getattr(hook, "__globals__", None)  # `functools.wraps` gives a function another's `__module__`.
    return is_own(getattr(hook, "__module__", None)) or (namespace is not None and is_own(namespace.get("__name__")))


def _is_ours(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("keepbest.distributed.")
