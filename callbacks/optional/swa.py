"""Stochastic weight averaging: a constant learning rate in the last epochs, and the mean of their weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import SWALR

from fulmen.callbacks.weight_averaging import WeightAveraging
from fulmen.optim.schedulers import SchedulerConfig
from fulmen.strategies.common.errors import ConfigurationError, require_choice, require_int
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.torch_private import BatchNorm
from fulmen.strategies.common.tree import leaves
from fulmen.strategies.engine.shards import Shard

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer


AverageFunction = Callable[[Tensor, Tensor, Tensor], Tensor]


class StochasticWeightAveraging(WeightAveraging):
    """Averages the weights at the start of each epoch from `swa_epoch_start` on, and gives the module the mean.

    That is an epoch counted from 1, or a fraction of `max_epochs`. From there torch's SWALR replaces the scheduler, and
    moves the rates to `swa_lrs`. BatchNorm layers get one more epoch, without updates, to measure their statistics.
    """

    def __init__(
        self,
        swa_lrs: float | list[float],
        swa_epoch_start: int | float = 0.8,
        annealing_epochs: int = 10,
        annealing_strategy: Literal["cos", "linear"] = "cos",
        avg_fn: AverageFunction | None = None,
        device: torch.device | str | None = "cpu",
    ) -> None:
        rates = list(swa_lrs) if isinstance(swa_lrs, Sequence) else [swa_lrs]
        if not rates or not all(isinstance(rate, int | float) and rate > 0 for rate in rates):
            raise ConfigurationError(f"swa_lrs={swa_lrs!r} is not valid. Give a positive rate, or one for each group.")
        if not (isinstance(swa_epoch_start, float) and 0 <= swa_epoch_start <= 1):
            require_int("swa_epoch_start", swa_epoch_start, 1)
        require_int("annealing_epochs", annealing_epochs, 0)
        require_choice("annealing_strategy", annealing_strategy, ("cos", "linear"))
        for name in ("update_parameters", "transfer_weights"):
            if getattr(self, name) is not getattr(StochasticWeightAveraging, name):
                raise ConfigurationError(
                    f"{type(self).__name__}.{name} would not be called: the mean is sharded as the weights are, and "
                    "is no copy of the module. Override avg_fn, and read the mean inside `with callback.averaged():`."
                )
        super().__init__(device, use_buffers=False, avg_fn=avg_fn or self.avg_fn)
        self.evaluate = False
        self._swa_lrs = rates if isinstance(swa_lrs, Sequence) else swa_lrs
        self._swa_epoch_start = swa_epoch_start
        self._annealing_epochs = annealing_epochs
        self._annealing_strategy = annealing_strategy
        #: The Trainer's own limit, without the epoch for BatchNorm.
        self._max_epochs = -1
        self._swa_scheduler: SWALR | None = None
        self._latest_update_epoch = -1
        #: The module's weights have been replaced by the mean.
        self._is_transferred = False
        self._is_measuring = False  # This is the epoch for BatchNorm.
        #: What the epoch for BatchNorm changes, as it was before: the layers' momenta, and settings of the Trainer.
        self.momenta: dict[BatchNorm, float | None] = {}
        self._trainer_settings: dict[str, int] = {}

    @staticmethod
    def avg_fn(averaged_model_parameter: Tensor, model_parameter: Tensor, num_averaged: Tensor) -> Tensor:
        return averaged_model_parameter.lerp(model_parameter, 1 / (int(num_averaged) + 1))

    @staticmethod
    @torch.no_grad()
    def update_parameters(
        average_model: nn.Module, model: nn.Module, n_averaged: Tensor, avg_fn: AverageFunction
    ) -> None:
        """For a subclass that keeps a copy of the module: add `model` to that mean, and count it in `n_averaged`."""
        count = n_averaged.clone()
        n_averaged.add_(1)
        for mean, weight in zip(average_model.parameters(), model.parameters(), strict=True):
            mean.copy_(avg_fn(mean, weight.to(mean.device), count.to(mean.device)) if count else weight)

    @staticmethod
    @torch.no_grad()
    def transfer_weights(src_pl_module: nn.Module, dst_pl_module: nn.Module) -> None:
        """For such a subclass too."""
        for target, source in zip(dst_pl_module.parameters(), src_pl_module.parameters(), strict=True):
            target.copy_(source)

    @staticmethod
    def pl_module_contains_batch_norm(pl_module: nn.Module) -> bool:
        return bool(_batch_norms(pl_module))

    @property
    def swa_start(self) -> int:
        """The first epoch whose starting weights are averaged, counted from 0."""
        start = self._swa_epoch_start
        return max(0, (start if isinstance(start, int) else int(start * self._max_epochs)) - 1)

    @property
    def swa_end(self) -> int | float:
        return math.inf if self._max_epochs == -1 else self._max_epochs - 1

    @property
    def n_averaged(self) -> Tensor:
        return torch.tensor(self.counts.get("", 0))

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        return False  # Not after steps or epochs, but before epochs.

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            self._swa_scheduler = None
            self._latest_update_epoch = -1
            self._is_transferred = False

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if len(trainer.optimizers) != 1 or len(trainer.lr_scheduler_configs) > 1:
            raise ConfigurationError(
                "StochasticWeightAveraging replaces the schedule of one optimizer, and this module has several "
                "optimizers or schedulers. Use WeightAveraging, which leaves them alone."
            )
        self._max_epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
        if self._max_epochs == -1 and isinstance(self._swa_epoch_start, float):
            raise ConfigurationError("Without max_epochs, swa_epoch_start cannot be a fraction. Give an epoch.")
        if not trainer.is_resumed:  # Only a part of a checkpoint may have been restored.
            self.setup(trainer, pl_module, "fit")
        super().on_fit_start(trainer, pl_module)
        if self._max_epochs > 0 and self.pl_module_contains_batch_norm(pl_module):
            self._change(trainer, "max_epochs", self._max_epochs + 1)
        if self._latest_update_epoch >= 0:
            # The checkpoint's scheduler is this one. The rates stay, because the resume compares them with its own.
            groups = trainer.optimizers[0].param_groups
            before = [dict(group) for group in groups]
            self._replace_scheduler(trainer, is_resuming=True)
            for group, settings in zip(groups, before, strict=True):
                group.pop("initial_lr")
                group.update(settings)

    def _rates_for(self, optimizer: Optimizer, may_grow: bool = False) -> list[float]:
        """One for each group. With `may_grow`, the list may have some for groups that are still to be added."""
        count = len(optimizer.param_groups)
        rates = self._swa_lrs if isinstance(self._swa_lrs, list) else [self._swa_lrs] * count
        if len(rates) < count or (len(rates) > count and not may_grow):
            raise ConfigurationError(f"swa_lrs has {len(rates)} rates for {count} parameter groups. Give one for each.")
        return rates[:count]

    def _replace_scheduler(self, trainer: Trainer, is_resuming: bool = False) -> None:
        optimizer = trainer.optimizers[0]
        rates = self._rates_for(optimizer, may_grow=is_resuming)  # A resume adds later groups afterwards.
        self._swa_scheduler = SWALR(optimizer, rates, self._annealing_epochs, self._annealing_strategy)  # type: ignore[arg-type]
        trainer.lr_scheduler_configs = [SchedulerConfig(self._swa_scheduler)]

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        epoch = trainer.current_epoch
        if self.swa_start <= epoch <= self.swa_end and epoch > self._latest_update_epoch:
            if self._is_transferred:
                rank_zero_warn("This resume is not exact: the checkpoint was saved after the module got the mean.")
                self._is_transferred = False
            if self._swa_scheduler is None:
                self._replace_scheduler(trainer)
            self._take_sample(trainer)
            self._latest_update_epoch = epoch
        elif epoch > self.swa_end and self.n_averaged:
            self._begin_batch_norm_epoch(trainer, pl_module)

    def _begin_batch_norm_epoch(self, trainer: Trainer, pl_module: Module) -> None:
        self._is_measuring = True
        self.reset_batch_norm_and_save_state(pl_module)
        self._transfer()
        can_accumulate = pl_module.automatic_optimization and trainer.global_batch_size is None
        if can_accumulate and trainer.num_training_batches < math.inf:
            self._change(trainer, "accumulate_grad_batches", trainer.num_training_batches)  # It counts as one step.

    def reset_batch_norm_and_save_state(self, pl_module: Module) -> None:
        self.momenta = {layer: layer.momentum for layer in _batch_norms(pl_module)}
        for layer in self.momenta:
            layer.momentum = None  # The plain mean over all batches.
            if not self._is_transferred:  # Or else this resumes the epoch.
                layer.reset_running_stats()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        super().on_before_optimizer_step(trainer, pl_module, optimizer)
        if self._swa_scheduler is not None:  # Fine-tuning may have added a group since.
            for group, rate in zip(optimizer.param_groups, self._rates_for(optimizer), strict=True):
                group.setdefault("swa_lr", rate)
        if self._is_measuring:
            optimizer.zero_grad()  # An optimizer leaves a weight without a gradient alone.

    def _transfer(self) -> None:
        if self.n_averaged and not self._is_transferred:
            self.weight_average.buffers.clear()  # The module keeps its own.
            self.weight_average.copy_to_module()
            self._is_transferred = True

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        """A run that has stopped early keeps its weights, so that it can go on."""
        if self._max_epochs == -1 or trainer.progress.epoch > self.swa_end:
            self._transfer()

    def on_fit_end(self, trainer: Trainer, pl_module: Module) -> None:
        self.on_train_end(trainer, pl_module)  # That is not called for a resumed run with no epoch left.
        self._undo_changes(trainer)

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._undo_changes(trainer)

    def _change(self, trainer: Trainer, setting: str, value: int) -> None:
        self._trainer_settings.setdefault(setting, getattr(trainer, setting))
        setattr(trainer, setting, value)

    def _undo_changes(self, trainer: Trainer) -> None:
        self._is_measuring = False
        self.reset_momenta()
        while self._trainer_settings:
            setattr(trainer, *self._trainer_settings.popitem())

    def reset_momenta(self) -> None:
        for layer, momentum in self.momenta.items():
            layer.momentum = momentum
        self.momenta = {}

    def state_dict(self) -> dict[str, Any]:
        progress = {"latest_update_epoch": self._latest_update_epoch, "is_transferred": self._is_transferred}
        return super().state_dict() | progress

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if leaves(state_dict, Shard):  # This rank's own state, after a repeated epoch start that has changed nothing.
            return
        self._latest_update_epoch = state_dict["latest_update_epoch"]
        self._is_transferred = state_dict.get("is_transferred", False)
        if state_dict.get("n_averaged") and (module := self.weight_average.module) is not None:  # Lightning wrote it.
            saved = {plain_name(name): value for name, value in state_dict["average_model_state"].items()}
            names = [plain_name(name) for name, _ in module.named_parameters()]
            averages = {"parameters": {name: saved[name] for name in names}, "counts": {"": state_dict["n_averaged"]}}
            state_dict = self.state_dict() | averages
        super().load_state_dict(state_dict)


def _batch_norms(module: nn.Module) -> list[BatchNorm]:
    return [layer for layer in module.modules() if isinstance(layer, BatchNorm) and layer.track_running_stats]
