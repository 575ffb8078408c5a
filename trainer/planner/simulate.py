"""What each strategy holds and sends: a traced step, replayed with that strategy's buckets, owners and blocks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.planner.optimizer_memory import OptimizerMemory, appetites
from fulmen.planner.recorder import Event, Trace
from fulmen.strategies.comm import group
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.torch_private import persistent_buffers


@dataclass(frozen=True)
class Footprint:
    """Bytes on the device of the fullest rank. Each part is at its largest, and `peak` is the most at one time."""

    parameters: int
    gradients: int
    optimizer: int
    ema: int
    activations: int
    buffers: int
    peak: int
    #: What the rank keeps beside an accelerator, and on disk.
    host: int
    disk: int
    #: For one update: what the rank sends to others, and what it moves to and from the host or the disk.
    traffic: int
    offload_traffic: int

    @property
    def model_state(self) -> int:
        """What the ZeRO paper counts."""
        return self.parameters + self.gradients + self.optimizer


class Average(NamedTuple):
    """What an averaging callback covers."""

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
    #: Measuring them takes time, so all replays share them.
    appetites: dict[tuple[int, bool, bool], dict[Tensor, OptimizerMemory]] = field(default_factory=dict)


class MemorySimulator:
    """One rank's accounts under the single-device strategy. Subclasses are the other strategies."""

    steps_on_host = steps_masters = False

    def __init__(self, strategy: Any, work: Workload, trace: Trace, ranks: int = 1) -> None:
        self.strategy, self.work, self.trace, self.ranks = strategy, work, trace, ranks
        #: Bytes now and at most, by the fields of a Footprint. "device" is their sum on it, without activations.
        self.held: Counter[str] = Counter()
        self.most: Counter[str] = Counter()
        self.activations = self.peak = 0
        #: In the update that is being replayed.
        self.traffic = self.offload_traffic = 0.0
        #: The batch that is being replayed is the last one of its update.
        self.is_last = True
        #: The share of a collective's bytes that one rank sends, when they go round a ring.
        self.ring = (ranks - 1) / ranks
        #: The parameters that ever get a gradient, and those that have one now.
        self.reached: set[Tensor] = trace.subjects("gradient")
        self.has_gradient: set[Tensor] = set()
        self.optimized = dict.fromkeys(each for optimizer in work.optimizers for each in parameters_of(optimizer))

    def footprint(self) -> Footprint:
        self.set_up()
        for _ in range(2):  # the first time round, no gradients or buffers are left from the update before
            sent = [self.play_update(events) for events in self.trace.steps]
        traffic, offload_traffic = (round(max(each)) for each in zip(*sent, strict=True))
        parts = ("parameters", "gradients", "optimizer", "ema", "activations", "buffers", "host", "disk")
        most = {part: self.most[part] for part in parts}
        return Footprint(**most, peak=self.peak, traffic=traffic, offload_traffic=offload_traffic)

    def play_update(self, events: list[Event]) -> tuple[float, float]:
        """Returns both kinds of traffic. Under accumulation, the first batch stands for all but the last."""
        earlier = self.work.accumulate - 1
        self.traffic = self.offload_traffic = 0.0
        if earlier:
            self.play_batch([each for each in events if each.kind != "step"], is_last=False)
            self.traffic, self.offload_traffic = earlier * self.traffic, earlier * self.offload_traffic
            events = [each for each in events if each.kind != "clear"]
        self.play_batch(events, is_last=True)
        return self.traffic, self.offload_traffic

    def play_batch(self, events: list[Event], is_last: bool) -> None:
        self.is_last = is_last
        for event in events:
            self.play(event)

    def play(self, event: Event) -> None:
        self.most["activations"] = max(self.most["activations"], event.highest)
        self.peak = max(self.peak, self.held["device"] + event.highest)
        self.activations = event.level
        getattr(self, f"on_{event.kind}")(event.subject)

    # Accounts

    def hold(self, part: str, nbytes: float, on_host: bool = False) -> None:
        """Take memory, or give it back."""
        part = "host" if on_host and not self.work.on_cpu else part
        self.held[part] += round(nbytes)
        if part not in ("host", "disk"):
            self.held["device"] += round(nbytes)
        if nbytes > 0:
            self.most[part] = max(self.most[part], self.held[part])
            self.peak = max(self.peak, self.held["device"] + self.activations)

    def borrow(self, nbytes: float, on_host: bool = False) -> None:
        """Take memory for a moment."""
        self.hold("buffers", nbytes, on_host)
        self.hold("buffers", -nbytes, on_host)

    def keep(self, part: str, nbytes: int) -> None:
        """A gradient that autograd has made stays. Until the next event it counts as the step's own as well."""
        self.activations = max(0, self.activations - nbytes)
        self.hold(part, nbytes)

    # What lasts

    def set_up(self) -> None:
        for tensor in (*self.work.module.parameters(), *self.work.module.buffers()):
            self.hold("parameters", self.weight_bytes(tensor), self.rests_on_host(tensor))
        for optimizer in self.work.optimizers:
            for parameter, appetite in self.appetites(optimizer).items():
                if parameter in self.reached:
                    nbytes = appetite.state * self.stepped_bytes(optimizer, parameter)
                    self.hold("optimizer", nbytes, self.steps_on_host)
        buffers = set(persistent_buffers(self.work.module))
        for average in self.work.averages:
            for tensor in average.tensors:
                if tensor in buffers or (tensor.requires_grad and tensor in self.optimized):
                    count = tensor.numel() if tensor in buffers else self.part(tensor)
                    width = max(4, tensor.element_size())  # an average is at least float32
                    self.hold("ema", count * width, average.on_host or self.rests_on_host(tensor))

    def appetites(self, optimizer: Optimizer) -> dict[Tensor, OptimizerMemory]:
        on_cuda = not (self.work.on_cpu or self.steps_on_host)
        key = id(optimizer), on_cuda, self.steps_masters
        if key not in self.work.appetites:
            self.work.appetites[key] = appetites(optimizer, on_cuda, self.steps_masters)
        return self.work.appetites[key]

    def weight_bytes(self, tensor: Tensor) -> int:
        return tensor.nbytes

    def rests_on_host(self, tensor: Tensor) -> bool:
        return False

    def stepped_bytes(self, optimizer: Optimizer, parameter: Tensor) -> int:
        """The size of what the optimizer steps on this rank in place of `parameter`."""
        return parameter.nbytes

    def part(self, parameter: Tensor) -> int:
        """How many of its elements this rank averages."""
        return parameter.numel()

    # Events

    def on_begin(self, _: None) -> None:
        """The training step is called."""

    def on_use(self, parameter: Tensor) -> None:
        """An operation reads it."""

    def on_leave(self, layer: nn.Module) -> None:
        """Its forward has ended."""

    def on_end(self, _: None) -> None:
        """A backward pass, if one was running, has ended."""

    def on_gradient(self, parameter: Tensor) -> None:
        if parameter not in self.has_gradient:
            self.has_gradient.add(parameter)
            self.keep("gradients", parameter.nbytes)

    def on_clear(self, parameter: Tensor) -> None:
        if parameter in self.has_gradient:
            self.has_gradient.remove(parameter)
            self.hold("gradients", -parameter.nbytes)

    def on_step(self, optimizer: Optimizer) -> None:
        self.borrow(self.temporaries(optimizer), self.steps_on_host)

    def temporaries(self, optimizer: Optimizer) -> float:
        """The most that it takes beside its state, as it goes through each group's tensors in turn."""
        appetites, most = self.appetites(optimizer), 0.0
        for settings in optimizer.param_groups:
            sizes = [self.stepped_bytes(optimizer, each) for each in settings["params"] if each in self.reached]
            total = sum(sizes)
            for before, size in pairwise([0, *filter(None, sizes)]):
                _, own, carried, kept = appetites[settings["params"][0]]
                most = max(most, size * own + before * carried + (total - size) * kept)
        return most


