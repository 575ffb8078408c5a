"""The strategies that a plan compares, and what each takes."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from fulmen.planner.footprint import Footprint
from fulmen.planner.simulate import simulate
from fulmen.planner.simulate_offload import OffloadSimulator
from fulmen.planner.tensor_parallel import find_strategies, is_tensor_parallel, peers_of
from fulmen.planner.trace import StepTracer
from fulmen.planner.workload import Trace
from fulmen.strategies import OffloadStrategy, ShardedStrategy, Strategy
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.engine.optimizer_checks import refuse_sparse_optimizers
from fulmen.strategies.engine.steppers.trial import find_behaviour
from fulmen.strategies.registry import STRATEGIES

_DISTRIBUTED = ("ddp", "zero1", "zero2", "fsdp", "zero2_offload", "fsdp_offload")


class Candidate(NamedTuple):
    """A strategy on a number of ranks: a row of a plan, perhaps with changes that save memory."""

    strategy: Strategy
    ranks: int
    #: The repeated blocks are checkpointed, though the Trainer's strategy does not ask for it.
    recomputes: bool = False
    #: The samples of a batch, if they are fewer than were given.
    batch_size: int | None = None

    @property
    def offloads(self) -> bool:
        sharding = self.strategy.sharding
        return self.strategy.offloading is not None or (sharding is not None and sharding.cpu_offload)

    @property
    def has_masters(self) -> bool:
        return self.strategy.sharding is not None and self.strategy.sharding.master_weights

    @property
    def tensor_ranks(self) -> int:
        return peers_of(self.strategy)

    @property
    def data_ranks(self) -> int:
        return max(1, self.ranks // self.tensor_ranks)

    def with_its_policy(self, current: Strategy) -> Strategy:
        """The strategy as it was planned, when the Trainer has the `current` one."""
        strategy = copy.copy(self.strategy)
        policy = "auto" if self.recomputes else current.activation_checkpointing_policy
        strategy.activation_checkpointing_policy = policy
        return strategy

    def trace(self, tracer: StepTracer) -> Trace | None:
        """None if the step cannot run with this candidate's changes."""
        return tracer.trace(self.strategy, self.recomputes, self.batch_size)

    def footprint(self, tracer: StepTracer, accumulate: int) -> Footprint:
        trace = self.trace(tracer)
        assert trace is not None
        workload = replace(tracer.workload, accumulate=accumulate)
        if self.strategy.offloading is None:
            return simulate(self.strategy, workload, trace, self.ranks)
        stored = simulate(self.strategy, replace(workload, on_cpu=True), trace, self.ranks)
        return OffloadSimulator(self.strategy.offloading, stored, workload, trace).run()


def find_candidates(tracer: StepTracer, ranks: int, folder: str = ".") -> list[Candidate]:
    """The strategies for one device, and those for `ranks` of them that would take the module's optimizers.

    Offload to disk would use `folder`. Planning writes nothing there.
    """
    split = find_strategies(tracer.strategy, tracer.workload, ranks, tracer.notes)
    candidates = [
        Candidate(strategy, ranks if strategy.is_distributed else 1)
        for strategy in (*_strategies_beside(tracer.strategy, folder), *split)
        if ranks > 1 or not strategy.is_distributed
    ]
    try:
        if ranks > 1:
            refuse_sparse_optimizers(tracer.workload.optimizers)
            _require_shardable(tracer.workload.optimizers)
    except ConfigurationError as error:
        tracer.notes.append(f"The sharded strategies are left out. {error}")
        return [candidate for candidate in candidates if candidate.strategy.sharding is None]
    return candidates


def table_rows(candidates: list[Candidate]) -> dict[str, Candidate]:
    """The first of each label. The others have other sizes of tensor parallel."""
    rows: dict[str, Candidate] = {}
    for candidate in candidates:
        rows.setdefault(candidate.strategy.label, candidate)
    return rows


def _require_shardable(optimizers: list[Optimizer]) -> None:
    for optimizer in optimizers:
        if reason := find_behaviour(optimizer, torch.device("cpu")).needs_whole_model:
            raise ConfigurationError(f"{type(optimizer).__name__} {reason}, so every rank would keep its whole state.")


def _strategies_beside(current: Strategy, folder: str) -> list[Strategy]:
    """Every strategy with its default settings, but the Trainer's `current` one with those that it was given."""
    strategies = [Strategy(), *(STRATEGIES[name]() for name in _DISTRIBUTED)]
    if current.precision.name in ("bf16-true", "16-true"):
        strategies += [
            ShardedStrategy(stage=1, master_weights=True),
            ShardedStrategy(stage=2, master_weights=True),
            ShardedStrategy(stage=2, master_weights=True, cpu_offload=True),
        ]
    strategies += [OffloadStrategy(), OffloadStrategy(to=Path(folder))]
    by_label = {strategy.label: strategy for strategy in strategies}
    if current.label and not is_tensor_parallel(current):
        by_label[current.label] = current
    return list(by_label.values())
