"""What a checkpoint holds, and putting it back. The content is the same under every strategy."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from fulmen.callbacks import Callback
from fulmen.checkpoints import frozen
from fulmen.checkpoints.io import mode_for
from fulmen.checkpoints.lazy import editable
from fulmen.checkpoints.store import store_of
from fulmen.checks.call import CHECKPOINT_PARTS
from fulmen.checks.hyperparameters import object_hyperparameters, unstorable_hyperparameters
from fulmen.loops import lightning_counters, resume
from fulmen.loops.call import CallArguments
from fulmen.loops.find_last import origin
from fulmen.loops.parts import Session
from fulmen.loops.schedulers import Schedulers
from fulmen.optim.config import built_settings
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.names import has_torch_layout, in_own_order, plain_name
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.tree import leaves
from fulmen.strategies.engine.shards import Shard, consolidate
from fulmen.utilities import rank_zero_info, rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

_ALL_BUT_SCHEDULE = [part for part in CHECKPOINT_PARTS if part != "schedule"]


# Saving


@contextmanager
def live_weights(trainer: Trainer) -> Iterator[None]:
    """Inside, the module holds the weights that are trained, even if an average had been swapped in."""
    with ExitStack() as stack:
        for callback in trainer.callbacks:
            stack.enter_context(callback._while_saving())
        yield


def build(
    trainer: Trainer, weights_only: bool, keeps_shards: bool = False, keeps_frozen: bool = True
) -> dict[str, Any]:
    """The checkpoint as it stands, whole on rank 0 unless it `keeps_shards`. Every rank must call this."""
    module, strategy, datamodule = trainer.lightning_module, trainer.strategy, trainer.datamodule
    strategy.mesh.world.gather(None, "save_checkpoint")
    checkpoint: dict[str, Any] = {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        **lightning_counters.VERSION,
        "state_dict": strategy.module_state(),
        "fulmen": origin(trainer),
    }
    if not keeps_frozen:
        if not frozen.base_of(module):  # Nothing has run yet.
            frozen.remember_base(module, checkpoint["state_dict"], strategy.mesh.world)
        if fingerprints := frozen.leave_out(module, checkpoint["state_dict"], strategy.mesh.world):
            checkpoint["fulmen"]["frozen"] = fingerprints
    if not weights_only:
        _add_training_state(trainer, checkpoint)
    for owner, prefix in ((module, ""), (datamodule, "datamodule_")):
        if owner is not None and owner.hparams:
            left_out = unstorable_hyperparameters(owner)
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_NAME] = owner.hparams_name
            if owner.hparams_name != "kwargs":  # With this, Lightning too passes an object that has attributes.
                checkpoint[owner.CHECKPOINT_HYPER_PARAMS_TYPE] = "AttributeDict"
            checkpoint[owner.CHECKPOINT_HYPER_PARAMS_KEY] = {
                name: value for name, value in owner.hparams.items() if name not in left_out
            }
            checkpoint["fulmen"][f"{prefix}unstored_hparams"] = sorted(left_out)
            if pickled := object_hyperparameters(owner).keys() - left_out.keys():
                checkpoint["fulmen"][f"{prefix}pickled_hparams"] = sorted(pickled)
            if owner.pickles_hparams:
                checkpoint["fulmen"]["pickles_hparams"] = True
            checkpoint["fulmen"][f"{prefix}unset_hparams"] = owner._unset_hparams
    if datamodule is not None and (state := datamodule.state_dict()):
        checkpoint[type(datamodule).__qualname__] = state
    if not keeps_shards:
        checkpoint = consolidate(checkpoint, strategy.mesh.world)
    if not weights_only:
        for callback in trainer.callbacks:
            callback.on_save_checkpoint(trainer, module, checkpoint)
    module.on_save_checkpoint(checkpoint)
    return checkpoint


def _add_training_state(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    checkpoint["callbacks"] = {
        callback.state_key: state for callback in trainer.callbacks if (state := callback.state_dict())
    }
    if trainer.optimizers_of_workers:
        checkpoint |= trainer.optimizers_of_workers
    else:
        checkpoint["optimizer_states"] = [
            trainer.strategy.optimizer_state(optimizer) for optimizer in trainer.optimizers
        ]
        checkpoint |= Schedulers(trainer).state_dict()
    session = trainer._session
    if session is not None and session.lifecycle.is_training:
        checkpoint["fulmen"] |= resume.capture(session)
    else:
        checkpoint["fulmen"] |= resume.with_all_ranks(trainer.resume_state, trainer.strategy.mesh.data)
    checkpoint["fulmen"]["progress"] = dataclasses.asdict(trainer.progress)
    checkpoint |= lightning_counters.training_state(trainer)


def has_nan(checkpoint: dict[str, Any], group: Group) -> bool:
    """Whether any rank's part of the weights has one. NaN often shows first as some other exception."""
    weights = checkpoint["state_dict"]
    parts = [*leaves(weights, Tensor), *(shard.rows for shard in leaves(weights, Shard))]
    is_spoiled = any(part.isnan().any() for part in parts if part is not None and not part.is_meta)
    return group.any(is_spoiled, "save_checkpoint")


