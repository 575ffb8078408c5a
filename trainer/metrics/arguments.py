"""Reading the arguments of `self.log`: where it may be called, its defaults there, and the value."""

import numbers
from typing import Any

import torch
from torch import Tensor

from fulmen.metrics.series import BY_FUNCTION, MetricKey
from fulmen.strategies.common.errors import ConfigurationError, require_choice
from fulmen.strategies.common.torch_private import is_sharded

_REDUCTIONS = ("mean", "avg", "sum", "max", "min")
TRAINING_BATCH_HOOKS = {
    "on_train_batch_start",
    "on_before_zero_grad",
    "training_step",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_after_optimizer_step",
    "on_train_batch_end",
}
_EVALUATION_BATCH_HOOKS = {
    "on_validation_batch_start",
    "validation_step",
    "on_validation_batch_end",
    "on_test_batch_start",
    "test_step",
    "on_test_batch_end",
}
EPOCH_HOOKS = {
    f"on_{stage}_{event}"
    for stage in ("train", "validation", "test")
    for event in ("start", "epoch_start", "epoch_end")
}
# The loops call this hook under a second name for callbacks that run last.
EPOCH_HOOKS.add("on_train_epoch_end (last)")


def key_for(hook: str, name: str, loader: int | None, options: tuple[Any, ...]) -> MetricKey:
    """Check the options, and fill in the defaults of the hook. The key is that of a float32 number."""
    prog_bar, logger, on_step, on_epoch, reduce_fx, add_loader_index = options
    is_training = hook in TRAINING_BATCH_HOOKS
    if not (is_training or hook in _EVALUATION_BATCH_HOOKS or hook in EPOCH_HOOKS):
        raise ConfigurationError(
            f"self.log({name!r}) in {hook} would reach no metric. Log in a step, a batch hook or an epoch hook "
            "of training, validation or testing, or call self.logger.log_metrics."
        )
    on_step = is_training if on_step is None else on_step
    on_epoch = not is_training if on_epoch is None else on_epoch
    if (on_step and hook in EPOCH_HOOKS) or not (on_step or on_epoch):
        raise ConfigurationError(f"self.log({name!r}) in {hook} cannot have {on_step=}, {on_epoch=}. Leave both out.")
    reduction = getattr(reduce_fx, "__name__", reduce_fx)
    reduction = reduction.lower() if isinstance(reduce_fx, str) else reduction
    if callable(reduce_fx) and reduction not in _REDUCTIONS:
        reduction = BY_FUNCTION
    else:
        require_choice("reduce_fx", reduction, _REDUCTIONS)
    return MetricKey(
        hook=hook,
        name=name,
        suffix=f"/dataloader_idx_{loader}" if add_loader_index and loader is not None else "",
        loader=loader,
        on_step=on_step,
        on_epoch=on_epoch,
        prog_bar=bool(prog_bar),
        logger=logger is not False,
        reduction="mean" if reduction == "avg" else reduction,
        is_double=False,
        metric_path=None,
    )


def as_scalar(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor) and value.numel() == 1:
        if type(value) is not Tensor and is_sharded(value):  # a loss under torch's `loss_parallel`
            value = value.full_tensor()  # type: ignore[attr-defined]
        value = value.detach().clone()  # It may be a parameter, or a total that is changed in place.
        return value.reshape(()) if value.dim() else value
    if isinstance(value, numbers.Real) or (not isinstance(value, Tensor) and getattr(value, "shape", None) == ()):
        return torch.tensor(float(value), dtype=torch.float64)
    kind = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    raise ConfigurationError(f"self.log({name!r}) got {kind}. Log one number, or several with self.log_dict.")
