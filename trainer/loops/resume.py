"""What a fit needs, beyond weights and optimizers, to go on exactly where it was: the states of the session's parts."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fulmen.callbacks import Callback
from fulmen.data.iterable import not_exact
from fulmen.loops.lightning_counters import read_progress
from fulmen.loops.parts import Session
from fulmen.loops.resume_state import set_train_flags, train_flags
from fulmen.metrics.recorder import merge_sums
from fulmen.optim.weight_backup import WeightBackup
from fulmen.progress import Progress
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.optimizers import states_of
from fulmen.strategies.common.user_code import overrides
from fulmen.utilities import rank_zero_info


def capture(session: Session) -> dict[str, Any]:
    """These keys go into the checkpoint under "fulmen". Every rank must call this."""
    return {**with_all_ranks(_capture_locally(session), session.strategy.mesh.data), **session.updater.state_dict()}


def capture_at_end(session: Session) -> dict[str, Any]:
    """What a fit leaves for later saves, also when it fails. It does not communicate: see `with_all_ranks`."""
    state = _capture_locally(session)
    state["lost_gradients"] = session.updater.has_pending_gradients
    session.updater.discard_pending_gradients()  # They do not outlive the run.
    return {**state, **session.updater.state_dict()}


def _capture_locally(session: Session) -> dict[str, Any]:
    in_training_batch = session.data.batch is not None and not session.resume.is_validating
    return {
        "this_rank": {
            **session.resume.local_state_dict(),
            "data": session.data.state_dict(),
            "reductions": session.strategy.reduction_state(),
            **session.metrics.local_state_dict(),
        },
        **session.metrics.state_dict(),
        **session.resume.state_dict(),
        "inside_step": in_training_batch and session.metrics.hook != "on_train_batch_end",
    }


def with_all_ranks(state: dict[str, Any], group: Group) -> dict[str, Any]:
    """`state` with "ranks" and "sums" in place of "this_rank", if it has that. Every rank must call this."""
    if "this_rank" not in state:
        return state
    shared = dict(state)
    ranks = [dict(local) for local in group.gather(shared.pop("this_rank"), "save_checkpoint")]
    return {**shared, "sums": merge_sums([local.pop("sums") for local in ranks]), "ranks": ranks}


def restore_reductions(session: Session, checkpoint: dict[str, Any]) -> None:
    """This comes before the optimizers get their state, which would otherwise choose the parameters' owners anew."""
    group, ranks = session.strategy.mesh.data, checkpoint.get("fulmen", {}).get("ranks", [])
    if len(ranks) == group.size:
        session.strategy.load_reduction_state(ranks[group.rank].get("reductions", {}))


def restore(session: Session, checkpoint: dict[str, Any]) -> None:
    """Take back what `capture` gave, and the progress. Lightning's checkpoints have counters and a loss scale only."""
    group, progress = session.strategy.mesh.data, session.progress
    state = checkpoint.get("fulmen", {})
    saved = Progress(**state["progress"]) if "progress" in state else read_progress(checkpoint, group.size)
    vars(progress).update(vars(saved))  # In place, because the Trainer holds the same object.
    progress.move_to(progress.position, group.size)
    if "ranks" in state:
        _warn_if_not_exact(state, group.size, session.data.seeds_by_place)
        ranks = state["ranks"]
        session.data.load_state_dict(ranks[group.rank % len(ranks)]["data"], same_ranks=len(ranks) == group.size)
        session.metrics.load_state_dict(state)
        session.resume.load_state_dict(state, needs_random_state=not session.data.seeds_by_place)
    else:
        not_exact("the checkpoint holds no random state, no data order and no metric sums")
    session.updater.load_state_dict({**state, "scaler": state.get("scaler") or checkpoint.get("MixedPrecision")})


