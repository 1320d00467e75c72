"""A stand-in accelerator: a device of torch's, whose kernels are the CPU's. It is no GPU.

Its tensors are plain `torch.Tensor`s with real numbers. As on CUDA, they refuse to mix with the CPU's or to become
arrays, they draw from a generator of their own, and a copy to the host that was not waited for has not arrived.
`meter` counts the waits for the device and the bytes on it. `install` cannot be undone.
"""

import contextlib
import functools
import os
import threading
import warnings
import weakref

import torch
from torch.utils import backend_registration

from keepbest.system import devices

NAME = "standin"
VARIABLE = "TESTS_ON_STANDIN"  # It tells the processes that a test starts.

aten = torch.ops.aten
_KEY, _CPU_KEY = "PrivateUse1", torch._C.DispatchKey.CPU
_libraries = []  # A library's kernels go when it does.


class Meter:
    def __init__(self):
        self.waits = []  # What caused each.
        self.held = self.peak = 0  # In bytes.
        self._lock = threading.RLock()  # The collector may free a tensor while another is being counted.

    def hold(self, size):
        with self._lock:
            self.held += size
            self.peak = max(self.peak, self.held)

    def reset_peak(self):
        self.peak = self.held
        return self.held


meter = Meter()
_generator = torch.Generator()
_lent = torch.Generator()  # It passes for a new generator on the device, which Python cannot register.
_on_their_way = []  # Copies to the host, as (target, values).


def wait(cause):
    meter.waits.append(str(cause))
    while _on_their_way:
        target, values = _on_their_way.pop(0)
        with torch.inference_mode():
            target.copy_(values)


# Memory. A device storage has the address of a host storage, and keeps that one alive as its `host`.


def _device():
    return torch.device(NAME, 0)


def _is_here(tensor):
    return tensor.device.type == NAME


def _storage_over(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), _device(), host.nbytes())
    storage.host = host
    meter.hold(host.nbytes())
    weakref.finalize(storage, meter.hold, -host.nbytes()).atexit = False
    return storage


def _point(tensor, storage, like):
    aten.set_.source_Storage_storage_offset._op_dk(
        _CPU_KEY, tensor, storage, like.storage_offset(), like.shape, like.stride()
    )
    return tensor


def _to_device(result):
    """A kernel's new result, without a copy."""
    if result.layout != torch.strided or result.is_quantized:
        raise NotImplementedError("The stand-in accelerator has only dense tensors.")
    return _point(
        torch._C._acc.create_empty_tensor((0,), result.dtype), _storage_over(result.untyped_storage()), result
    )


def _on_host(tensor):
    """The same memory, for a kernel of the CPU."""
    if not _is_here(tensor):
        return tensor
    tensor.data_ptr()  # It raises for memory that has been marked as overwritten, as an old output of a graph is.
    storage = tensor.untyped_storage()
    if not hasattr(storage, "host"):  # To pickle, torch makes a storage over memory that it has only borrowed.
        storage.host = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), devices.CPU, storage.nbytes())
    view = _point(torch.empty(0, dtype=tensor.dtype, device="cpu"), storage.host, tensor)
    torch._C._set_conj(view, tensor.is_conj())
    return view


# Kernels

_INDEXING = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
# A sparse tensor can be made and taken apart, and nothing can be computed with it.
_SPARSE = (
    "_sparse_coo_tensor_with_dims_and_tensors",
    "_indices",
    "_values",
    "_nnz",
    "_coalesced_",
    "is_coalesced",
    "sparse_dim",
    "dense_dim",
)
_WITH_HOST_LENGTHS = {aten._pack_padded_sequence, aten._ctc_loss, aten._ctc_loss_backward}


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _converted(value, convert):
    if isinstance(value, torch.Tensor):
        return convert(value)
    if isinstance(value, list | tuple):
        return type(value)(_converted(inner, convert) for inner in value)
    return devices.CPU if isinstance(value, torch.device) else value


def _check(op, args, kwargs, tensors):
    """Refuses what CUDA refuses, and waits where CUDA waits."""
    if op.overloadpacket in _INDEXING and _is_here(args[0]):
        indices = list(_tensors_in(args[1]))
        if any(index.is_cpu or index.dtype == torch.bool for index in indices):
            wait(op)
        tensors = [tensor for tensor in tensors if not any(tensor is index for index in indices)]
    elif {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags):
        wait(op)
    is_written_on_host = op._schema.is_mutable and tensors and tensors[0].is_cpu and "out" not in kwargs
    is_mixed = is_written_on_host or any(tensor.is_cpu and tensor.dim() for tensor in tensors)
    if is_mixed and op.overloadpacket not in _WITH_HOST_LENGTHS:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {NAME}:0 and cpu.")
    if any(isinstance(value, torch.Generator) and value._cdata != _lent._cdata for value in (*args, *kwargs.values())):
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'.")


