"""One average of a module's weights, under any strategy. Its owner decides when it moves, and how far."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from fulmen.callbacks.averages.selection import BufferPlace, Selection, TensorSelection, live_buffers
from fulmen.callbacks.averages.swap import Swap, SwapStack
from fulmen.strategies import Strategy
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.torch_private import lerp_all
from fulmen.strategies.engine.layout import Partition
from fulmen.strategies.offloading.tensor import as_ordinary

#: Moves a list of averages towards a list of weights, in place. It gets only this rank's part of each tensor.
Blend = Callable[[list[Tensor], list[Tensor]], None]


@dataclass
class AveragedPart:
    """This rank's part of one parameter's average."""

    values: Tensor
    #: The shape of the whole parameter.
    shape: tuple[int, ...]
    partition: Partition


class _Network(NamedTuple):
    """What an update of one sub-network works on."""

    averages: list[Tensor]
    parameters: list[Tensor]
    #: The parameters are plain and undivided, so an update need not ask the strategy for this rank's parts.
    are_whole: bool
    buffers: list[BufferPlace]


class WeightAverage:
    """An average for each sub-network in `modules`, or for the whole module under the name "".

        average.bind(module, strategy)
        average.start(optimizers)
        ...                                 # After an optimizer step:
        for network in average.stepped_networks(optimizer):
            average.update(network, 1 - decay)
        average.update_buffers()
        with average.swapped_in(): ...

    A rank keeps the part of each average that the strategy's layout gives it. Updates never communicate. Every rank
    must call the other methods if the average `is_split`.
    """

    def __init__(
        self,
        name: str,
        modules: Selection | None = None,
        device: torch.device | None = None,
        average_buffers: bool = False,
    ) -> None:
        self.name = name
        self.modules = modules
        #: Where the average is kept. None is beside the weights.
        self.device = device
        #: Whether floating-point buffers are averaged, rather than copied at each update.
        self.average_buffers = average_buffers
        self._unbind()
        self.reset()

    def _unbind(self) -> None:
        """Let go of the module and the processes. The average stays."""
        self.module: nn.Module | None = None
        self._strategy: Strategy | None = None
        #: The ranks that hold the other parts.
        self._world: Group | None = None
        self._networks: dict[str, _Network] = {}
        self._network_of: dict[Tensor, str] = {}
        #: The parameters that have no average yet, by name.
        self._untracked: dict[str, Tensor] = {}
        #: How many parameters each optimizer had at its last step, by its id.
        self._optimizer_sizes: dict[int, int] = {}

    def reset(self) -> None:
        """Drop the average. The module stays, and `start` begins a new one."""
        #: For each sub-network, its optimizer steps and the updates of its average. The owner counts both.
        self.steps: dict[str, int] = {}
        self.counts: dict[str, int] = {}
        self.parts: dict[str, AveragedPart] = {}
        self.buffers: dict[str, Tensor] = {}
        #: For each further name of a tied tensor, the name under which it is kept.
        self.aliases: dict[str, str] = {}
        #: The updates that wait for `update_buffers`, each with its sub-network.
        self.pending: list[tuple[str, Blend]] = []
        self._networks = {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy must not drag the module and the processes along."""
        unbound = object.__new__(type(self))
        vars(unbound).update(vars(self), parts=self._unswapped_parts())
        unbound._unbind()
        return vars(unbound)

    @property
    def strategy(self) -> Strategy:
        assert self._strategy is not None, "Bind the average to a module first."
        return self._strategy

    @property
    def is_split(self) -> bool:
        """Whether the ranks hold different parts of the average."""
        strategy_splits_state = self.strategy.layout.state_partition().is_split
        return strategy_splits_state or any(part.partition.is_split for part in self.parts.values())

    # Finding the module's tensors

    def attach(self, module: nn.Module, strategy: Strategy) -> None:
        """Make this the average of `module`, which need not be placed yet. That of another module is dropped."""
        if self.module not in (None, module):
            self.reset()
        self.module = module
        self._strategy = strategy

    def bind(self, module: nn.Module, strategy: Strategy) -> None:
        """Attach to a module that the strategy has placed or given back, and move the average to it."""
        self.attach(module, strategy)
        self.refresh()

    @torch.inference_mode(False)
    def refresh(self) -> None:
        """Look the tensors up by name, as a strategy may replace them. Divide and place the average to match."""
        selection = self._select()
        parameters = selection.all_parameters()
        self._check_fit(selection)
        for name, part in self.parts.items():
            self._repartition(part, self._partition_of(parameters[name]))
        self._world = self.strategy.mesh.world
        self.aliases = selection.aliases
        self._network_of = selection.network_of
        self._untracked = {name: parameter for name, parameter in parameters.items() if name not in self.parts}
        self._networks = {}
        for network in selection.parameters:
            self._networks[network] = self._place(selection.parameters[network], selection.buffers[network])
            self.steps.setdefault(network, 0)
            self.counts.setdefault(network, 0)

    def _select(self) -> TensorSelection:
        assert self.module is not None, "Bind the average to a module first."
        return TensorSelection(self.module, self.modules)

    def _check_fit(self, selection: TensorSelection) -> None:
        """Refuse an average of other layers. Without `strict_loading`, only drop what does not fit."""
        shapes = {name: parameter.shape for name, parameter in selection.all_parameters().items() if name in self.parts}
        misfits = [name for name, part in self.parts.items() if shapes.get(name) != part.shape]
        has_other_networks = bool(self.counts.keys() - selection.parameters.keys())
        if getattr(self.module, "strict_loading", True) and (misfits or has_other_networks):
            example = f", with parameters such as {misfits[0]!r}" if misfits else ""
            raise ConfigurationError(
                f"The average {self.name!r} was made for the sub-networks {list(self.counts)} ('' is the whole module)"
                f"{example}, and does not fit {list(selection.parameters)} of this module. "
                "Use the same layers and `modules`, or another `name`."
            )
        for name in misfits:
            del self.parts[name]

    def _partition_of(self, parameter: Tensor | None) -> Partition:
        partition = self.strategy.layout.state_partition(parameter)
        return partition if partition.is_split else Partition()  # A whole tensor is the same on any mesh.

    def _repartition(self, part: AveragedPart, partition: Partition) -> None:
        """Follow a change of strategy. Only this one tensor is whole meanwhile."""
        if part.partition == partition:
            return
        whole = part.values
        if part.partition.is_split:
            if self._world is None:
                raise ConfigurationError("This copy of a sharded average holds one share. Pass it on in a checkpoint.")
            whole = part.values.new_empty(part.shape)
            part.partition.local(whole).copy_(part.values)
            part.partition.complete([whole], self._world)
        part.values = partition.local(whole).clone()
        part.partition = partition

    def _place(self, parameters: dict[str, Tensor], buffers: list[BufferPlace]) -> _Network:
        """Move one sub-network's averages to where they are kept, and pair them with its parameters."""
        parts = [self.parts[name] for name in parameters if name in self.parts]
        tracked = [parameter for name, parameter in parameters.items() if name in self.parts]
        weights = self.strategy.local_parts(tracked)
        for part, weight in zip(parts, weights, strict=True):
            part.values = self.strategy.hold(part.values).to(self.device or weight.device, _average_dtype(weight))
        for name, live in live_buffers(buffers).items():
            if name in self.buffers:
                self.buffers[name] = self.buffers[name].to(self.device or live.device)
        are_whole = not self.is_split and all(map(_is_plain_view, weights, tracked))
        return _Network([part.values for part in parts], tracked, are_whole, buffers)

    # Starting

    def start(self, optimizers: Sequence[Optimizer]) -> None:
        """Whatever these optimizers train and has no average yet starts from its present value. So do the buffers."""
        self.refresh()
        self.track_new_parameters(optimizers)
        for network in self._networks.values():
            for name, live in live_buffers(network.buffers).items():
                if name not in self.buffers:
                    self.buffers[name] = self._copy(live)

    def track_new_parameters(self, optimizers: Sequence[Optimizer]) -> None:
        """Before a step: start an average for each parameter that has been unfrozen, added or initialised."""
        for optimizer in optimizers:
            size = sum(len(group["params"]) for group in optimizer.param_groups)
            if self._optimizer_sizes.get(id(optimizer)) != size:  # The module may have a new layer.
                self._optimizer_sizes[id(optimizer)] = size
                self.refresh()
        new = {name: parameter for name, parameter in self._untracked.items() if parameter.requires_grad}
        if not new:
            return
        trained = {parameter for optimizer in optimizers for parameter in parameters_of(optimizer)}
        new = {name: parameter for name, parameter in new.items() if parameter in trained and not is_lazy(parameter)}
        if not new:
            return
        weights = self.strategy.local_parts(list(new.values()))
        for (name, parameter), weight in zip(new.items(), weights, strict=True):
            self.parts[name] = AveragedPart(self._copy(weight), tuple(parameter.shape), self._partition_of(parameter))
        self.refresh()

    def _copy(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device or tensor.device, _average_dtype(tensor), copy=True)

    # Updating

    def stepped_networks(self, optimizer: Optimizer) -> list[str]:
        """The sub-networks that had a gradient in the step that `optimizer` has just taken."""
        stepped = set(map(self._network_of.get, self.strategy.updated_parameters(optimizer)))
        return [network for network in self._networks if network in stepped]

    def update(self, network: str, amount: float) -> None:
        """`average += amount * (weights - average)`, for one sub-network."""
        self.update_with(network, partial(lerp_all, weight=amount))

    def update_with(self, network: str, blend: Blend) -> None:
        """Update one sub-network's parameters by any rule. Its buffers wait for `update_buffers`."""
        averages, parameters, are_whole, buffers = self._networks[network]
        if averages:
            with torch.set_grad_enabled(False):  # This is quicker to enter than `no_grad`.
                blend(averages, parameters if are_whole else self.strategy.local_parts(parameters))
        if buffers:
            self.pending.append((network, blend))

    def update_buffers(self) -> None:
        """Finish the updates so far. Call it at the end of a batch, when all ranks have the same buffers."""
        if not self.pending:
            return
        pending, self.pending = self.pending, []
        for network, blend in pending:
            averages = []
            values = []
            for name, live in live_buffers(self._networks[network].buffers).items():
                kept = self.buffers.get(name)
                if kept is None or kept.shape != live.shape or kept.dtype != _average_dtype(live):
                    self.buffers[name] = self._copy(live)
                elif self.average_buffers and live.is_floating_point():
                    averages.append(kept)
                    values.append(live)
                else:
                    kept.copy_(live)
            if averages:
                blend(averages, values)

    # Putting the average into the module

    @property
    def swap_stack(self) -> SwapStack:
        """All averages that the module holds at present."""
        assert self.module is not None, "Bind the average to a module first."
        return SwapStack.of(self.module)

    @property
    def is_swapped_in(self) -> bool:
        return self.module is not None and self in self.swap_stack.active

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Inside, the module holds this average, on top of any others. Afterwards its weights are back bit for bit."""
        with self.swap_stack.holding([*self.swap_stack.active, self]):
            yield

    def live_weights(self) -> AbstractContextManager[None]:
        """Inside, the module holds the weights that are trained, whichever averages had been swapped in."""
        return nullcontext() if self.module is None else self.swap_stack.holding([])

    def require_live_weights(self) -> None:
        """Before an optimizer step."""
        if self.swap_stack.active:
            raise ConfigurationError("This optimizer step would train the average. Step outside `averaged()`.")

    def swap_in(self) -> Swap:
        """For the SwapStack, which keeps the swaps in order. Others use `swapped_in`."""
        self.refresh()
        self.update_buffers()
        networks = self._networks.values()
        swap = Swap(self.strategy)
        try:
            parameters = [parameter for network in networks for parameter in network.parameters]
            averages = [average for network in networks for average in network.averages]
            swap.put_parameters(parameters, averages)
            for network in networks:
                for name, layer, attribute in network.buffers:
                    if name in self.buffers:
                        swap.put_buffer(layer, attribute, self.buffers[name])
        except BaseException:
            swap.undo(failed=True)
            raise
        return swap

    @torch.no_grad()
    def copy_to_module(self) -> None:
        """Overwrite the live weights with the average, for good."""
        self.refresh()
        for network in self._networks.values():
            for weight, average in zip(self.strategy.local_parts(network.parameters), network.averages, strict=True):
                weight.copy_(average)
            self.strategy.share_parts(network.parameters)
            for name, live in live_buffers(network.buffers).items():
                if name in self.buffers:
                    live.copy_(self.buffers[name])

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """Tensors are under their plain names, as Shards where they are split. So any strategy can load the state."""
        parts = self._unswapped_parts()
        self.update_buffers()
        return {
            "name": self.name,
            "parameters": {name: part.partition.as_shard(part.values, part.shape) for name, part in parts.items()},
            "buffers": dict(self.buffers),
            "aliases": dict(self.aliases),
            "steps": dict(self.steps),
            "counts": dict(self.counts),
        }

    def _unswapped_parts(self) -> dict[str, AveragedPart]:
        if not self.is_swapped_in:
            return self.parts
        with self.live_weights():  # While the average is in the module, its own tensors hold the live weights.
            return {name: replace(part, values=part.values.clone()) for name, part in self.parts.items()}

    @torch.inference_mode(False)
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`state` has whole tensors. Without a module they stay whole, until the average is bound to one."""
        with self.live_weights():
            self.reset()
            self.buffers = {name: self._copy(buffer) for name, buffer in state["buffers"].items()}
            self.aliases = dict(state["aliases"])
            self.steps = dict(state["steps"])
            self.counts = dict(state["counts"])
            if self.module is None:
                for name, whole in state["parameters"].items():
                    self.parts[name] = AveragedPart(as_ordinary(self._copy(whole)), tuple(whole.shape), Partition())
                return
            parameters = self._select().all_parameters()
            for name, whole in state["parameters"].items():
                partition = self._partition_of(parameters.get(name))
                values = self.strategy.hold(self._copy(partition.local(whole)))
                self.parts[name] = AveragedPart(values, tuple(whole.shape), partition)
            self.refresh()


def _average_dtype(tensor: Tensor) -> torch.dtype:
    """At least float32, because in 16 bits a small update would be rounded away."""
    is_fractional = tensor.is_floating_point() or tensor.is_complex()
    return torch.promote_types(tensor.dtype, torch.float32) if is_fractional else tensor.dtype


def _is_plain_view(part: Tensor, parameter: Tensor) -> bool:
    """Whether `part` is an ordinary tensor, and the whole of `parameter`."""
    return type(part) is Tensor and part.shape == parameter.shape and part.data_ptr() == parameter.data_ptr()
