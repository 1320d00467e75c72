"""Changes to how a recipe computes that are no values: hooks, and torch's settings for the whole process."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

_MODULE_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def hooks_of(holder: Any, is_own: Callable[[str | None], bool]) -> Iterator[Any]:
    """Libraries hook modules and optimizers for their own ends, so there only the user's hooks count."""
    if isinstance(holder, torch.Tensor):
        for table in (holder._backward_hooks, getattr(holder, "_post_accumulate_grad_hooks", None)):
            yield from (hook for hook in (table or {}).values() if not _is_ours(hook))
        return
    attributes = vars(holder)
    names = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks") if isinstance(holder, Optimizer) else None
    hooks = [hook for name in names or _MODULE_TABLES for hook in attributes.get(name, {}).values()]
    if names:
        hooks += [attributes[name] for name in ("step", "zero_grad") if name in attributes]
    yield from (hook for hook in hooks if _is_users(hook, is_own))


def process_settings() -> dict[str, Any]:
    """By the name under which a message shows each."""
    from torch.optim import optimizer

    tables = [getattr(nn.modules.module, f"_global{name}", {}) for name in _MODULE_TABLES]
    tables += [getattr(optimizer, f"_global_optimizer_{when}_hooks", {}) for when in ("pre", "post")]
    return {
        "torch's global hooks": sum(map(len, tables)),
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