@contextlib.contextmanager
def _own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


@functools.cache
def _tensor_positions(op):
    return [at for at, argument in enumerate(op._schema.arguments) if isinstance(argument.type, torch.TensorType)]


def _compute(op, *args, **kwargs):
    tensors = list(_tensors_in((*args, *kwargs.values())))
    _check(op, args, kwargs, tensors)
    views = {id(tensor): _on_host(tensor) for tensor in tensors}
    host_args, host_values = _converted((args, [*kwargs.values()]), lambda tensor: views[id(tensor)])
    # Python is given a number where torch had wrapped one as a tensor, which another overload takes.
    is_wrapped = any(isinstance(args[at], int | float) for at in _tensor_positions(op) if at < len(args))
    kernel = op.overloadpacket if is_wrapped else op
    with _own_generator() if torch.Tag.nondeterministic_seeded in op.tags else contextlib.nullcontext():
        result = kernel(*host_args, **dict(zip(kwargs, host_values, strict=True)))
    for tensor in filter(_is_here, tensors) if op._schema.is_mutable else ():  # The kernel may have resized it.
        view, storage = views[id(tensor)], tensor.untyped_storage()
        if view.untyped_storage().data_ptr() != storage.data_ptr():
            _point(tensor, _storage_over(view.untyped_storage()), view)
        elif (view.shape, view.stride()) != (tensor.shape, tensor.stride()):
            _point(tensor, storage, view)
    given = {id(views[id(tensor)]): tensor for tensor in tensors}
    return _converted(result, lambda tensor: given[id(tensor)] if id(tensor) in given else _to_device(tensor))


def _copy(target, source, non_blocking=False):
    if not isinstance(source, torch.Tensor):  # Python is given a wrapped number as a number.
        _on_host(target).fill_(source)
        return target
    if target.is_cpu and non_blocking:
        _on_their_way.append((target, _on_host(source).clone()))
        return target
    if _is_here(target) != _is_here(source) and not non_blocking:
        wait(f"a copy from {source.device.type} to {target.device.type}")
    _on_host(target).copy_(_on_host(source))
    return target


def _pin(tensor, device=None):
    """As torch pins: into the same strides, which an expanded tensor refuses."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu").copy_(tensor)


def _moved(tensor, *, device=None, non_blocking=False, **options):
    """torch's own `to` would pin the host's side, for which Python cannot register an allocator."""
    result = aten._to_copy(_on_host(tensor), **options | {"pin_memory": False})
    if device is None or device.type == NAME:
        if tensor.is_cpu and not non_blocking:
            wait(f"a copy from cpu to {NAME}")
        return _to_device(result)
    if non_blocking:
        _on_their_way.append((arriving := torch.zeros_like(result), result))
        return arriving
    wait(f"a copy from {NAME} to {device.type}")
    return result.to(device)


def _collective(op, *args, **kwargs):
    """Gloo works on the host's views."""
    views = {id(tensor): (tensor, _on_host(tensor)) for tensor in _tensors_in(args)}
    given = {id(view): tensor for tensor, view in views.values()}
    result = op(*_converted(args, lambda tensor: views[id(tensor)][1]), **kwargs)
    return _converted(result, lambda tensor: given[id(tensor)])


def _are_both_dense(first, second):
    return all(tensor.layout == torch.strided and not tensor.is_meta for tensor in (first, second))


def _lstm_cell(input_gates, hidden_gates, cell, input_bias=None, hidden_bias=None):
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    enter, forget, new, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * new.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(input_gates, hidden_gates, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        input_gates, hidden_gates = input_gates + input_bias, hidden_gates + hidden_bias
    reset, update, new = zip(input_gates.chunk(3, 1), hidden_gates.chunk(3, 1), strict=True)
    new = (new[0] + sum(reset).sigmoid() * new[1]).tanh()
    return new + sum(update).sigmoid() * (hidden - new), input_gates


def _operator(name):
    space, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, space), packet), overload or "default")


