"""What would keep a run with `global_batch_size` from being the same on any number of ranks."""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from fulmen.data.global_batches import DealtIndices, GlobalBatchSource, describe_sizes, digest
from fulmen.data.iterable import RankBatch
from fulmen.data.step_iterator import takes_iterator
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.optimizers import needs_closure
from fulmen.strategies.common.user_code import is_user_code, names_in
from fulmen.utilities import rank_zero_warn

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_LAZY_BATCH_NORMS = (nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)
_BATCH_HOOKS = ("training_step", "on_train_batch_start", "on_train_batch_end")
_STEP_COUNTS = ("num_training_batches", "accumulate_grad_batches")


def check_step(trainer: Trainer) -> None:
    module = trainer.lightning_module
    if not module.automatic_optimization:
        raise ConfigurationError(
            "Under manual optimization, training_step decides which batches make an update, so global_batch_size "
            "cannot. Leave it out, or use automatic optimization."
        )
    if takes_iterator(module.training_step):
        raise ConfigurationError(
            "A training_step that takes dataloader_iter decides how many batches it reads, so global_batch_size "
            "cannot. Leave it out, or take `batch`."
        )


def check_module(trainer: Trainer, source: GlobalBatchSource) -> None:
    optimizer = next(filter(needs_closure, trainer.optimizers), None)
    if optimizer is not None and source.steps_per_update > 1:
        raise ConfigurationError(
            f"{type(optimizer).__name__} evaluates the loss several times a step, so it cannot accumulate the "
            f"{source.per_update} batches of an update on {source.ranks} process(es). Use a larger batch size."
        )
    if source.per_update < source.ranks:
        rank_zero_warn(
            f"{describe_sizes(source.global_batch_size, source.batch_size)} gives work to only {source.per_update} of "
            f"{source.ranks} processes. A smaller batch size would use them all."
        )
    if source.ranks > 1:
        _warn_of_mixed_counts(trainer)
    for name, layer in trainer.lightning_module.named_modules():
        if isinstance(layer, _BATCH_NORMS + _LAZY_BATCH_NORMS) and layer.training:
            rank_zero_warn(
                f"{name!r} is a BatchNorm layer, whose statistics depend on the number of processes in spite of "
                "global_batch_size. For the same run on any number, use GroupNorm or LayerNorm."
            )
            return


def _warn_of_mixed_counts(trainer: Trainer) -> None:
    """Such as `batch_idx / trainer.num_training_batches`, which is right on one process only."""
    for owner, hook in itertools.product((trainer.lightning_module, *trainer.callbacks), _BATCH_HOOKS):
        function: Any = inspect.unwrap(getattr(type(owner), hook, object))
        if not (inspect.isfunction(function) and is_user_code(function)):
            continue
        count = next((name for name in names_in(function.__code__) if name in _STEP_COUNTS), None)
        if count and any("batch_idx" in instruction.argrepr for instruction in dis.get_instructions(function)):
            rank_zero_warn(
                f"{type(owner).__name__}.{hook} uses both batch_idx and trainer.{count}. With global_batch_size, the "
                "first counts the batches of all processes and the second those of one, so do not compare them. Use "
                "trainer.global_step, trainer.estimated_stepping_batches or trainer.is_last_batch."
            )


def watch_generators(trainer: Trainer, source: GlobalBatchSource, batches: Iterator[RankBatch]) -> Iterator[RankBatch]:
    """`batches`, with a warning after the first step if it has drawn from a generator that the user keeps."""
    owners = [*trainer.lightning_module.modules(), *trainer.callbacks]
    if isinstance(source, DealtIndices):  # A stream's generator is harmless, because every rank reads all of it.
        owners.append(source.loader.dataset)
    before = [
        (f"{type(owner).__name__}.{name}", value, _seed_of(value), digest(state))
        for owner in owners
        for name, value in getattr(owner, "__dict__", {}).items()
        if (state := rng.state_of(value)) is not None
    ]

    def warn_if_drawn() -> Iterator[RankBatch]:
        for name, generator, seed, state in before:
            if _seed_of(generator) == seed and digest(rng.state_of(generator)) != state:
                rank_zero_warn(
                    f"Training draws from the generator {name}, whose numbers depend on the number of processes in "
                    "spite of global_batch_size. Draw from the global one, or seed yours for each batch with "
                    "torch.initial_seed()."
                )
        yield from ()

    return itertools.chain(itertools.islice(batches, 1), warn_if_drawn(), batches) if before else batches


def _seed_of(generator: Any) -> int | None:
    """Only torch's generators tell it."""
    return generator.initial_seed() if hasattr(generator, "initial_seed") else None
