"""Prints a table of the module's layers when fitting starts."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from fulmen.callbacks.base import Callback
from fulmen.callbacks.summary import layers
from fulmen.strategies.common.errors import reject_unknown, require_int

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer


class ModelSummary(Callback):
    """Lists the layers down to `max_depth` (-1: all, 0: no table), with sizes if `example_input_array` is set.

    A subclass may override `summarize`, which then gets the further keyword arguments, and a column of FLOPs.
    """

    _summarize_kwargs: dict[str, Any] = {}  # For a pickle of version 0.1.0.

    def __init__(self, max_depth: int = 1, **summarize_kwargs: Any) -> None:
        require_int("max_depth", max_depth, -1)
        if self._is_plain:
            reject_unknown(ModelSummary, summarize_kwargs)
        self._max_depth = max_depth
        self._summarize_kwargs = summarize_kwargs

    @property
    def _is_plain(self) -> bool:
        return self.summarize is ModelSummary.summarize

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        if not self._max_depth:
            return
        summary = self._summary(trainer, pl_module)  # On every rank, because a forward pass may communicate.
        if trainer.is_global_zero:
            self.summarize(
                summary._get_summary_data(),
                summary.total_parameters,
                summary.trainable_parameters,
                summary.model_size,
                summary.total_training_modes,
                total_flops=summary.total_flops,
                **self._summarize_kwargs,
            )

    def _summary(self, trainer: Trainer, pl_module: Module) -> layers.ModelSummary:
        # Counting operations takes a slow import, which the summary that is on by default must not cost.
        count_flops = not self._is_plain
        return layers.ModelSummary(pl_module, self._max_depth, precision=trainer.precision, count_flops=count_flops)

    @staticmethod
    def summarize(
        summary_data: list[layers.Column],
        total_parameters: int,
        trainable_parameters: int,
        model_size: float,
        total_training_modes: dict[str, int],
        total_flops: int = 0,
        **summarize_kwargs: Any,
    ) -> None:
        """Show the table, on the first rank. `summary_data` has a heading and the cells of each column."""
        totals = total_parameters, trainable_parameters, model_size, total_training_modes, total_flops
        logging.getLogger("fulmen").info(layers.format_summary(*totals, *summary_data))
