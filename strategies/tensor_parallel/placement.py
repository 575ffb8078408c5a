"""Tensor parallel: the ranks that compute one batch each hold a part of the planned layers' weights.

For the data-parallel engine those parts are ordinary weights. So this is full sharding's placement, which shards
nothing if the mesh has no shard axis.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DeviceMesh

from fulmen.strategies.comm.mesh import MeshSizes
from fulmen.strategies.common.blocks import parameters_by_block
from fulmen.strategies.common.checksum import checksum
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.tree import map_batch
from fulmen.strategies.engine.layout import ROWS, Partition, Split
from fulmen.strategies.engine.placements.fsdp import FSDPPlacement, ShardedModule
from fulmen.strategies.engine.replicas import notices
from fulmen.strategies.engine.shards import local_tensor
from fulmen.strategies.tensor_parallel import by_hand, probe
from fulmen.strategies.tensor_parallel.copies import SplitWeights
from fulmen.strategies.tensor_parallel.layers import Slot, apply_styles, lend_dtensors, replaced
from fulmen.strategies.tensor_parallel.logits import SplitLogits
from fulmen.strategies.tensor_parallel.outputs import is_on_its_way
from fulmen.strategies.tensor_parallel.peers import Peers, count_samples_once
from fulmen.strategies.tensor_parallel.plan import Plan, named_layers, resolve_plan
from fulmen.strategies.tensor_parallel.weights import SplitWeight, weight_of


@dataclass
class SplitModule(ShardedModule):
    """What outlasts a run, if the module is too large for one process or has split itself."""

    split_weights: SplitWeights | None = None
    #: Takes the styles off the layers.
    undo: ExitStack = field(default_factory=ExitStack)
    #: The module has added the styles itself. They stay, and so it stays split.
    is_by_hand: bool = False

    @staticmethod
    def of(module: nn.Module, sizes: MeshSizes) -> "SplitModule | None":
        """That of a module which an earlier Trainer has left split in the same way."""
        weight = next(filter(None, map(weight_of, module.parameters())), None)
        return weight.owner.kept_in if weight is not None and weight.owner.mesh.sizes == sizes else None


class TensorParallelPlacement(FSDPPlacement):
    _sharded: SplitModule

    def __init__(self, *arguments: Any, plan: Plan | None, device_mesh: DeviceMesh, checks_plan: bool) -> None:
        super().__init__(*arguments)
        self._plan, self._device_mesh, self._checks_plan = plan, device_mesh, checks_plan
        self.peers = Peers(self.run)
        self._slots: list[Slot] = []
        #: For each weight that is still to be split, its part. At first that has the whole values.
        self._parts: dict[Tensor, nn.Parameter] = {}
        self._uncut: dict[Tensor, Partition] = {}
        #: The modules that the user has given to `fully_shard`.
        self._torch_blocks: list[Any] = [layer for layer in self.run.module.modules() if hasattr(layer, "unshard")]
        if self.run.module is not self._sharded.module:
            self._sharded.split_weights = SplitWeights(self.run.mesh, device_mesh, self.run.device, self._sharded)
            self._sharded.undo, self._sharded.is_by_hand = ExitStack(), False
        assert self._sharded.split_weights is not None
        self._weights = self._sharded.split_weights

    # Splitting

    def place(self) -> None:
        self._weights.connect(self.run.mesh)
        self.run.mesh.world.connections.awaited_by_dtensors = self._device_mesh.get_group()
        self.run.cleanup.callback(self._weights.disconnect)
        super().place()
        self.peers.share_draws("the start of the run")
        if self.run.mesh.tensor.size > 1:
            count_samples_once(self.run.mesh, self.run.cleanup)

    def check_module(self) -> None:
        module, size = self.run.module, self.run.mesh.tensor.size
        if module is self._sharded.module:
            return
        with replaced(module, _without_mesh):
            super().check_module()
        if any(map(by_hand.is_dtensor, module.parameters())):
            if self._plan:
                raise ConfigurationError("The module splits its layers itself. Leave out the strategy's `plan`.")
            self._sharded.is_by_hand = True
            return
        styles = resolve_plan(module, self._plan, size)
        if size == 1:
            return
        if not styles:
            raise ConfigurationError(
                f"tensor_parallel_size={size}, but nothing splits a layer. Give a plan, such as plan={{'blocks.*.up': "
                "'colwise', 'blocks.*.down': 'rowwise'}, or call parallelize_module in configure_model."
            )
        layers = named_layers(module)
        if self._checks_plan:
            probe.watch_first_calls(layers, styles, self.run.device, self.run.cleanup)
        self._slots = apply_styles(layers, styles, self._device_mesh, self._sharded.undo)

    def materialize(self, initialise: bool) -> set[str]:
        with by_hand.initialised_whole(self.run):
            return super().materialize(initialise)

    def _shard_new_blocks(self) -> None:
        run, sharded = self.run, self._sharded
        for parameter in filter(by_hand.is_sharded_by_torch, run.module.parameters()):
            run.layout.split([parameter], *(splits := by_hand.splits_of(parameter)))
            if all(split.axis != "tensor" for split in splits):  # The peers may have had different seeds.
                run.mesh.tensor.broadcast_tensors([local_tensor(parameter.detach())])
        for layer in run.module.modules():
            if any(map(by_hand.is_sharded_by_torch, layer.parameters(recurse=False))):
                run.layout.torch_sharded_layers.add(layer)
        dims = self._prepare_parts()
        parts = self._parts | {weight.parameter: weight.part for weight in self._weights.weights}
        with replaced(run.module, lambda tensor: parts.get(tensor, tensor)):
            if self._options.shards_weights:
                super()._shard_new_blocks()
            for part in list(self._uncut):
                self._load_from_disk([part])
                part.data = part.data.to(run.device, run.precision.weight_dtype)
                self._make_equal([part])
        for name, parameter in run.module.named_parameters():
            if parameter in self._parts:
                SplitWeight(parameter, self._parts.pop(parameter), dims[parameter], plain_name(name), self._weights)
        if self._slots:
            sharded.module = run.module
        lend_dtensors(self._slots, self._weights, sharded.undo)
        for weight in self._weights.weights:
            rows = [ROWS] if run.layout.is_split(weight.part) else []
            if weight.part in self._splits:
                # DTensor leaves views in reference cycles, which each peer collects at another time. Peers that
                # kept different copies would ask for different weights, and wait for each other.
                self._splits[weight.part].has_users_views = False
            run.layout.split([weight.parameter], Split("tensor", weight.dim), *rows)

    def _prepare_parts(self) -> dict[Tensor, int]:
        """Returns the dimension along which each of the new weights is split."""
        run = self.run
        self._slots += by_hand.find_slots(run.module)
        given_parts = by_hand.make_plain(run.module)
        dims: dict[Tensor, int] = {}
        for slot in self._slots:
            tensor, dim = slot.tensor, getattr(slot.placement, "dim", None)
            given = given_parts.get(tensor)
            if dim is None or tensor in dims:
                continue
            dims[tensor] = dim
            part = self._parts[tensor] = nn.Parameter(tensor.data if given is None else given, tensor.requires_grad)
            cuts = (Split("tensor", dim),) if given is None else ()
            self._uncut[part] = Partition(cuts, run.mesh.sizes, run.mesh.world.rank)
            tensor.data = tensor.new_empty(()).expand(tensor.shape)  # so that the whole values go when they are cut
        return dims

    def _find_blocks(self) -> list[tuple[nn.Module, list[Tensor]]]:
        """Each part must be sharded, also one that lies in no block, and one that several layers use."""
        found = super()._find_blocks()
        layers = list(dict.fromkeys(slot.layer for slot in self._slots))
        for block, parameters in [*parameters_by_block(self.run.module, layers), (None, list(self._uncut))]:
            taken = {parameter for _, parameters in found for parameter in parameters}
            parts = [part for part in parameters if part in self._uncut and part not in taken]
            if block is None:  # These are fetched when they are used.
                found += [(nn.ParameterList([part]), [part]) for part in parts]
            elif parts:
                found.append((block, parts))
        return found

    def _make_equal(self, parameters: list[Tensor]) -> None:
        mesh = self.run.mesh
        cuts = {part: self._uncut.pop(part) for part in parameters if part in self._uncut}
        given = [part for part, partition in cuts.items() if not partition.is_split]
        mesh.data.broadcast_tensors(given)
        mesh.world.broadcast_tensors(tensor for tensor in parameters if tensor not in set(given))
        for part, partition in cuts.items():
            part.data = partition.local(part.data).clone(memory_format=torch.contiguous_format)

    def close(self, failed: bool) -> None:
        if not failed:
            self._warn_of_drift()
        super().close(failed)

    def _stays_split(self) -> bool:
        sharded = self._sharded
        return sharded.is_by_hand or (sharded.is_too_large and bool(sharded.blocks or self._weights.weights))

    def _unshard_module(self) -> None:
        super()._unshard_module()
        self._sharded.undo.close()
        while self._weights.weights:
            weight = self._weights.weights.pop()
            weight.restore(weight.gather(weight.part.data).cpu())
            weight.part.data, weight.part.grad = weight.part.new_empty(0), None

    def _warn_of_drift(self) -> None:
        if self.run.mesh.replicate.size > 1:
            sums = {weight.name: checksum(weight.part) for weight in self._weights.weights}
            first, *others = self.run.mesh.replicate.gather(sums, "comparing weights")
            drifted = [name for name in first if any(other[name] != first[name] for other in others)]
            notices.Notices(self.run.module).warn(notices.DRIFTED, drifted)

    # Steps

    def _run_step(self, step: Callable[..., Any], *args: Any) -> Any:
        weights, mesh = self._weights, self.run.mesh
        if weights.in_step:
            return super()._run_step(step, *args)
        if self._torch_blocks:  # Their gathers need every rank, so those without a batch must hear of the step.
            mesh.data.gather_numbers([], "a step through layers that fully_shard has sharded")
        self.peers.begin_step(step, args)
        weights.in_step = True
        try:
            outputs = map_batch(super()._run_step(step, *args), Tensor, _as_plain)
        finally:
            weights.in_step = False
        weights.write_back()
        mesh.tensor.gather_numbers([], "the end of a step")  # One peer may be asking for a weight.
        return outputs

    def reshard(self) -> None:
        super().reshard()
        for block in self._torch_blocks:
            block.reshard()

    def begin_backward(self) -> None:
        self._weights.write_back()
        super().begin_backward()

    def sync_gradients(self) -> None:
        self._weights.write_back()
        super().sync_gradients()

    def _merge_writes(self, refreshes: bool = True) -> None:
        if self.run.is_running and not self.run.mesh.data.is_settled:
            self.peers.share_draws("the end of a hook")
            self._weights.merge_writes()
        self._weights.forget_copies()
        super()._merge_writes(refreshes)

    # This rank's tensors

    def prepare_for_step(self) -> None:
        self._weights.forget_copies()
        self.reshard()

    def mark_written(self, parameters: list[Tensor]) -> None:
        super().mark_written([part for part in map(part_of, parameters) if part in self._splits])

    def local_weight(self, parameter: Tensor) -> Tensor:
        self._weights.write_back()
        if by_hand.is_dtensor(parameter):
            return local_tensor(parameter.detach())
        return super().local_weight(part_of(parameter))

    def empty_gradient(self, parameter: Tensor) -> Tensor:
        if (weight := weight_of(parameter)) is None:
            return super().empty_gradient(parameter)
        weight.part.grad = super().empty_gradient(weight.part)
        return weight.stand_in(is_gradient=True)

    def _partition_of(self, value: Any) -> Partition:
        if (weight := weight_of(value)) is not None:
            return self.run.layout.partition(weight.parameter)
        if by_hand.is_dtensor(value):
            return Partition(by_hand.splits_of(value), self.run.mesh.sizes, self.run.mesh.world.rank)
        return super()._partition_of(value)


def part_of(parameter: Tensor) -> Tensor:
    """What autograd and the data-parallel engine know in place of this parameter."""
    return parameter if (weight := weight_of(parameter)) is None else weight.part


def _without_mesh(tensor: Tensor) -> Tensor:
    if not by_hand.is_dtensor(tensor):
        return tensor
    by_hand.splits_of(tensor)
    return nn.Parameter(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), requires_grad=False)


def _as_plain(tensor: Any) -> Tensor:
    """A step's outputs are ordinary tensors."""
    if isinstance(tensor, SplitLogits):
        return tensor.whole()
    if by_hand.is_dtensor(tensor):
        tensor = tensor.full_tensor()
    return tensor.clone() if is_on_its_way(tensor) else tensor
