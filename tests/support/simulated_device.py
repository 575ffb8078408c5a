"""A second device for machines that have none. It computes real values, refuses mixed devices and keeps accounts.

Registering a backend cannot be undone, and an exception in its backward pass aborts the process. So a test hands a
function to `on_simulated_device`, which calls it in a process of its own. There is no pinning, stream or autocast.
"""

import multiprocessing
import weakref
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from support import ranks  # noqa: F401 (it has the forkserver import torch once for all)

NAME = "simulated"
aten = torch.ops.aten


@dataclass
class Ledger:
    resident_bytes: int = 0
    peak_bytes: int = 0
    #: Operations that bring a value to the host. On a GPU each would wait for all the work before it.
    host_reads: int = 0
    #: The shape of each tensor that was copied to the device, and whether the copy was `non_blocking`.
    uploads: list = field(default_factory=list)


ledger = Ledger()
_counted = set()


def on_simulated_device(function, *args):
    """What `function(device, *args)` returns, in a new process that has the device."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_call, function, args).result()


def _call(function, args):
    return function(register(), *args)


class SimulatedTensor(torch.Tensor):
    """Says that it is on the device, and keeps its values in the CPU tensor `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host):
        # A view of an ordinary tensor must be ordinary too, also when it is taken under inference mode.
        with torch.inference_mode(host.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(
                cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=f"{NAME}:0"
            )
        tensor.host = host
        _count(host.untyped_storage())
        return tensor

    def __repr__(self):
        return f"SimulatedTensor({self.host})"

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        if any(kind is not cls for kind in types):  # such as an offloaded tensor, which must go first
            return NotImplemented
        return _compute(operation, *args, **(kwargs or {}))


def _compute(operation, *args, **kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    target = kwargs.get("device")
    stays = target is None or target.type == NAME
    if operation in (aten.to.dtype_layout, aten.to.device, aten.to.dtype, aten.to.other):  # under inference mode
        return operation.decompose(*args, **kwargs)
    if operation is aten.copy_.default:
        stays = isinstance(args[0], SimulatedTensor)
        if stays and not isinstance(args[1], SimulatedTensor):
            ledger.uploads.append((tuple(args[1].shape), bool(args[2] if args[2:] else kwargs.get("non_blocking"))))
    elif any(not isinstance(tensor, SimulatedTensor) and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"{operation} got tensors on two devices, {NAME} and cpu.")
    if not stays or {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags):
        ledger.host_reads += 1

    given = {id(_host(tensor)): tensor for tensor in tensors}
    if target is not None:
        kwargs["device"] = torch.device("cpu")
    if operation is aten._to_copy.default:
        kwargs["non_blocking"] = False
    result = operation(*tree_map(_host, args), **tree_map(_host, kwargs))

    def wrap(value):
        if not isinstance(value, torch.Tensor) or not stays:
            return value
        return given[id(value)] if operation._schema.is_mutable and id(value) in given else SimulatedTensor(value)

    return tree_map(wrap, result)


def _host(value):
    return value.host if isinstance(value, SimulatedTensor) else value


def _count(storage):
    """Views share a storage, which is resident until the last of them is gone."""
    key, size = id(storage), storage.nbytes()
    if key not in _counted:
        _counted.add(key)
        ledger.resident_bytes += size
        ledger.peak_bytes = max(ledger.peak_bytes, ledger.resident_bytes)
        weakref.finalize(storage, _release, key, size)


def _release(key, size):
    _counted.discard(key)
    ledger.resident_bytes -= size


def register():
    """Add the backend to this process, and return its device."""
    global _library
    _setup_privateuseone_for_python_backend(NAME)
    torch.get_device_module(NAME).get_amp_supported_dtype = lambda: [torch.float16]  # recomputation asks
    # So that `Module.to` keeps each Parameter object, as it does for a GPU.
    torch.__future__.set_swap_module_params_on_conversion(True)
    _library = torch.library.Library("aten", "IMPL")
    # Operations that have no tensor argument to dispatch on. torch builds the other factories from these.
    for operation in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step):
        _library.impl(operation, lambda *a, _operation=operation, **k: _compute(_operation, *a, **k), "PrivateUse1")
    # `torch.tensor(data, device=...)` copies with Python dispatch turned off.
    _library.impl(
        "_copy_from", lambda source, to, now=False: _compute(aten.copy_.default, to, source, now), "PrivateUse1"
    )
    # As with a GPU, `tensor.data = ...` may change the device. Here the two must be of one class for that.
    _library.impl(
        "_has_compatible_shallow_copy_type", lambda old, new: _is_plain(old) == _is_plain(new), "AutogradPrivateUse1"
    )
    return torch.device(NAME, 0)


def _is_plain(tensor):
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)
