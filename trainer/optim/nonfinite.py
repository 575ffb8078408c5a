"""Noticing NaN and infinity without waiting for the device at every step.

Losses are noted as they come. A non-finite gradient leaves non-finite weights, so the weights are checked instead of
every gradient. On an accelerator, both are read only where the loop waits anyway: at a log, a validation pass or
a save.
"""

from __future__ import annotations

import cmath
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.torch_private import persistent_buffers
from fulmen.strategies.engine.scaler import all_finite
from fulmen.utilities import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.loops.run import Run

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


class NonFiniteGuard:
    def __init__(self, run: Run) -> None:
        self._run, self._strategy = run, run.strategy
        self._losses: list[Tensor] = []
        self._steps: list[int] = []
        #: On the device: the first step with a non-finite loss, as far as `_losses` have been folded.
        self._first_bad: Tensor | None = None
        self._good_until = 0
        self._exempt: set[Tensor] = set()
        self._buffers: list[tuple[Tensor, Tensor]] = []
        #: Layers such as BatchNorm, by name. One bad batch spoils their statistics for good, even without an update.
        self._norms: dict[str, nn.Module] = {}
        self.skips = run.trainer.skip_nonfinite

    def start(self) -> None:
        """Weights that begin with an infinity, such as a mask of forbidden transitions, mean to have it."""
        parameters: list[Tensor] = list(self._run.module.parameters())
        parameters = [each for each in parameters if not torch.nn.parameter.is_lazy(each) and each.is_floating_point()]
        parts = self._strategy.local_parts(parameters)
        if not all_finite(parts):
            self._exempt = {each for each, part in zip(parameters, parts, strict=True) if part.isinf().any()}
        layers = {plain_name(name): layer for name, layer in self._run.module.named_modules()}
        norms = {name: layer for name, layer in layers.items() if hasattr(layer, "running_var")}
        self._norms = {name: layer for name, layer in norms.items() if all_finite(_statistics(layer))}
        self._good_until = self._run.progress.global_step
        self._remember_buffers()

    def note(self, loss: Tensor) -> None:
        if loss.is_cpu and loss.dim() == 0 and cmath.isfinite(loss.item()):  # there is no device to wait for
            return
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
        own = first_bad, bool(all_finite(strategy.local_parts(watched))), self._spoiled_norm()
        first_bads, are_finite, norms = zip(*strategy.group.gather(own, "a check for NaN"), strict=True)
        first_bad = min(first_bads)
        if first_bad < _NEVER:
            where = f" on rank {first_bads.index(first_bad)}" if strategy.group.size > 1 else ""
            earlier = f", from its batch or from a gradient of step {first_bad - 1}" * (
                first_bad > self._good_until + 1
            )
            raise NonFiniteError(f"The loss of step {first_bad} is not finite{where}{earlier}. {_REMEDY}")
        if not all(are_finite):
            since = f", or of another since step {self._good_until + 1}," * (step > self._good_until + 1)
            raise NonFiniteError(f"A gradient of step {step}{since} made the weights non-finite. {_REMEDY}")
        if strategy.scaler is not None and strategy.scaler.get_scale() < _COLLAPSED_SCALE:
            raise NonFiniteError(f"Every update up to step {step} overflows, at any loss scale. Try 'bf16-mixed'.")
        if any(norms):
            raise NonFiniteError(
                f"A batch up to step {step} made the running statistics of {max(norms)!r} non-finite. No checkpoint "
                "was saved from them. Mend the data, or undo such batches with Trainer(skip_nonfinite=True)."
            )
        self._good_until = step

    def _spoiled_norm(self) -> str:
        if not self._norms or all_finite(_statistics(*self._norms.values())):
            return ""
        return next(name for name, layer in self._norms.items() if not all_finite(_statistics(layer)))

    def must_skip(self, optimizer: Optimizer) -> bool:
        """Under `skip_nonfinite`: whether any rank's loss or gradient is not finite. This waits for the device."""
        strategy = self._strategy
        gradients = strategy.gradients(optimizer) if strategy.scaler is None else []  # else the scaler decides
        is_finite = all_finite([*gradients, *self._losses, *_statistics(*self._norms.values())])
        self._losses, self._steps = [], []
        skips = strategy.group.any(not is_finite, "an optimizer step")
        if not skips:
            self._remember_buffers()
            return False
        for buffer, before in self._buffers:  # or BatchNorm would keep the NaN
            buffer.data.copy_(before)
        if strategy.scaler is not None:
            return False
        rank_zero_warn(f"Step {self._run.progress.global_step + 1} is skipped: its loss or gradient is not finite.")
        return True

    def _remember_buffers(self) -> None:
        if self.skips:
            self._buffers = [(buffer, buffer.clone()) for buffer in persistent_buffers(self._run.module)]

    def _fold(self) -> None:
        if not self._losses:
            return
        losses = torch.stack([each.sum() if each.dim() else each for each in self._losses])
        steps = torch.tensor(self._steps).to(losses.device, non_blocking=not losses.is_mps)
        first = torch.where(losses.isfinite(), _NEVER, steps).min()
        self._first_bad = first if self._first_bad is None else torch.minimum(self._first_bad, first)
        self._losses, self._steps = [], []


def _statistics(*layers: nn.Module) -> list[Tensor]:
    found = (getattr(layer, name, None) for layer in layers for name in ("running_mean", "running_var"))
    return [each for each in found if isinstance(each, Tensor) and not torch.nn.parameter.is_lazy(each)]
