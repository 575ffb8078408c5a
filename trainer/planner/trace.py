"""Traces a dry run's step under each strategy, with guesses for the values that it reads."""

import traceback
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

from torch import Tensor

from fulmen.datamodule import DataModule
from fulmen.module import Module
from fulmen.planner.dry_run import DryRun
from fulmen.planner.fake_tensors import WithoutValues, innermost_user_line
from fulmen.planner.recorder import Variant
from fulmen.planner.tensor_parallel import peers_of
from fulmen.planner.workload import Trace, Workload
from fulmen.strategies import Strategy
from fulmen.strategies.common.blocks import Policy
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.tree import map_batch
from fulmen.trainer import Trainer

#: How often a step is run again with another answer to a condition on values.
_ATTEMPTS = 6
#: If the first step leaves a part of the model untrained, these values of `batch_idx` and `global_step` are tried.
#: The last one comes after a warm-up, and is "every nth batch" for every n up to 16.
_LATER_STEPS = (1, 2, 720_719)
#: The share of the weights that may go without a gradient before later steps are tried.
_NEGLIGIBLE = 0.01


class StepTracer:
    """Traces a DryRun's step for any strategy. It guesses unknown values, and notes what the user should know."""

    def __init__(
        self, trainer: Trainer, module: Module, batch: Any, datamodule: DataModule | None, ranks: int, on_cpu: bool
    ) -> None:
        self._dry_run = DryRun(trainer, module, batch, datamodule, ranks)
        self._recorder = self._dry_run.recorder
        #: The strategy of the user's Trainer.
        self.strategy = trainer.strategy
        self.workload = Workload(
            self._dry_run.module,
            self._recorder.optimizers,
            self._dry_run.averages(trainer.callbacks),
            manual=self._recorder.manual,
            accumulate=trainer.accumulate_grad_batches,
            clips=bool(trainer.gradient_clip_val),
            on_cpu=on_cpu,
            is_mixed=self._recorder.precision.autocast_dtype is not None,
        )
        #: False once it is clear that the step cannot be run.
        self.is_traced = True
        self.notes: list[str] = []
        #: By the strategy's variant and tensor peers, whether blocks are recomputed, and the samples if they are fewer.
        self._traces: dict[tuple[Variant, int, bool, int | None], Trace | None] = {}
        self._later_steps = list(_LATER_STEPS)
        if self._dry_run.batch is None:
            self._give_up("there is no batch. Pass one, or a loader or a DataModule.")

    @property
    def batch_size(self) -> int:
        """The loader's, or the length of the batch's first tensor that has one, or else 0."""
        if self._dry_run.batch_size:
            return self._dry_run.batch_size
        return next((len(tensor) for tensor in _tensors_in(self._dry_run.batch) if tensor.dim()), 0)

    def trace(self, strategy: Strategy, recomputes: bool = False, samples: int | None = None) -> Trace | None:
        """The step under `strategy`: with the repeated blocks checkpointed, or on the batch's first `samples`.

        None if it fails with those changes. A step that fails without them gets an assumed trace.
        """
        key = self._recorder.variant(strategy), peers_of(strategy), recomputes, samples
        is_changed = recomputes or samples is not None
        if key not in self._traces and self.is_traced:
            policy = "auto" if recomputes else self.strategy.activation_checkpointing_policy
            self._traces[key] = None
            try:
                self._traces[key] = self._trace_steps(self._first_samples(samples), strategy, policy)
            except ConfigurationError:
                if not is_changed:  # else it only says that the model has no repeated blocks
                    raise
            except Exception as error:
                if not is_changed:
                    self._give_up(_cause(error))
                elif samples is None:  # else the first axis is not the batch's, or BatchNorm has too few samples
                    self.notes.append(f"Activation checkpointing is not advised: with it, {_cause(error)}")
        return self._traces.get(key) or (None if is_changed else self._recorder.assumed_trace())

    def _first_samples(self, samples: int | None) -> Any:
        batch, size = self._dry_run.batch, self.batch_size
        if samples is None:
            return batch
        if not any(tensor.shape[:1] == (size,) for tensor in _tensors_in(batch)):
            raise ValueError("The samples are not along the first axis.")
        return map_batch(batch, Tensor, lambda tensor: tensor[:samples] if tensor.shape[:1] == (size,) else tensor)

    def _give_up(self, cause: str) -> None:
        self.is_traced = False
        self.notes.append(f"Activations are not counted: {cause}")

    def _trace_steps(self, batch: Any, strategy: Strategy, policy: Policy | None) -> Trace:
        """The first step, and any later one that trains another sub-network or steps another optimizer."""
        trace = self._trace_with_guesses(batch, 0, strategy, policy)
        useful_steps = []
        for number in self._later_steps:
            if not self._untrained(trace) and trace.subjects("optimizer_step").issuperset(self.workload.optimizers):
                break
            with suppress(Exception):  # the run may never get that far
                later = self._trace_with_guesses(batch, number, strategy, policy)
                if later.subjects("gradient", "optimizer_step") - trace.subjects("gradient", "optimizer_step"):
                    trace = trace.followed_by(later)
                    useful_steps.append(number)
        self._later_steps = useful_steps  # the next trace need not search again
        if count := self._untrained(trace):
            self.notes.append(
                f"{count:,} parameters got no gradient in the steps that were tried, so no gradients or optimizer "
                "state are counted for them."
            )
        return trace

    def _untrained(self, trace: Trace) -> int:
        """How many parameters an optimizer has, but no step gives a gradient. 0 if they are few."""
        optimized = self.workload.optimized_parameters()
        count = _numel(parameter for parameter in optimized - trace.subjects("gradient") if parameter.requires_grad)
        return count if count > _NEGLIGIBLE * _numel(optimized) else 0

    def _trace_with_guesses(self, batch: Any, number: int, strategy: Strategy, policy: Policy | None) -> Trace:
        """A condition on unknown values is false, unless the step then fails or trains nothing."""
        values = self._dry_run.values
        true_before = set(values.true_at)
        errors = []
        for _ in range(_ATTEMPTS):
            values.guesses.clear()
            try:
                trace = self._dry_run.record_step(batch, number, strategy, policy)
            except Exception as error:
                errors.append(error)
                untried = [line for line in values.guesses if line not in values.true_at]
                if not untried:
                    break
                values.true_at.add(untried[-1])
            else:
                self._note_guesses(values)
                return trace
        values.true_at = true_before
        raise errors[0]

    def _note_guesses(self, values: WithoutValues) -> None:
        if values.guesses:
            self.notes.append(
                f"The step reads values, which were guessed, at {_first_few(values.guesses)}. Another branch may take "
                "other memory."
            )
        if values.masks:
            self.notes.append(
                f"A mask at {_first_few(values.masks)} was taken to select everything, which is the most."
            )


def _tensors_in(batch: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_batch(batch, Tensor, lambda tensor: tensors.append(tensor))
    return tensors


def _numel(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _first_few(lines: Collection[str]) -> str:
    text = ", ".join(sorted(lines)[:3])
    return f"{text} and more" if len(lines) > 3 else text


def _cause(error: Exception) -> str:
    """Why the step failed, with the innermost line of the user's code."""
    line = innermost_user_line(reversed(list(traceback.walk_tb(error.__traceback__))))
    place = "" if line is None else f" at {line}"
    reason = str(error).partition("\n")[0].rstrip(".")
    return f"the step on weights without values failed{place} ({type(error).__name__}: {reason})."
