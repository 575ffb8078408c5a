"""A config's batch sizes and clipping, as settings of the Trainer."""

from typing import Any

from lightning_utilities.core.rank_zero import rank_zero_warn

from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.fit_setup import TrainerSettings
from fulmen.strategies.deepspeed.config import Settings


def apply_clipping(settings: Settings, trainer: TrainerSettings) -> None:
    limit = settings.clipping
    if limit is None:
        return
    if trainer.gradient_clip_val not in (None, 0, limit) or (limit and trainer.gradient_clip_algorithm == "value"):
        raise ConfigurationError(
            f"DeepSpeed: gradient_clipping={limit} clips by norm, but the Trainer has gradient_clip_val="
            f"{trainer.gradient_clip_val} and gradient_clip_algorithm={trainer.gradient_clip_algorithm!r}. "
            'Leave one out, or set gradient_clipping to "auto".'
        )
    trainer.gradient_clip_val = limit or None


def apply_accumulation(settings: Settings, trainer: TrainerSettings, ranks: int, loaded_size: int | None) -> None:
    """`loaded_size` is the loader's batch size, once that is known."""
    steps = settings.accumulation
    size = loaded_size or settings.micro_batch_size
    is_global = trainer.global_batch_size is not None
    if is_global and (steps is not None or settings.batch_size not in (None, trainer.global_batch_size)):
        raise ConfigurationError(
            f"DeepSpeed: train_batch_size={settings.batch_size or 'auto'} and gradient_accumulation_steps="
            f'{steps or "auto"}, but global_batch_size={trainer.global_batch_size} decides both. Set them to "auto".'
        )
    if settings.batch_size is not None and size is not None and not is_global:
        fitting = steps or max(1, settings.batch_size // (size * ranks))
        if settings.batch_size != size * fitting * ranks or settings.micro_batch_size not in (None, size):
            source = "the loader's batch size" if loaded_size else "train_micro_batch_size_per_gpu"
            raise ConfigurationError(
                f"DeepSpeed: train_batch_size={settings.batch_size}, train_micro_batch_size_per_gpu="
                f"{settings.micro_batch_size or 'auto'} and gradient_accumulation_steps={steps or 'auto'} do not fit "
                f"{ranks} process(es) with batches of {size}. train_batch_size must be {source} times the "
                'accumulation times the processes. Correct them, or set them to "auto".'
            )
        steps = fitting
    elif settings.micro_batch_size not in (None, size):
        rank_zero_warn(
            f"DeepSpeed: train_micro_batch_size_per_gpu={settings.micro_batch_size}, but the loader's batch size is "
            f'{size}, and that is what counts. Correct it, or set it to "auto".'
        )
    if steps is None:
        return
    if trainer.accumulate_grad_batches not in (1, steps):
        raise ConfigurationError(
            f"DeepSpeed: the config's batch sizes give gradient_accumulation_steps={steps}, but the Trainer has "
            f'accumulate_grad_batches={trainer.accumulate_grad_batches}. Leave that out, or set them to "auto".'
        )
    trainer.accumulate_grad_batches = steps


def apply_loader(settings: Settings, trainer: TrainerSettings, ranks: int, loader: Any) -> None:
    size = getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    if size is not None:
        apply_accumulation(settings, trainer, ranks, size)
    elif settings.batch_size and not (settings.micro_batch_size or settings.accumulation or trainer.global_batch_size):
        raise ConfigurationError(
            f"DeepSpeed: train_batch_size={settings.batch_size} needs the size of a batch, which this loader does not "
            "tell. Give train_micro_batch_size_per_gpu too."
        )
