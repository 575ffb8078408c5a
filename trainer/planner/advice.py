"""Given a budget: the cheapest candidate that fits, and what else would help."""

import bisect
from collections.abc import Iterable
from functools import cache, partial

from fulmen.planner.arguments import trainer_arguments, update_size
from fulmen.planner.candidates import Candidate, find_candidates, table_rows
from fulmen.planner.footprint import Footprint
from fulmen.planner.report import Budget, Option
from fulmen.planner.tensor_parallel import has_plan
from fulmen.planner.trace import StepTracer
from fulmen.strategies.common.memory import size_text
from fulmen.strategies.registry import STRATEGIES
from fulmen.trainer import Trainer

MOST_DEVICES = 1024


class Advisor:
    """Chooses among the `candidates` for `ranks` devices. Each choice keeps the global batch if it can."""

    def __init__(
        self, trainer: Trainer, tracer: StepTracer, candidates: list[Candidate], ranks: int, budget: Budget | None
    ) -> None:
        self._trainer = trainer
        self._tracer = tracer
        self._candidates = candidates
        self._ranks = ranks
        self._room = 0 if budget is None else budget.room
        self._budget = budget
        self.update = update_size(trainer, tracer.batch_size, ranks, tracer.workload.manual)
        self.footprint = cache(partial(Candidate.footprint, tracer=tracer))

    def row(self, candidate: Candidate) -> Footprint:
        """With the accumulation that keeps the global batch."""
        return self.footprint(candidate, accumulate=self.update.split(candidate)[1])

    def fits(self, candidate: Candidate) -> bool:
        if candidate.recomputes or candidate.batch_size:  # If the model's state is too large, a trace is in vain.
            if self.row(Candidate(candidate.strategy, candidate.ranks)).model_state > self._room:
                return False
            if candidate.trace(self._tracer) is None:
                return False
        return self.row(candidate).peak <= self._room

    def cheapest(self, candidates: Iterable[Candidate]) -> Candidate | None:
        """Of those that fit: on all the devices, with the Trainer's number format, without offload, sending least."""
        wants_masters = Candidate(self._trainer.strategy, self._ranks).has_masters
        gradient_bytes = max(
            1, sum(weight.nbytes for weight in self._tracer.workload.module.parameters() if weight.requires_grad)
        )

        def cost(candidate: Candidate) -> tuple[float, ...]:
            row, sharding = self.row(candidate), candidate.strategy.sharding
            # Traffic is rounded, so that padding makes no difference. Among equals, the first in the table wins.
            traffic = round(10 * (row.traffic + row.offload_traffic) / gradient_bytes)
            may_send_more = sharding is not None and sharding.keeps_whole_gradients  # if a hook reads them
            changes = candidate.ranks < self._ranks, candidate.has_masters != wants_masters
            return *changes, candidate.offloads, row.disk > 0, candidate.tensor_ranks, traffic, may_send_more

        return min(filter(self.fits, candidates), key=cost, default=None)

    def advise(self) -> tuple[Candidate | None, list[Option], str]:
        """The best candidate as it is, all options beginning with that one, and the text that gives them."""
        assert self._budget is not None
        shown = table_rows(self._candidates).values()
        budget, best = size_text(self._budget.total), self.cheapest(shown)
        lines, chosen = [str(self._budget)], []
        if best is None:
            smallest = min(shown, key=lambda candidate: self.row(candidate).peak)
            label, peak = smallest.strategy.label, self.row(smallest).peak
            lines.append(f"Nothing fits in {budget}. The smallest is {label}, with {size_text(peak)}.")
        else:
            chosen.append(best)
        if best is None or best.offloads or best.ranks != self._ranks:
            chosen += self._remedies(may_offload=best is None)
        options = list(map(self._option, chosen))
        for candidate, option in zip(chosen, options, strict=True):
            opening = (
                f"The cheapest that fits in {budget} is" if candidate is best else f"With {self._changes(candidate)},"
            )
            lines += [f"{opening} {self._outcome(candidate)}", f"    {option.arguments}"]
        if best is None and not has_plan(self._tracer.strategy, self._tracer.workload.module):
            lines.append("To have tensor parallel tried too, give the Trainer a ModelParallelStrategy with a plan.")
        if not chosen:
            lines.append("Use smaller blocks, tensors and samples, 16-bit weights, or devices with more memory.")
        if not self._tracer.is_traced:
            lines.append("Activations come on top.")
        return best, options, "\n".join(lines)

    # Remedies

    def recomputing(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """The candidates with activation checkpointing, if that is a change."""
        if not self._tracer.is_traced or self._tracer.strategy.activation_checkpointing_policy:
            return []
        return [candidate._replace(recomputes=True) for candidate in candidates]

    def _remedies(self, may_offload: bool) -> list[Candidate]:
        """On the same devices: each change that is enough alone, or else several together. Then more devices."""
        here = self._without_offload(self._ranks)
        found = self._on_the_same_devices(here)
        if not found and may_offload:
            found = self._on_the_same_devices([candidate for candidate in self._candidates if candidate.offloads])
        counts = [2**power for power in range(MOST_DEVICES.bit_length()) if 2**power > self._ranks]
        if fewest := self._on_fewest_devices(counts, recomputes=False):
            found.append(fewest)
            counts = counts[: counts.index(fewest.ranks)]
        fits_here = any(candidate.ranks == self._ranks and not candidate.offloads for candidate in found)
        if not fits_here and (fewest := self._on_fewest_devices(counts, recomputes=True)):
            found.append(fewest)
        return found

    def _on_the_same_devices(self, candidates: list[Candidate]) -> list[Candidate]:
        whole = [candidate for candidate in candidates if candidate.tensor_ranks == 1]
        split = [candidate for candidate in candidates if candidate.tensor_ranks > 1]
        found = [self.cheapest(self.recomputing(whole)), self._with_largest_batch(whole), self.cheapest(split)]
        if any(found):
            return list(filter(None, found))
        together = (
            self.cheapest(self.recomputing(split))
            or self._with_largest_batch(self.recomputing(whole) or whole)
            or self._with_largest_batch(self.recomputing(split) or split)
        )
        return [together] if together else []

    def _without_offload(self, ranks: int) -> list[Candidate]:
        candidates = self._candidates if ranks == self._ranks else find_candidates(self._tracer, ranks)
        return [candidate for candidate in candidates if candidate.ranks == ranks and not candidate.offloads]

    def _on_fewest_devices(self, counts: list[int], recomputes: bool) -> Candidate | None:
        """What fits without offload on the first of the rising `counts` on which anything does."""

        @cache
        def best_on(ranks: int) -> Candidate | None:
            candidates = self._without_offload(ranks)
            return self.cheapest(self.recomputing(candidates) if recomputes else candidates)

        if not counts or not best_on(counts[-1]):
            return None
        return best_on(counts[bisect.bisect_left(counts, True, hi=len(counts) - 1, key=lambda n: bool(best_on(n)))])

    def _with_largest_batch(self, candidates: list[Candidate]) -> Candidate | None:
        """Only a size that divides a rank's share of the global batch will do."""
        update = self.update
        if not self._tracer.is_traced or not candidates:
            return None
        sizes = update.exact_sizes(update.batch_size - 1, max(candidate.data_ranks for candidate in candidates))

        def best_with(size: int) -> Candidate | None:
            return self.cheapest(candidate._replace(batch_size=size) for candidate in candidates)

        if sizes and not best_with(1):  # BatchNorm may refuse a single sample.
            sizes.pop()
        if not sizes or not best_with(sizes[-1]):
            return None
        return best_with(sizes[bisect.bisect_left(sizes, True, hi=len(sizes) - 1, key=lambda n: bool(best_with(n)))])

    # Words

    def _option(self, candidate: Candidate) -> Option:
        size, accumulate = self.update.split(candidate)
        arguments = trainer_arguments(self._trainer, candidate, accumulate, self._tracer.workload.on_cpu)
        return Option(arguments, None if size == self.update.batch_size else size, self.row(candidate))

    def _changes(self, candidate: Candidate) -> str:
        changes = [f"{candidate.ranks} devices"] if candidate.ranks > self._ranks else []
        if candidate.tensor_ranks > 1:
            changes.append(f"tensor_parallel_size={candidate.tensor_ranks}")
        if candidate.recomputes:
            changes.append("activation_checkpointing_policy='auto'")
        if candidate.batch_size:
            changes.append(f"batches of {candidate.batch_size}, not {self.update.batch_size}")
        return " and ".join(changes)

    def _outcome(self, candidate: Candidate) -> str:
        label, row, update = candidate.strategy.label, self.row(candidate), self.update
        text = f"strategy={label!r}" if label in STRATEGIES else label
        text += f"{' on one device' if candidate.ranks < self._ranks else ''}: {size_text(row.peak)}"
        if row.host:
            text += f", and {size_text(row.host)} of host memory"
        if row.disk:
            text += f", and {size_text(row.disk)} of disk"
        size, accumulate = update.split(candidate)
        if size != update.batch_size:
            text += f". Give the training loader batch_size={size}"
        samples = size * accumulate * candidate.data_ranks
        if samples != update.samples and not update.is_dealt_out:
            text += f". An update then has {samples} samples, not {update.samples}"
        return f"{text}."
