"""The strategies that a plan compares. Given a budget: the cheapest of them that fits, and what else would help."""

import bisect
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from fulmen.planner.footprint import Footprint
from fulmen.planner.simulate import simulate
from fulmen.planner.simulate_offload import OffloadSimulator
from fulmen.planner.trace import StepTracer
from fulmen.planner.workload import Trace, Workload
from fulmen.strategies import OffloadStrategy, ShardedStrategy, Strategy
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.memory import size_text
from fulmen.strategies.engine.optimizer_checks import refuse_sparse_optimizers
from fulmen.strategies.engine.steppers.trial import find_behaviour
from fulmen.strategies.registry import STRATEGIES

MOST_DEVICES = 1024
_DISTRIBUTED = ("ddp", "zero1", "zero2", "fsdp", "zero2_offload", "fsdp_offload")


class Candidate(NamedTuple):
    """A strategy on a number of ranks: a row of a plan."""

    strategy: Strategy
    ranks: int

    @property
    def offloads(self) -> bool:
        sharding = self.strategy.sharding
        return self.strategy.offloading is not None or (sharding is not None and sharding.cpu_offload)

    @property
    def argument(self) -> str:
        """The value for `Trainer(strategy=...)`, as the user would type it."""
        sharding = self.strategy.sharding
        offloading = self.strategy.offloading
        if sharding is not None and sharding.master_weights:
            stage = 1 if sharding.keeps_whole_gradients else 2
            cpu_offload = ", cpu_offload=True" if sharding.cpu_offload else ""
            return f"ShardedStrategy(stage={stage}, master_weights=True{cpu_offload})"
        if offloading is not None and offloading.folder is not None:
            return "OffloadStrategy(to=folder)"
        return repr(self.strategy.label)

    def footprint(self, workload: Workload, trace: Trace) -> Footprint:
        if self.strategy.offloading is None:
            return simulate(self.strategy, workload, trace, self.ranks)
        stored = simulate(self.strategy, replace(workload, on_cpu=True), trace, self.ranks)
        return OffloadSimulator(self.strategy.offloading, stored, workload, trace).run()


Rows = dict[Candidate, Footprint]


