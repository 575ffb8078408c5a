"""The epochs of a fit, and all that happens around each training step."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import nullcontext
from typing import TYPE_CHECKING

from fulmen.checks.signatures import step_arguments
from fulmen.loops import resume, stop
from fulmen.loops.evaluate import evaluate
from fulmen.loops.step import automatic_step, closure_step, manual_step, outputs_for_hooks
from fulmen.metrics import metric_objects
from fulmen.optim.schedulers import step_schedulers
from fulmen.strategies.comm import signals
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError

if TYPE_CHECKING:
    from fulmen.data.iterable import RankBatch
    from fulmen.loops.run import Run


def fit_loop(run: Run) -> None:
    trainer, progress = run.trainer, run.progress
    if progress.epoch_ended:  # resumed from a save at an epoch's end
        progress.next_epoch()
    progress.cut_short = False
    run.clock = time.monotonic() - progress.seconds
    run.validated_at = time.monotonic()
    run.follow_settings()
    if run.data.validates and trainer.num_sanity_val_steps and not run.is_resumed:
        sanity_check(run)
    trainer.state.stage = "train"
    if trainer.limit_train_batches:
        run.data.training()
    if is_finished(run) and not (progress.validation_due or progress.is_last_batch):
        progress.cut_short = progress.batches_done > 0
        return
    if len(run.data.evaluation("validation")) > 1:
        step_arguments(run.module.validation_step, several_loaders=True)  # fails now rather than after an epoch
    check_validation_interval(run)
    run.hooks.call("on_train_start")
    while True:
        train_epoch(run)
        end_epoch(run)
        if is_finished(run):
            break
    run.hooks.call("on_train_end")


def train_epoch(run: Run) -> None:
    trainer, progress, hooks = run.trainer, run.progress, run.hooks
    is_automatic = run.module.automatic_optimization
    for turn in begin_epoch(run):
        closes = turn.is_last or run.window.rounds + 1 >= trainer.accumulate_grad_batches
        if not begin_batch(run, turn, closes):
            break
        if not is_automatic:
            outputs = manual_step(run, turn)
        elif closes and run.uses_closure:
            outputs = closure_step(run, turn)
        else:
            outputs = automatic_step(run, turn, closes)
        run.strategy.sync_buffers()
        if turn.is_last and run.scheduled:
            step_schedulers(run, "epoch")

        progress.validation_due = is_validation_batch(run)
        if "on_train_batch_end" in hooks:
            hooks.call("on_train_batch_end", outputs_for_hooks(run, outputs), turn.data, turn.index)
        outputs = turn.data = None  # or they would stay on the device during the next step
        if end_batch(run, closes):
            break


def begin_epoch(run: Run) -> Iterator[RankBatch]:
    progress = run.progress
    if progress.position == 0:
        run.data.restore_between_epochs()
        run.restore_random_state()
        run.groups_at_epoch_start = [len(optimizer.param_groups) for optimizer in run.trainer.optimizers]
    run.follow_settings()
    run.data.reload_if_due("train")
    with resume.repeating_epoch_start(run) if progress.position else nullcontext():
        run.hooks.call("on_train_epoch_start")
    run.follow_settings()
    rounds = run.profiler.timed_iterator("training data", run.data.training_rounds(progress))
    check_validation_interval(run)
    run.restore_random_state()
    if progress.batches_done and after_batch(run):  # resumed: what follows the last batch may be outstanding
        return iter(())
    return rounds


def begin_batch(run: Run, turn: RankBatch, closes: bool) -> bool:
    """Count the batch and put it on the device. False if the module asks to skip the rest of the epoch."""
    trainer, progress = run.trainer, run.progress
    progress.total_batches += 1
    progress.is_last_batch = turn.is_last
    every = trainer.log_every_n_steps
    trainer.is_logging_step = closes and every > 0 and (progress.logger_step + 1) % every == 0
    run.enter_batch(turn, 0, progress.total_batches)
    answer = run.hooks.call("on_train_batch_start", turn.data, turn.index) if turn.data is not None else None
    if run.may_skip_epoch and run.strategy.group.any(answer == -1, "on_train_batch_start"):
        progress.is_last_batch = True
        if run.window.rounds:  # the batches so far still make an update
            turn.data = None
            closure_step(run, turn) if run.uses_closure else automatic_step(run, turn, True)
        step_schedulers(run, "epoch")
        run.leave_batch()
        return False
    progress.batches_done += 1
    progress.position += turn.global_batches
    return True


def end_batch(run: Run, closes: bool) -> bool:
    """Write the logs, then validate or stop if that is due. True if the epoch is to stop."""
    run.leave_batch()
    trainer = run.trainer
    stops = agree_to_stop(run)
    if closes and (trainer.is_logging_step or trainer.should_stop or trainer.fast_dev_run):
        log_step(run)
    trainer.is_logging_step = False
    if run.signal and closes and not stops:
        stop.leave(run, run.signal)
    if stops and is_validation_epoch(run):
        run.progress.validation_due = True
    return after_batch(run) or stops


def log_step(run: Run) -> None:
    if run.trainer.loggers:
        run.write_logs(run.metrics.sync_step())
    if run.trainer.loggers or run.strategy.device.type == "cpu":  # otherwise it would wait for the device
        run.guard.check()
    if run.saver is not None:
        run.saver.raise_error()


def after_batch(run: Run) -> bool:
    progress, stops = run.progress, False
    if progress.validation_due:
        validate(run)
        stops = agree_to_stop(run)
        progress.validation_due = False
    if run.scheduled and run.weights_moved and run.window.rounds == 0:
        step_schedulers(run, "step", on_plateau=True)
    return stops or progress.is_last_batch or 0 <= run.trainer.max_steps <= progress.global_step


def end_epoch(run: Run) -> None:
    progress, metrics = run.progress, run.metrics
    run.guard.check()
    metric_objects.align_list_states(run.module, run.strategy.group, run.strategy.device)
    metrics.sync_step()
    metrics.sync_epoch()
    progress.epoch_ended = progress.is_last_batch
    run.hooks.call("on_train_epoch_end")
    metrics.sync_epoch()
    if progress.epoch_ended:
        step_schedulers(run, "epoch", on_plateau=True)
    run.hooks.call("on_train_epoch_end (last)")
    results = metrics.sync_epoch()
    run.write_logs({label.names("epoch")[0]: value for label, value in results.items() if label.logger})
    metrics.reset()
    if progress.epoch_ended:
        progress.next_epoch()
    else:
        progress.cut_short = True


def sanity_check(run: Run) -> None:
    run.trainer.state.stage = "sanity_check"
    with rng.isolated(run.strategy.device):
        run.hooks.call("on_sanity_check_start")
        evaluate(run, "validation")
        run.hooks.call("on_sanity_check_end")
    run.metrics.published.clear_values()


def validate(run: Run) -> None:
    run.trainer.state.stage = "validate"
    run.metrics.sync_step()
    run.guard.check()
    resume.reduce_open_window(run)  # whether or not a save follows, so that saving changes nothing
    if run.window.rounds == 0 and not run.has_unused_gradients:
        run.module.on_validation_model_zero_grad()
    with rng.isolated(run.strategy.device) as random_state:
        run.before_validation = random_state, resume.switches(run.module)
        run.data.reload_if_due("validation")
        evaluate(run, "validation")
    run.before_validation = None
    run.trainer.state.stage = "train"
    run.validated_at = time.monotonic()


def agree_to_stop(run: Run) -> bool:
    """Settle what one rank may have decided alone, or by its clock. True if training is to stop now."""
    trainer, progress, group = run.trainer, run.progress, run.strategy.group
    now = time.monotonic()
    progress.seconds = now - run.clock
    stop = trainer.should_stop or progress.seconds >= trainer.max_seconds
    due = now - run.validated_at >= trainer.val_check_seconds
    run.signal = signals.received
    if group.size > 1:
        stop, due, run.signal = map(max, zip(*group.gather((stop, due, run.signal), "the end of a batch"), strict=True))
    trainer.should_stop = stop
    if due and is_validation_epoch(run):
        progress.validation_due = True
    return (
        stop and trainer.current_epoch >= (trainer.min_epochs or 0) and progress.global_step >= (trainer.min_steps or 0)
    )


def is_finished(run: Run) -> bool:
    trainer, progress = run.trainer, run.progress
    at_limit = 0 <= trainer.max_steps <= progress.global_step or 0 <= (trainer.max_epochs or 0) <= progress.epoch
    return at_limit or progress.cut_short or trainer.limit_train_batches == 0 or agree_to_stop(run)


def is_validation_epoch(run: Run) -> bool:
    every = run.trainer.check_val_every_n_epoch
    return run.data.validates and (every is None or (run.progress.epoch + 1) % every == 0)


def is_validation_batch(run: Run) -> bool:
    trainer, progress = run.trainer, run.progress
    if not is_validation_epoch(run) or trainer.val_check_seconds < math.inf:
        return False
    interval, length = trainer.val_check_interval, trainer.num_training_batches
    if isinstance(interval, float):
        if interval == 1:
            return progress.is_last_batch
        interval = max(1, int(length * interval))
    return (
        progress.total_batches if trainer.check_val_every_n_epoch is None else progress.batches_done
    ) % interval == 0


def check_validation_interval(run: Run) -> None:
    trainer = run.trainer
    interval, length = trainer.val_check_interval, trainer.num_training_batches
    if not run.data.validates:
        return
    if isinstance(interval, float) and interval != 1 and length == math.inf:
        raise ConfigurationError(
            f"val_check_interval={interval} is a fraction, but the loader has no length. Give a count."
        )
    if isinstance(interval, int) and interval > length and trainer.check_val_every_n_epoch is not None:
        raise ConfigurationError(
            f"val_check_interval={interval} is more than the {length} batches of an epoch, so it would never validate. "
            "Lower it, or count across epochs with check_val_every_n_epoch=None."
        )
