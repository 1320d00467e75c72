"""All that is particular to a GPU. For any other device, these functions do nothing special."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

# torch.accelerator would also find Apple's MPS and others, which keepbest never chooses.
GPU = "cuda"
CPU = torch.device("cpu")
_STORED_AS = "cuda"  # The key of a GPU's random state in checkpoints.


def _backend() -> Any:
    """For what `torch.accelerator` lacks, such as random generators."""
    return torch.get_device_module(GPU)


def is_gpu(device: torch.device) -> bool:
    return device.type == GPU


def count() -> int:
    """How many GPUs this process sees. Asking does not start them."""
    return int(_backend().device_count())


def of_worker(index: int | None) -> torch.device:
    """The GPU with this index among those that this process sees, or the CPU for a worker that has none."""
    return CPU if index is None else torch.device(GPU, index)


def for_serving() -> torch.device:
    """With the current GPU's index, so that it equals the device of the tensors that are put on it."""
    return of_worker(torch.accelerator.current_device_index() if _backend().is_available() else None)


def make_current(device: torch.device) -> None:
    """For the rest of this thread's life."""
    if is_gpu(device):
        torch.accelerator.set_device_index(device)


def as_current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.accelerator.device_index(device.index) if is_gpu(device) else contextlib.nullcontext()


def ddp_ids(device: torch.device) -> list[torch.device] | None:
    return [device] if is_gpu(device) else None


def seed(device: torch.device, number: int) -> None:
    if is_gpu(device):
        with as_current(device):
            _backend().manual_seed(number)


def get_rng_states(device: torch.device) -> dict[str, torch.Tensor]:
    return {_STORED_AS: _backend().get_rng_state(device)} if is_gpu(device) else {}


def set_rng_states(device: torch.device, states: Mapping[str, Any]) -> None:
    """States that were saved on the CPU have nothing for a GPU."""
    if is_gpu(device) and _STORED_AS in states:
        _backend().set_rng_state(states[_STORED_AS], device)


@contextlib.contextmanager
def rngs_preserved() -> Iterator[None]:
    """Those of every GPU, if this process has started any."""
    states = _backend().get_rng_state_all() if _backend().is_initialized() else None
    try:
        yield
    finally:
        if states is not None:
            _backend().set_rng_state_all(states)


def pinnable(tensor: torch.Tensor) -> torch.Tensor:
    """Pinning copies into the same strides, which fails for those of an expanded tensor."""
    return tensor.contiguous() if tensor.layout == torch.strided and 0 in tensor.stride() else tensor


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From pinned memory and without waiting, so that the copy overlaps the work already queued."""
    if tensor.is_cpu and is_gpu(device):
        tensor = pinnable(tensor).pin_memory()
    return tensor.to(device, non_blocking=True)


def host_bytes(size: int, *, pinned: bool) -> torch.Tensor:
    """A GPU copies into pinned memory without the host waiting."""
    return torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=pinned)


def wait(device: torch.device) -> None:
    """Until the work and the copies that this thread has queued are done."""
    if is_gpu(device):
        torch.accelerator.current_stream(device).synchronize()


def is_idle(device: torch.device) -> bool:
    """Whether all that this thread has queued on a GPU is done. Asking does not wait."""
    return torch.accelerator.current_stream(device).query()


def empty_cache() -> None:
    if _backend().is_initialized():
        _backend().empty_cache()
