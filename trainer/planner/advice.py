"""Given a budget: the cheapest strategy that fits, and what else would help."""

import bisect
from dataclasses import replace
from functools import cache

from fulmen.planner.choices import Choice, choices, name_of
from fulmen.planner.simulate import Footprint
from fulmen.planner.trace import StepTracer
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.memory import size_text
from fulmen.strategies.engine.optimizer_checks import refuse_sparse_optimizers, refuse_whole_model_optimizers

MOST_DEVICES = 1024


class Advisor:
    def __init__(self, rehearsal: StepTracer, rows: dict[Choice, Footprint], ranks: int, budget: int) -> None:
        self._rehearsal, self._rows, self._ranks, self._budget = rehearsal, rows, ranks, budget
        self.best = self._cheapest(rows, ranks)

    def advice(self) -> str:
        best, rows, size = self.best, self._rows, size_text(self._budget)
        if best is None:
            smallest = min(rows, key=lambda choice: rows[choice].peak)
            lines = [f"Nothing fits in {size}. The smallest is {smallest.name}, with {size_text(rows[smallest].peak)}."]
            last_resort = "Use smaller blocks, tensors and samples, 16-bit weights, or devices with more memory."
            lines += [*self._remedies(), *self._smaller_batch()] or [last_resort]
        else:
            lines = [f"The cheapest that fits in {size} is {_described(best, rows[best], self._ranks)}."]
            if best.offloads or best.ranks != self._ranks:
                lines += self._remedies()
        return "\n".join(lines) + ("" if self._rehearsal.is_traced else " Activations come on top.")

    def _cheapest(self, rows: dict[Choice, Footprint], ranks: int) -> Choice | None:
        """Of those that fit: on all the devices, with the Trainer's number format, without offload, sending least."""
        wants_masters = "masters" in name_of(self._rehearsal.strategy)
        gradients = max([1, *(row.gradients for row in rows.values())])

        def cost(choice: Choice) -> tuple[int, ...]:
            row = rows[choice]
            # Equal traffic, but for padding, leaves the choice to the order of the table.
            traffic = round(10 * (row.traffic + row.offload_traffic) / gradients)
            return choice.ranks != ranks, choice.has_masters != wants_masters, choice.offloads, row.disk > 0, traffic

        return min((choice for choice, row in rows.items() if row.peak <= self._budget), key=cost, default=None)

    def _hopeful(self, rows: dict[Choice, Footprint]) -> list[Choice]:
        """Those that fewer activations might make fit. Tracing for the others would only take time."""
        return [choice for choice, row in rows.items() if row.model_state <= self._budget]

    def _remedies(self) -> list[str]:
        """The fewest devices on which something fits, and activation checkpointing if it does with fewer."""
        rehearsal, ranks, remedy = self._rehearsal, self._ranks, cache(self._remedy)
        can_recompute = rehearsal.is_traced and not rehearsal.strategy.activation_checkpointing_policy
        more = [2**power for power in range(MOST_DEVICES.bit_length()) if 2**power > ranks]
        lines: list[str] = []
        for recomputes in (False, True) if can_recompute else (False,):
            if recomputes and remedy(ranks, True):
                return [*lines, remedy(ranks, True)]
            if more and remedy(more[-1], recomputes):
                fewest = bisect.bisect(more, False, key=lambda count: bool(remedy(count, recomputes)))
                lines.append(remedy(more[fewest], recomputes))
                more = more[:fewest]
        if self.best is None and can_recompute and remedy(ranks, True, offloads=True):
            lines.append(remedy(ranks, True, offloads=True))
        return lines

    def _remedy(self, ranks: int, recomputes: bool, offloads: bool = False) -> str:
        """A sentence that names what fits with these changes. Empty if nothing does."""
        rehearsal = self._rehearsal
        wanted = [
            each for each in possible_choices(rehearsal, ranks) if (each.ranks, each.offloads) == (ranks, offloads)
        ]
        rows = {each: each.footprint(rehearsal.work, rehearsal.trace(each.strategy)) for each in wanted}
        changes = [] if ranks == self._ranks else [f"{ranks} devices"]
        if recomputes:
            changes.append("activation_checkpointing_policy='auto'")
            traces = {each: rehearsal.trace(each.strategy, recomputes=True) for each in self._hopeful(rows)}
            rows = {each: each.footprint(rehearsal.work, trace) for each, trace in traces.items()}
        best = self._cheapest(rows, ranks)
        return "" if best is None else f"With {' and '.join(changes)}, {_described(best, rows[best], ranks)}."

    def _smaller_batch(self) -> list[str]:
        """Between a tiny batch and this one, the peak lies on or under the straight line."""
        rehearsal, work, size = self._rehearsal, self._rehearsal.work, self._rehearsal.batch_size
        if not rehearsal.is_traced or size < 2:
            return []
        tiny = min(2, size - 1)  # BatchNorm refuses a single sample
        work = work if work.manual else replace(work, accumulate=max(2, work.accumulate))
        traces = {choice: rehearsal.trace_cut(choice.strategy, tiny) for choice in self._hopeful(self._rows)}
        small = {choice: choice.footprint(work, trace) for choice, trace in traces.items() if trace is not None}
        if (best := self._cheapest(small, self._ranks)) is None:
            return []
        low, high = small[best].peak, best.footprint(work, rehearsal.trace(best.strategy)).peak
        fitting = tiny + (size - tiny) * (self._budget - low) // max(1, high - low)
        and_more = "" if work.manual else " and more accumulate_grad_batches,"
        return [f"With batches of {fitting}, not {size},{and_more} {_named(best, self._ranks)} fits."]


def possible_choices(rehearsal: StepTracer, ranks: int) -> list[Choice]:
    """The strategies that would take the module's optimizers."""
    every, optimizers = choices(rehearsal.strategy, ranks), rehearsal.work.optimizers
    try:
        if ranks > 1:
            refuse_sparse_optimizers(optimizers)
            refuse_whole_model_optimizers(optimizers)
    except ConfigurationError as error:
        rehearsal.notes.append(f"The sharded strategies are left out. {error}")
        return [choice for choice in every if choice.ranks == 1 or choice.name == "ddp"]
    return every


def _named(choice: Choice, ranks: int) -> str:
    return f"strategy={choice.spelling}" + ("" if choice.ranks == ranks else " on one device")


def _described(choice: Choice, row: Footprint, ranks: int) -> str:
    extras = {"of host memory": row.host, "of disk": row.disk}
    beside = "".join(f", and {size_text(nbytes)} {what}" for what, nbytes in extras.items() if nbytes)
    return f"{_named(choice, ranks)}: {size_text(row.peak)}{beside}"
