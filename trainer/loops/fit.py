"""The epochs of a fit, and all that happens around each training step."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from fulmen.checks.findings import enforce
from fulmen.checks.signatures import step_arguments
from fulmen.checks.training import check_validation_interval
from fulmen.data.iterable import RankBatch
from fulmen.loops.evaluate import evaluate
from fulmen.loops.forward import TrainingForward
from fulmen.loops.logs import write_logs
from fulmen.loops.parts import Session
from fulmen.loops.resume import repeating_epoch_start, repeating_train_start
from fulmen.loops.step import automatic_step, closure_step, manual_step, outputs_for_hooks, review_step
from fulmen.loops.stop import save_and_exit
from fulmen.metrics import metric_objects
from fulmen.strategies.common import rng


def fit_loop(session: Session) -> None:
    trainer, progress = session.trainer, session.progress
    forward = TrainingForward(session)
    if progress.epoch_ended:  # The run was resumed from a save at an epoch's end.
        progress.next_epoch()
    progress.cut_short = False
    session.stop.start_clock()
    refresh_from_trainer(session)
    if session.data.validates and trainer.num_sanity_val_steps and not session.resume.is_resumed:
        sanity_check(session)
    trainer.state.stage = "train"
    if trainer.limit_train_batches:
        session.data.training()
    if session.stop.is_finished() and not (progress.validation_due or progress.is_last_batch):
        progress.cut_short = progress.batches_done > 0
        return
    if not session.data.postpones_validation() and len(session.data.evaluation("validation")) > 1:
        step_arguments(session.module.validation_step, several_loaders=True)  # It fails now, not after an epoch.
    enforce(check_validation_interval(trainer))

    session.data.seed("train start")
    with repeating_train_start(session) if session.resume.is_resumed else nullcontext():
        session.hooks.call("on_train_start")
    session.strategy.sync_weights()
    # What is logged outside a hook of its own, as in `backward` or `lr_scheduler_step`, counts as the step's.
    with session.metrics.in_hook("training_step"):
        while True:
            train_epoch(session, forward)
            end_epoch(session)
            if session.stop.is_finished():
                break
    session.hooks.call("on_train_end")


def train_epoch(session: Session, forward: TrainingForward) -> None:
    trainer, updater = session.trainer, session.updater
    is_automatic = session.module.automatic_optimization
    batches = begin_epoch(session)
    for batch in batches or ():
        ends_update = batch.is_last or session.data.ends_update(updater.accumulation.micro_batches)
        if not begin_batch(session, forward, batch, ends_update):
            break
        if not is_automatic:
            outputs = manual_step(session, forward, batch)
        elif ends_update and forward.uses_closure:
            outputs = closure_step(session, forward, batch)
        else:
            outputs = automatic_step(session, forward, batch, ends_update)
        session.strategy.sync_buffers()
        session.strategy.begin_batch(None)
        if session.guard.skipped or session.guard.idle.is_watching:
            review_step(session)
        if batch.is_last:
            session.schedulers.step("epoch")

        session.progress.validation_due = session.data.validates and is_validation_batch(session)
        if "on_train_batch_end" in session.hooks.listeners:
            outputs = outputs_for_hooks(outputs, trainer.accumulate_grad_batches)
            call_batch_hook(session, "on_train_batch_end", batch, outputs)
        outputs = batch.data = None  # They would stay on the device during the next step otherwise.
        if end_batch(session, ends_update):
            break
        expect_batch(session)
    else:
        if batches is not None:
            end_without_last_batch(session, forward)
    session.strategy.show_gradients()
    session.resume.leave_batches(session.progress.is_last_batch)


def refresh_from_trainer(session: Session) -> None:
    """Take up what hooks have changed on the Trainer."""
    session.hooks.refresh_from_trainer()
    session.data.update_has_validation()


def begin_epoch(session: Session) -> Iterator[RankBatch] | None:
    """Returns the epoch's batches that are still to run, or None if it is to stop."""
    progress, data = session.progress, session.data
    is_resumed = progress.position > 0
    if not is_resumed:
        data.restore_between_epochs()
        session.resume.restore_random_state()
        session.resume.record_epoch_start(session.trainer.optimizers)
    refresh_from_trainer(session)
    data.reload_if_due("train")
    data.seed("epoch start", progress.epoch)
    with repeating_epoch_start(session) if progress.position else nullcontext():
        session.hooks.call("on_train_epoch_start")
    session.strategy.sync_weights()
    refresh_from_trainer(session)
    session.hooks.agree_on_writers()
    batches = session.profiler.timed_iterator("training data", data.training_batches())
    enforce(check_validation_interval(session.trainer))
    session.resume.restore_random_state()
    # After a resume, what follows the last finished batch may still be outstanding.
    if is_resumed and after_batch(session):
        return None
    session.strategy.track_parameters()
    expect_batch(session)
    return session.resume.with_saved_streams(batches, progress)


