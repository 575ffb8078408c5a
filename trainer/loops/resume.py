"""What a fit needs, beyond weights and optimizers, to go on exactly where it was."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fulmen.callbacks import Callback
from fulmen.data.iterable import not_exact
from fulmen.metrics import metric_objects
from fulmen.metrics.series import MetricKey, WeightedSum, merge
from fulmen.optim.pending_gradients import gradient_state, load_gradient_state
from fulmen.progress import Progress
from fulmen.strategies.common import rng
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.torch_private import persistent_buffers
from fulmen.strategies.common.user_code import overrides
from fulmen.utilities import rank_zero_info

if TYPE_CHECKING:
    from fulmen.loops.run import Run


def switches(module: nn.Module) -> dict[str, bool]:
    """Which parameters are trained, and which layers are in training mode."""
    flags = {f"requires_grad {plain_name(name)}": each.requires_grad for name, each in module.named_parameters()}
    return flags | {f"training {plain_name(name)}": layer.training for name, layer in module.named_modules()}


def capture(run: Run) -> dict[str, Any]:
    """Every rank must call this."""
    strategy, metrics, progress = run.strategy, run.metrics, run.progress
    random_state, flags = run.before_validation or (rng.capture(strategy.device), switches(run.module))
    metrics.undo_filler()  # a hook may save before the batch has ended
    own = {
        "random": run.resumed_random_state or random_state,
        "data": run.data.state_dict(),
        "metric_objects": metric_objects.state_dict(run.module, metrics.about_to_reset(progress.epoch_ended)),
    }
    ranks = strategy.group.gather((own, metrics.training_partials()), "save_checkpoint")
    sums: dict[MetricKey, list[WeightedSum]] = {}
    for _, partials in ranks:
        for label, part in partials.items():
            sums.setdefault(label, []).extend([] if part is None else [part])
    return {
        "ranks": [theirs for theirs, _ in ranks],
        "scaler": strategy.scaler and strategy.scaler.state_dict(),
        "metrics": dict(metrics.published.callback),
        "measured_at": dict(metrics.published.measured_at),
        "sums": [(tuple(key), tuple(merge(parts, key.reduction)) if parts else None) for key, parts in sums.items()],
        "switched": {name: flag for name, flag in flags.items() if run.initial_switches.get(name, flag) != flag},
        "initial_settings": run.initial_settings,
        "groups_at_epoch_start": run.groups_at_epoch_start,
        "window": _capture_window(run),
        "inside_step": run.turn is not None and not run.before_validation and metrics.hook != "on_train_batch_end",
    }


def reduce_open_window(run: Run) -> None:
    """Bring gradients that are still each rank's own into the form in which a checkpoint holds them."""
    if run.window.weight and run.strategy.group.size > 1 and run.reduced_at != run.progress.total_batches:
        run.reduced_at = run.progress.total_batches
        with torch.enable_grad():  # the hook that saves may have turned gradients off
            run.strategy.backward(None, 0.0, run.backward, last=True)


def _capture_window(run: Run) -> dict[str, Any] | None:
    window, strategy = run.window, run.strategy
    if not (window.rounds or run.has_unused_gradients):
        return None
    reduce_open_window(run)
    return {
        "batches": window.rounds * strategy.group.size,
        "weight": window.weight,
        "divisor": window.divisor,
        "scale": strategy.gradient_scale,
        "gradients": gradient_state(strategy),
    }