# Restoring, in the order in which a session calls these


def load(trainer: Trainer, call: CallArguments) -> dict[str, Any] | None:
    """Open the requested checkpoint, and show it to the module, which is not placed yet and may still build layers."""
    path = trainer.strategy.broadcast(_best(trainer)) if call.ckpt_path == "best" else call.ckpt_path
    trainer._loaded_ckpt_path = None if path is None else os.fspath(path)
    if path is None:
        return None
    rank_zero_info(f"Loading {trainer.ckpt_path}")
    loads_optimizers = call.name == "fit" and "optimizer" in (call.restore or CHECKPOINT_PARTS)
    saved = store_of(trainer.strategy).open_checkpoint(
        path,
        call.weights_only,
        mode_for(trainer.strategy),
        loads=None if loads_optimizers else ("state_dict", "callbacks", "fulmen"),
        group=trainer.strategy.mesh.world,
        is_verified=call.is_verified,
    )
    with editable():
        trainer.lightning_module.on_load_checkpoint(saved)
    return saved


def _best(trainer: Trainer) -> str:
    callback = trainer.checkpoint_callback
    if callback is None or not callback.best_model_path:
        raise ConfigurationError(
            'ckpt_path="best", but this Trainer has saved no checkpoint. Give a path, or pass the module to use its '
            "present weights."
        )
    return callback.best_model_path


def restore_module_and_callbacks(session: Session, checkpoint: dict[str, Any], parts: Collection[str]) -> None:
    trainer, module, datamodule = session.trainer, session.module, session.trainer.datamodule
    if "weights" in parts:
        frozen.load_weights(session.strategy, checkpoint, module.strict_loading, trainer.ckpt_path)
    if "progress" in parts and datamodule is not None and type(datamodule).__qualname__ in checkpoint:
        datamodule.load_state_dict(checkpoint[type(datamodule).__qualname__])
    if "callbacks" in parts:
        with editable():
            for callback in trainer.callbacks:
                callback.on_load_checkpoint(trainer, module, checkpoint)
        # Evaluating an older checkpoint must not make ModelCheckpoint forget the newer ones.
        is_fit = trainer.state.fn == "fit"
        load_callbacks([callback for callback in trainer.callbacks if is_fit or not callback.runs_last], checkpoint)


def load_callbacks(callbacks: list[Callback], checkpoint: dict[str, Any]) -> None:
    for callback in callbacks:
        if state := checkpoint.get("callbacks", {}).get(callback.state_key):
            callback.load_state_dict(state)


def restore_training(session: Session, checkpoint: dict[str, Any], parts: Collection[str]) -> None:
    trainer = session.trainer
    if "progress" in parts:
        resume.restore_reductions(session, checkpoint)
    if "optimizer" in parts or "schedule" in parts:
        saved = _matching(trainer, checkpoint, "optimizer_states", trainer.optimizers, "weights")
        earlier = checkpoint.get("fulmen", {}).get("initial_settings") or [[] for _ in saved]
        for optimizer, state, built_with in zip(trainer.optimizers, saved, earlier, strict=True):
            _restore_optimizer(session, optimizer, state, built_with, parts)
    if "schedule" in parts:
        _matching(trainer, checkpoint, "lr_schedulers", trainer.lr_scheduler_configs, _ALL_BUT_SCHEDULE)
        session.schedulers.load_state_dict(checkpoint)
    if "progress" in parts:
        resume.restore(session, checkpoint)


