"""What a training step does with memory, under no strategy in particular. footprint.py replays it under each."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulmen.planner.fake_tensors import Meter, WithoutValues, memory_of
from fulmen.strategies.base import Strategy
from fulmen.strategies.comm.cluster import World
from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.common import blocks
from fulmen.strategies.fsdp import FSDPStrategy
from fulmen.strategies.offload import OffloadStrategy
from fulmen.strategies.offloading.activations import recompute_weight_casts
from fulmen.strategies.offloading.micro_batches import MicroBatched


class Event(NamedTuple):
    #: A Replay has a method for each kind, such as `on_gradient`. The subject is a parameter, a layer or an optimizer.
    kind: str
    subject: Any
    #: The bytes of the step's own tensors now, and at most since the event before.
    level: int
    highest: int
    #: The latter, without 16-bit copies of weights.
    highest_uncast: int


@dataclass
class Trace:
    #: The events of one step, or of several if they take turns at training parts of the model.
    steps: list[list[Event]] = field(default_factory=list)
    #: The most bytes that a step sent to an offload store, as activations and as 16-bit copies of weights.
    saved: int = 0
    casts: int = 0

    def subjects(self, *kinds: str) -> set[Any]:
        return {event.subject for events in self.steps for event in events if event.kind in kinds}

    def followed_by(self, other: "Trace") -> "Trace":
        return Trace(self.steps + other.steps, max(self.saved, other.saved), max(self.casts, other.casts))


class Recorder(Strategy):
    """Runs a step on fake tensors, and notes what it does. No gradient is kept, and no optimizer steps."""

    def __init__(self, strategy: Strategy, values: WithoutValues) -> None:
        super().__init__()
        self.precision, self.device, self._values = strategy.precision, strategy.device, values
        self._trace, self._meter = Trace([[]]), Meter(self.device)

    @contextmanager
    def as_one_of(self, ranks: int, nodes: int) -> Iterator[None]:
        """Inside, the Trainer reports that many ranks, though there is nobody to communicate with."""
        alone = self.world, self.hardware
        self.world = World(size=ranks, local_size=ranks // nodes)
        self.hardware = Hardware((self.device,) * (ranks // nodes), nodes)
        try:
            yield
        finally:
            self.world, self.hardware = alone

    def variant(self, strategy: Strategy) -> str:
        """How `strategy` changes what a step keeps, if it does. Those of one variant can share a trace."""
        if isinstance(strategy, FSDPStrategy) and self.precision.autocast_dtype is not None:
            return "casts again"
        if isinstance(strategy, OffloadStrategy) and (strategy.micro_batches > 1 or strategy.offload_activations):
            return "offloads"
        return ""

    @contextmanager
    def recording(self, strategy: Strategy, policy: blocks.Policy | None) -> Iterator[Trace]:
        """A step follows, which keeps its activations as `strategy` would. `policy` names blocks to recompute."""
        trace, meter = self._trace, self._meter = Trace([[]]), Meter(self.device)
        weights: dict[int, Tensor] = {id(memory_of(each)): each for each in self.module.parameters()}

        def observe(name: str, operands: list[Tensor], results: list[Tensor]) -> None:
            used = [weights[key] for key in map(id, map(memory_of, operands)) if key in weights]
            for parameter in used:
                self._note("use", parameter)
            meter.count(operands, results, is_cast=name == "_to_copy" and bool(used))

        with ExitStack() as undo:
            if isinstance(strategy, OffloadStrategy):
                self._offload_like(strategy, weights, undo)
            elif isinstance(strategy, FSDPStrategy) and self.variant(strategy):
                found = blocks.find_blocks(self.module, strategy.auto_wrap_policy, "auto_wrap_policy")
                sharded = {each: each for _, own in blocks.parameters_by_block(self.module, found) for each in own}
                undo.enter_context(recompute_weight_casts(sharded))
            if policy:
                blocks.recompute_activations(self.module, policy, undo)
            for layer in self.module.modules():
                undo.enter_context(layer.register_forward_hook(lambda layer, *_: self._note("leave", layer)))
            for parameter in weights.values():
                if parameter.requires_grad:
                    self._watch(parameter, undo)
            self._values.observe = observe
            with self._values.running():
                yield trace
        self._note("end")
        trace.casts, self._trace = meter.most_cast, Trace([[]])

    def _offload_like(self, strategy: OffloadStrategy, weights: dict[int, Tensor], undo: ExitStack) -> None:
        """An activation that goes to the store is swapped for a fake that nobody counts, and comes back as a copy."""
        stored: weakref.WeakSet[Any] = weakref.WeakSet()

        def pack(tensor: Tensor) -> Tensor:
            if id(memory := memory_of(tensor)) in weights:
                return tensor.detach()
            self._trace.saved += memory.nbytes() * (memory not in stored)
            stored.add(memory)
            return self._values.fake(tensor)

        def unpack(tensor: Tensor) -> Tensor:
            return tensor if id(memory_of(tensor)) in weights else tensor.clone()

        if strategy.micro_batches > 1:
            for block in blocks.outermost(self.module, strategy.blocks, "blocks"):
                blocks.replace_method(block, "forward", _InPieces(block, strategy.micro_batches), undo)
        if strategy.offload_activations:
            undo.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))

    def _watch(self, parameter: Tensor, undo: ExitStack) -> None:
        """A gradient counts as the step's own until it arrives. What is in `grad` is only there to be cleared."""
        trace = self._trace

        def cleared() -> None:
            if trace is self._trace:  # not when a later recording replaces it
                self._note("clear", parameter)

        def fill() -> None:
            parameter.grad = self._values.fake(parameter)
            weakref.finalize(memory_of(parameter.grad), cleared).atexit = False

        def take(gradients: tuple[Tensor | None]) -> tuple[None]:
            if gradients[0] is not None:
                self._note("gradient", parameter)
                if parameter.grad is None:
                    fill()
            return (None,)

        fill()
        node = torch.autograd.graph.get_gradient_edge(parameter).node
        undo.enter_context(node.register_prehook(take))
        undo.callback(lambda: node)  # it lives only while someone holds it

    def _note(self, kind: str, subject: Any = None) -> None:
        self._trace.steps[0].append(Event(kind, subject, *self._meter.read()))

    def setup_optimizers(self, optimizers: list[Optimizer], manual: bool) -> None:
        self.optimizers, self.manual = optimizers, manual
        for optimizer in optimizers:  # the planner's own, which a step may also call directly
            vars(optimizer)["step"] = partial(self.step, optimizer)

    def run_step(self, step: Callable[..., Any], *args: Any) -> Any:
        self._note("begin")
        return super().run_step(step, *args)

    def backward(self, loss: Tensor | None, scale: float, run: Callable[[Tensor], None], last: bool) -> None:
        super().backward(loss, scale, run, last)
        self._note("end")

    def manual_backward(self, loss: Tensor, run: Callable[[Tensor], None]) -> None:
        super().manual_backward(loss, run)
        self._note("end")

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> None:
        if closure is not None:
            closure()
        self._note("end")
        self._note("step", optimizer)

    def assumed_trace(self) -> Trace:
        """For a step that cannot be run: it uses every layer once, and has no activations."""
        layers = blocks.children_first(self.module)
        events: list[tuple[str, Any]] = [("clear", each) for each in self.module.parameters()]
        events.append(("begin", None))
        for layer in layers:
            events += [*(("use", each) for each in layer.parameters(recurse=False)), ("leave", layer)]
        for parameter in reversed(list(self.module.parameters())):
            events.append(("use", parameter))
            if parameter.requires_grad:
                events.append(("gradient", parameter))
        events += [("end", None), *(("step", optimizer) for optimizer in self.optimizers)]
        return Trace([[Event(kind, subject, 0, 0, 0) for kind, subject in events]])


class _InPieces(MicroBatched):
    def obstacle(self, arguments: Any, size: int) -> str:
        return ""  # finding one takes values