def restore(run: Run, checkpoint: dict[str, Any]) -> None:
    strategy, progress, own = run.strategy, run.progress, checkpoint.get("fulmen", {})
    rank, size = strategy.group.rank, strategy.group.size
    saved = Progress(**own["progress"]) if "progress" in own else _foreign_progress(checkpoint, size)
    vars(progress).update(vars(saved))  # in place, for the Trainer holds the same object
    progress.batches_done = math.ceil(progress.position / size)
    if strategy.scaler is not None and (scaler := own.get("scaler") or checkpoint.get("MixedPrecision")):
        strategy.scaler.load_state_dict(scaler)
    if "ranks" not in own:
        rank_zero_info("The checkpoint holds no random state and no data order, so this resume is not exact.")
        return

    if own.get("inside_step"):
        not_exact(
            "the checkpoint was saved in the middle of a training step, so that batch or its update may be left out. "
            "Save in on_train_batch_end or between batches"
        )
    ranks = own["ranks"]
    if len(ranks) != size:
        rank_zero_info(
            f"The checkpoint comes from {len(ranks)} process(es) and this run has {size}. "
            "It goes on with the same data, but with other random draws."
        )
    run.resumed_random_state = ranks[rank]["random"] if rank < len(ranks) else None
    run.data.load_state_dict(ranks[rank % len(ranks)]["data"], same_ranks=len(ranks) == size)
    metric_objects.load_state_dicts(run.module, [each["metric_objects"] for each in ranks[rank::size]], strategy.device)

    published = run.metrics.published
    published.callback.update(own["metrics"])
    published.measured_at.update(own["measured_at"])
    published.names.update(published.callback)
    for fields, part in own["sums"] if rank == 0 and not progress.epoch_ended else ():
        run.metrics.resume(MetricKey(*fields), part and WeightedSum(*part))

    _apply_switches(run.module, own["switched"])
    run.groups_at_epoch_start = own["groups_at_epoch_start"]
    if window := own["window"]:
        run.window.rounds = math.ceil(window["batches"] / size)
        run.window.weight, run.window.divisor = window["weight"], window["divisor"]
        run.has_unused_gradients, run.reduced_at = strategy.manual, progress.total_batches
        strategy.exchange(0)  # so that it knows of layers which were unfrozen just above
        load_gradient_state(strategy, window["gradients"], window["scale"])


def _apply_switches(module: nn.Module, switched: dict[str, bool]) -> None:
    """Only what the run itself had changed, so that a script may still freeze other layers than before."""
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(switched.get(f"requires_grad {plain_name(name)}", parameter.requires_grad))
    for name, layer in module.named_modules():
        layer.training = switched.get(f"training {plain_name(name)}", layer.training)


def _foreign_progress(checkpoint: dict[str, Any], ranks: int) -> Progress:
    """The counters of a checkpoint that Lightning wrote."""
    loop, step = checkpoint.get("loops", {}).get("fit_loop"), checkpoint.get("global_step", 0)
    if loop is None:
        return Progress(checkpoint.get("epoch", 0), step, logger_step=step, epoch_ended=step > 0)
    epochs, batches = loop["epoch_progress"]["current"], loop["epoch_loop.batch_progress"]
    progress = Progress(epochs["processed"], step, total_batches=batches["total"]["processed"])
    progress.logger_step = loop["epoch_loop.state_dict"].get("_batches_that_stepped", step)
    if epochs["started"] > epochs["processed"]:  # saved inside a batch or its validation, before Lightning counts it
        progress.logger_step += 1
        progress.position, progress.is_last_batch = batches["current"]["processed"] * ranks, batches["is_last_batch"]
    return progress


@contextmanager
def repeating_epoch_start(run: Run) -> Iterator[None]:
    """After a resume inside an epoch, `on_train_epoch_start` runs again, to set what no checkpoint holds.

    What it does to state that the checkpoint does hold has been done once already, and so is undone.
    """
    trainer, module = run.trainer, run.module
    callbacks = [each for each in trainer.callbacks if overrides(each, "on_train_epoch_start", Callback)]
    owners = [*callbacks, *(config.scheduler for config in trainer.lr_scheduler_configs), trainer.datamodule]
    states = [(owner, copy.deepcopy(owner.state_dict())) for owner in owners if owner is not None]
    groups = [[(group, dict(group)) for group in optimizer.param_groups] for optimizer in trainer.optimizers]
    buffers = [(buffer, buffer.clone()) for buffer in persistent_buffers(module)]
    flags = switches(module)
    for optimizer, count in zip(trainer.optimizers, run.groups_at_epoch_start, strict=False):
        del optimizer.param_groups[count:]  # the hook may be what added them
    run.metrics.enter_batch(None, None, 0, is_filler=True)
    yield
    run.metrics.leave_batch()
    for optimizer, saved in zip(trainer.optimizers, groups, strict=True):
        optimizer.param_groups[:] = [group for group, _ in saved]
        for group, settings in saved:
            group.update(settings)
    for owner, state in states:
        if state:
            owner.load_state_dict(state)
    for buffer, before in buffers:
        buffer.data.copy_(before)
    _apply_switches(module, {name: flag for name, flag in flags.items() if run.initial_switches.get(name) != flag})
