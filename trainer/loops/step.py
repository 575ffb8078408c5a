"""One training step, in its three forms: automatic, inside the optimizer's closure, and manual."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fulmen.data.iterable import RankBatch
from fulmen.loops.forward import TrainingForward
from fulmen.loops.parts import Session
from fulmen.optim.proxy import ModuleOptimizer
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.optimizers import clear_gradients


def automatic_step(
    session: Session, forward: TrainingForward, batch: RankBatch, ends_update: bool, in_closure: bool = False
) -> Any:
    """Forward and backward; and, after the last micro-batch of an update, clip, step and schedule."""
    updater, optimizer = session.updater, forward.optimizer()
    if updater.accumulation.micro_batches == 0 and not session.hooks.clears_late:
        clear_gradients(optimizer)  # Before the forward pass, so that old gradients and activations never coexist.

    outputs = None
    if forward.begin(batch):  # A rank that is out of data may sit the step out.
        outputs = session.strategy.run_step(forward.training_step, *forward.arguments((batch.data, batch.index, 0)))
    outputs = forward.end(batch, outputs)

    loss, weight = forward.loss_and_weight(batch, outputs)
    if updater.accumulation.micro_batches == 0 and session.hooks.clears_late:
        _zero_grad_with_hooks(session, batch, optimizer)
    session.stop.announce()
    updater.backward(loss, forward.micro_batch(batch, outputs, weight, ends_update))

    if ends_update:
        session.data.seed("update", session.progress.global_step)
    if ends_update and not in_closure:
        moved = updater.step(optimizer)  # Unscale, hook, clip, step.
        session.schedulers.step("step", only_if=moved)
    return outputs


def closure_step(session: Session, forward: TrainingForward, batch: RankBatch) -> Any:
    """The last micro-batch of an update, when the optimizer or the module's `optimizer_step` calls for it."""
    module, updater = session.module, session.updater
    has_earlier_batches = updater.accumulation.micro_batches > 0
    rewind = updater.begin_closure_update()
    all_outputs: list[Any] = []

    def closure() -> Tensor | None:
        if all_outputs and has_earlier_batches:
            raise ConfigurationError("The optimizer evaluates the loss repeatedly. Use accumulate_grad_batches=1.")
        rewind()
        session.data.seed("step", session.progress.epoch, batch.index)  # `optimizer_step` may have drawn since.
        if session.hooks.may_write_after_forward:  # That covers `optimizer_step`, which runs before this too.
            session.strategy.sync_weights()
        all_outputs.append(automatic_step(session, forward, batch, ends_update=True, in_closure=True))
        loss, _ = forward.loss_and_weight(batch, all_outputs[-1])
        return updater.shared_loss(loss)

    optimizer = ModuleOptimizer(forward.optimizer(), updater.step_with_closure, module.toggled_optimizer)
    module.optimizer_step(session.progress.epoch, session.data.index_for_optimizer(batch), optimizer, closure)
    if not all_outputs:
        raise ConfigurationError(
            "optimizer_step did not call its closure, so training_step never ran. "
            "Call optimizer.step(closure=optimizer_closure)."
        )
    session.schedulers.step("step", only_if=updater.end_update())
    return all_outputs[-1]


def manual_step(session: Session, forward: TrainingForward, batch: RankBatch) -> Any:
    """The module runs the backward passes and steps the optimizers itself, so every rank must take part."""
    session.updater.begin_manual_batch(0 if batch.is_filler else batch.size or 1)
    outputs = None
    if forward.begin(batch):
        outputs = session.strategy.run_step(forward.training_step, *forward.arguments((batch.data, batch.index, 0)))
    session.updater.end_manual_batch()
    return forward.end(batch, outputs)


def review_step(session: Session) -> None:
    """After one of a fit's first batches, and after one whose update was skipped."""
    guard = session.guard
    if guard.idle.is_watching and session.updater.accumulation.micro_batches == 0:
        guard.idle.end_update()
    if guard.skipped:
        from fulmen.checks.faults.report import warn_of_skip

        session.metrics.leave_out_update()
        warn_of_skip(session, *guard.skipped)
        guard.end_skipped_batch()


def outputs_for_hooks(outputs: Any, accumulate: int) -> Any:
    """As in Lightning: a dict, whose loss is detached and divided by the number of accumulated batches."""
    if isinstance(outputs, Tensor):
        return {"loss": outputs.detach() if accumulate == 1 else outputs.detach() / accumulate}
    if isinstance(outputs, Mapping) and isinstance(outputs.get("loss"), Tensor):
        return {**outputs, **outputs_for_hooks(outputs["loss"], accumulate)}
    return {} if outputs is None else outputs


def _zero_grad_with_hooks(session: Session, batch: RankBatch, optimizer: Optimizer) -> None:
    session.hooks.call("on_before_zero_grad", optimizer)
    session.module.optimizer_zero_grad(session.progress.epoch, session.data.index_for_optimizer(batch), optimizer)