def find_candidates(tracer: StepTracer, ranks: int) -> list[Candidate]:
    """The strategies for one device, and those for `ranks` of them that would take the module's optimizers."""
    candidates = [
        Candidate(strategy, ranks if strategy.is_distributed else 1)
        for strategy in _strategies_beside(tracer.strategy)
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


def _require_shardable(optimizers: list[Optimizer]) -> None:
    for optimizer in optimizers:
        if reason := find_behaviour(optimizer, torch.device("cpu")).needs_whole_model:
            raise ConfigurationError(f"{type(optimizer).__name__} {reason}, so every rank would keep its whole state.")


def _strategies_beside(current: Strategy) -> list[Strategy]:
    """Every strategy with its default settings, but the Trainer's `current` one with those that it was given."""
    strategies = [Strategy(), *(STRATEGIES[name]() for name in _DISTRIBUTED)]
    if current.precision.name in ("bf16-true", "16-true"):
        strategies += [
            ShardedStrategy(stage=1, master_weights=True),
            ShardedStrategy(stage=2, master_weights=True),
            ShardedStrategy(stage=2, master_weights=True, cpu_offload=True),
        ]
    strategies += [OffloadStrategy(), OffloadStrategy(to=".")]  # nothing is written to that folder
    by_label = {strategy.label: strategy for strategy in strategies}
    if current.label:
        by_label[current.label] = current
    return list(by_label.values())


def estimate(tracer: StepTracer, candidates: list[Candidate], recomputes: bool = False) -> Rows:
    """The footprint of each candidate. With `recomputes`, under activation checkpointing."""
    return {
        candidate: candidate.footprint(tracer.workload, tracer.trace(candidate.strategy, recomputes))
        for candidate in candidates
    }


class Advisor:
    """Chooses among the `rows` of a plan for `ranks` devices, each of which has `budget` bytes."""

    def __init__(self, tracer: StepTracer, rows: Rows, ranks: int, budget: int) -> None:
        self._tracer = tracer
        self._rows = rows
        self._ranks = ranks
        self._budget = budget
        self.best = self._cheapest(rows, ranks)

    def advice(self) -> str:
        budget = size_text(self._budget)
        if self.best is None:
            smallest, row = min(self._rows.items(), key=lambda item: item[1].peak)
            lines = [
                f"Nothing fits in {budget}. The smallest is {smallest.strategy.label}, with {size_text(row.peak)}."
            ]
            remedies = self._more_devices_or_checkpointing() + self._smaller_batch()
            lines += remedies or [
                "Use smaller blocks, tensors and samples, 16-bit weights, or devices with more memory."
            ]
        else:
            lines = [
                f"The cheapest that fits in {budget} is {_with_sizes(self.best, self._rows[self.best], self._ranks)}."
            ]
            if self.best.offloads or self.best.ranks != self._ranks:
                lines += self._more_devices_or_checkpointing()
        if not self._tracer.is_traced:
            lines[-1] += " Activations come on top."
        return "\n".join(lines)

    def _cheapest(self, rows: Rows, ranks: int) -> Candidate | None:
        """Of those that fit: on all the devices, with the Trainer's number format, without offload, sending least."""
        wants_masters = _has_masters(self._tracer.strategy)
        gradient_bytes = max([1, *(row.gradients for row in rows.values())])

        def cost(candidate: Candidate) -> tuple[bool, bool, bool, bool, int, bool]:
            row = rows[candidate]
            # Traffic is rounded, so that padding makes no difference. Among equals, the first in the table wins.
            traffic = round(10 * (row.traffic + row.offload_traffic) / gradient_bytes)
            changes_format = _has_masters(candidate.strategy) != wants_masters
            sharding = candidate.strategy.sharding
            may_send_more = sharding is not None and sharding.keeps_whole_gradients  # if a hook reads them
            return candidate.ranks != ranks, changes_format, candidate.offloads, row.disk > 0, traffic, may_send_more

        fitting = [candidate for candidate, row in rows.items() if row.peak <= self._budget]
        return min(fitting, key=cost, default=None)

    def _may_fit(self, rows: Rows) -> list[Candidate]:
        """Those that would fit with few enough activations. Tracing for the others would only take time."""
        return [candidate for candidate, row in rows.items() if row.model_state <= self._budget]

    def _more_devices_or_checkpointing(self) -> list[str]:
        """The fewest devices on which something fits, and activation checkpointing if it does with fewer."""
        counts = [2**power for power in range(MOST_DEVICES.bit_length()) if 2**power > self._ranks]
        lines = []
        fewest = self._fewest_devices(counts, recomputes=False)
        if fewest is not None:
            lines.append(self._remedy(fewest))
            counts = counts[: counts.index(fewest)]
        if not self._tracer.is_traced or self._tracer.strategy.activation_checkpointing_policy:
            return lines

        if remedy := self._remedy(self._ranks, recomputes=True):
            return [*lines, remedy]
        fewest = self._fewest_devices(counts, recomputes=True)
        if fewest is not None:
            lines.append(self._remedy(fewest, recomputes=True))
        if self.best is None and (remedy := self._remedy(self._ranks, recomputes=True, offloads=True)):
            lines.append(remedy)
        return lines

    def _fewest_devices(self, counts: list[int], recomputes: bool) -> int | None:
        """The first of the rising `counts` on which something fits without offload, if any."""

        def fits(ranks: int) -> bool:
            return bool(self._remedy(ranks, recomputes))

        if not counts or not fits(counts[-1]):
            return None
        return counts[bisect.bisect_left(counts, True, hi=len(counts) - 1, key=fits)]

    def _remedy(self, ranks: int, recomputes: bool = False, offloads: bool = False) -> str:
        """A sentence that names what fits with these changes. Empty if nothing does."""
        candidates = [
            candidate
            for candidate in find_candidates(self._tracer, ranks)
            if candidate.ranks == ranks and candidate.offloads == offloads
        ]
        rows = estimate(self._tracer, candidates)
        changes = [] if ranks == self._ranks else [f"{ranks} devices"]
        if recomputes:
            changes.append("activation_checkpointing_policy='auto'")
            rows = estimate(self._tracer, self._may_fit(rows), recomputes=True)
        best = self._cheapest(rows, ranks)
        if best is None:
            return ""
        return f"With {' and '.join(changes)}, {_with_sizes(best, rows[best], ranks)}."

    def _smaller_batch(self) -> list[str]:
        """The largest batch that is sure to fit, if any."""
        tracer = self._tracer
        size = tracer.batch_size
        if not tracer.is_traced or size < 2:
            return []
        tiny_size = min(2, size - 1)  # BatchNorm refuses a single sample
        workload = tracer.workload
        if not workload.manual:
            workload = replace(workload, accumulate=max(2, workload.accumulate))
        tiny_rows: Rows = {}
        for candidate in self._may_fit(self._rows):
            if (trace := tracer.trace_smaller_batch(candidate.strategy, tiny_size)) is not None:
                tiny_rows[candidate] = candidate.footprint(workload, trace)
        best = self._cheapest(tiny_rows, self._ranks)
        if best is None:
            return []

        # Between the tiny batch and the given one, the peak lies on or under the straight line.
        tiny_peak = tiny_rows[best].peak
        full_peak = best.footprint(workload, tracer.trace(best.strategy)).peak
        fitting_size = tiny_size + (size - tiny_size) * (self._budget - tiny_peak) // max(1, full_peak - tiny_peak)
        accumulation = "" if workload.manual else " and more accumulate_grad_batches,"
        return [f"With batches of {fitting_size}, not {size},{accumulation} {_as_setting(best, self._ranks)} fits."]


def _has_masters(strategy: Strategy) -> bool:
    return strategy.sharding is not None and strategy.sharding.master_weights


def _as_setting(candidate: Candidate, ranks: int) -> str:
    setting = f"strategy={candidate.argument}"
    return setting if candidate.ranks == ranks else f"{setting} on one device"


def _with_sizes(candidate: Candidate, row: Footprint, ranks: int) -> str:
    text = f"{_as_setting(candidate, ranks)}: {size_text(row.peak)}"
    if row.host:
        text += f", and {size_text(row.host)} of host memory"
    if row.disk:
        text += f", and {size_text(row.disk)} of disk"
    return text
