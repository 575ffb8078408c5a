"""Lightning's two averaging callbacks, with its arguments and its timing, on a WeightAverage as `EMA` is."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulmen.callbacks.averages.selection import TensorSelection, live_buffers
from fulmen.callbacks.averaging import Averaging
from fulmen.callbacks.ema import require_decay
from fulmen.strategies.common.errors import ConfigurationError, reject_unknown, require_int
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.torch_private import lerp_all

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer


class WeightAveraging(Averaging):
    """The mean of the weights at the moments that `should_update` chooses. When `fit` ends, the module keeps it.

    `avg_fn` and `multi_avg_fn` replace the mean, as for torch's AveragedModel. They may be given only a part of a
    tensor, so they must treat each element by itself.
    """

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        use_buffers: bool = True,
        *,
        avg_fn: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
        multi_avg_fn: Callable[[list[Tensor], list[Tensor], Tensor], None] | None = None,
        **unknown: Any,
    ) -> None:
        reject_unknown(WeightAveraging, unknown)
        given = [function for function in (avg_fn, multi_avg_fn) if function is not None]
        if len(given) > 1 or not all(map(callable, given)):
            raise ConfigurationError("Give one function, as either avg_fn or multi_avg_fn.")
        super().__init__(type(self).__qualname__, None, device, True, use_buffers)
        self._avg_fn = avg_fn
        self._multi_avg_fn = multi_avg_fn
        self._has_stepped = False

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        """Whether to update now: after the optimizer step or after the epoch with this index, counted from 0."""
        return step_idx is not None

    def _share_of_new(self, count: int) -> float:
        return 1 / (count + 1)

    def _blend(self, averages: list[Tensor], weights: list[Tensor], count: int) -> None:
        if count == 0 or not (self._avg_fn or self._multi_avg_fn):
            lerp_all(averages, weights, self._share_of_new(count) if count else 1.0)
            return
        number = torch.tensor(count, device=averages[0].device)
        converted = (weight.detach().to(average) for average, weight in zip(averages, weights, strict=True))
        if self._multi_avg_fn is not None:
            self._multi_avg_fn(averages, list(converted), number)
        elif self._avg_fn is not None:
            for average, weight in zip(averages, converted, strict=True):
                average.copy_(self._avg_fn(average, weight, number))

    def _take_sample(self, trainer: Trainer) -> None:
        if not self.counts[""]:
            self.weight_average.start(trainer.optimizers)
        self.weight_average.update_with("", partial(self._blend, count=self.counts[""]))
        self.weight_average.update_buffers()
        self.counts[""] += 1

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":  # Only a checkpoint carries this average over.
            self.weight_average.reset()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        super().on_before_optimizer_step(trainer, pl_module, optimizer)
        if self.counts[""]:
            self.weight_average.track_new_parameters([optimizer])

    def on_after_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        self.steps[""] += 1
        self._has_stepped = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        has_stepped = self._has_stepped
        self._has_stepped = False
        if has_stepped and self.should_update(step_idx=trainer.global_step - 1):
            self._take_sample(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self.should_update(epoch_idx=trainer.current_epoch):
            self._take_sample(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: Module) -> None:
        """Not in `on_train_end`, after which a checkpoint may still be saved: that needs the live weights."""
        self.weight_average.copy_to_module()

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(trainer, pl_module, checkpoint)
        if "averaging_state" not in checkpoint:
            return
        # Lightning wrote this file, with the average as its state_dict and the live weights beside it.
        trainer.strategy.load_module_state(checkpoint["current_model_state"], pl_module.strict_loading)
        self.weight_average.refresh()
        selection = TensorSelection(pl_module, None)
        count = int(checkpoint["averaging_state"]["n_averaged"])
        saved = {plain_name(name): value for name, value in checkpoint["state_dict"].items()} if count else {}
        trainable = [name for name, parameter in selection.all_parameters().items() if parameter.requires_grad]
        state = {
            "parameters": {name: saved[name] for name in trainable if name in saved},
            "buffers": {name: saved[name] for name in live_buffers(selection.buffers[""]) if name in saved},
            "steps": {"": checkpoint["global_step"]},
            "counts": {"": count},
        }
        self.load_state_dict(self.state_dict() | state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "parameters" in state_dict:  # Lightning's own state holds no weights.
            super().load_state_dict(state_dict)


class EMAWeightAveraging(WeightAveraging):
    """An exponential moving average that starts from the weights at its first update.

    It is updated after the steps whose index is a multiple of `update_every_n_steps` (0 for none), from
    `update_starting_at_step` on; and also after each epoch from `update_starting_at_epoch` on, if that is given.
    """

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        use_buffers: bool = True,
        decay: float = 0.999,
        update_every_n_steps: int = 1,
        update_starting_at_step: int | None = None,
        update_starting_at_epoch: int | None = None,
        **unknown: Any,
    ) -> None:
        reject_unknown(EMAWeightAveraging.__init__, unknown)
        require_int("update_every_n_steps", update_every_n_steps, 0)
        require_int("update_starting_at_step", update_starting_at_step or 0, 0)
        require_int("update_starting_at_epoch", update_starting_at_epoch or 0, 0)
        super().__init__(device, use_buffers)
        self.decay = require_decay(decay)
        self.update_every_n_steps = update_every_n_steps
        self.update_starting_at_step = update_starting_at_step
        self.update_starting_at_epoch = update_starting_at_epoch

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        every = self.update_every_n_steps
        first_step = self.update_starting_at_step or 0
        if step_idx is not None and every and step_idx % every == 0 and step_idx >= first_step:
            return True
        first_epoch = self.update_starting_at_epoch
        return epoch_idx is not None and first_epoch is not None and epoch_idx >= first_epoch

    def _share_of_new(self, count: int) -> float:
        return 1 - self.decay
