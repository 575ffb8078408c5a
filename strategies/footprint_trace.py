"""What one training step does with memory, under no strategy in particular. footprint.py replays it under each."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies import blocks
from fulmen.strategies.base import Strategy
from fulmen.strategies.capacity import state_copies
from fulmen.strategies.footprint_fakes import Observing, WithoutValues, memory_of
from fulmen.strategies.fsdp import FSDPStrategy
from fulmen.strategies.micro_batches import MicroBatched
from fulmen.strategies.offload import OffloadStrategy
from fulmen.strategies.saved_activations import casting_again
from fulmen.strategies.state import parameters_of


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
    events: list[Event] = field(default_factory=list)
    #: The bytes that went to an offload store, as activations and as 16-bit copies of weights.
    saved: int = 0
    casts: int = 0


class Appetite(NamedTuple):
    """What an optimizer takes for a tensor, in sizes of that tensor."""

    state: int
    #: Temporaries: while it is stepped, while the next one is, and until the step ends.
    own: float
    carried: float
    kept: float


class Recorder(Strategy):
    """Runs a step on fake tensors, with the precision and the activation settings of `strategy`."""

    def __init__(self, strategy: Strategy, values: WithoutValues) -> None:
        super().__init__()
        self.precision, self.device, self._values = strategy.precision, strategy.device, values
        self._trace, self._meter = Trace(), Meter(self.device)

    @contextmanager
    def recording(self, strategy: Strategy, policy: blocks.Policy | None) -> Iterator[Trace]:
        """A step follows. `policy` names the blocks to run again in the backward pass."""
        trace, meter = self._trace, self._meter = Trace(), Meter(self.device)
        weights: dict[int, Tensor] = {id(memory_of(each)): each for each in self.module.parameters()}

        def observe(name: str, operands: list[Tensor], results: list[Tensor]) -> None:
            used = [weights[key] for key in map(id, map(memory_of, operands)) if key in weights]
            for parameter in used:
                self._note(trace, "use", parameter)
            meter.count(operands, results, is_cast=name == "_to_copy" and bool(used))

        with ExitStack() as undo:
            if isinstance(strategy, OffloadStrategy):
                self._offload_like(strategy, weights, undo)
            elif isinstance(strategy, FSDPStrategy) and changes_activations(strategy):
                found = blocks.find_blocks(self.module, strategy.auto_wrap_policy, "auto_wrap_policy")
                sharded = {each: each for _, own in blocks.parameters_by_block(self.module, found) for each in own}
                undo.enter_context(casting_again(sharded))
            if policy:
                blocks.recompute_activations(self.module, policy, undo)
            for layer in self.module.modules():
                undo.enter_context(layer.register_forward_hook(lambda layer, *_: self._note(trace, "leave", layer)))
            for parameter in weights.values():
                if parameter.requires_grad:
                    self._watch(parameter, undo)
            self._values.observe = observe
            with self._values.running():
                yield trace
        self._note(trace, "end", None)
        trace.casts, self._trace = meter.most_cast, Trace()

    def _offload_like(self, strategy: Any, weights: dict[int, Tensor], undo: ExitStack) -> None:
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

        def fill() -> None:
            parameter.grad = self._values.fake(parameter)
            weakref.finalize(memory_of(parameter.grad), self._note, self._trace, "clear", parameter).atexit = False

        def take(gradients: tuple[Tensor | None]) -> tuple[None]:
            if gradients[0] is not None:
                self._note(self._trace, "gradient", parameter)
                if parameter.grad is None:
                    fill()
            return (None,)

        fill()
        node = torch.autograd.graph.get_gradient_edge(parameter).node
        undo.enter_context(node.register_prehook(take))
        undo.callback(lambda: node)  # it lives only while someone holds it

    def _note(self, trace: Trace, kind: str, subject: Any) -> None:
        if trace is self._trace:
            trace.events.append(Event(kind, subject, *self._meter.read()))

    def setup_optimizers(self, optimizers: list[Optimizer], manual: bool) -> None:
        self.optimizers, self.manual = optimizers, manual
        for optimizer in optimizers:  # the planner's own, which a step may also call directly
            vars(optimizer)["step"] = partial(self.step, optimizer)

    def run_step(self, step: Callable[..., Any], *args: Any) -> Any:
        self._note(self._trace, "begin", None)
        return super().run_step(step, *args)

    def backward(self, loss: Tensor | None, scale: float, run: Callable[[Tensor], None], last: bool) -> None:
        super().backward(loss, scale, run, last)
        self._note(self._trace, "end", None)

    def manual_backward(self, loss: Tensor, run: Callable[[Tensor], None]) -> None:
        super().manual_backward(loss, run)
        self._note(self._trace, "end", None)

    def step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **options: Any) -> None:
        if closure is not None:
            closure()
        self._note(self._trace, "end", None)
        self._note(self._trace, "step", optimizer)

    def assumed_trace(self) -> Trace:
        """For a step that cannot be run: it uses every layer once, and has no activations."""
        layers = blocks.children_first(self.module)
        events: list[tuple[str, Any]] = [("clear", each) for each in self.module.parameters()]
        events.append(("begin", None))
        for layer in layers:
            events += [*(("use", each) for each in layer.parameters(recurse=False)), ("leave", layer)]
        for parameter in reversed(list(self.module.parameters())):
            events += [("use", parameter), ("gradient", parameter)][: 1 + parameter.requires_grad]
        events += [("end", None), *(("step", optimizer) for optimizer in self.optimizers)]
        return Trace([Event(kind, subject, 0, 0, 0) for kind, subject in events])


def changes_activations(strategy: Strategy) -> bool:
    """Whether `strategy` needs a trace of its own."""
    if isinstance(strategy, FSDPStrategy):
        return strategy.precision.autocast_dtype is not None
    return isinstance(strategy, OffloadStrategy) and (strategy.micro_batches > 1 or strategy.offload_activations)


class _InPieces(MicroBatched):
    def _obstacle(self, arguments: Any, size: int) -> str:
        return ""  # finding one takes values


class Meter:
    """Counts the bytes of the results of operations for as long as they live."""

    def __init__(self, device: torch.device) -> None:
        self._kind = device.type
        self._level = self._cast = self._highest = self._highest_uncast = self.most_cast = 0
        self._counted: weakref.WeakSet[Any] = weakref.WeakSet()

    def count(self, operands: list[Tensor], results: list[Tensor], is_cast: bool = False) -> None:
        old = [id(memory_of(each)) for each in operands]
        for tensor in results:
            memory = memory_of(tensor)
            if id(memory) not in old and memory not in self._counted and tensor.device.type == self._kind:
                self._counted.add(memory)
                self._change(memory.nbytes(), is_cast)
                weakref.finalize(memory, self._change, -memory.nbytes(), is_cast).atexit = False

    def _change(self, nbytes: int, is_cast: bool) -> None:
        self._level += nbytes
        self._cast += nbytes * is_cast
        self._highest, self.most_cast = max(self._highest, self._level), max(self.most_cast, self._cast)
        self._highest_uncast = max(self._highest_uncast, self._level - self._cast)

    def read(self) -> tuple[int, int, int]:
        """The level, and the two highest since the last reading, as in an Event."""
        reading = self._level, self._highest, self._highest_uncast
        self._highest = self._highest_uncast = 0
        return reading


def appetites(optimizer: Optimizer, on_cuda: bool) -> dict[Tensor, Appetite]:
    """For each of the optimizer's parameters. On CUDA, torch steps all tensors at once unless it is told not to."""
    found: dict[Tensor, Appetite] = {}
    known: dict[str, Appetite] = {}
    for group in optimizer.param_groups:
        settings = {name: value for name, value in group.items() if name not in ("params", "param_names")}
        if on_cuda and settings.get("foreach", False) is None and not settings.get("fused"):
            settings["foreach"] = True
        key = repr({**settings, "lr": None, "initial_lr": None})
        if key not in known:
            one, two, four = (_temporaries(optimizer, settings, count) for count in (1, 2, 4))
            kept = (four - two) / 2
            known[key] = Appetite(state_copies(optimizer, group), one, two - one - kept, kept)
        found |= dict.fromkeys(group["params"], known[key])
    return {parameter: found[parameter] for parameter in parameters_of(optimizer)}


def _temporaries(optimizer: Optimizer, settings: dict[str, Any], count: int) -> float:
    """In a second step of `count` small tensors, by an optimizer like this one."""
    kind, meter = type(optimizer), Meter(torch.device("cpu"))
    accepted = inspect.signature(kind.__init__).parameters.keys() - {"capturable"}
    probes = [torch.ones(64, 64, device="cpu", dtype=torch.float32, requires_grad=True) for _ in range(count)]
    for probe in probes:
        probe.grad = torch.ones_like(probe)
    with suppress(Exception):
        twin = kind(probes, **{name: settings[name] for name in accepted & settings.keys()})
        twin.step()
        with Observing(lambda _, operands, results: meter.count(operands, results)):
            twin.step()
    return round(meter.read()[1] / probes[0].nbytes, 1)


def leaf(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` in the role of `like`: a parameter or not, trained or not."""
    if isinstance(like, nn.Parameter):
        return nn.Parameter(tensor, like.requires_grad)
    return tensor.requires_grad_(like.requires_grad and like.is_leaf)