class DistributedReplay(MemorySimulator):
    def play_batch(self, events: list[Event], is_last: bool) -> None:
        super().play_batch(events, is_last)
        if self.strategy.broadcast_buffers:
            self.traffic += self.ring * total_bytes(persistent_buffers(self.work.module))


class DDPReplay(DistributedReplay):
    """DistributedDataParallel's buckets never go. Manual optimization has none, and reduces after each backward."""

    def set_up(self) -> None:
        super().set_up()
        self.wrapped = total_bytes(each for each in self.work.module.parameters() if each.requires_grad)
        self.has_views = self.strategy.ddp_options["gradient_as_bucket_view"] and not self.work.manual
        #: The parameters that this backward pass has reached.
        self.pending: set[Tensor] = set()
        if not self.work.manual:
            self.hold("gradients" if self.has_views else "buffers", self.wrapped)

    def on_gradient(self, parameter: Tensor) -> None:
        self.pending.add(parameter)
        if not self.has_views:
            super().on_gradient(parameter)
        elif not self.is_last and parameter not in self.has_gradient:  # it accumulates beside its bucket
            self.has_gradient.add(parameter)
            self.keep("buffers", parameter.nbytes)
        elif self.is_last and parameter in self.has_gradient:  # and the last backward pass moves it in
            self.has_gradient.remove(parameter)
            self.hold("buffers", -parameter.nbytes)

    def on_end(self, _: None) -> None:
        pending, self.pending = total_bytes(self.pending), set()
        if self.work.manual:
            self.borrow(min(pending, group.BUCKET_BYTES))
            self.traffic += 2 * self.ring * pending
        elif pending and self.is_last:
            self.traffic += 2 * self.ring * self.wrapped


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(each.nbytes for each in tensors)
