"""The device's memory and operations. Each operation runs at once on the CPU, and is entered on the current stream."""

import warnings
import weakref
from functools import cache, partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fulmen.strategies.offloading.tensor import Offloaded
from support.simulated_device.streams import Uses, caller, current_stream, host_clock, ledger, wait_on_host

NAME = "simulated"
CPU = torch.device("cpu")
aten = torch.ops.aten
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_libraries = []


class Allocation:
    """As in torch's caching allocator, freed memory goes at once to the next tensor on the stream that made it."""

    def __init__(self, values):
        self.values = values
        self.uses = Uses()
        self.nbytes = 0
        self.resize(values.nbytes())

    def resize(self, nbytes):
        if self.nbytes and not nbytes:
            self._check_reuse()
        if nbytes and not self.nbytes:
            self.stream = current_stream()
            #: The last use on each stream, and the streams for which the allocator waits: see `record_stream`.
            self.last_uses, self.recorded = {}, set()
            self.uses = Uses()
        ledger.resident_bytes += nbytes - self.nbytes
        ledger.peak_bytes = max(ledger.peak_bytes, ledger.resident_bytes)
        self.nbytes = nbytes

    def _check_reuse(self):
        for stream, (count, place) in self.last_uses.items():
            is_over = count <= max(self.stream.clock.get(stream, 0), host_clock.get(stream, 0))
            if not is_over and stream not in self.recorded:
                ledger.races.append(f"{self.stream.name} frees at {caller()} what {stream.name} uses at {place}")


def is_on_device(value):
    return isinstance(value, Tensor) and value.device.type == NAME


def allocation_of(tensor):
    return tensor.untyped_storage().allocation


def uses_of(tensor):
    """None for the host's ordinary memory, which no stream ever uses."""
    if is_on_device(tensor):
        return allocation_of(tensor).uses
    return getattr(tensor.untyped_storage(), "pinned", None) if tensor.is_cpu and not tensor.is_sparse else None


def enter(stream, reads, writes, name, work=None):
    """Enter one operation on `stream`."""
    stream.enqueue()
    place = caller()
    for tensors, is_write in ((reads, False), (writes, True)):
        for tensor in tensors:
            if (uses := uses_of(tensor)) is not None:
                uses.check(stream, tensor, is_write, name)
                uses.add(stream, tensor, is_write, place, work)
            if is_on_device(tensor) and tensor.numel():
                if not allocation_of(tensor).nbytes:
                    ledger.races.append(f"{name} at {place} uses memory that has been freed")
                elif work is None:
                    allocation_of(tensor).last_uses[stream] = stream.clock[stream], place


def on_host(value):
    """A CPU tensor with the memory of a device's tensor."""
    if not is_on_device(value):
        return value
    return _laid_out(torch.empty(0, dtype=value.dtype, device=CPU), allocation_of(value).values, value)


def _on_device(host):
    values = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(values.data_ptr(), torch.device(NAME, 0), values.nbytes())
    storage.allocation = Allocation(values)
    weakref.finalize(storage, storage.allocation.resize, 0).atexit = False
    return _laid_out(torch._C._acc.create_empty_tensor((0,), host.dtype), storage, host)


def _laid_out(tensor, storage, like):
    layout = like.storage_offset(), like.shape, like.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *layout)


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def mapped(function, value):
    return type(value)(mapped(function, item) for item in value) if type(value) in (list, tuple) else function(value)


@cache
def _written_arguments(operation):
    arguments = enumerate(operation._schema.arguments)
    return [(index, arg.name) for index, arg in arguments if arg.alias_info and arg.alias_info.is_write]


def _written(operation, args, kwargs):
    return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in _written_arguments(operation)])


def _compute(operation, *args, **kwargs):
    tensors, written = tensors_in([args, list(kwargs.values())]), _written(operation, args, kwargs)
    is_indexing = operation.overloadpacket in (aten.index, aten.index_put_, aten._index_put_impl_)
    if not is_indexing and any(tensor.is_cpu and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"{operation} got tensors on two devices, {NAME} and cpu.")
    stream = current_stream()
    enter(stream, tensors, written, operation)
    has_mask = any(tensor.dtype == torch.bool for tensor in tensors[1:])
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags) and (
        has_mask or not is_indexing
    ):
        ledger.host_reads += 1
        wait_on_host(stream.clock, operation)

    hosts = {id(tensor): on_host(tensor) for tensor in tensors}
    for tensor in written:
        if not tensor.numel():  # an `out` that the operation may enlarge
            hosts[id(tensor)] = torch.empty_like(hosts[id(tensor)])
    given = {id(hosts[id(tensor)]): tensor for tensor in written}
    options = {name: mapped(lambda item: hosts.get(id(item), item), value) for name, value in kwargs.items()}
    if "device" in options:
        options["device"] = CPU
    result = operation(*mapped(lambda item: hosts.get(id(item), item), args), **options)

    def placed(value):
        if not isinstance(value, Tensor):
            return value
        if id(value) not in given:
            tensor = _on_device(value)
            enter(stream, [], [tensor], operation)
            return tensor
        tensor = given[id(value)]
        if tensor.shape != value.shape:
            _laid_out(tensor, _on_device(value).untyped_storage(), value)
        return tensor

    return mapped(placed, result)


def _empty(operation, *args, **kwargs):
    """New memory is no use of it. It holds NaN, so that reading it shows."""
    host = operation(*args, **{**kwargs, "device": CPU})
    host.untyped_storage().fill_(255)
    return _on_device(host)


