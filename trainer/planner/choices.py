"""The strategies that a plan compares, and which model of its memory each one has."""

from typing import NamedTuple

from fulmen.planner.recorder import Trace
from fulmen.planner.simulate import DDPReplay, Footprint, MemorySimulator, Workload
from fulmen.planner.simulate_offload import OffloadReplay
from fulmen.planner.simulate_sharded import FSDPReplay, ShardedReplay, fullest
from fulmen.strategies.base import Strategy
from fulmen.strategies.ddp import DDPStrategy
from fulmen.strategies.distributed import DistributedStrategy
from fulmen.strategies.fsdp import FSDPStrategy
from fulmen.strategies.offload import OffloadStrategy
from fulmen.strategies.registry import STRATEGIES
from fulmen.strategies.sharded import ShardedStrategy

_SEVERAL = ("ddp", "zero1", "zero2", "fsdp", "zero2_offload", "fsdp_offload")


class Choice(NamedTuple):
    """A row of a plan."""

    name: str
    strategy: Strategy
    ranks: int

    @property
    def spelling(self) -> str:
        """The value for `Trainer(strategy=...)`."""
        if self.has_masters:
            offload = ", cpu_offload=True" * self.offloads
            return f"ShardedStrategy(stage={self.name[4]}, master_weights=True{offload})"
        return "OffloadStrategy(to=folder)" if self.name == "offload to disk" else repr(self.name)

    @property
    def offloads(self) -> bool:
        return "offload" in self.name

    @property
    def has_masters(self) -> bool:
        return bool(getattr(self.strategy, "master_weights", False))

    def footprint(self, work: Workload, trace: Trace) -> Footprint:
        strategy = self.strategy
        if isinstance(strategy, ShardedStrategy):
            kind = FSDPReplay if isinstance(strategy, FSDPStrategy) else ShardedReplay
            return fullest(kind, strategy, work, trace, self.ranks)
        if isinstance(strategy, DDPStrategy):
            return DDPReplay(strategy, work, trace, self.ranks).footprint()
        return (OffloadReplay if isinstance(strategy, OffloadStrategy) else MemorySimulator)(
            strategy, work, trace
        ).footprint()


def choices(own: Strategy, ranks: int) -> list[Choice]:
    """Every strategy with its default settings, but the Trainer's `own` with those that it was given."""
    strategies = [Strategy(), *(STRATEGIES[name]() for name in _SEVERAL)]
    if own.precision.name in ("bf16-true", "16-true"):
        settings = ((1, False), (2, False), (2, True))
        strategies += [ShardedStrategy(stage, master_weights=True, cpu_offload=on) for stage, on in settings]
    # `own` comes last, so that it takes the place of the one of its name. No folder is made for the disk's.
    named = {name_of(each): each for each in (*strategies, OffloadStrategy(), OffloadStrategy("."), own)}
    several = {name for name, each in named.items() if isinstance(each, DistributedStrategy)}
    return [
        Choice(name, each, ranks if name in several else 1)
        for name, each in named.items()
        if name and (ranks > 1 or name not in several)
    ]


def name_of(strategy: Strategy) -> str:
    """Empty for a distributed strategy of the user's own, of which nothing is known."""
    if isinstance(strategy, ShardedStrategy):
        name = "fsdp" if isinstance(strategy, FSDPStrategy) else f"zero{strategy.stage}"
        return name + "_offload" * strategy.cpu_offload + " with masters" * strategy.master_weights
    if isinstance(strategy, OffloadStrategy):
        return "offload to disk" if strategy.folder else "offload"
    if isinstance(strategy, DistributedStrategy):
        return "ddp" if isinstance(strategy, DDPStrategy) else ""
    return "single_device"
