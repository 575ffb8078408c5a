"""Lightning's form: the module has split its layers itself, and may have sharded them with torch's `fully_shard`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh, DTensor
from torch.overrides import TorchFunctionMode

from fulmen.strategies.comm.mesh import Mesh, MeshSizes
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.engine.layout import Partition, Split
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.shards import local_tensor
from fulmen.strategies.tensor_parallel.layers import Slot, named_tensors, replaced

DATA, TENSOR = "data_parallel", "tensor_parallel"
_DRAWS = {"uniform_", "normal_", "kaiming_uniform_", "bernoulli_", "cauchy_", "exponential_", "log_normal_", "random_"}
_parallelized: WeakSet[nn.Module] = WeakSet()


def is_dtensor(tensor: Any) -> bool:
    """Fulmen's split tensors only answer to `isinstance`."""
    return type(tensor) is DTensor


def is_sharded_by_torch(tensor: Any) -> bool:
    """torch's FSDP2 gathers such a weight and reduces its gradient. It is left as it is."""
    return is_dtensor(tensor) and tensor.device_mesh.mesh_dim_names != (TENSOR,)


def splits_of(tensor: Any) -> tuple[Split, ...]:
    """A tensor parallel split comes first, and `fully_shard` cuts what that leaves."""
    names = tensor.device_mesh.mesh_dim_names or ()
    if not names or not set(names) <= {DATA, TENSOR}:
        raise ConfigurationError(
            f"The module has a DTensor on a mesh of its own. Use self.device_mesh[{TENSOR!r}] for parallelize_module, "
            f"and self.device_mesh[{DATA!r}] for fully_shard."
        )
    dims: Any = {
        name: getattr(placement, "dim", None) for name, placement in zip(names, tensor.placements, strict=True)
    }
    axes: Any = {TENSOR: "tensor", DATA: "shard"}
    return tuple(Split(axes[name], dims[name]) for name in axes if dims.get(name) is not None)


def parallelize_once(module: nn.Module, function: Callable[[Any, DeviceMesh], Any], mesh: DeviceMesh) -> None:
    """Fabric keeps its models in a list, and sets them all up again when it gets another."""
    for model in module if type(module) is nn.ModuleList else [module]:
        if model not in _parallelized:
            _parallelized.add(model)
            if function(model, mesh) not in (model, None):
                raise ConfigurationError(
                    "parallelize_fn has returned another module. Change the given one in place: call model.compile(), "
                    "for example, and not torch.compile(model)."
                )


def find_slots(module: nn.Module) -> list[Slot]:
    """The tensors that are DTensors on the tensor axis alone."""
    return [
        Slot(layer, name, tensor.placements[0])  # type: ignore[attr-defined]
        for layer in module.modules()
        for _, name, tensor in named_tensors(layer)
        if is_dtensor(tensor) and not is_sharded_by_torch(tensor)
    ]


def make_plain(module: nn.Module) -> dict[Tensor, Tensor]:
    """Put ordinary tensors in place of those DTensors. For each that is split, returns this rank's values."""
    plain: dict[Tensor, Tensor] = {}
    parts = {}
    for layer in module.modules():
        for registry, name, tensor in named_tensors(layer):
            if not is_dtensor(tensor) or is_sharded_by_torch(tensor):
                continue
            local, is_split = local_tensor(tensor.detach()), bool(splits_of(tensor))
            values = local.new_empty(()).expand(tensor.shape) if is_split else local
            if isinstance(tensor, nn.Parameter):
                values = nn.Parameter(values, tensor.requires_grad)
            registry[name] = plain.setdefault(tensor, values)
            if is_split:
                parts[registry[name]] = local
    return parts


class DrawsWhole(TorchFunctionMode):
    """Inside, a DTensor that is filled at random gets its part of the whole draw, and not the same as every part."""

    def __init__(self, mesh: Mesh) -> None:
        super().__init__()
        self._place = MeshSizes(shard=mesh.data.size, tensor=mesh.tensor.size), mesh.world.rank

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        target: Any = args[0] if args else kwargs.get("tensor")  # as `nn.init` passes it
        if not (is_dtensor(target) and getattr(function, "__name__", "") in _DRAWS):
            return function(*args, **kwargs)
        whole = torch.empty(target.shape, dtype=target.dtype, device=target.device)
        function(whole, *args[1:], **{name: value for name, value in kwargs.items() if name != "tensor"})
        local_tensor(target.detach()).copy_(Partition(splits_of(target), *self._place).local(whole))
        return target


@contextmanager
def initialised_whole(run: RunState) -> Iterator[None]:
    """Inside, the DTensors on the meta device are whole, so that they get the values that one device would give them.

    Afterwards each rank has its part of what rank 0 has put there.
    """
    wholes: dict[Any, Tensor] = {}

    def as_whole(tensor: Tensor) -> Tensor:
        if not (is_dtensor(tensor) and tensor.is_meta):
            return tensor
        whole = nn.Parameter(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), requires_grad=False)
        return wholes.setdefault(tensor, whole)

    with replaced(run.module, as_whole):
        yield
    for tensor in list(wholes):
        whole = wholes.pop(tensor).data.to(run.device, copy=True)
        run.mesh.world.broadcast_tensors([whole])
        part = Partition(splits_of(tensor), run.mesh.sizes, run.mesh.world.rank).local(whole)
        part = part.clone(memory_format=torch.contiguous_format)
        real = DTensor.from_local(part, tensor.device_mesh, tensor.placements, shape=whole.shape, stride=whole.stride())
        is_parameter = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(real, tensor.requires_grad) if is_parameter else real)
