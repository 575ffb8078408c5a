"""Around `training_step`: which ranks run it, and what its outputs weigh."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fulmen.checks.findings import enforce
from fulmen.checks.signatures import step_arguments
from fulmen.checks.training import check_joint_update
from fulmen.data.iterable import RankBatch
from fulmen.hooks import ModuleHooks
from fulmen.loops.parts import Session
from fulmen.optim.closures import insists_on_closure
from fulmen.optim.weighing import MicroBatch
from fulmen.strategies.comm.fillers import FillerVote
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.optimizers import JointOptimizer, needs_closure
from fulmen.strategies.common.tree import move_to_device
from fulmen.strategies.common.user_code import overrides


class TrainingForward:
    """Built once the optimizers exist. It looks up what would otherwise be asked at every step.

    step.py calls `training_step` itself, between `begin` and `end`, to keep the user's tracebacks short.
    """

    def __init__(self, session: Session) -> None:
        module, strategy = session.module, session.strategy
        self._trainer = session.trainer
        self._strategy = strategy
        self._group = strategy.mesh.data
        self.training_step = session.step_function("training_step")
        #: Picks what `training_step` takes from `(batch, batch_idx, dataloader_idx)`.
        self.arguments = step_arguments(module.training_step, several_loaders=False)
        wants_closure = needs_closure(strategy.optimizers[0]) or insists_on_closure(strategy.optimizers[0])
        #: The last micro-batch of an update runs inside a closure, and the module's `optimizer_step` steps.
        self.uses_closure = overrides(module, "optimizer_step", ModuleHooks) or wants_closure
        #: That hook may return -1, so the ranks must ask each other before every step.
        self.may_skip_epoch = overrides(module, "on_train_batch_start", ModuleHooks)
        syncs_statistics = any(isinstance(layer, nn.SyncBatchNorm) for layer in module.modules())
        always = strategy.manual or syncs_statistics or strategy.needs_fillers
        self._filler_vote = FillerVote(self._group, always, gathers_weights=bool(strategy.layout.blocks))
        self._joint, self._joint_groups = JointOptimizer([]), 0

    def optimizer(self) -> Any:
        """The one that the loop steps, or several as one. A hook may have replaced them, or added a group."""
        optimizers = self._trainer.optimizers
        if len(optimizers) == 1:
            return optimizers[0]
        if self._joint.optimizers != optimizers or self._joint_groups != len(self._joint.param_groups):
            enforce(check_joint_update(self._trainer))
            self._joint = JointOptimizer(optimizers)
            self._joint_groups = len(self._joint.param_groups)
        return self._joint

    def begin(self, batch: RankBatch) -> bool:
        """Whether this rank runs `training_step`. A collate function may give None for a batch that it cannot load."""
        if self._group.size > 1:
            self._strategy.weight_replicas.begin_step()
            self._strategy.is_filler_batch = batch.is_filler
            if batch.filler_source_rank is not None:  # A thread may vote, which could not keep to a plan.
                self._strategy.begin_batch(None)
            if not self._filler_vote.begin(batch.is_filler, batch.filler_source_rank is not None):
                return False
        return batch.data is not None

    def end(self, batch: RankBatch, outputs: Any) -> Any:
        """Returns the step's outputs. A rank that sat the step out gets those of a rank that ran it."""
        if self._group.size == 1:
            return outputs
        self._strategy.is_filler_batch = False
        self._strategy.weight_replicas.end_step()
        self._filler_vote.end()
        if batch.filler_source_rank is None or self._filler_vote.all_ran:
            return outputs
        source_outputs = self._broadcast_changes(outputs, batch.filler_source_rank, batch.is_filler)
        return move_to_device(source_outputs, self._strategy.device) if batch.is_filler else outputs

    def loss_and_weight(self, batch: RankBatch, outputs: Any) -> tuple[Tensor | None, float]:
        """The loss to run backward on, if any, and what it weighs in the update."""
        if outputs is None:
            return None, 0
        loss = outputs
        weight: float = batch.size or 1
        if not isinstance(outputs, Tensor):
            loss, weight = _read_outputs(outputs, weight)
        if weight and not batch.is_filler:
            return loss, weight
        # A backward pass that communicates needs every rank, also one whose loss counts for nothing.
        if self._filler_vote.communicates and self._filler_vote.all_ran and self._group.size > 1:
            return loss, 0
        return None, 0

    def micro_batch(self, batch: RankBatch, outputs: Any, weight: float, ends_update: bool) -> MicroBatch:
        is_usual = not (batch.is_last or self.uses_closure) and batch.filler_source_rank is None
        communicates = self._filler_vote.has_communicated and self._filler_vote.all_ran
        counts_items = type(outputs) is not Tensor and isinstance(outputs, Mapping) and "num_items" in outputs
        planned = self._trainer.accumulate_grad_batches
        return MicroBatch(weight, planned, ends_update, is_usual, communicates, counts_items)

    def _broadcast_changes(self, outputs: Any, source: int, sat_out: bool) -> Any:
        """Copy from rank `source` what a step may change: weights, buffers and the optimizers' settings."""
        groups = [group for optimizer in self._trainer.optimizers for group in optimizer.param_groups]
        settings = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        source_outputs, source_settings = self._group.broadcast(
            (outputs, settings), source, "copying a step's changes to the ranks without a batch"
        )
        self._strategy.weight_replicas.merge_announced()  # Or only the source's writes would remain.
        self._group.broadcast_tensors(self._strategy.replicated_tensors(), source)
        if sat_out:
            for group, group_settings in zip(groups, source_settings, strict=True):
                group.update(group_settings)
        return source_outputs


def _read_outputs(outputs: Any, default_weight: float) -> tuple[Tensor, float]:
    is_mapping = isinstance(outputs, Mapping)
    if not is_mapping or not isinstance(outputs.get("loss"), Tensor):
        kind = f"a dict with the keys {list(outputs)}" if is_mapping else f"a {type(outputs).__name__}"
        raise ConfigurationError(f'training_step returned {kind}. Return the loss tensor, {{"loss": tensor}} or None.')
    weight = float(outputs.get("num_items", default_weight))
    if not 0 <= weight < math.inf:
        raise ConfigurationError(
            f"training_step returned num_items={weight}. Give the count that the loss is a mean over."
        )
    return outputs["loss"], weight
