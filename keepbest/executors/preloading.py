"""The imports that a driver and Ray's workers share, done once in a process that is then forked."""

import gc
import importlib
import os
import sys

# Nothing here imports a library that a recipe would want to configure first, such as Transformers.
_MODULES = (
    "keepbest.executors.driver",
    "keepbest.executors.ray.executor",
    "keepbest.executors.ray.trainer",
    "keepbest.executors.ray.worker",
    "keepbest.jobs.dispatch",
)


def preload() -> bool:
    """Returns whether forks of this process can use a GPU. They cannot if an import has started CUDA."""
    import torch._dynamo  # noqa: F401  Every optimizer imports it.

    from keepbest.internals.torch import has_lost_cuda_to_a_fork

    for name in _MODULES:
        importlib.import_module(name)
    gc.freeze()  # A fork's collector would otherwise touch, and so copy, every page.
    if (pid := os.fork()) == 0:
        os._exit(has_lost_cuda_to_a_fork())
    if os.waitpid(pid, 0)[1]:
        print("An import has started CUDA, so each process must do its own imports.", file=sys.stderr)
        return False
    return True


def draw_apart() -> None:
    """A new process has random numbers of its own, and so must a fork. Python sees to its `random`."""
    import numpy as np
    import torch

    np.random.seed()
    torch.default_generator.seed()