def _matching(trainer: Trainer, checkpoint: dict[str, Any], key: str, present: list[Any], remedy: Any) -> list[Any]:
    """The saved states under `key`. There must be one for each of the objects that are `present`."""
    saved = checkpoint.get(key, [])
    if len(saved) != len(present):
        raise ConfigurationError(
            f"{trainer.ckpt_path} holds {len(saved)} {key}, and this run has {len(present)}, so it cannot be resumed "
            f"as a whole. Pass restore={remedy!r} to fit."
        )
    return saved


def _restore_optimizer(
    session: Session, optimizer: Optimizer, saved: dict[str, Any], built_with: list[Any], parts: Collection[str]
) -> None:
    if "optimizer" in parts and built_with and (built_with[0].keys() ^ built_settings(optimizer)[0].keys()) - {"lr"}:
        raise ConfigurationError(
            f"{session.trainer.ckpt_path} holds another kind of optimizer, with {sorted(built_with[0])}, than this "
            f"{type(optimizer).__name__}. Put it back, or pass restore=['weights', 'progress', 'callbacks'] to fit."
        )
    changed = _changed_settings(session, optimizer, built_with) if "schedule" in parts else []
    if not has_torch_layout(saved):
        _restore_own_layout(session, optimizer, saved, changed, parts)
        return
    _add_later_groups(session, optimizer, saved["param_groups"])
    saved = in_own_order(session.module, optimizer, saved)
    groups = [dict(group) for group in saved["param_groups"]]
    if "schedule" not in parts:
        groups = [
            {**present, "params": group["params"]}
            for present, group in zip(optimizer.param_groups, groups, strict=True)
        ]
    for index, key, value in changed:
        groups[index][key] = value
    if "optimizer" in parts:
        session.strategy.load_optimizer_state(optimizer, {**saved, "param_groups": groups})
    else:
        for present, group in zip(optimizer.param_groups, groups, strict=True):
            present.update({key: group[key] for key in present.keys() & group.keys() - {"params", "param_names"}})


def _restore_own_layout(
    session: Session, optimizer: Optimizer, saved: Any, changed: list[tuple[int, str, Any]], parts: Collection[str]
) -> None:
    """Only the optimizer can read such a state, so it loads all of it, and the settings are corrected afterwards."""
    if "optimizer" not in parts:
        rank_zero_warn(
            f"{type(optimizer).__name__} saves its settings and its state in a layout of its own, so both are "
            "restored. To start with a new state, leave 'schedule' out of restore too."
        )
    present = [dict(group) for group in optimizer.param_groups]
    session.strategy.load_optimizer_state(optimizer, saved)
    if "schedule" not in parts:
        for group, settings in zip(optimizer.param_groups, present, strict=True):
            group.update(settings)
    for index, key, value in changed:
        optimizer.param_groups[index][key] = value


def _add_later_groups(session: Session, optimizer: Optimizer, saved: list[dict[str, Any]]) -> None:
    """The parameter groups that the saved run had added after `configure_optimizers`."""
    parameters = {plain_name(name): parameter for name, parameter in session.module.named_parameters()}
    for group in saved[len(optimizer.param_groups) :]:
        known = set(parameters_of(optimizer))
        if all(name in parameters and parameters[name] not in known for name in group["params"]):
            optimizer.add_param_group({**group, "params": [parameters[name] for name in group["params"]]})


def _changed_settings(session: Session, optimizer: Optimizer, built_with: list[Any]) -> list[tuple[int, str, Any]]:
    """Settings that the script gives differently now. The checkpoint's must not silently win over them."""
    changed = [
        (index, key, now[key])
        for index, (now, before) in enumerate(zip(built_settings(optimizer), built_with, strict=False))
        for key in now.keys() & before.keys()
        if now[key] != before[key]
    ]
    for index, key, value in changed:
        what = f"{key} of parameter group {index} was {built_with[index][key]} and is now {value}"
        if key == "lr" and session.trainer.lr_scheduler_configs:
            raise ConfigurationError(
                f"The {what}, but the saved schedule would override it. Put it back, or start a new schedule by "
                f"passing restore={_ALL_BUT_SCHEDULE!r} to fit."
            )
        rank_zero_info(f"The {what}. The run goes on with the new value.")
    return changed
