"""Full sharding on torch's FSDP2: each rank holds a slice of every block's weights, gradients and optimizer state."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.common import allocator, torch_private
from fulmen.strategies.common import names as state
from fulmen.strategies.common.blocks import Policy, find_blocks, parameters_by_block
from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.strategies.common.optimizers import is_elementwise, parameters_of, replace_parameters, states_of
from fulmen.strategies.common.tree import map_leaves
from fulmen.strategies.engine import meta_init
from fulmen.strategies.engine.bucket_reducer import Scratch
from fulmen.strategies.engine.precision import Precision
from fulmen.strategies.engine.shards import Slicing
from fulmen.strategies.offloading.activations import recompute_weight_casts
from fulmen.strategies.sharded import ShardedStrategy

if TYPE_CHECKING:
    from fulmen.strategies.engine.fsdp_block import FSDPBlock


class FSDPStrategy(ShardedStrategy):
    """Shards the blocks that `auto_wrap_policy` names: by default the model's repeated ones.

    Parameters outside the blocks are needed throughout a step anyway, so they stay whole and are treated as in ZeRO
    stage 2. So are scalars, and weights that several blocks share.

    `sharding_strategy` is "FULL_SHARD", "SHARD_GRAD_OP" to keep blocks gathered between forward and backward, or
    "HYBRID_SHARD" to shard within each node. `device_mesh=(replicas, shards)` sets another layout than by node.
    With `cpu_offload`, the slices rest and are stepped on the host.
    """

    needs_fillers = True

    def __init__(
        self,
        *,
        auto_wrap_policy: Policy | None = None,
        sharding_strategy: Any = "FULL_SHARD",
        device_mesh: tuple[int, int] | None = None,
        state_dict_type: str = "sharded",
        **options: Any,
    ) -> None:
        for name in {"stage", "master_weights"} & options.keys():
            raise ConfigurationError(f"FSDPStrategy has no argument {name!r}. It belongs to ShardedStrategy.")
        super().__init__(**options)
        self.auto_wrap_policy: Policy = "auto" if auto_wrap_policy is None else auto_wrap_policy
        self.sharding_strategy = str(getattr(sharding_strategy, "name", sharding_strategy)).upper()
        require_choice("sharding_strategy", self.sharding_strategy, ["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD"])
        require_choice("state_dict_type", state_dict_type, ["sharded", "full"])
        self.device_mesh, self.saves_folders = device_mesh, state_dict_type == "sharded"
        self._spill: meta_init.DiskBackedInit | None = None
        self._forget_units()

    def _forget_units(self) -> None:
        self._units: list[FSDPBlock] = []
        self._root: _Root | None = None
        self._sharded_module: nn.Module | None = None
        self._stays_sharded = False
        #: This rank's rows of each sharded parameter.
        self._rows: dict[Tensor, Tensor] = {}
        self._rows_of_gathered: dict[Tensor, Tensor] = {}
        #: For optimizers that need whole tensors: the rank that steps each, and what it steps.
        self._wholes: dict[Tensor, tuple[int, Tensor]] = {}

    def configure(self, hardware: Hardware, precision: Precision) -> None:
        super().configure(hardware, precision)
        mesh, size = self.device_mesh, self.world.size
        if mesh is not None and not (isinstance(mesh, tuple | list) and len(mesh) == 2 and mesh[0] * mesh[1] == size):
            raise ConfigurationError(f"device_mesh={mesh!r} is not valid. Give (replicas, shards), with {size} in all.")

    # Building and sharding

    @contextmanager
    def building(self) -> Iterator[None]:
        self._spill = meta_init.DiskBackedInit()
        with super().building(), self._spill.building():
            yield

    def give_memory(self, initialise: bool) -> set[str]:
        spill = self._spill = self._spill or meta_init.DiskBackedInit()
        with spill:
            return meta_init.materialize(self.module, spill.empty_like, initialise)

    def check_module(self) -> None:
        if self.module is not self._sharded_module:
            super().check_module()

    def place_module(self) -> None:
        if self.module is not self._sharded_module:
            self._forget_units()
        self._shard_blocks()  # of a module that stayed sharded, those that it has gained since
        self.group.services["gather"] = lambda number: self._units[number].serve_gather()
        self._take_from_spill(self.replicated_tensors())
        self._stays_sharded |= self._spill is not None and self._spill.was_used
        self._spill, self._wholes = None, {}
        super().place_module()
        names = {parameter: state.plain_name(name) for name, parameter in self.module.named_parameters()}
        for unit in self._units:
            unit.scratch, unit.traffic_dtype = self._scratch, self.reduce_dtype
            unit.refuse_outside_use(names, self.cleanup)
            gathered = unit.gathered_parameters()
            self._reducer.watch(unit, gathered)
            self._rows_of_gathered.update(zip(gathered, unit.locals, strict=True))
        self._point_at_slices(self.optimizers)  # those of an earlier fit, whose state a checkpoint may still take

    def convert(self, module: nn.Module) -> None:
        if not self.cpu_offload:
            return super().convert(module)
        for tensor in (*module.parameters(), *module.buffers()):
            if not torch_private.is_sharded(tensor):  # the slices stay on the host
                dtype = self.precision.weight_dtype if tensor.is_floating_point() else None
                tensor.data = tensor.data.to(self.device, dtype)

    def _point_at_slices(self, optimizers: list[Optimizer]) -> None:
        sharded = {original: each for unit in self._units for each, original in unit.originals.items()}
        for optimizer in optimizers:
            replace_parameters(optimizer, sharded)

    def choose_slicing(self) -> Slicing:
        return Slicing(self._layout()[1], self.group.rank)

    def local_parts(self, parameters: list[Tensor]) -> list[Tensor]:
        self._after_backward()  # a block that is still gathered would not see what is written to them
        self._finish_uploads()
        return [
            self._rows[each] if torch_private.is_sharded(each) else self.slicing.part_of(each.detach())
            for each in parameters
        ]

    def _finish_uploads(self) -> None:
        """The host runs ahead of the device, and must not write to slices that a gather has yet to read."""
        if self.cpu_offload and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def replicated_tensors(self) -> list[Tensor]:
        self._after_backward()  # a block that is still gathered shows whole stand-ins
        return [tensor for tensor in super().replicated_tensors() if not torch_private.is_sharded(tensor)]

    def _shard_blocks(self) -> None:
        from torch.distributed.fsdp import fully_shard  # these take a second to import

        from fulmen.strategies.engine.fsdp_block import FSDPBlock

        replicas, shards = self._layout()
        blocks = find_blocks(self.module, self.auto_wrap_policy, "auto_wrap_policy")
        if not blocks:
            rank_zero_warn("Full sharding found no repeated blocks, so the weights stay whole. Give auto_wrap_policy.")
        if shards == 1 or not blocks:
            return
        mesh = self.group.mesh(self.device.type, replicas, shards)
        reshards = self.sharding_strategy != "SHARD_GRAD_OP"
        followers = {b for parent in self.module.modules() for a, b in pairwise(parent.children()) if a in blocks}
        earlier, sharded_before = len(self._units), set(self._rows)
        for block, own in parameters_by_block(self.module, blocks):
            if not sharded_before.isdisjoint(block.parameters()):
                continue
            self._take_from_spill(own)
            self.convert(block)
            self.group.broadcast_tensors(own)
            ignored = set(block.parameters()) - set(own) - self._rows.keys()
            unit = FSDPBlock(block, ignored, len(self._units), mesh, self.group, reshards, self.cpu_offload)
            unit.follows_block = block in followers
            self._units.append(unit)
            self._rows.update(zip(unit.parameters, unit.locals, strict=True))
            allocator.count_temporary(self.device, sum(each.nbytes for each in own))
        if self._units[earlier:]:
            # A root of our own, without parameters, lets the blocks share streams and prefetch for each other.
            self._root = _Root([unit.block for unit in self._units[earlier:]])
            fully_shard(self._root, mesh=mesh, ignored_params=set(self._root.parameters()) - self._rows.keys())
            self._root(lambda: None)
            self._sharded_module = self.module

    def _layout(self) -> tuple[int, int]:
        if self.device_mesh is not None:
            return self.device_mesh
        shards = self.world.local_size if self.sharding_strategy == "HYBRID_SHARD" else self.world.size
        return self.world.size // shards, shards

    def _take_from_spill(self, tensors: Any) -> None:
        for tensor in tensors:
            if self._spill is not None and self._spill.holds(tensor):
                with self._spill:
                    tensor.data = tensor.data.clone()

    def teardown(self, failed: bool) -> None:
        """The module leaves whole, unless it was too large to be built in memory."""
        if self._units and not failed:  # one rank may still be running the module in a hook
            self.group.gather(None, "the end of the run")
        for unit in () if failed else self._units:
            unit.reshard()
            unit.drop_gradients()
            unit.scratch = Scratch()
        self._scratch = Scratch()
        self.cleanup.close()
        self.keeps_module_on_device = self._stays_sharded and bool(self._units)
        if not (failed or self.keeps_module_on_device):
            self._unshard_module()
        super().teardown(failed)

    def _unshard_module(self) -> None:
        originals = {sharded: original for unit in self._units for sharded, original in unit.originals.items()}
        for optimizer in self.optimizers:
            replace_parameters(optimizer, originals)
        # The optimizers' state stays sliced, and `save_checkpoint` must know of which parameters.
        self._rows = {original: torch.empty(0) for original in originals.values()}
        self._root = self._sharded_module = None
        originals.clear()
        self._rows_of_gathered.clear()
        while self._units:
            allocator.trim_heap(self.device)
            self._units.pop().unshard_for_good()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_rows": {}, "_rows_of_gathered": {}, "_wholes": {}}

    # Steps

    def run_step(self, step: Callable[..., Any], *args: Any) -> Any:
        # Or a 16-bit copy of every block would last until the backward pass.
        is_mixed = self.precision.autocast_dtype is not None and torch.is_grad_enabled()
        with recompute_weight_casts(self._rows_of_gathered) if is_mixed and self._units else nullcontext():
            # Inside the root, a gather does not wait for earlier work on the device, as an optimizer step would need.
            if self._root is None or self.manual:
                return super().run_step(step, *args)
            results: list[Any] = []
            self._root(lambda: results.append(super(FSDPStrategy, self).run_step(step, *args)))
            return results[0]

    def _before_step(self) -> None:
        super()._before_step()
        allocator.trim_heap(self.device)

    def _after_backward(self) -> None:
        for unit in self._units:
            unit.reshard()

    def sync_buffers(self) -> None:
        self._after_backward()  # the batch may have had no backward pass
        super().sync_buffers()

    def _unowned(self) -> list[int]:
        if super()._unowned():  # a group that was added since may hold references from before sharding
            known = set(self._all_parameters())
            self._point_at_slices(self.optimizers)
            for parameter in () if self.manual else set(self._all_parameters()) - known:
                parameter.grad = None  # this step's zero_grad went to the references
        return super()._unowned()

    def needs_owner(self, parameter: Tensor) -> bool:
        return parameter not in self._rows

    def setup_optimizers(self, optimizers: list[Optimizer], manual: bool) -> None:
        self._point_at_slices(optimizers)  # they may have been built from references that were taken before sharding
        super().setup_optimizers(optimizers, manual)
        for optimizer in optimizers:
            for parameter, own in list(states_of(optimizer).items()):
                if parameter in self._rows:
                    own.update({key: _gathered(value) for key, value in own.items() if torch_private.is_sharded(value)})
                    self._trim_state(optimizer, parameter)

    def gradients(self, *optimizers: Optimizer) -> list[Tensor]:
        return [_local(gradient) for gradient in super().gradients(*optimizers)]

    def counted_gradients(self, optimizer: Optimizer) -> list[Tensor]:
        sharded = [each for each in parameters_of(optimizer) if each in self._rows and each.grad is not None]
        own = [_local(each.grad) for each in sharded if self.slicing.is_first_replica]
        return super().counted_gradients(optimizer) + own

    def stepped_tensor(self, optimizer: Optimizer, parameter: Tensor) -> Tensor | None:
        if parameter not in self._rows:
            return super().stepped_tensor(optimizer, parameter)
        if is_elementwise(optimizer):
            return self._rows[parameter]
        owner, whole = self._whole(parameter)
        return whole if owner == self.group.rank else None

    def local_state(self, optimizer: Optimizer, parameter: Tensor, whole: dict[str, Any]) -> dict[str, Any]:
        if parameter not in self._rows or not is_elementwise(optimizer):
            return whole
        return map_leaves(whole, Tensor, lambda value: self.slicing.part_of(value).clone())

    def _whole(self, parameter: Tensor) -> tuple[int, Tensor]:
        if parameter not in self._wholes:
            owner = self._loads.index(min(self._loads))
            self._loads[owner] += parameter.nbytes
            self._wholes[parameter] = owner, self._rows[parameter].new_empty(0)
        return self._wholes[parameter]

    @contextmanager
    def _stepping(self, optimizer: Optimizer) -> Iterator[None]:
        self._after_backward()  # a block that is still gathered would keep its old weights
        self._finish_uploads()
        if self.manual and not all(torch_private.is_sharded(p.grad) for p in self._rows if p.grad is not None):
            raise ConfigurationError("A sharded weight was given a whole gradient by hand. Use strategy='zero2'.")
        stepped = [each for each in parameters_of(optimizer) if each in self._rows and each.grad is not None]
        lend = self._lending_rows if is_elementwise(optimizer) else self._lending_wholes
        with lend(stepped), super()._stepping(optimizer):
            yield
        self._updated += stepped
        # So that autograd refuses a graph from before the step, which would be given the new weights.
        moved = {self._rows[each] for each in stepped}
        torch.autograd.graph.increment_version([each for each, rows in self._rows_of_gathered.items() if rows in moved])

    @contextmanager
    def _lending_rows(self, parameters: list[Tensor]) -> Iterator[None]:
        """Plain tensors, because DTensor's dispatch would cost more than the arithmetic."""
        for parameter in parameters:
            self._rows[parameter].grad = _local(parameter.grad)
        yield
        for parameter in parameters:
            self._rows[parameter].grad = None

    @contextmanager
    def _lending_wholes(self, parameters: list[Any]) -> Iterator[None]:
        self.group.gather(None, "an optimizer step")
        for parameter in parameters:
            (owner, whole), weight, gradient = (
                self._whole(parameter),
                _gathered(parameter.detach()),
                _gathered(parameter.grad),
            )
            if owner == self.group.rank:
                whole.data = weight.clone()
                whole.grad = gradient
        yield
        for parameter in parameters:
            (owner, whole), rows = self._whole(parameter), self._rows[parameter]
            weight = whole.data if owner == self.group.rank else rows.new_empty(parameter.shape)
            self.group.broadcast_tensors([weight], owner)
            rows.copy_(self.slicing.part_of(weight))
            whole.grad, whole.data = None, rows.new_empty(0)

    # State

    def module_state(self) -> dict[str, Any]:
        self._after_backward()
        weights = super().module_state()
        for name, value in weights.items():
            if torch_private.is_sharded(value):
                weights[name] = self.slicing.as_shard(_local(value), value.shape)
        return weights

    def load_module_state(self, weights: dict[str, Any], strict: bool) -> None:
        self._after_backward()
        own, weights = state.module_state(self.module), map_leaves(weights, (), lambda value: value)
        for name, whole in weights.items():
            sharded: Any = own.get(state.plain_name(name))
            if torch_private.is_sharded(sharded) and sharded.shape == whole.shape:
                _local(sharded).copy_(self.slicing.part_of(whole))
                weights[name] = sharded
        super().load_module_state(weights, strict)

    def sliced_states(self, optimizer: Optimizer) -> dict[str, Any]:
        names = zip(state.parameter_names(self.module, optimizer), parameters_of(optimizer), strict=True)
        return {
            name: map_leaves(optimizer.state[parameter], Tensor, partial(self.slicing.as_shard, shape=parameter.shape))
            for name, parameter in (names if is_elementwise(optimizer) else ())
            if parameter in self._rows and parameter in optimizer.state
        }


class _Root(nn.Module):
    def __init__(self, blocks: list[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, work: Callable[[], None]) -> None:
        work()


def _gathered(tensor: Any) -> Tensor:
    """Slices on the host travel through the device, for the backend may be NCCL alone."""
    return tensor.to(tensor.device_mesh.device_type).full_tensor().to(tensor.device)


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if torch_private.is_sharded(tensor) else tensor
