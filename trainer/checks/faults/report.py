"""The messages about a fault: the diagnosis in a NonFiniteError, and the warning of a skipped update."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from fulmen.checks.faults import batch_file
from fulmen.checks.faults.replay import TAG, replaying
from fulmen.checks.faults.search import Fault, Search, UnsendableBatchError
from fulmen.checks.faults.stand_ins import with_finite_values
from fulmen.checks.faults.state import ObjectState
from fulmen.data.step_iterator import takes_iterator
from fulmen.optim.nonfinite import NOT_FINITE, NonFiniteError
from fulmen.optim.recent import BatchRecord
from fulmen.optim.weight_backup import WeightBackup
from fulmen.utilities import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.loops.parts import Session

_HUGE_GRADIENT = 1e6
_MOST_LISTED = 64
_MOST_BATCHES_LISTED = 16
#: A replay costs as much as tens of steps, so only the first skips get one.
_MOST_REPLAYED_IN_A_ROW = 3
_MOST_REPLAYED = 100
#: A run that goes on needs a copy of each rank's weights, since its step may write to them.
_MOST_BACKUP_BYTES = 2 * 2**30


def add_diagnosis(session: Session, error: NonFiniteError, step: int) -> None:
    """Extend the error's message. Whatever goes wrong in here, it stays the error. Every rank must call this."""
    if session.trainer.is_global_zero:  # In case the process is killed meanwhile.
        logging.getLogger("fulmen").info("%s. Replaying to find the cause.", str(error).split(". ")[0])
    records = [record for record in session.guard.recent.records if record.step <= step]
    lines: list[str] = []
    try:
        with with_finite_values(session.module, session.strategy, session.guard) as stand_ins_from:
            lines, has_named_samples = _diagnose(session, records, stand_ins_from, saves=True)
        if not has_named_samples:
            lines = _huge_gradients(session, [record for record in records if record.step < step]) + lines
        lines = session.strategy.mesh.world.broadcast(lines, 0, TAG)
    except Exception as failure:
        lines = [*lines, _failed(failure)]
    error.args = ("\n".join([str(error), *lines]),)


def warn_of_skip(session: Session, step: int, reason: str) -> None:
    """Every rank must call this, after the batch."""
    guard, strategy = session.guard, session.strategy
    newest = guard.recent.records[-1].step if strategy.manual else step  # A manual batch may make several steps.
    records = [record for record in guard.recent.records if record.step == newest]
    if reason == NOT_FINITE and _may_replay_skip(session):
        backup = WeightBackup(strategy, torch.device("cpu"))
        try:
            lines, _ = _diagnose(session, records, None, saves=guard.total_skipped == 1)
        except Exception as failure:
            lines = [*_whole_batches(session, records), _failed(failure)]
        if backup.changed_names():
            backup.restore()
    else:
        lines = _whole_batches(session, records)
    rank_zero_warn("\n".join([f"Step {step} is skipped: {reason}.", *lines]))


def _may_replay_skip(session: Session) -> bool:
    """The run goes on, so the replay must leave no trace. The answer is the same on every rank."""
    guard, strategy = session.guard, session.strategy
    if guard.skipped_in_a_row > _MOST_REPLAYED_IN_A_ROW or guard.total_skipped > _MOST_REPLAYED:
        return False
    if strategy.manual or not guard.stops:  # A manual step may still need its gradients.
        return False
    held = sum(part.numel() * part.element_size() for part in strategy.local_parts([*session.module.parameters()]))
    return not strategy.mesh.world.any(held > _MOST_BACKUP_BYTES or not ObjectState(session.module).is_whole, TAG)


