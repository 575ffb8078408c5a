"""What a checkpoint holds, and putting it back. The content is the same under every strategy."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fulmen import randomness
from fulmen.callbacks import Callback
from fulmen.checkpoint_io import PathLike, load_checkpoint
from fulmen.hparams import HasHyperparameters
from fulmen.plain import Plain
from fulmen.progress import Progress
from fulmen.series import Label, Partial, merge
from fulmen.strategies.errors import ConfigurationError
from fulmen.strategies.shards import consolidate
from fulmen.utilities import rank_zero_info

if TYPE_CHECKING:
    from fulmen.run import Run
    from fulmen.trainer import Trainer


@contextmanager
def live_weights(trainer: Trainer) -> Iterator[None]:
    with ExitStack() as stack:
        for callback in trainer.callbacks:
            stack.enter_context(callback._while_saving())
        yield


def build(trainer: Trainer, weights_only: bool) -> dict[str, Any]:
    """The checkpoint as it stands. Every rank must call this."""
    module, strategy, datamodule = trainer.lightning_module, trainer.strategy, trainer.datamodule
    strategy.group.gather(None, "save_checkpoint")
    checkpoint: dict[str, Any] = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "state_dict": strategy.module_state(),
        "fulmen": {},
    }
    if not weights_only:
        checkpoint["callbacks"] = {each.state_key: state for each in trainer.callbacks if (state := each.state_dict())}
        checkpoint |= trainer.optimizers_of_workers or {
            "optimizer_states": [strategy.optimizer_state(optimizer) for optimizer in trainer.optimizers],
            "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        }
        is_training = trainer.run is not None and trainer.run.is_placed and trainer.state.fn == "fit"
        checkpoint["fulmen"] = {
            "progress": dataclasses.asdict(trainer.progress),
            **(resume_state(trainer.run) if is_training and trainer.run else trainer.resume_state),
        }
    for owner, prefix in ((module, ""), (datamodule, "datamodule_")):
        if owner is not None and owner.hparams:
            left_out = unstorable_hyperparameters(owner)
            checkpoint[f"{prefix}hparams_name"] = owner.hparams_name
            checkpoint[f"{prefix}hyper_parameters"] = {k: v for k, v in owner.hparams.items() if k not in left_out}
            checkpoint["fulmen"][f"{prefix}unstored_hparams"] = sorted(left_out)
    if datamodule is not None and (state := datamodule.state_dict()):
        checkpoint[type(datamodule).__qualname__] = state
    checkpoint = consolidate(checkpoint, strategy.group)
    for callback in [] if weights_only else trainer.callbacks:
        callback.on_save_checkpoint(trainer, module, checkpoint)
    module.on_save_checkpoint(checkpoint)
    return checkpoint


def resume_state(run: Run) -> dict[str, Any]:
    """What lives in the run and in each rank, and is needed to go on from here. Every rank must call this."""
    strategy, published = run.strategy, run.metrics.published
    random_state = run.resumed_random_state or run.training_random_state or randomness.capture(strategy.device)
    ranks = strategy.group.gather((random_state, run.metrics.training_partials()), "save_checkpoint")
    sums: dict[Label, list[Partial]] = {}
    for _, partials in ranks:
        for label, part in partials.items():
            sums.setdefault(label, []).append(part)
    return {
        "random": [state for state, _ in ranks],
        "data": run.data.state_dict(),
        "scaler": strategy.scaler and strategy.scaler.state_dict(),
        "metrics": {name: value for name, value in published.callback.items() if name in published.measured_at},
        "measured_at": dict(published.measured_at),
        "sums": [(tuple(label), tuple(merge(parts, label.reduction))) for label, parts in sums.items()],
    }


def unstorable_hyperparameters(owner: HasHyperparameters) -> dict[str, str]:
    """The hyperparameters that only pickle could store, and the types that stand in the way."""
    return {where[0]: kind for where, kind in Plain(dict(owner.hparams)).unsafe.items() if where}


def find_and_load(trainer: Trainer, ckpt_path: PathLike | None, weights_only: bool | None) -> dict[str, Any] | None:
    if ckpt_path in ("best", "last"):
        ckpt_path = trainer.strategy.broadcast(_best(trainer) if ckpt_path == "best" else _last(trainer))
    trainer.ckpt_path = None if ckpt_path is None else os.fspath(ckpt_path)
    if ckpt_path is None:
        return None
    rank_zero_info(f"Loading {trainer.ckpt_path}")
    return load_checkpoint(ckpt_path, weights_only=weights_only)


def _best(trainer: Trainer) -> str:
    callback = trainer.checkpoint_callback
    if callback is None or not callback.best_model_path:
        raise ConfigurationError(
            'ckpt_path="best", but this Trainer has saved no checkpoint. Give a path, or pass the module to use its '
            "present weights."
        )
    return callback.best_model_path


def _last(trainer: Trainer) -> str | None:
    folders = {Path(callback.dirpath) for callback in trainer.checkpoint_callbacks if callback.dirpath}
    paths = [path for folder in folders for path in folder.rglob("*.ckpt") if path.exists()]
    if paths:
        return str(max(paths, key=lambda path: path.stat().st_mtime_ns))
    if trainer.state.fn != "fit":
        raise ConfigurationError('ckpt_path="last", but there is no checkpoint yet. Give a path.')
    rank_zero_info('ckpt_path="last", but there is no checkpoint yet. Starting afresh.')
    return None


def restore_module_and_callbacks(run: Run, checkpoint: dict[str, Any]) -> None:
    trainer, module, datamodule = run.trainer, run.module, run.trainer.datamodule
    run.strategy.load_module_state(checkpoint["state_dict"], module.strict_loading)
    if datamodule is not None and type(datamodule).__qualname__ in checkpoint:
        datamodule.load_state_dict(checkpoint[type(datamodule).__qualname__])
    for callback in trainer.callbacks:
        callback.on_load_checkpoint(trainer, module, checkpoint)
    # Evaluating an older checkpoint must not make ModelCheckpoint forget the newer ones.
    load_callbacks([each for each in trainer.callbacks if trainer.state.fn == "fit" or not each.runs_last], checkpoint)


def load_callbacks(callbacks: list[Callback], checkpoint: dict[str, Any]) -> None:
    for callback in callbacks:
        if state := checkpoint.get("callbacks", {}).get(callback.state_key):
            callback.load_state_dict(state)


def restore_training(run: Run, checkpoint: dict[str, Any]) -> None:
    trainer, strategy, own = run.trainer, run.strategy, checkpoint.get("fulmen", {})
    if trainer.state.fn != "fit":
        return
    for key, present in (("optimizer_states", trainer.optimizers), ("lr_schedulers", trainer.lr_scheduler_configs)):
        if len(checkpoint.get(key, [])) != len(present):
            raise ConfigurationError(
                f"{trainer.ckpt_path} holds {len(checkpoint.get(key, []))} {key}, and this run has {len(present)}, "
                "so it cannot be resumed. To start anew from its weights, use load_from_checkpoint."
            )
    for optimizer, state in zip(trainer.optimizers, checkpoint["optimizer_states"], strict=True):
        strategy.load_optimizer_state(optimizer, state)
    for config, state in zip(trainer.lr_scheduler_configs, checkpoint.get("lr_schedulers", []), strict=True):
        config.scheduler.load_state_dict(state)
    load_progress(run.progress, checkpoint)
    run.progress.batches_done = math.ceil(run.progress.position / strategy.group.size)
    run.is_resumed = True
    if strategy.scaler is not None and own.get("scaler"):
        strategy.scaler.load_state_dict(own["scaler"])
    run.data.resumed = own.get("data", [])
    if strategy.group.rank < len(own.get("random", [])):
        run.resumed_random_state = own["random"][strategy.group.rank]
    published = run.metrics.published
    published.callback.update(own.get("metrics", {}))
    published.measured_at.update(own.get("measured_at", {}))
    published.names.update(published.callback)
    if strategy.group.rank == 0 and not run.progress.epoch_ended:
        for fields, part in own.get("sums", []):
            run.metrics.resume(Label(*fields), Partial(*part))


def load_progress(progress: Progress, checkpoint: dict[str, Any]) -> None:
    """A checkpoint without Fulmen's own counters, such as Lightning's, is taken as saved at an epoch's end."""
    step = checkpoint.get("global_step", 0)
    foreign = {"epoch": checkpoint.get("epoch", 0), "global_step": step, "logger_step": step, "epoch_ended": step > 0}
    vars(progress).update(vars(Progress(**checkpoint.get("fulmen", {}).get("progress", foreign))))
