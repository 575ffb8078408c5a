"""One training step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fulmen.optim.config import TrackedOptimizer, prepare_gradients
from fulmen.optim.schedulers import step_schedulers
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.tree import move_to_device

if TYPE_CHECKING:
    from fulmen.data.iterable import RankBatch
    from fulmen.loops.run import Run


def automatic_step(run: Run, turn: RankBatch, closes: bool, *, update: bool = True) -> Any:
    """Forward and backward; and, if the batch `closes` its window, clip, step and schedule."""
    strategy, hooks, window, optimizer = run.strategy, run.hooks, run.window, run.trainer.optimizers[0]
    accumulate = run.trainer.accumulate_grad_batches
    if window.rounds == 0 and not run.clears_late:
        optimizer.zero_grad()  # before the forward pass, so that old gradients and activations never coexist

    outputs = None
    if begin_step(run, turn):
        outputs = strategy.run_step(run.step, *run.step_arguments((turn.data, turn.index, 0)))
    outputs = end_step(run, turn, outputs)
    loss, weight = loss_and_weight(run, turn, outputs)

    if window.rounds == 0 and run.clears_late:
        hooks.call("on_before_zero_grad", optimizer)
        run.module.optimizer_zero_grad(run.progress.epoch, turn.index, optimizer)

    correction = window.add(strategy.exchange(weight), accumulate, closes)
    if correction != 1:
        strategy.scale_gradients(correction)
    if weight:
        run.guard.note(loss)
    if window.weight:
        if weight and "on_before_backward" in hooks:
            hooks.call("on_before_backward", loss / accumulate)
        # The strategy averages over the ranks, so each rank's share is multiplied by their number.
        strategy.backward(loss, weight * strategy.group.size / window.divisor, run.backward, closes)
        hooks.call("on_after_backward")

    if closes and update:
        prepare_gradients(run, optimizer)
        moved = window.weight > 0 and run.optimizer_step(optimizer)
        count_update(run, moved)
    return outputs


def count_update(run: Run, moved: bool) -> None:
    run.window.clear()
    run.progress.global_step += 1
    run.progress.logger_step += 1
    run.weights_moved = moved
    if moved and run.scheduled:
        step_schedulers(run, "step")


def closure_step(run: Run, turn: RankBatch) -> Any:
    """The last batch of a window, when the optimizer or the module's `optimizer_step` calls the step itself."""
    window = run.window
    results: list[Any] = []
    earlier = (window.rounds, window.weight, window.divisor)

    def closure() -> Any:
        if results and earlier[0]:
            raise ConfigurationError("The optimizer evaluates the loss repeatedly. Use accumulate_grad_batches=1.")
        window.rounds, window.weight, window.divisor = earlier
        results.append(automatic_step(run, turn, True, update=False))
        loss, weight = loss_and_weight(run, turn, results[-1])
        # A line search must see the same loss on every rank, or they would take different steps.
        parts = run.strategy.group.gather((loss.detach(), weight) if weight else None, "a closure")
        total = sum(part[1] for part in parts if part)
        return sum(part[0].to(run.strategy.device) * (part[1] / total) for part in parts if part) if total else None

    optimizer = TrackedOptimizer(run.trainer.optimizers[0], run)
    run.metrics.hook, run.weights_moved = "training_step", True
    run.module.optimizer_step(run.progress.epoch, turn.index, optimizer, closure)
    if not results:
        raise ConfigurationError(
            "optimizer_step did not call its closure, so training_step never ran. "
            "Call optimizer.step(closure=optimizer_closure)."
        )
    count_update(run, run.weights_moved)
    return results[-1]


def manual_step(run: Run, turn: RankBatch) -> Any:
    """The module runs the backward passes and steps the optimizers itself, so every rank must take part."""
    strategy, outputs, steps_before = run.strategy, None, run.progress.global_step
    strategy.exchange((turn.size or 1) if not turn.is_filler else 0)
    if begin_step(run, turn):
        outputs = strategy.run_step(run.step, *run.step_arguments((turn.data, turn.index, 0)))
    run.progress.logger_step += 1
    run.has_unused_gradients = run.progress.global_step == steps_before
    return end_step(run, turn, outputs)


def begin_step(run: Run, turn: RankBatch) -> bool:
    """Whether this rank runs `training_step`. A collate function may give None for a batch that it could not load."""
    run.metrics.hook = "training_step"
    return (
        run.strategy.group.size == 1 or run.filler_vote.begin(turn.is_filler, turn.filler_source_rank is not None)
    ) and turn.data is not None


def end_step(run: Run, turn: RankBatch, outputs: Any) -> Any:
    """Bring a rank that sat the step out up to date with whatever the step changed. Returns the outputs for hooks."""
    group = run.strategy.group
    if group.size == 1:
        return outputs
    run.filler_vote.end()
    if turn.filler_source_rank is None or run.filler_vote.all_ran:
        return outputs
    groups = [group for optimizer in run.trainer.optimizers for group in optimizer.param_groups]
    settings = [{key: value for key, value in group.items() if key != "params"} for group in groups]
    lent_outputs, lent_settings = group.broadcast((outputs, settings), turn.filler_source_rank, "catching up")
    group.broadcast_tensors(run.strategy.replicated_tensors(), turn.filler_source_rank)
    if not turn.is_filler:
        return outputs
    for own, lent in zip(groups, lent_settings, strict=True):
        own.update(lent)
    return move_to_device(lent_outputs, run.strategy.device)


def loss_and_weight(run: Run, turn: RankBatch, outputs: Any) -> tuple[Any, float]:
    """The loss to run backward on, if any, and what it weighs in the update."""
    if outputs is None:
        return None, 0
    loss, weight = (outputs, turn.size or 1) if isinstance(outputs, Tensor) else _read_outputs(outputs, turn.size or 1)
    if not turn.is_filler and weight:
        return loss, weight
    # A backward pass that communicates needs every rank, also one whose loss counts for nothing.
    return loss if run.filler_vote.communicates and run.filler_vote.all_ran and run.strategy.group.size > 1 else None, 0


def _read_outputs(outputs: Any, default_weight: float) -> tuple[Tensor, float]:
    if not isinstance(outputs, Mapping) or not isinstance(outputs.get("loss"), Tensor):
        kind = (
            f"a dict with the keys {list(outputs)}" if isinstance(outputs, Mapping) else f"a {type(outputs).__name__}"
        )
        raise ConfigurationError(f'training_step returned {kind}. Return the loss tensor, {{"loss": tensor}} or None.')
    weight = float(outputs.get("num_items", default_weight))
    if not 0 <= weight < float("inf"):
        raise ConfigurationError(
            f"training_step returned num_items={weight}. Give the count that the loss is a mean over."
        )
    return outputs["loss"], weight


def outputs_for_hooks(run: Run, outputs: Any) -> Any:
    """As in Lightning: a dict, whose loss is detached and divided by the number of accumulated batches."""
    if isinstance(outputs, Tensor):
        accumulate = run.trainer.accumulate_grad_batches
        return {"loss": outputs.detach() if accumulate == 1 else outputs.detach() / accumulate}
    if isinstance(outputs, Mapping) and isinstance(outputs.get("loss"), Tensor):
        return {**outputs, **outputs_for_hooks(run, outputs["loss"])}
    return {} if outputs is None else outputs
