"""Noticing NaN and infinity without waiting for the device at every step.

Losses are noted as they come. A non-finite gradient leaves non-finite weights, so the weights are checked instead of
every gradient. Both are read only where the loop waits anyway: at a log, a validation pass or a save.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulmen.strategies.scaler import all_finite
from fulmen.strategies.state import parameters_of
from fulmen.strategies.torch_private import persistent_buffers
from fulmen.utilities import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.run import Run

_FOLD_AT = 64
_NEVER = 2**62
#: Some thirty overflows in a row bring the loss scale here. No scale will mend those.
_COLLAPSED_SCALE = 2.0**-14
_REMEDY = (
    "No checkpoint was saved from these weights. Lower the learning rate, clip the gradients, find the operation "
    "with Trainer(detect_anomaly=True), or leave such updates out with Trainer(skip_nonfinite=True)."
)


class NonFiniteError(FloatingPointError):
    """Training has produced NaN or infinity."""


class Guard:
    def __init__(self, run: Run) -> None:
        self._run, self._strategy = run, run.strategy
        self._losses: list[Tensor] = []
        self._steps: list[int] = []
        #: On the device: the first step with a non-finite loss, as far as `_losses` have been folded.
        self._first_bad: Tensor | None = None
        self._good_until = 0
        self._exempt: set[Tensor] = set()
        self._buffers: list[tuple[Tensor, Tensor]] = []
        #: An overflow under loss scaling is the scaler's business.
        self.skips = run.trainer.skip_nonfinite and run.strategy.scaler is None

    def start(self) -> None:
        """Weights that begin with an infinity, such as a mask of forbidden transitions, mean to have it."""
        parameters: list[Tensor] = list(self._run.module.parameters())
        parameters = [each for each in parameters if not torch.nn.parameter.is_lazy(each) and each.is_floating_point()]
        parts = self._strategy.local_parts(parameters)
        if not all_finite(parts):
            self._exempt = {each for each, part in zip(parameters, parts, strict=True) if part.isinf().any()}
        self._good_until = self._run.progress.global_step
        self._remember_buffers()

    def note(self, loss: Tensor) -> None:
        self._losses.append(loss.detach())
        self._steps.append(self._run.progress.global_step + 1)
        if len(self._losses) >= _FOLD_AT and not self.skips:
            self._fold()

    def check(self) -> None:
        """Raise if anything since the last check was not finite. Every rank must call this."""
        strategy, step = self._strategy, self._run.progress.global_step
        if not self.skips:
            self._fold()
        first_bad = _NEVER if self._first_bad is None or strategy.scaler else int(self._first_bad)
        trained = [each for optimizer in strategy.optimizers for each in parameters_of(optimizer)]
        watched = [each for each in trained if each not in self._exempt and not torch.nn.parameter.is_lazy(each)]
        reports = strategy.group.gather((first_bad, bool(all_finite(strategy.local_parts(watched)))), "a check for NaN")
        first_bad, rank = min((bad, rank) for rank, (bad, _) in enumerate(reports))
        if first_bad < _NEVER:
            where = f" on rank {rank}" if strategy.group.size > 1 else ""
            earlier = f", from its batch or from a gradient of step {first_bad - 1}" * (
                first_bad > self._good_until + 1
            )
            raise NonFiniteError(f"The loss of step {first_bad} is not finite{where}{earlier}. {_REMEDY}")
        if not all(is_finite for _, is_finite in reports):
            since = f", or of another since step {self._good_until + 1}," * (step > self._good_until + 1)
            raise NonFiniteError(f"A gradient of step {step}{since} made the weights non-finite. {_REMEDY}")
        if strategy.scaler is not None and strategy.scaler.get_scale() < _COLLAPSED_SCALE:
            raise NonFiniteError(f"Every update up to step {step} overflows, at any loss scale. Try 'bf16-mixed'.")
        self._good_until = step

    def must_skip(self, optimizer: Optimizer) -> bool:
        """Under `skip_nonfinite`: whether any rank's loss or gradient is not finite. This waits for the device."""
        strategy = self._strategy
        is_finite = all_finite([*strategy.gradients(optimizer), *self._losses])
        self._losses, self._steps = [], []
        skips = strategy.group.any(not is_finite, "an optimizer step")
        if not skips:
            self._remember_buffers()
            return False
        rank_zero_warn(f"Step {self._run.progress.global_step + 1} is skipped: its loss or gradient is not finite.")
        for buffer, before in self._buffers:  # or BatchNorm would keep the NaN
            buffer.data.copy_(before)
        return True

    def _remember_buffers(self) -> None:
        if self.skips:
            self._buffers = [(buffer, buffer.clone()) for buffer in persistent_buffers(self._run.module)]

    def _fold(self) -> None:
        if not self._losses:
            return
        losses = torch.stack([each.sum() if each.dim() else each for each in self._losses])
        steps = torch.tensor(self._steps).to(losses.device, non_blocking=losses.is_cuda)
        first = torch.where(losses.isfinite(), _NEVER, steps).min()
        self._first_bad = first if self._first_bad is None else torch.minimum(self._first_bad, first)
        self._losses, self._steps = [], []
