"""Every use of a private torch API, in one place, so that a torch upgrade has one file to check."""

import copy
import io
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import MethodType, SimpleNamespace
from typing import IO, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

from fulmen.strategies.common import streams
from fulmen.strategies.common.torch_versions import explain_missing_apis, requiring_private_apis

#: What `torch.compile(module)` adds to the names of the module's parameters.
COMPILED_PREFIX = "_orig_mod."
#: The base class of all BatchNorm layers.
BatchNorm = nn.modules.batchnorm._BatchNorm


def unwrap_compiled(module: Any) -> tuple[Any, Callable[..., Any] | None]:
    """The module inside `torch.compile(module)`, and a function that compiles with the same settings."""
    inner = getattr(module, "_orig_mod", None)
    return (module, None) if inner is None else (inner, module.dynamo_ctx)


def weights_only_pickle_module(edit: Callable[[bytes], bytes]) -> Any:
    """A `pickle_module` for `torch.load`: the reader of `weights_only=True`, on what `edit` makes of the pickle."""

    class Unpickler(torch._weights_only_unpickler.Unpickler):
        def __init__(self, file: IO[bytes], **options: Any) -> None:
            super().__init__(io.BytesIO(edit(file.read())), **options)

    return SimpleNamespace(__name__="weights_only", Unpickler=Unpickler, load=torch._weights_only_unpickler.load)


def persistent_buffers(module: nn.Module) -> Iterator[Tensor]:
    """The buffers that `state_dict` holds. The others are caches, whose shapes may differ between ranks."""
    for owner in module.modules():
        if owner._buffers:
            yield from own_persistent_buffers(owner).values()


def own_persistent_buffers(layer: nn.Module) -> dict[str, Tensor]:
    """By name, without those of its children."""
    caches = layer._non_persistent_buffers_set
    return {name: buffer for name, buffer in layer._buffers.items() if buffer is not None and name not in caches}


def registries(layer: nn.Module) -> list[dict[str, Any]]:
    """The dicts that hold its children, parameters and buffers. They are much quicker to read than `parameters()`."""
    return [layer._modules, layer._parameters, layer._buffers]


def parameter_registry(layer: nn.Module) -> Any:
    return layer._parameters


def set_parameter_registry(layer: nn.Module, registry: Any) -> None:
    vars(layer)["_parameters"] = registry


def collectives_issued() -> int:
    """How many collectives this process has issued on the default group."""
    return _collectives_on(dist.group.WORLD)


def _collectives_on(group: Any) -> int:
    """The group's own count is that of one backend: on a GPU host NCCL's, which leaves out objects and barriers."""
    backends = {group._get_backend(device) for device in group._device_types}
    return sum(backend._get_sequence_number_for_group() for backend in backends)


def collectives_by_group() -> dict[str, int]:
    """How many collectives this process has issued on each of its process groups, by the group's name."""
    counts: dict[str, int] = {}
    for group in list(dist.distributed_c10d._world.pg_names):
        with suppress(RuntimeError, AttributeError):  # Not every backend counts.
            counts[group.group_name] = _collectives_on(group)
    return counts


def is_reducing(ddp: Any) -> bool:
    """Whether a DistributedDataParallel has begun a reduction that it has not finished."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def disconnect_ddp(ddp: Any) -> None:
    """Make a DistributedDataParallel ignore all further gradients."""
    ddp._remove_autograd_hooks()


def loader_with_order(loader: DataLoader[Any], order: Iterable[Any]) -> DataLoader[Any]:
    """A copy of `loader` that fetches the indices which `order` yields.

    A copy keeps a subclass's behaviour without calling its constructor, whose arguments are unknown.
    """
    clone = copy.copy(loader)
    vars(clone)["sampler" if loader.batch_sampler is None else "batch_sampler"] = order
    clone._iterator = None
    clone.in_order = True  # A batch is matched to its indices by position.
    return clone


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: call `callback` when it has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_sharded(value: Any) -> bool:
    """Whether `value` is a DTensor, without the second that importing that class takes."""
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(value, package.DTensor)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes."""
    return torch.autograd._get_sequence_nr()


def node_number(tensor: Tensor) -> int:
    return tensor.grad_fn._sequence_nr()  # type: ignore[union-attr]


def backward_pass_number() -> int:
    return torch._C._current_graph_task_id()


def is_tracing() -> bool:
    """In torch 2.11, `is_compiling` is false in the code that the compiler itself calls."""
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


def has_compiled() -> bool:
    """Whether `torch.compile` has compiled anything in this process."""
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0) > 0


def multiply_all(tensors: list[Tensor], factor: Tensor | float) -> None:
    """In place, in one kernel for each device that has one. A factor on a device is brought to the host only once."""
    for device in dict.fromkeys(tensor.device for tensor in tensors):
        here = [tensor for tensor in tensors if tensor.device == device]
        local = factor
        if isinstance(factor, Tensor) and not factor.is_cpu:
            local = streams.to_host(factor) if device == streams.CPU else factor.to(device)
        is_beside = not isinstance(local, Tensor) or local.device == device
        if is_beside and all(type(tensor) is Tensor and not tensor.is_sparse for tensor in here):
            torch._foreach_mul_(here, local)
        else:
            for tensor in here:
                tensor.mul_(local)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one kernel where the device has one."""
    if targets:
        torch._foreach_copy_(targets, sources)


def has_step_hooks(optimizer: Any) -> bool:
    """Of its own, or for all optimizers."""
    return _has_step_hooks(optimizer)


def _has_step_hooks(optimizer: Any) -> bool:
    module = sys.modules["torch.optim.optimizer"]
    of_this_one = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(of_this_one or module._global_optimizer_pre_hooks or module._global_optimizer_post_hooks)


_STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(print).__code__


def step_function(optimizer: Any) -> Callable[..., Any]:
    """`optimizer.step`, without torch's wrapper if that has no hook to call and no profiler to tell. It is slow."""
    step = optimizer.step
    is_wrapped = type(step) is MethodType and getattr(step, "__code__", None) is _STEP_WRAPPER
    if not is_wrapped or torch.autograd._profiler_enabled() or _has_step_hooks(step.__self__):
        return step
    return MethodType(step.__wrapped__, step.__self__)