def _warn_if_not_exact(state: dict[str, Any], ranks: int, is_same_on_any_number: bool) -> None:
    if state.get("inside_step"):
        not_exact(
            "the checkpoint was saved in the middle of a training step, so that batch or its update may be left out. "
            "Save in on_train_batch_end or between batches"
        )
    if state.get("lost_gradients"):
        not_exact(
            "the checkpoint was saved after a fit that ended inside a gradient accumulation, so it lacks the batches "
            "of that update. Save during the fit, as ModelCheckpoint(save_last=True) does"
        )
    if len(state["ranks"]) != ranks and not is_same_on_any_number:
        rank_zero_info(
            f"The checkpoint comes from {len(state['ranks'])} process(es) and this run has {ranks}, so the resume is "
            "not exact. It goes on with the same data, but sums round differently and random draws may differ."
        )


def _back_up_weights(session: Session, hook: str) -> WeightBackup | None:
    """None unless some rank has such a hook of the user's."""
    may_write = session.strategy.mesh.world.any(session.hooks.is_written_by_user(hook), hook)
    return WeightBackup(session.strategy) if may_write else None


def _switches(optimizer: Any) -> list[bool]:
    """The flags of an optimizer with `train` and `eval`. They say in which form the weights are."""
    if not (hasattr(optimizer, "train") and hasattr(optimizer, "eval")):
        return []
    holders = (vars(optimizer), *optimizer.param_groups[:1])
    return [value for holder in holders for value in holder.values() if isinstance(value, bool)]


@contextmanager
def repeating_train_start(session: Session) -> Iterator[None]:
    """A resume runs `on_train_start` again. What it writes to weights stays, because the script may mean it to."""
    optimizers = session.trainer.optimizers
    weights = _back_up_weights(session, "on_train_start")
    switches = list(map(_switches, optimizers))
    yield
    if weights is not None and (changed := weights.changed_names()) and list(map(_switches, optimizers)) == switches:
        not_exact(
            f"on_train_start has changed {changed[:5]} again. If that is for a new run only, write it under "
            "`if trainer.global_step == 0`"
        )


@contextmanager
def repeating_epoch_start(session: Session) -> Iterator[None]:
    """After a resume inside an epoch, `on_train_epoch_start` runs again, to set what no checkpoint holds.

    What it does to state that the checkpoint does hold has been done once already, and so is undone.
    """
    trainer, module = session.trainer, session.module
    callbacks = [callback for callback in trainer.callbacks if overrides(callback, "on_train_epoch_start", Callback)]
    owners = [*callbacks, *(config.scheduler for config in trainer.lr_scheduler_configs), trainer.datamodule]
    states = [(owner, copy.deepcopy(owner.state_dict())) for owner in owners if owner is not None]
    groups = [[(group, dict(group)) for group in optimizer.param_groups] for optimizer in trainer.optimizers]
    weights = _back_up_weights(session, "on_train_epoch_start")
    switches = list(map(_switches, trainer.optimizers))
    entries = [(held, dict(held)) for held in map(states_of, trainer.optimizers)]  # The hook may clear them.
    changed_flags = session.resume.switched(train_flags(module))
    for optimizer, count in zip(trainer.optimizers, session.resume.groups_at_epoch_start, strict=False):
        del optimizer.param_groups[count:]  # The hook may be what added them.

    session.metrics.enter_batch(None, None, 0, is_filler=True)  # As for a filler, what is logged leaves no trace.
    yield
    session.metrics.leave_batch()

    for optimizer, saved in zip(trainer.optimizers, groups, strict=True):
        optimizer.param_groups[:] = [group for group, _ in saved]
        for group, settings in saved:
            # A flag may say in which form the weights are, as a schedule-free optimizer's does.
            group.update({key: value for key, value in settings.items() if not isinstance(value, bool)})
    for owner, state in states:
        if state:
            owner.load_state_dict(state)
    for held, before in entries:
        held.update(before)
    if weights is not None:
        # The hook's `optimizer.train()` must hold, if the checkpoint was saved after `optimizer.eval()`.
        pairs = zip(trainer.optimizers, switches, strict=True)
        switched: list[Any] = [optimizer for optimizer, before in pairs if _switches(optimizer) != before]
        for optimizer in switched:
            optimizer.eval()
        weights.restore()
        for optimizer in switched:
            optimizer.train()
    set_train_flags(module, changed_flags)