def expect_batch(session: Session) -> None:
    """Before a batch is loaded, which may use the module too. Batches of one kind make the same collectives."""
    trainer, strategy = session.trainer, session.strategy
    if strategy.mesh.data.size > 1:
        is_last = session.progress.batches_done + 1 >= trainer.num_training_batches
        ends_update = session.data.ends_update(session.updater.accumulation.micro_batches)
        strategy.begin_batch("an epoch's last" if is_last else "an update's last" if ends_update else "accumulating")


def begin_batch(session: Session, forward: TrainingForward, batch: RankBatch, ends_update: bool) -> bool:
    """Count the batch and put it on the device. False if the module asks to skip the rest of the epoch."""
    trainer, progress = session.trainer, session.progress
    progress.is_last_batch = batch.is_last
    interval = trainer.log_every_n_steps
    trainer.is_logging_step = ends_update and interval > 0 and (progress.logger_step + 1) % interval == 0
    if session.guard.may_skip:
        session.metrics.mark(begins_update=not (session.updater.has_pending_gradients and progress.batches_done))
    loaded = batch.data
    session.data.enter_training_batch(batch)
    answer = None
    if "on_train_batch_start" in session.hooks.listeners and batch.data is not None:
        answer = call_batch_hook(session, "on_train_batch_start", batch)
    if session.hooks.may_write_before_forward:
        session.strategy.announce_new_parameters()
        session.strategy.sync_weights()
        session.strategy.track_announced_parameters()
    if forward.may_skip_epoch and session.strategy.mesh.world.any(answer == -1, "on_train_batch_start"):
        skip_rest_of_epoch(session, forward, batch)
        return False
    session.data.count_as_done(batch)
    session.data.seed("step", progress.epoch, batch.index)
    session.guard.recent.add(progress.global_step + 1, batch, loaded, trainer.accumulate_grad_batches)
    return True


def call_batch_hook(session: Session, name: str, batch: RankBatch, *outputs: Any) -> Any:
    """As in the step, the strategy's collectives leave out a rank that holds a filler."""
    session.strategy.is_filler_batch = batch.is_filler
    answer = session.hooks.call(name, *outputs, batch.data, batch.index)
    session.strategy.is_filler_batch = False
    return answer


def skip_rest_of_epoch(session: Session, forward: TrainingForward, batch: RankBatch) -> None:
    session.progress.is_last_batch = batch.is_last = True
    session.strategy.begin_batch(None)
    if session.updater.accumulation.micro_batches:  # The batches so far still make an update.
        batch.data = None
        if forward.uses_closure:
            closure_step(session, forward, batch)
        else:
            automatic_step(session, forward, batch, ends_update=True)
        review_step(session)
    session.schedulers.step("epoch")
    session.data.leave_batch()


def end_without_last_batch(session: Session, forward: TrainingForward) -> None:
    """The data has ended where no batch was known to be the last, as when a resumed epoch is shorter than it was."""
    skip_rest_of_epoch(session, forward, RankBatch(None, session.progress.batches_done, None, None, True, 0))
    session.progress.validation_due = session.data.validates and is_validation_batch(session)
    after_batch(session)