def lerp_all(tensors: list[Tensor], ends: list[Tensor], weight: float) -> None:
    """In place, in one kernel where the device has one. Ends of another type or device are converted one at a time."""
    pairs = zip(tensors, ends, strict=True)
    if all(tensor.dtype is end.dtype and tensor.device == end.device for tensor, end in pairs):
        torch._foreach_lerp_(tensors, ends, weight)
        return
    for tensor, end in zip(tensors, ends, strict=True):
        tensor.lerp_(end.to(tensor), weight)


def empty_host_cache() -> None:
    """Give back the pinned memory that has been freed. torch 2.11 has only a private function for that, for CUDA."""
    for owner, name in ((torch.accelerator, "empty_host_cache"), (torch._C, "_host_emptyCache")):
        if hasattr(owner, name):
            getattr(owner, name)()
            return


def default_store() -> Any:
    """The key-value store of the ranks' rendezvous."""
    return dist.distributed_c10d._get_default_store()


# Classes of tensors, and writes to them

with requiring_private_apis():
    NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


def version(tensor: Tensor) -> int:
    """A count of the changes in place."""
    return tensor._version


def versions(tensors: Iterable[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def clear_write_flag(tensor: Tensor) -> bool:
    """Mark the tensor's memory as copy-on-write, which lasts until any code asks to write to it. False if it cannot be.

    The clone is dropped at once, so nothing is ever copied, and the memory stays where it is.
    """
    try:
        if not is_write_flag_clear(tensor):
            torch._lazy_clone(tensor)
    except RuntimeError:
        return False
    return True


with requiring_private_apis():
    is_write_flag_clear: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def remove_write_flag(tensor: Tensor) -> None:
    tensor.data_ptr()  # This counts as a write.


def norms(tensors: list[Tensor]) -> Tensor:
    """The norm of each in float32, in few kernels where the device has them."""
    return torch.stack(torch._foreach_norm(tensors)).float()


def norms_in(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The norm of each, computed in `dtype`, in few kernels where the device has them."""
    return list(torch._foreach_norm(tensors, 2, dtype=dtype))


def held_by_dtensor(tensor: Any) -> Tensor:
    """The very object that is its local tensor. `to_local` makes a new view."""
    return tensor._local_tensor


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def leaf_copied_by(tensor: Tensor) -> Tensor | None:
    """The trained tensor from which `tensor` was made by `to`, as autocast does it."""
    node = tensor.grad_fn
    if node is None or node.name() != "ToCopyBackward0" or tensor._version != 0:
        return None
    return getattr(node.next_functions[0][0], "variable", None)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def forward_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Its hooks before and after `forward`, by their numbers; then the tables that hold those hooks' options."""
    options = module._forward_pre_hooks_with_kwargs, module._forward_hooks_with_kwargs
    return [module._forward_pre_hooks, module._forward_hooks, *options, module._forward_hooks_always_called]


def assert_without_waiting(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def offset_in_checkpoint(tensor: Tensor) -> int | None:
    """After `torch.load(map_location="meta")`: the byte of the file at which the tensor's storage starts."""
    return getattr(tensor.untyped_storage(), "_checkpoint_offset", None) if tensor.layout is torch.strided else None


def checkpoint_storage_info(file_name: str, offset: int, length: int) -> Any:
    """Where a chunk lies, as torch.distributed.checkpoint's metadata records it."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file_name, offset, length)


# Tensors that are fetched when they are touched

with requiring_private_apis():
    without_torch_function = torch._C.DisableTorchFunctionSubclass


with requiring_private_apis():
    _without_functorch = torch._C._DisableFuncTorch


@contextmanager
def plain_computation() -> Iterator[None]:
    """Inside, operations make ordinary tensors, whatever the caller is in the middle of."""
    with _without_functorch(), torch.inference_mode(False), torch.no_grad():
        yield


def gradient_edge(leaf: Tensor) -> Any:
    """Where autograd delivers the leaf's gradient. Its values are not touched."""
    with without_torch_function(), torch.inference_mode(False), torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(leaf)


def use_count(tensor: Tensor) -> int:
    """It grows with each view of the tensor, and each autograd node that has saved it."""
    return tensor._use_count()  # type: ignore[attr-defined]


def tensors_sharing_memory(tensor: Tensor) -> int:
    """How many tensors have this one's storage, itself included."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) - 1  # the storage object counts too


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def caller_name() -> str:
    """The name of the function that has called the one that asks."""
    return sys._getframe(3).f_code.co_name  # `explain_missing_apis` adds a frame


def gradient_hooks(parameters: list[Tensor]) -> list[Any]:
    with without_torch_function():
        return [hook for parameter in parameters for hook in (parameter._backward_hooks or {}).values()]


def has_hooks_after_accumulation(parameter: Tensor) -> bool:
    return bool(parameter._post_accumulate_grad_hooks)


# New functions go above this line.
explain_missing_apis(globals())