def _resize(tensor, size, memory_format=None):
    if tensor.numel() == torch.Size(size).numel():
        return _laid_out(tensor, tensor.untyped_storage(), on_host(tensor).view(size))
    larger = _empty(aten.empty.memory_format, size, dtype=tensor.dtype)
    return _laid_out(tensor, larger.untyped_storage(), larger)


def _copy(target, source, non_blocking=False):
    stream = current_stream()
    enter(stream, [source], [target], "a copy")
    if is_on_device(target) != is_on_device(source):
        is_upload = is_on_device(target)
        is_pinned = uses_of(source if is_upload else target) is not None
        ledger.copies.append((source.nbytes, is_pinned))
        if is_upload:
            ledger.uploads.append((tuple(source.shape), non_blocking))
        # CUDA takes ordinary memory over at once for an upload, but cannot download to it in the background.
        if not (non_blocking and (is_upload or is_pinned)):
            ledger.host_reads += not is_upload
            wait_on_host(stream.clock, "an upload" if is_upload else "a download")
    aten.copy_.default.redispatch(_CPU_KERNEL, on_host(target), on_host(source))
    return target


def _to_copy(source, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    target = torch.empty_like(source, dtype=dtype, device=device, memory_format=memory_format or torch.preserve_format)
    if target.is_meta:
        return target
    return _copy(_pinned(target) if target.is_cpu and non_blocking else target, source, non_blocking)


def _pinned(tensor):
    tensor.untyped_storage().pinned = Uses()
    return tensor


class WatchHost(TorchDispatchMode):
    """Gives out pinned memory, and checks that the host leaves it alone while a copy may be running."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if Offloaded in types:
            return NotImplemented  # It goes first, and its operations on real memory come here.
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return operation(*args, **kwargs)
        if operation is aten.is_pinned.default:
            return args[0].is_cpu and uses_of(args[0]) is not None
        if operation in (aten._pin_memory.default, aten.pin_memory.default):
            return _pinned(args[0].clone())
        if kwargs.get("pin_memory"):
            return _pinned(operation(*args, **{**kwargs, "pin_memory": False}))
        tensors = tensors_in([args, list(kwargs.values())])
        needs_values = not (operation.is_view or operation.overloadpacket in (aten.empty_like, aten.new_empty))
        if needs_values and not any(map(is_on_device, tensors)) and kwargs.get("device", CPU) == CPU:
            written = _written(operation, args, kwargs)
            for tensor in tensors:
                if (uses := uses_of(tensor)) is not None:
                    uses.check(None, tensor, any(tensor is other for other in written), operation)
        return operation(*args, **kwargs)


def _autocast(operation, dtype, *args, **kwargs):
    dtype = dtype or torch.get_autocast_dtype(NAME)

    def cast(value):
        is_eligible = is_on_device(value) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype) if is_eligible else value

    with torch.autocast(NAME, enabled=False):
        return operation(*mapped(cast, args), **kwargs)


def library(namespace):
    _libraries.append(torch.library.Library(namespace, "IMPL"))  # A registration lasts as long as its library.
    return _libraries[-1]


def register():
    fallbacks, kernels = library("_"), library("aten")
    fallbacks.fallback(_compute, "PrivateUse1")
    add = partial(kernels.impl, dispatch_key="PrivateUse1")
    for operation in (aten.empty.memory_format, aten.empty_strided.default):
        add(operation, partial(_empty, operation))
    # These change only a tensor's description, for which the CPU's kernels serve.
    views = (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold, aten.view_as_real, aten.view_as_complex)
    setters = (aten.set_.source_Tensor, aten.set_.source_Storage_storage_offset, aten.is_set_to.default)
    for operation in (*(view.default for view in views), *setters):
        add(operation, partial(operation.redispatch, _CPU_KERNEL))
    # torch's general versions of these need more of a backend than this one has.
    for packet in (aten.convolution, aten.convolution_backward, aten.native_layer_norm, aten.mse_loss):
        add(packet.default, partial(_compute, packet.default))
    add("resize_", _resize)
    add("copy_", _copy)
    add("_to_copy", _to_copy)
    # As with a GPU, `tensor.data = ...` may change the device.
    kernels.impl("_has_compatible_shallow_copy_type", _is_of_one_kind, "AutogradPrivateUse1")

    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    in_16_bits = (aten.linear, aten.matmul, aten.mm, aten.addmm, aten.bmm, aten.conv2d)
    in_32_bits = (aten.mse_loss, aten.cross_entropy_loss, aten.layer_norm, aten.prod)
    for packets, dtype in ((in_16_bits, None), (in_32_bits, torch.float32)):
        for packet in packets:
            kernels.impl(packet.default, partial(_autocast, packet.default, dtype), "AutocastPrivateUse1")

    # torch does these in C++, for which a backend in Python has no hooks.
    Tensor.record_stream = lambda tensor, stream: allocation_of(tensor).recorded.add(stream)
    torch.accelerator.empty_host_cache = lambda: None
    _override_for_device("resize_", lambda storage, nbytes: storage.allocation.resize(nbytes))
    _override_for_device("size", lambda storage: storage.allocation.nbytes)
    _override_for_device("nbytes", lambda storage: storage.allocation.nbytes)
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")


def _override_for_device(name, method):
    original = getattr(torch.UntypedStorage, name)

    def either(storage, *args):
        return (method if hasattr(storage, "allocation") else original)(storage, *args)

    setattr(torch.UntypedStorage, name, either)


def _is_of_one_kind(old, new):
    python = torch._C.DispatchKey.Python
    return torch._C._dispatch_keys(old).has(python) == torch._C._dispatch_keys(new).has(python)
