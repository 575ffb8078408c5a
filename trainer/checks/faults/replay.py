"""Running `training_step` and its backward pass again, so that nothing is logged, stepped or left changed.

All ranks run each replay together and then exchange its result. So a step may communicate as it always does.
"""

from __future__ import annotations

import copy
import dataclasses
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from fulmen.checks.faults.layers import Trace, Tracer, nonfinite_kinds
from fulmen.checks.faults.state import ObjectState
from fulmen.checks.signatures import step_arguments
from fulmen.metrics.latest import LatestMetrics
from fulmen.metrics.recorder import Metrics
from fulmen.strategies.common import rng
from fulmen.strategies.common.tree import map_batch, move_to_device
from fulmen.strategies.engine.scaler import all_finite, stored_values
from fulmen.strategies.engine.steppers.methods import intercepted

if TYPE_CHECKING:
    from fulmen.loops.parts import Session

TAG = "a replay"
_MOST_SECONDS = 120.0


class Batch(NamedTuple):
    """A batch as `training_step` got it, and what else that step depended on."""

    data: Any
    batch_idx: int
    step: int
    random_state: dict[str, Tensor]


class Outcome(NamedTuple):
    """All but the trace is the same on every rank."""

    is_finite: bool
    #: What the step raised on some rank, if anything.
    error: str | None
    trace: Trace


class Replayer:
    """For use inside `replaying`. Under manual optimization it stands in for the Updater."""

    def __init__(self, session: Session, catches_errors: bool) -> None:
        self._caught = Exception if catches_errors else ()
        self._session = session
        self._strategy = session.strategy
        self._metrics = Metrics(session.module, session.strategy, session.progress, LatestMetrics())
        self._state = ObjectState(session.module)
        self._tracer = Tracer()
        self._has_bad_gradient = False
        timeout = session.strategy.timeout  # The watchdog sees no progress meanwhile.
        self._deadline = time.monotonic() + min(
            _MOST_SECONDS, timeout.total_seconds() / 4 if timeout else _MOST_SECONDS
        )
        #: If set, a gradient with a larger element counts as not finite.
        self.gradient_limit: float | None = None
        #: The same on every rank.
        self.has_time = True

    def run(self, batch: Batch, is_traced: bool = False) -> Outcome:
        """Every rank must call this."""
        session, strategy = self._session, self._strategy
        self._tracer, self._has_bad_gradient = Tracer(), False
        self._clear_gradients()
        data = move_to_device(map_batch(batch.data, Tensor, torch.clone), strategy.device)  # The step may write to it.
        self._tracer.trace.in_batch = nonfinite_kinds(data)
        self._metrics.enter_batch(data, None, 0, is_filler=False)
        session.progress.global_step = batch.step - 1
        set_random_state(batch.random_state, strategy.device)
        try:
            with self._tracer.watching(session.module) if is_traced else nullcontext():
                error = self._forward_and_backward(data, batch.batch_idx)
        finally:
            self._state.restore()
        is_bad = self._has_bad_gradient or self._tracer.trace.has_bad_loss
        self._clear_gradients()
        reports = strategy.mesh.world.gather_numbers([is_bad, time.monotonic() > self._deadline], TAG)
        self.has_time = not any(is_late for _, is_late in reports)
        return Outcome(not any(is_bad for is_bad, _ in reports), error, self._tracer.trace)

    def _forward_and_backward(self, data: Any, index: int) -> str | None:
        strategy, step = self._strategy, self._session.module.training_step
        if strategy.manual:
            strategy.exchange(1.0)
        outputs = error = None
        try:
            with self._metrics.in_hook("training_step"):
                outputs = strategy.run_step(step, *step_arguments(step, several_loaders=False)((data, index, 0)))
        except self._caught as raised:  # A part of a batch may not suit the step.
            error = f"{type(raised).__name__}: {raised}"
        error = next(filter(None, strategy.mesh.world.gather(error, "the end of a replayed step")), None)
        if error is None and not strategy.manual:
            self._automatic_backward(outputs)
        self._look_at_gradients()
        return error

    def _automatic_backward(self, outputs: Any) -> None:
        strategy, loss, counts = self._strategy, outputs, outputs is not None
        if isinstance(outputs, Mapping):
            loss, counts = outputs["loss"], bool(outputs.get("num_items", 1))
        if not strategy.exchange(float(counts)):
            return
        with self._tracer.backward_of(loss if counts else None):
            strategy.backward(loss, counts / self._loss_scale(), self._session.module.backward, last=True)

    def _loss_scale(self) -> float:
        """It is divided out, since an overflow that only the scale causes is no fault."""
        return 1.0 if self._strategy.scaler is None else self._strategy.scaler.get_scale()

    def _look_at_gradients(self) -> None:
        gradients = [stored_values(gradient) for gradient in self._strategy.gradients(*self._strategy.optimizers)]
        self._has_bad_gradient |= not all_finite(gradients)
        if self.gradient_limit is not None:
            largest = (float(gradient.abs().max()) for gradient in gradients if gradient.numel())
            self._has_bad_gradient |= any(value > self.gradient_limit for value in largest)

    def _clear_gradients(self) -> None:
        for optimizer in self._strategy.optimizers:
            optimizer.zero_grad()
        self._session.module.zero_grad()

    # What the module calls on the Updater

    def manual_backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        backward = self._session.module.backward
        with self._tracer.backward_of(loss):
            self._strategy.manual_backward(loss / self._loss_scale(), lambda scaled: backward(scaled, *args, **kwargs))

    def manual_step(self, optimizer: Any, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        loss = closure() if callable(closure) else None
        self._look_at_gradients()
        return loss

    step_with_closure = manual_step


@contextmanager
def replaying(session: Session, catches_errors: bool = True) -> Iterator[Replayer]:
    """Afterwards the parameters have no gradients. Every rank must enter it."""
    trainer, strategy, progress = session.trainer, session.strategy, session.progress
    strategy.is_filler_batch = False
    strategy.begin_batch(None)
    replayer: Any = Replayer(session, catches_errors)
    data = copy.copy(session.data)
    data.batch = None
    with ExitStack() as stack:
        stack.enter_context(rng.isolated(strategy.device))
        stack.enter_context(torch.enable_grad())
        if "torch._dynamo" in sys.modules:  # Compiled layers would ignore the hooks, or compile again for them.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for optimizer in strategy.optimizers:  # A manual step may use the bare ones.
            stack.enter_context(intercepted(optimizer, "step", replayer.manual_step))
        for config in trainer.lr_scheduler_configs if strategy.manual else ():
            if hasattr(config.scheduler, "step"):
                stack.enter_context(intercepted(config.scheduler, "step", lambda *args, **kwargs: None))
        stack.callback(setattr, progress, "global_step", progress.global_step)
        stack.callback(setattr, trainer, "should_stop", trainer.should_stop)
        stack.callback(setattr, trainer.state, "stage", trainer.state.stage)  # A validation pass begins with a check.
        trainer.state.stage = "train"
        stack.callback(setattr, trainer, "_session", session)
        trainer._session = dataclasses.replace(session, updater=replayer, metrics=replayer._metrics, data=data)
        yield replayer


def set_random_state(state: dict[str, Tensor], device: torch.device) -> None:
    rng.restore(rng.capture(device) | state, device)
