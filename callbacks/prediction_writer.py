"""Passes predictions, with the indices of their samples, to code that stores them."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any, Literal

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from fulmen.callbacks.base import Callback
from fulmen.strategies.common.errors import ConfigurationError, require_choice

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer


class WriteInterval(str, Enum):
    """The values of `BasePredictionWriter.interval`."""

    BATCH = "batch"
    EPOCH = "epoch"
    BATCH_AND_EPOCH = "batch_and_epoch"

    @property
    def on_batch(self) -> bool:
        return self is not WriteInterval.EPOCH

    @property
    def on_epoch(self) -> bool:
        return self is not WriteInterval.BATCH


class BasePredictionWriter(Callback):
    """Subclass this to store predictions. Each process is given its own share of them."""

    def __init__(self, write_interval: Literal["batch", "epoch", "batch_and_epoch"] = "batch") -> None:
        require_choice("write_interval", write_interval, [interval.value for interval in WriteInterval])
        self.interval = WriteInterval(write_interval)
        self.__predictions: list[list[Any]] = []
        self.__indices: list[list[list[int]]] = []

    def write_on_batch_end(
        self,
        trainer: Trainer,
        pl_module: Module,
        prediction: Any,
        batch_indices: Sequence[int] | None,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int,
    ) -> None:
        """Store what `predict_step` returned. `batch_indices` is empty if the sampler does not tell them."""
        raise NotImplementedError

    def write_on_epoch_end(
        self, trainer: Trainer, pl_module: Module, predictions: Sequence[Any], batch_indices: Sequence[Any]
    ) -> None:
        """Store a whole pass. Both are indexed [loader][batch], but `predictions` of a single loader only [batch]."""
        raise NotImplementedError

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None:
        for when in self.interval.value.split("_and_"):
            method = f"write_on_{when}_end"
            if getattr(getattr(self, method), "__func__", None) is getattr(BasePredictionWriter, method):
                raise ConfigurationError(
                    f"{type(self).__name__} has write_interval={self.interval.value!r} but no `{method}`. "
                    "Define that method, or choose another write_interval."
                )
        self.__predictions = []
        self.__indices = []

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if trainer.is_filler_batch or trainer.strategy.mesh.tensor.rank > 0:  # Its first peer has the same batch.
            return
        indices = list(trainer.batch_indices or [])
        if self.interval.on_batch:
            self.write_on_batch_end(trainer, pl_module, outputs, indices, batch, batch_idx, dataloader_idx)
        if self.interval.on_epoch:
            self.__create_lists(trainer)
            kept = apply_to_collection(outputs, Tensor, lambda tensor: tensor.detach().cpu(), allow_frozen=True)
            self.__predictions[dataloader_idx].append(kept)
            if indices:
                self.__indices[dataloader_idx].append(indices)

    def on_predict_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        if self.interval.on_epoch and trainer.strategy.mesh.tensor.rank == 0:
            self.__create_lists(trainer)
            indices = self.__indices
            predictions = self.__predictions if len(indices) > 1 else self.__predictions[0]
            self.__predictions = []
            self.__indices = []
            self.write_on_epoch_end(trainer, pl_module, predictions, indices)

    def __create_lists(self, trainer: Trainer) -> None:
        # Not done in a start hook, which a subclass may override without calling this class's.
        if not self.__predictions:
            self.__predictions = [[] for _ in trainer.num_predict_batches]
            self.__indices = [[] for _ in trainer.num_predict_batches]