def _register_kernels():
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    # torch leaves these to a device, and picks the CPU's kernel for them by other means than its dispatcher.
    names += ["aten::convolution", "aten::convolution_backward"]
    for op in {_operator(name) for name in names if name.startswith("aten::")}:
        if op.is_view or op.overloadpacket in (aten.set_, aten.is_set_to):  # These read no element.
            library.impl(op, functools.partial(op._op_dk, _CPU_KEY), _KEY)
        elif not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
            library.impl(op, functools.partial(_compute, op), _KEY)
    for name in _SPARSE:
        library.impl(
            name, functools.partial(_operator(f"aten::{name}")._op_dk, torch._C.DispatchKey.SparseCPU), f"Sparse{_KEY}"
        )
    library.impl(aten.copy_.default, _copy, _KEY)
    library.impl(aten._to_copy.default, _moved, _KEY)
    library.impl(aten._pin_memory.default, _pin, "CPU")
    for key in (_KEY, f"Autograd{_KEY}"):  # With this, `Module.to` keeps its parameters, and so their ties.
        library.impl(aten._has_compatible_shallow_copy_type.default, _are_both_dense, key)
    library.impl(aten._thnn_fused_lstm_cell.default, _lstm_cell, f"Autograd{_KEY}")
    library.impl(aten._thnn_fused_gru_cell.default, _gru_cell, f"Autograd{_KEY}")

    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # torch warns that its own kernels are replaced.
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(_KEY):
            if name.startswith("c10d::"):
                library.impl(op := _operator(name), functools.partial(_collective, op), _KEY, allow_override=True)

    _libraries.append(library := torch.library.Library("_", "IMPL"))
    library.fallback(torch.library.fallthrough_kernel, f"Autocast{_KEY}")


class _Stream(torch.Stream):
    def query(self):
        return True

    def synchronize(self):
        wait("synchronize")


def adapt_keras():
    """Keras makes a generator on the device for every draw."""
    from keras.src.backend.torch import random

    def seeded(seed):
        return None if random.get_device() == "meta" else _lent.manual_seed(int(random.draw_seed(seed).sum()))

    random.torch_seed_generator = seeded


class _Backend:
    """`torch.standin`, with as much of `torch.cuda` as torch and keepbest ask for."""

    # Everything runs at once, as on the CPU.
    Stream, Event, stream = torch.cpu.Stream, torch.cpu.Event, torch.cpu.StreamContext
    device = contextlib.nullcontext

    def current_stream(self, device=None):
        return torch.cpu.current_stream()

    def set_device(self, device):
        pass

    def is_available(self):
        return True

    is_initialized = is_available

    def _is_in_bad_fork(self):
        return False

    def device_count(self):
        return 1

    def current_device(self):
        return 0

    def manual_seed(self, seed):
        _generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def get_rng_state_all(self):
        return [_generator.get_state()]

    def set_rng_state_all(self, states):
        _generator.set_state(states[0])

    def get_amp_supported_dtype(self):
        """Autocast can be switched on, and casts nothing."""
        return [torch.bfloat16, torch.float16]

    def empty_cache(self):
        pass

    def synchronize(self, device=None):
        wait("synchronize")


def is_installed():
    return devices.GPU == NAME


@functools.cache
def install():
    """From now on, every inline worker of this process and of its forks, and every served model, is on the stand-in."""
    # The first backward pass starts a thread for each device that is known by then, after which no fork can have one.
    torch.ones((), requires_grad=True).backward()
    torch.autograd._engine_run_backward = functools.partial(_in_this_thread, torch.autograd._engine_run_backward)
    backend_registration._setup_privateuseone_for_python_backend(NAME, backend := _Backend())
    _register_kernels()
    torch.accelerator.synchronize = backend.synchronize
    torch.accelerator.empty_cache = backend.empty_cache
    torch.accelerator.current_stream = lambda device=None: _Stream(_device())
    torch.UntypedStorage.clone = functools.partialmethod(_clone_storage, torch.UntypedStorage.clone)
    torch.UntypedStorage.resize_ = functools.partialmethod(_resize_storage, torch.UntypedStorage.resize_)
    torch.serialization.register_package(0, lambda storage: None, _loaded_storage)

    os.environ.update(dict.fromkeys((VARIABLE, "ACCELERATE_TORCH_DEVICE", "KERAS_TORCH_DEVICE"), str(_device())))
    devices.GPU = NAME
    devices.of_worker = lambda index: _device()
    devices.count = lambda: 0  # Unlike CUDA, it survives a fork, and only a forked worker has it.
    devices.host_bytes = lambda size, *, pinned: torch.empty(size, dtype=torch.uint8, device="cpu")
    return _device()


def _in_this_thread(backward, *args, **kwargs):
    with torch.autograd.set_multithreading_enabled(False):
        return backward(*args, **kwargs)


def _clone_storage(storage, clone):
    """`deepcopy` asks for this, and torch would want an allocator, which Python cannot register."""
    return _storage_over(clone(storage.host)) if storage.device.type == NAME else clone(storage)


def _resize_storage(storage, resize, size):
    """FSDP frees whole parameters so, and asks for the same size later. Here they stay."""
    return storage if storage.device.type == NAME and size <= storage.nbytes() else resize(storage, size)


def _loaded_storage(host, location):
    return _storage_over(host) if location.startswith(NAME) else None
