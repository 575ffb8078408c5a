"""Noticing NaN and infinity without waiting for the device at every step.

Losses are recorded as they come. A non-finite gradient leaves non-finite weights, so the weights are checked instead
of every gradient. On an accelerator, both are read only where the loop waits anyway: at a log, a validation pass or
a save. On the CPU, a loss is read at once, and stops the run before its update.
"""

import cmath
from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from fulmen.optim.idle import IdleWatch
from fulmen.optim.recent import RecentBatches, WeightExcerpts
from fulmen.progress import Progress
from fulmen.strategies import Strategy
from fulmen.strategies.comm.messages import Flag
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.torch_private import persistent_buffers
from fulmen.strategies.engine.scaler import all_finite

_MOST_PENDING_LOSSES = 64
_NEVER = 2**62
#: Some thirty overflows in a row bring the loss scale here. No scale will mend those.
_COLLAPSED_SCALE = 2.0**-14
_MOST_SKIPS_IN_A_ROW = 50
#: An epoch of very few updates may lose them all by chance.
_LEAST_SKIPS_TO_STOP = 10
_STEPS_BETWEEN_EXCERPTS = 16
NOT_FINITE = "its loss or gradient is not finite"
#: Takes the optimizer, and this rank's losses in the update with their weights. Says why to skip it, if at all.
Judge = Callable[[Optimizer, list[tuple[Tensor, float]]], str | None]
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
        #: Whether any update may be left out, for that reason or for a judge's.
        self.may_skip = False
        #: The step and the reason of an update that was left out in this batch.
        self.skipped: tuple[int, str] | None = None
        self.skipped_in_a_row = 0
        #: Updates that were left out as not finite.
        self.total_skipped = 0
        #: Set on all ranks together when the guard raises: the last step that may be at fault.
        self.faulty_step: int | None = None
        self.recent = RecentBatches(strategy.device)
        self.excerpts: WeightExcerpts | None = None
        self._excerpts_due = 0
        self.idle = IdleWatch(module, strategy, self._have_weights_moved)
        #: False before the start, and in a trial that may diverge.
        self.stops = False
        self._judges: Sequence[Judge] = ()
        self._update_losses: list[tuple[Tensor, float]] = []
        self._has_bad_loss = False
        self._has_updated = self._has_updated_in_epoch = False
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

    def start(self, skips: bool, judges: Sequence[Judge] = (), stops: bool = True) -> None:
        """Begin to watch. Weights that hold an infinity now, such as a mask of forbidden transitions, mean to."""
        self.skips, self._judges, self.stops = skips, judges, stops
        self.may_skip = skips or bool(judges)
        self._strategy.mesh.data.lower_flag(Flag.NON_FINITE)
        self.recent = RecentBatches(self._strategy.device)
        self._has_updated, self._has_updated_in_epoch = self._progress.global_step > 0, self._progress.batches_done > 0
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
        if stops:
            self._take_excerpts()
            self.idle.start()

    def record_loss(self, loss: Tensor, weight: float) -> None:
        """Before the exchanges of the loss's backward pass, which tell the other ranks if it is not finite."""
        self.idle.has_loss = True
        if self._judges:
            self._update_losses.append((loss.detach(), weight))
        # On the CPU there is no device to wait for, and reading a loss is quicker than keeping it.
        if loss.is_cpu and loss.dim() == 0:
            if cmath.isfinite(loss.item()):
                return
            self._note_bad_loss()
        self._pending_losses.append(loss.detach())
        self._pending_steps.append(self._progress.global_step + 1)
        if len(self._pending_losses) >= _MOST_PENDING_LOSSES and not self.skips:
            self._reduce_pending()

    def check(self) -> None:
        """Raise if anything since the last check was not finite. Every rank must call this."""
        if not self.stops:
            return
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
            if bad_step > self._good_until + 1 and not all(weights_are_finite):
                message += f", from its batch or from a gradient of step {bad_step - 1}"
            self._stop(f"{message}. {_REMEDY}", bad_step)
        if not all(weights_are_finite):
            culprit = f"A gradient of step {step}"
            if step > self._good_until + 1:
                culprit += f", or of another since step {self._good_until + 1},"
            self._stop(f"{culprit} made the weights non-finite. {_REMEDY}")
        if strategy.scaler is not None and strategy.scaler.get_scale() < _COLLAPSED_SCALE:
            self._stop(f"Every update up to step {step} overflows, at any loss scale. Try 'bf16-mixed'.")
        if any(spoiled_norms):
            self._stop(
                f"A batch up to step {step} made the running statistics of {max(spoiled_norms)!r} non-finite. No "
                "checkpoint was saved from them. Mend the data, or undo such batches with Trainer(skip_nonfinite=True)."
            )
        self._good_until = step
        self.recent.forget_before(step)
        if self._progress.logger_step >= self._excerpts_due:
            self._take_excerpts()

    def end_epoch(self) -> None:
        """`check`, and stop a run that has only skipped. Every rank must call this."""
        self.check()
        has_lost_epoch = self._progress.is_last_batch and not self._has_updated_in_epoch
        if has_lost_epoch and self.skipped_in_a_row >= _LEAST_SKIPS_TO_STOP:
            self._stop_skipping()
        self._has_updated_in_epoch = False

    def end_fit(self) -> None:
        """Every rank must call this."""
        if self.skipped_in_a_row and not self._has_updated:
            self._stop_skipping()
        self.idle.end_fit()

    def end_skipped_batch(self) -> None:
        self.skipped = None
        if self.skipped_in_a_row >= _MOST_SKIPS_IN_A_ROW:
            self._stop_skipping()

    def must_skip(self, optimizer: Optimizer) -> bool:
        """Before each optimizer step, on every rank. It waits for the device only if updates may be left out."""
        group = self._strategy.mesh.data
        if self._has_bad_loss if group.size == 1 else group.has_seen(Flag.NON_FINITE):
            self.check()  # It raises while the weights are still those that gave the loss.
        if self.idle.is_watching:
            self.idle.look_at_gradients()
        if not self.may_skip:
            return False
        losses, self._update_losses = self._update_losses, []
        if self.skips and not self._is_update_finite(optimizer):
            reason = NOT_FINITE
            self.skipped_in_a_row += 1
            self.total_skipped += 1
            # As under GradScaler, the scale halves. But bad samples must not make it collapse.
            if (scaler := self._strategy.scaler) is not None and scaler.get_scale() > 1:
                scaler.update(scaler.checks.pop(optimizer, True))
        else:
            reason = " and ".join(filter(None, [judge(optimizer, losses) for judge in self._judges]))
        if not reason:
            self._remember_buffers()
            self.skipped_in_a_row, self._has_updated, self._has_updated_in_epoch = 0, True, True
            return False
        for buffer, before in self._buffers:  # BatchNorm would keep the batch's statistics otherwise.
            buffer.data.copy_(before)
        self.skipped = self._progress.global_step + 1, reason
        return True

    def unfinished_loss(self) -> list[float] | None:
        """For the judges after a resume: the sum of the update's weighted losses so far, and of their weights.

        Every rank must call this.
        """
        if not self._judges:
            return None
        total = sum(float(loss.mean()) * weight for loss, weight in self._update_losses)
        local = total, sum(weight for _, weight in self._update_losses)
        return [sum(column) for column in zip(*self._strategy.mesh.data.gather_numbers(local, "a save"), strict=True)]

    def resume_loss(self, total: float, weight: float) -> None:
        if weight:
            mean = torch.tensor(total / weight, dtype=torch.float64)
            self._update_losses = [(mean, weight / self._strategy.mesh.data.size)]

    def trained_parameters(self) -> list[Tensor]:
        held = (parameter for optimizer in self._strategy.optimizers for parameter in parameters_of(optimizer))
        return [parameter for parameter in dict.fromkeys(held) if not is_lazy(parameter)]

    def _note_bad_loss(self) -> None:
        if self.recent.records:
            self.recent.records[-1].has_bad_loss = True
        if self.stops and not self.skips and self._strategy.scaler is None:
            self._has_bad_loss = True
            self._strategy.mesh.data.raise_flag(Flag.NON_FINITE)

    def _stop(self, message: str, step: int | None = None) -> NoReturn:
        self.faulty_step = self._progress.global_step + 1 if step is None else step
        raise NonFiniteError(message)

    def _stop_skipping(self) -> None:
        if self.stops:
            self._stop(
                f"The last {self.skipped_in_a_row} updates, up to step {self._progress.global_step}, were all skipped "
                "for a loss or gradient that is not finite, so the run trains nothing. Mend the cause, or resume from "
                "an earlier checkpoint with a lower learning rate."
            )

    def _take_excerpts(self) -> None:
        self.excerpts = WeightExcerpts(self._strategy, self.trained_parameters(), self._progress.global_step)
        self._excerpts_due = self._progress.logger_step + _STEPS_BETWEEN_EXCERPTS

    def _have_weights_moved(self) -> bool:
        in_module = set(self._module.parameters())
        weights = [parameter for parameter in self.trained_parameters() if parameter in in_module]
        now = WeightExcerpts(self._strategy, weights, self._progress.global_step)
        return self.excerpts is not None and now.differs_from(self.excerpts)

    def _is_update_finite(self, optimizer: Optimizer) -> bool:
        """On all ranks."""
        strategy = self._strategy
        # Under loss scaling, the scaler looks at the gradients and skips the update.
        gradients = strategy.gradients(optimizer) if strategy.scaler is None else []
        is_finite = all_finite([*gradients, *self._pending_losses, *_statistics(*self._norms.values())])
        self._forget_pending()
        return not strategy.mesh.world.any(not is_finite, "an optimizer step")

    def _weights_are_finite(self) -> bool:
        watched = [parameter for parameter in self.trained_parameters() if parameter not in self._exempt]
        return bool(all_finite(self._strategy.local_parts(watched)))

    def _spoiled_norm(self) -> str:
        """The name of the first layer with non-finite statistics, or an empty string."""
        if not self._norms or all_finite(_statistics(*self._norms.values())):
            return ""
        return next(name for name, layer in self._norms.items() if not all_finite(_statistics(layer)))

    def _remember_buffers(self) -> None:
        if self.may_skip:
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
