"""A strategy that records what a training step does with memory. simulate.py works out the rest for each real one."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulmen.planner.fake_tensors import Meter, WithoutValues, storage_of
from fulmen.planner.tensor_parallel import SplitActivations, peers_of
from fulmen.planner.workload import Event, EventKind, Trace
from fulmen.strategies.base import Strategy
from fulmen.strategies.comm.cluster import World
from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.common import blocks
from fulmen.strategies.engine.options import OffloadOptions
from fulmen.strategies.offloading.activations import recompute_weight_casts
from fulmen.strategies.offloading.micro_batches import MicroBatched

#: How a strategy changes what a step keeps for its backward pass. Strategies of one variant can share a trace.
Variant = Literal["plain", "recomputes_casts", "offloads"]


class Recorder(Strategy):
    """Runs a step on fake tensors, with the device and the precision of `like`.

    No gradient is kept, and no optimizer steps.
    """

    def __init__(self, like: Strategy, values: WithoutValues) -> None:
        super().__init__()
        self.precision = like.precision
        self.device = like.device
        self._values = values
        #: Of the recording in progress.
        self._events: list[Event] = []
        self._meter = Meter(self.device)

    @contextmanager
    def reporting_ranks(self, ranks: int, nodes: int, world: World | None) -> Iterator[None]:
        """Inside, the Trainer reports that many ranks, though there is nobody to communicate with.

        This process is the first of them, unless it has its place in a running `world`.
        """
        previous = self.world, self.hardware
        self.world = world or World(size=ranks, local_size=ranks // nodes)
        self.hardware = Hardware((self.device,) * (ranks // nodes), nodes)
        try:
            yield
        finally:
            self.world, self.hardware = previous

    # What the training loop calls

    def setup_optimizers(self, optimizers: list[Optimizer], manual: bool | None = None) -> None:
        self.optimizers = optimizers
        self.manual = bool(manual)
        for optimizer in optimizers:  # They belong to the planner's copy of the module, which may step them directly.
            vars(optimizer)["step"] = partial(self.step, optimizer)

    def run_step(self, step: Callable[..., Any], *args: Any) -> Any:
        self._record("step_start")
        return super().run_step(step, *args)

    def backward(self, loss: Tensor | None, scale: float, run: Callable[[Tensor], None], last: bool) -> None:
        super().backward(loss, scale, run, last)
        self._record("backward_end")

    def manual_backward(self, loss: Tensor, run: Callable[[Tensor], None]) -> None:
        super().manual_backward(loss, run)
        self._record("backward_end")

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> None:
        if closure is not None:
            closure()
        self._record("backward_end")  # the module may have called `loss.backward()` itself
        self._record("optimizer_step", optimizer)

    # Recording

    def variant(self, strategy: Strategy) -> Variant:
        shards_weights = strategy.sharding is not None and strategy.sharding.shards_weights
        if shards_weights and self.precision.autocast_dtype is not None:
            return "recomputes_casts"
        offloading = strategy.offloading
        if offloading is not None and (offloading.micro_batches > 1 or offloading.offload_activations):
            return "offloads"
        return "plain"

    @contextmanager
    def recording(self, strategy: Strategy, policy: blocks.Policy | None) -> Iterator[Trace]:
        """A step follows, which keeps its activations as `strategy` would. `policy` names blocks to recompute."""
        self._events = []
        self._meter = Meter(self.device)
        trace = Trace([self._events])
        by_storage: dict[int, Tensor] = {id(storage_of(parameter)): parameter for parameter in self.module.parameters()}
        with ExitStack() as cleanup:
            if strategy.offloading is not None:
                self._imitate_offload(strategy.offloading, by_storage, trace, cleanup)
            elif self.variant(strategy) == "recomputes_casts":
                # More ranks split the same blocks.
                layout = strategy.layout_for(self.module, self.optimizers, ranks=2 * peers_of(strategy))
                split = filter(layout.is_split, by_storage.values())
                cleanup.enter_context(recompute_weight_casts(set(split).__contains__))
            if peers_of(strategy) > 1:
                SplitActivations(strategy, self.module, self._meter, trace, cleanup)
            if policy:
                blocks.recompute_activations(self.module, policy, cleanup)
            for parameter in by_storage.values():
                if parameter.requires_grad:
                    self._watch_gradient(parameter, cleanup)
            self._values.observe = partial(self._record_operation, by_storage)
            with self._values.running():
                yield trace
        self._record("backward_end")
        trace.cast_bytes = self._meter.most_cast_bytes
        self._events = []

    def _record(self, kind: EventKind, subject: Any = None) -> None:
        self._events.append(Event(kind, subject, self._meter.read()))

    def _record_operation(
        self, by_storage: dict[int, Tensor], name: str, operands: list[Tensor], results: list[Tensor]
    ) -> None:
        keys = [id(storage_of(operand)) for operand in operands]
        parameters = [by_storage[key] for key in keys if key in by_storage]
        for parameter in parameters:
            self._record("read", parameter)
        self._meter.count(operands, results, is_cast=name == "_to_copy" and bool(parameters))

    def _watch_gradient(self, parameter: Tensor, cleanup: ExitStack) -> None:
        """A gradient counts as an activation until it arrives. `grad` gets a placeholder, to notice `zero_grad`."""
        events = self._events

        def on_freed() -> None:
            if events is self._events:  # not when a later recording replaces it
                self._record("zero_grad", parameter)

        def set_placeholder() -> None:
            parameter.grad = self._values.fake(parameter)
            weakref.finalize(storage_of(parameter.grad), on_freed).atexit = False

        def on_gradient(gradients: tuple[Tensor | None]) -> tuple[None]:
            if gradients[0] is not None:
                self._record("gradient", parameter)
                if parameter.grad is None:
                    set_placeholder()
            return (None,)

        set_placeholder()
        node = torch.autograd.graph.get_gradient_edge(parameter).node
        cleanup.enter_context(node.register_prehook(on_gradient))
        cleanup.callback(lambda: node)  # it lives only while someone holds it

    def _imitate_offload(
        self, options: OffloadOptions, by_storage: dict[int, Tensor], trace: Trace, cleanup: ExitStack
    ) -> None:
        """An activation that goes to the store is swapped for a fake that is not counted, and comes back as a copy."""
        offloaded: weakref.WeakSet[Any] = weakref.WeakSet()

        def pack(tensor: Tensor) -> Tensor:
            storage = storage_of(tensor)
            if id(storage) in by_storage:
                return tensor.detach()
            if storage not in offloaded:
                offloaded.add(storage)
                trace.offloaded_bytes += storage.nbytes()
            return self._values.fake(tensor)

        def unpack(tensor: Tensor) -> Tensor:
            return tensor if id(storage_of(tensor)) in by_storage else tensor.clone()

        if options.micro_batches > 1:
            for block in blocks.outermost(self.module, options.blocks, "blocks"):
                blocks.replace_method(block, "forward", _AlwaysMicroBatched(block, options.micro_batches), cleanup)
        if options.offload_activations:
            cleanup.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))

    def assumed_trace(self) -> Trace:
        """For a step that cannot be run: it uses every layer once, and has no activations."""
        parameters = list(self.module.parameters())
        events = [Event("zero_grad", parameter) for parameter in parameters]
        events.append(Event("step_start"))
        for layer in blocks.children_first(self.module):
            events += [Event("read", parameter) for parameter in layer.parameters(recurse=False)]
        for parameter in reversed(parameters):
            events.append(Event("read", parameter))
            if parameter.requires_grad:
                events.append(Event("gradient", parameter))
        events.append(Event("backward_end"))
        events += [Event("optimizer_step", optimizer) for optimizer in self.optimizers]
        return Trace([events])


class _AlwaysMicroBatched(MicroBatched):
    def obstacle(self, arguments: Any, size: int) -> str:
        return ""  # finding one takes values