def end_batch(session: Session, ends_update: bool) -> bool:
    """Write the logs, then validate or stop if that is due. True if the epoch is to stop."""
    trainer = session.trainer
    session.data.leave_batch()
    if session.hooks.may_write_after_forward:
        session.hooks.announce_writes()
        session.strategy.announce_new_parameters()
    stops = session.stop.agree_to_stop(session.updater.weigher.is_steady and not session.hooks.may_write_after_forward)
    stops = stops and (ends_update or session.data.stops_inside_update)
    if session.hooks.may_write_after_forward:  # That exchange has told the ranks whether there is work to do.
        session.strategy.sync_announced_weights()
        session.strategy.track_announced_parameters()
    if ends_update and (trainer.is_logging_step or session.stop.is_requested or trainer.fast_dev_run):
        log_step(session)
    trainer.is_logging_step = False
    if session.stop.signal and ends_update and not stops:
        save_and_exit(trainer, session.lifecycle.saver, session.stop.signal)
    if stops and session.data.is_validation_epoch():
        session.progress.validation_due = True
    return after_batch(session) or stops


def log_step(session: Session) -> None:
    if session.trainer.loggers:
        write_logs(session, session.metrics.sync_step())
    # The check waits for the device, which costs nothing only on the CPU or just after a log has waited.
    if session.trainer.loggers or session.strategy.device.type == "cpu":
        session.guard.check()
    if session.lifecycle.saver is not None:
        session.lifecycle.saver.raise_error()


def after_batch(session: Session) -> bool:
    """What a resume does too, if the save came before it. True if the epoch is to stop."""
    trainer, progress, updater = session.trainer, session.progress, session.updater
    stops = False
    if progress.validation_due:
        validate(session)
        session.strategy.track_parameters()
        stops = session.stop.agree_to_stop()
        progress.validation_due = False
    if trainer.lr_scheduler_configs and updater.accumulation.micro_batches == 0:
        session.schedulers.step("step", on_plateau=True, only_if=updater.weights_moved)
    return stops or progress.is_last_batch or 0 <= trainer.max_steps <= progress.global_step


def end_epoch(session: Session) -> None:
    progress, metrics = session.progress, session.metrics
    session.guard.end_epoch()
    if not progress.is_last_batch:
        metrics.keep_unfinished_epoch()
    metric_objects.align_list_states(session.module, session.strategy.mesh.world, session.strategy.device)
    metrics.sync_step()
    metrics.sync_epoch()
    progress.epoch_ended = progress.is_last_batch
    session.strategy.sync_weights()
    session.data.seed("epoch end", progress.epoch, progress.position)
    session.hooks.call("on_train_epoch_end")
    metrics.sync_epoch()
    if progress.epoch_ended:
        session.schedulers.step("epoch", on_plateau=True)
    session.hooks.call("on_train_epoch_end (last)")
    results = metrics.sync_epoch()
    write_logs(session, {key.names("epoch")[0]: value for key, value in results.items() if key.logger})
    metrics.reset()
    session.strategy.sync_weights()
    if progress.epoch_ended:
        progress.next_epoch()
    else:
        progress.cut_short = True


def sanity_check(session: Session) -> None:
    session.trainer.state.stage = "sanity_check"
    with rng.isolated(session.strategy.device):
        session.hooks.call("on_sanity_check_start")
        evaluate(session, "validation")
        session.hooks.call("on_sanity_check_end")
    session.trainer.published.clear_values()
    if session.data.postpones_validation():
        session.data.forget("validation")


def validate(session: Session) -> None:
    session.trainer.state.stage = "validate"
    session.metrics.sync_step()
    session.guard.check()
    session.strategy.show_gradients()
    session.updater.reduce_pending_gradients()  # Whether or not a save follows, so that saving changes nothing.
    if not session.updater.has_pending_gradients:
        session.module.on_validation_model_zero_grad()
    with session.resume.validating():
        session.data.reload_if_due("validation")
        evaluate(session, "validation")
    session.trainer.state.stage = "train"
    session.stop.restart_validation_clock()


def is_validation_batch(session: Session) -> bool:
    """Whether `val_check_interval`, as a count or a fraction of batches, asks for a validation after this one."""
    trainer, progress = session.trainer, session.progress
    if not session.data.is_validation_epoch() or trainer.val_check_seconds < math.inf:
        return False
    interval = trainer.val_check_interval
    if isinstance(interval, float):
        if interval == 1:
            return progress.is_last_batch
        interval = max(1, int(session.data.counted_batches() * interval))
    return session.data.completes_interval(interval, across_epochs=trainer.check_val_every_n_epoch is None)
