"""What each strategy holds and sends: a traced step, replayed with that strategy's buckets, owners and blocks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies import group
from fulmen.strategies.footprint_trace import Appetite, Event, Trace, appetites
from fulmen.strategies.state import parameters_of
from fulmen.strategies.torch_private import persistent_buffers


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
    _appetites: dict[tuple[int, bool], dict[Tensor, Appetite]] = field(default_factory=dict)

    def appetites(self, optimizer: Optimizer, on_host: bool) -> dict[Tensor, Appetite]:
        key = id(optimizer), not (self.on_cpu or on_host)
        if key not in self._appetites:
            self._appetites[key] = appetites(optimizer, on_cuda=key[1])
        return self._appetites[key]


class Replay:
    """One rank's accounts under the single-device strategy. Subclasses are the other strategies."""

    steps_on_host = False

    def __init__(self, strategy: Any, work: Workload, trace: Trace, ranks: int = 1) -> None:
        self.strategy, self.work, self.trace, self.ranks = strategy, work, trace, ranks
        self.held: Counter[str] = Counter()
        self.most: Counter[str] = Counter()
        self.level = self.peak = 0
        self.traffic = self.offload_traffic = 0.0
        #: The share of a collective's bytes that one rank sends, when they go round a ring.
        self.ring = (ranks - 1) / ranks
        self.is_last = True
        self.reached = {event.subject for event in trace.events if event.kind == "gradient"}
        self.optimized = dict.fromkeys(each for optimizer in work.optimizers for each in parameters_of(optimizer))
        self.has_gradient: set[Tensor] = set()

    def footprint(self) -> Footprint:
        """The second update is the first in which everything exists, so its traffic is the one that counts."""
        self.set_up()
        rounds = 1 if self.work.manual else min(self.work.accumulate, 2)
        for _ in range(2):
            sent = []
            for number in range(rounds):
                self.is_last, self.traffic, self.offload_traffic = number == rounds - 1, 0, 0
                for event in self.trace.events:
                    if not ((event.kind == "clear" and number) or (event.kind == "step" and not self.is_last)):
                        self.play(event)
                times = 1 if self.is_last else self.work.accumulate - 1
                sent.append((times * self.traffic, times * self.offload_traffic))
        parts = [self.most[name] for name in ("parameters", "gradients", "optimizer", "ema", "activations", "buffers")]
        totals = (*parts, self.peak, self.most["host"], self.most["disk"], *map(sum, zip(*sent, strict=True)))
        return Footprint(*map(round, totals))

    def play(self, event: Event) -> None:
        self.reach(event.highest)
        self.level = event.level
        getattr(self, f"on_{event.kind}")(event.subject)

    # Accounts

    def reach(self, activations: int) -> None:
        self.most["activations"] = max(self.most["activations"], activations)
        self.peak = max(self.peak, self.held["device"] + activations)

    def hold(self, part: str, nbytes: float, on_host: bool = False) -> None:
        """Take memory, or give it back."""
        part = "host" if on_host and not self.work.on_cpu else part
        self.held[part] += round(nbytes)
        self.held["device"] += round(nbytes) * (part not in ("host", "disk"))
        if nbytes > 0:
            self.most[part] = max(self.most[part], self.held[part])
            self.peak = max(self.peak, self.held["device"] + self.level)

    def borrow(self, nbytes: float, on_host: bool = False) -> None:
        self.hold("buffers", nbytes, on_host)
        self.hold("buffers", -nbytes, on_host)

    def keep(self, part: str, nbytes: int) -> None:
        """A gradient that autograd has made stays. Until the next event it counts as the step's own as well."""
        self.level = max(0, self.level - nbytes)
        self.hold(part, nbytes)

    # What lasts

    def set_up(self) -> None:
        for tensor in (*self.work.module.parameters(), *self.work.module.buffers()):
            self.hold("parameters", self.weight_bytes(tensor), self.rests_on_host(tensor))
        for optimizer in self.work.optimizers:
            for parameter, appetite in self.work.appetites(optimizer, self.steps_on_host).items():
                if parameter in self.reached:
                    nbytes = appetite.state * self.stepped_bytes(optimizer, parameter)
                    self.hold("optimizer", nbytes, self.steps_on_host)
        buffers = set(persistent_buffers(self.work.module))
        for average in self.work.averages:
            for tensor in average.tensors:
                if tensor in buffers or (tensor.requires_grad and tensor in self.optimized):
                    size = max(4, tensor.element_size()) * (tensor.numel() if tensor in buffers else self.part(tensor))
                    self.hold("ema", size, average.on_host or self.rests_on_host(tensor))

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
        appetite = self.work.appetites(optimizer, self.steps_on_host)
        most = 0.0
        for settings in optimizer.param_groups:
            sizes = [self.stepped_bytes(optimizer, each) for each in settings["params"] if each in self.reached]
            total = sum(sizes)
            for before, size in pairwise([0, *filter(None, sizes)]):
                _, own, carried, kept = appetite[settings["params"][0]]
                most = max(most, size * own + before * carried + (total - size) * kept)
        return most


class DistributedReplay(Replay):
    def play(self, event: Event) -> None:
        super().play(event)
        if event is self.trace.events[-1] and self.strategy.broadcast_buffers:
            self.traffic += self.ring * total_bytes(persistent_buffers(self.work.module))


class DDPReplay(DistributedReplay):
    """DistributedDataParallel's buckets never go. Manual optimization has none, and reduces after each backward."""

    def set_up(self) -> None:
        super().set_up()
        self.wrapped = total_bytes(each for each in self.work.module.parameters() if each.requires_grad)
        self.has_views = self.strategy._ddp_options["gradient_as_bucket_view"] and not self.work.manual
        self.pending: set[Tensor] = set()
        if not self.work.manual:
            self.hold("gradients" if self.has_views else "buffers", self.wrapped)

    def on_gradient(self, parameter: Tensor) -> None:
        self.pending.add(parameter)
        if not self.has_views:
            super().on_gradient(parameter)
        elif (parameter in self.has_gradient) == self.is_last:  # only the last backward moves it into its bucket
            self.has_gradient ^= {parameter}
            self.hold("buffers", -parameter.nbytes) if self.is_last else self.keep("buffers", parameter.nbytes)

    def on_end(self, _: None) -> None:
        pending, self.pending = total_bytes(self.pending), set()
        if self.work.manual:
            self.borrow(min(pending, group.BUCKET_BYTES))
            self.traffic += 2 * self.ring * pending
        elif pending and self.is_last:
            self.traffic += 2 * self.ring * self.wrapped


def total_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(each.nbytes for each in tensors)
