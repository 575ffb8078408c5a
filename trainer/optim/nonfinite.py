"""Noticing NaN and infinity without waiting for the device at every step.

Losses are recorded as they come. A non-finite gradient leaves non-finite weights, so the weights are checked instead
of every gradient. On an accelerator, both are read only where the loop waits anyway: at a log, a validation pass or
a save.
"""

import cmath

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from fulmen.progress import Progress
from fulmen.strategies import Strategy
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.torch_private import persistent_buffers
from fulmen.strategies.engine.scaler import all_finite
from fulmen.utilities import rank_zero_warn

_MOST_PENDING_LOSSES = 64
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
    """Ends a run whose losses or weights are no longer finite, or skips the updates that would make them so."""

    def __init__(self, module: nn.Module, strategy: Strategy, progress: Progress) -> None:
        self._module = module
        self._strategy = strategy
        self._progress = progress
        #: Whether non-finite updates are left out.
        self.skips = False
        #: The losses that have not been looked at yet, and the step of each.
        self._pending_losses: list[Tensor] = []
        self._pending_steps: list[int] = []
        #: On the device: the first step with a non-finite loss, among those that are no longer pending.
        self._first_bad: Tensor | None = None
        self._good_until = 0
        self._exempt: set[Tensor] = set()
        #: Each buffer and its value after the last good update.
        self._buffers: list[tuple[Tensor, Tensor]] = []
        #: Layers such as BatchNorm, by name. One bad batch spoils their statistics for good, even without an update.
        self._norms: dict[str, nn.Module] = {}

    def start(self, skips: bool) -> None:
        """Begin to watch. Weights that hold an infinity now, such as a mask of forbidden transitions, mean to."""
        self.skips = skips
        parameters: list[Tensor] = [
            parameter
            for parameter in self._module.parameters()
            if not is_lazy(parameter) and parameter.is_floating_point()
        ]
        parts = self._strategy.local_parts(parameters)
        if not all_finite(parts):
            self._exempt = {parameter for parameter, part in zip(parameters, parts, strict=True) if part.isinf().any()}
        layers = {plain_name(name): layer for name, layer in self._module.named_modules()}
        norms = {name: layer for name, layer in layers.items() if hasattr(layer, "running_var")}
        self._norms = {name: layer for name, layer in norms.items() if all_finite(_statistics(layer))}
        self._good_until = self._progress.global_step
        self._remember_buffers()

    def record_loss(self, loss: Tensor) -> None:
        # On the CPU there is no device to wait for, and reading a loss is quicker than keeping it.
        if loss.is_cpu and loss.dim() == 0 and cmath.isfinite(loss.item()):
            return
        self._pending_losses.append(loss.detach())
        self._pending_steps.append(self._progress.global_step + 1)
        if len(self._pending_losses) >= _MOST_PENDING_LOSSES and not self.skips:
            self._reduce_pending()

    def check(self) -> None:
        """Raise if anything since the last check was not finite. Every rank must call this."""
        strategy, step = self._strategy, self._progress.global_step
        if not self.skips:
            self._reduce_pending()
        local_bad_step = _NEVER if self._first_bad is None or strategy.scaler else int(self._first_bad)
        local_report = local_bad_step, self._weights_are_finite(), self._spoiled_norm()
        reports = strategy.mesh.world.gather(local_report, "a check for NaN")
        bad_steps, weights_are_finite, spoiled_norms = zip(*reports, strict=True)

        bad_step = min(bad_steps)
        if bad_step < _NEVER:
            message = f"The loss of step {bad_step} is not finite"
            if len(bad_steps) > 1:
                message += f" on rank {bad_steps.index(bad_step)}"
            if bad_step > self._good_until + 1:
                message += f", from its batch or from a gradient of step {bad_step - 1}"
            raise NonFiniteError(f"{message}. {_REMEDY}")
        if not all(weights_are_finite):
            culprit = f"A gradient of step {step}"
            if step > self._good_until + 1:
                culprit += f", or of another since step {self._good_until + 1},"
            raise NonFiniteError(f"{culprit} made the weights non-finite. {_REMEDY}")
        if strategy.scaler is not None and strategy.scaler.get_scale() < _COLLAPSED_SCALE:
            raise NonFiniteError(f"Every update up to step {step} overflows, at any loss scale. Try 'bf16-mixed'.")
        if any(spoiled_norms):
            raise NonFiniteError(
                f"A batch up to step {step} made the running statistics of {max(spoiled_norms)!r} non-finite. No "
                "checkpoint was saved from them. Mend the data, or undo such batches with Trainer(skip_nonfinite=True)."
            )
        self._good_until = step

    def must_skip(self, optimizer: Optimizer) -> bool:
        """Under `skip_nonfinite`: whether any rank's loss or gradient is not finite. This waits for the device."""
        strategy = self._strategy
        # Under loss scaling, the scaler looks at the gradients and skips the update.
        gradients = strategy.gradients(optimizer) if strategy.scaler is None else []
        is_finite = all_finite([*gradients, *self._pending_losses, *_statistics(*self._norms.values())])
        self._forget_pending()
        if not strategy.mesh.world.any(not is_finite, "an optimizer step"):
            self._remember_buffers()
            return False
        for buffer, before in self._buffers:  # BatchNorm would keep the NaN otherwise.
            buffer.data.copy_(before)
        if strategy.scaler is not None:
            return False
        rank_zero_warn(f"Step {self._progress.global_step + 1} is skipped: its loss or gradient is not finite.")
        return True

    def _weights_are_finite(self) -> bool:
        trained = [parameter for optimizer in self._strategy.optimizers for parameter in parameters_of(optimizer)]
        watched = [parameter for parameter in trained if parameter not in self._exempt and not is_lazy(parameter)]
        return bool(all_finite(self._strategy.local_parts(watched)))

    def _spoiled_norm(self) -> str:
        """The name of the first layer with non-finite statistics, or an empty string."""
        if not self._norms or all_finite(_statistics(*self._norms.values())):
            return ""
        return next(name for name, layer in self._norms.items() if not all_finite(_statistics(layer)))

    def _remember_buffers(self) -> None:
        if self.skips:
            self._buffers = [(buffer, buffer.clone()) for buffer in persistent_buffers(self._module)]

    def _reduce_pending(self) -> None:
        """Keep only the first bad step of the pending losses. This does not wait for the device."""
        if not self._pending_losses:
            return
        losses = torch.stack([loss.sum() if loss.dim() else loss for loss in self._pending_losses])
        steps = torch.tensor(self._pending_steps).to(losses.device, non_blocking=not losses.is_mps)
        first = torch.where(losses.isfinite(), _NEVER, steps).min()
        self._first_bad = first if self._first_bad is None else torch.minimum(self._first_bad, first)
        self._forget_pending()

    def _forget_pending(self) -> None:
        self._pending_losses.clear()
        self._pending_steps.clear()


def _statistics(*layers: nn.Module) -> list[Tensor]:
    found = (getattr(layer, name, None) for layer in layers for name in ("running_mean", "running_var"))
    return [statistic for statistic in found if isinstance(statistic, Tensor) and not is_lazy(statistic)]