def _diagnose(
    session: Session, records: list[BatchRecord], stand_ins_from: int | None, saves: bool
) -> tuple[list[str], bool]:
    """The lines of the message, and whether they set some samples apart from healthy ones."""
    if takes_iterator(session.module.training_step):
        return ["A step that takes dataloader_iter cannot be replayed, so its samples and layer are unknown."], False
    if not records:
        return ["Its batch is too long ago to be replayed. With a logger, the check comes at every logged step."], False
    with replaying(session) as replayer:
        search = Search(session, replayer)
        try:
            faults = search.find(records)
        except UnsendableBatchError as error:
            faults, search.gaps = [], [str(error)]
    lines = [line for fault in faults for line in (_samples_of(session, fault), *fault.where)]
    if not faults:
        lines.append("The replay has not met the fault again, so the samples and the layer are unknown.")
        lines += _whole_batches(session, [record for record in records if record.step >= records[-1].step - 1])
    lines += search.gaps
    if stand_ins_from is not None:
        lines.append(
            f"An update had spoiled the weights, so the replay used stand-ins from those after step {stand_ins_from}. "
            "With skip_nonfinite=True it has the true ones."
        )
    lines += batch_file.save(session, faults[0]) if faults and saves else []
    return lines, any(fault.samples and fault.samples.healthy for fault in faults)


def _huge_gradients(session: Session, records: list[BatchRecord]) -> list[str]:
    """A sample may give finite gradients, but such large ones that every later batch overflows."""
    if not records or takes_iterator(session.module.training_step):
        return []
    with (
        with_finite_values(session.module, session.strategy, session.guard, always=True),
        replaying(session) as replayer,
    ):
        replayer.gradient_limit = _HUGE_GRADIENT
        faults = Search(session, replayer).find(records[-_MOST_BATCHES_LISTED:])
    return [
        f"The likely cause is earlier: a gradient above {_HUGE_GRADIENT:g} in {_place_of(session, fault)}, from "
        f"{_named(fault.samples.faulty, fault.indices)}."
        for fault in faults
        if fault.samples and fault.samples.healthy
    ]


def _failed(failure: Exception) -> str:
    return f"The search for the cause has failed with {type(failure).__name__}: {failure}"


def _place_of(session: Session, fault: Fault) -> str:
    place = f"batch {fault.batch.batch_idx} of epoch {session.progress.epoch} (step {fault.batch.step})"
    return f"{place} on rank {_global_rank(session, fault.rank)}"


def _samples_of(session: Session, fault: Fault) -> str:
    place, samples = _place_of(session, fault), fault.samples
    whole = _named(range(fault.size), fault.indices)
    if samples is None:
        return f"At fault is {place}, whose samples cannot be run apart: {whole}."
    if samples.healthy is None and fault.size > 1:
        return (
            f"At fault is {place}: {whole}. Every part of it that was tried fails, so the cause is more likely the "
            "weights, a random draw or the code than one sample."
        )
    rough = ", or some of them" if samples.is_rough else ""
    order = ", if the batch has kept their order" if fault.may_be_reordered else ""
    return f"At fault in {place}: {_named(samples.faulty, fault.indices)}{order}{rough}."


def _whole_batches(session: Session, records: list[BatchRecord]) -> list[str]:
    """Those with a loss that is known to be bad, or else all."""
    local = [(record.has_bad_loss, record.index, record.indices) for record in records if record.is_real]
    by_rank = session.strategy.mesh.data.gather(local, TAG)
    batches = [(_global_rank(session, rank), batch) for rank, batches in enumerate(by_rank) for batch in batches]
    lines = [
        f"Batch {index} of epoch {session.progress.epoch} on rank {rank} has "
        + ("samples whose indices are unknown." if indices is None else f"{_named(range(len(indices)), indices)}.")
        for rank, (_, index, indices) in [(rank, batch) for rank, batch in batches if batch[0]] or batches
    ]
    more = len(lines) - _MOST_BATCHES_LISTED
    return lines[:_MOST_BATCHES_LISTED] + ([f"There are {more} more batches."] if more > 0 else [])


def _named(rows: Sequence[int], indices: list[Any] | None) -> str:
    names = [str(row if indices is None else indices[row]) for row in rows[:_MOST_LISTED]]
    text = ", ".join(names) + (f" and {len(rows) - len(names)} more" if len(rows) > len(names) else "")
    plural = "s" * (len(rows) > 1)
    if indices is None:
        return f"row{plural} {text} of the batch (the loader tells no indices)"
    return f"sample{plural} {text} of the data set"


def _global_rank(session: Session, data_rank: int) -> int:
    """The first of the ranks that share a batch."""
    return data_rank * session.strategy.mesh.tensor.size
