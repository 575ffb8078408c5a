"""What the tracer finds out and the simulator reads: the module and how it is trained, and the events of its step."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.planner.fake_tensors import Reading
from fulmen.planner.optimizer_memory import OptimizerMemory, measure_optimizer
from fulmen.strategies.common.optimizers import parameters_of

EventKind = Literal[
    "step_start",  # `training_step` is called.
    "read",  # An operation reads the parameter.
    "gradient",  # Autograd has computed the parameter's gradient.
    "backward_end",  # A backward pass, if one was running, has ended.
    "zero_grad",  # The parameter's gradient is cleared.
    "optimizer_step",  # The optimizer steps.
]


class Event(NamedTuple):
    kind: EventKind
    #: The parameter, the layer or the optimizer, if the kind has one.
    subject: Any = None
    #: The tensors that the step has made, at this event and since the event before.
    activations: Reading = Reading()


class MicroBatch(NamedTuple):
    events: list[Event]
    ends_update: bool
    #: How many of the update's micro-batches are like this one.
    repeats: int


@dataclass
class Trace:
    #: The events of one step, or of several if they train different parts of the model.
    steps: list[list[Event]] = field(default_factory=list)
    #: The most bytes of activations that a step sent to an offload store.
    offloaded_bytes: int = 0
    #: The most bytes of 16-bit copies of weights.
    cast_bytes: int = 0
    #: The most bytes that a step passes once around the ring of tensor peers.
    exchanged_bytes: int = 0

    def subjects(self, *kinds: EventKind) -> set[Any]:
        return {event.subject for events in self.steps for event in events if event.kind in kinds}

    def followed_by(self, other: "Trace") -> "Trace":
        return Trace(
            self.steps + other.steps,
            max(self.offloaded_bytes, other.offloaded_bytes),
            max(self.cast_bytes, other.cast_bytes),
            max(self.exchanged_bytes, other.exchanged_bytes),
        )

    def updates(self, accumulate: int) -> list[list[MicroBatch]]:
        """The updates to simulate. Each was traced as a single micro-batch, and is spread over `accumulate` of them.

        They all come twice, because the first time no gradients or buffers are left from an update before.
        """
        return 2 * [_as_micro_batches(events, accumulate) for events in self.steps]


def _as_micro_batches(events: list[Event], accumulate: int) -> list[MicroBatch]:
    if accumulate == 1:
        return [MicroBatch(events, ends_update=True, repeats=1)]
    first = [event for event in events if event.kind != "optimizer_step"]
    last = [event for event in events if event.kind != "zero_grad"]
    return [MicroBatch(first, ends_update=False, repeats=accumulate - 1), MicroBatch(last, ends_update=True, repeats=1)]


class Average(NamedTuple):
    """The tensors that an averaging callback covers, and whether it keeps their averages on the host."""

    tensors: set[Tensor]
    on_host: bool


@dataclass
class Workload:
    """A module on fake tensors, and how it is trained."""

    module: nn.Module
    optimizers: list[Optimizer]
    averages: list[Average]
    manual: bool
    accumulate: int
    clips: bool
    #: The device is the host itself.
    on_cpu: bool
    #: The step runs under autocast.
    is_mixed: bool
    #: Measuring an optimizer takes time, so all simulations share the results.
    measured: dict[tuple[int, bool, bool], dict[Tensor, OptimizerMemory]] = field(default_factory=dict)

    def optimized_parameters(self) -> set[Tensor]:
        return {parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)}

    def optimizer_memory(
        self, optimizer: Optimizer, on_host: bool, steps_masters: bool = False
    ) -> dict[Tensor, OptimizerMemory]:
        """What `optimizer` takes for each of its parameters."""
        on_cuda = not (self.on_cpu or on_host)
        key = id(optimizer), on_cuda, steps_masters
        if key not in self.measured:
            self.measured[key] = measure_optimizer(optimizer, on_cuda, steps_masters)
        return self.measured[key]
