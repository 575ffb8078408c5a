"""Checks of the Trainer's arguments, for those that it stores as they were given."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from fulmen.checks.findings import Finding
from fulmen.strategies.common.errors import suggest

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

#: The arguments that are whole numbers, each with its minimum. Those of the first table may also be None.
OPTIONAL_COUNTS = {
    "max_epochs": -1,
    "min_epochs": 0,
    "min_steps": 0,
    "check_val_every_n_epoch": 1,
    "global_batch_size": 1,
}
COUNTS = {
    "max_steps": -1,
    "num_sanity_val_steps": -1,
    "log_every_n_steps": 0,
    "accumulate_grad_batches": 1,
    "reload_dataloaders_every_n_epochs": 0,
}
#: The arguments that are None or one of a few names.
_CHOICES = {"gradient_clip_algorithm": ["norm", "value"]}


def check(trainer: Trainer) -> Iterator[Finding]:
    """The settings that are not valid, alone or together."""
    for name, minimum in OPTIONAL_COUNTS.items():
        if getattr(trainer, name) is not None:
            yield from _check_count(name, getattr(trainer, name), minimum)
    for name, minimum in COUNTS.items():
        yield from _check_count(name, getattr(trainer, name), minimum)
    if not isinstance(trainer.fast_dev_run, bool):
        yield from _check_count("fast_dev_run", trainer.fast_dev_run, 0)

    for name, choices in _CHOICES.items():
        value = getattr(trainer, name)
        if value is not None and value not in choices:
            yield Finding("error", f"{name}={value!r} is not known.", suggest(value, choices))

    limit = trainer.gradient_clip_val
    if limit is not None and not (isinstance(limit, int | float) and limit >= 0):
        yield Finding("error", f"gradient_clip_val={limit!r} is not valid.", "Give a positive number, or None.")

    interval = trainer.val_check_interval
    if isinstance(interval, float) and interval < 1 and trainer.check_val_every_n_epoch is None:
        yield Finding("error", "With check_val_every_n_epoch=None,", "give val_check_interval as a count of batches.")

    if trainer.global_batch_size is not None and trainer.accumulate_grad_batches != 1:
        yield Finding("error", "global_batch_size sets accumulate_grad_batches itself.", "Leave one of them out.")
    if trainer.global_batch_size is not None and not trainer.use_distributed_sampler:
        message = "global_batch_size deals out the batches, which use_distributed_sampler=False forbids."
        yield Finding("error", message, "Leave that out, and give every process the whole data set.")

    if trainer.sync_batchnorm and trainer.world_size > 1 and trainer.strategy.device.type != "cuda":
        yield Finding("error", "torch has sync_batchnorm on CUDA only.", "Leave it out, or use GroupNorm.")


def _check_count(name: str, value: object, minimum: int) -> Iterator[Finding]:
    if not isinstance(value, int) or isinstance(value, bool) or value < minimum:
        yield Finding("error", f"{name}={value!r} is not valid.", f"Give a whole number, {minimum} or more.")
