"""Validating a module with averages of many widths, which are made from a PostHocEMA's snapshots."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch.nn.parameter import is_lazy

from fulmen.callbacks.averages.average import WeightAverage
from fulmen.callbacks.averages.posthoc.profiles import require_widths
from fulmen.callbacks.averages.posthoc.reconstruct import Reconstruction, Steps
from fulmen.callbacks.averages.selection import TensorSelection
from fulmen.callbacks.averages.swap import SwapStack
from fulmen.callbacks.base import Callback
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError, require_choice, require_extra

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer


@dataclass
class EMASweep:
    """What `sweep_ema` has measured. It prints as a table."""

    #: One for each width: "sigma_rel", and the metrics of `validate`.
    table: list[dict[str, float]]

    @property
    def metrics(self) -> list[str]:
        return list(dict.fromkeys(name for row in self.table for name in row if name != "sigma_rel"))

    def best(self, metric: str | None = None, mode: str = "min") -> float:
        """The width at which `metric` is lowest, or with mode="max" highest. The only metric needs no name."""
        require_choice("mode", mode, ("min", "max"))
        if metric is None and len(self.metrics) > 1:
            raise ConfigurationError(f"The sweep has the metrics {self.metrics}. Name one.")
        name = self.metrics[0] if metric is None else metric
        require_choice("metric", name, self.metrics)
        rows = [row for row in self.table if not math.isnan(row.get(name, math.nan))]
        if not rows:
            raise ConfigurationError(f"{name} is NaN at every width. If the run has diverged, give an earlier `step`.")
        return (min if mode == "min" else max)(rows, key=lambda row: row[name])["sigma_rel"]

    def plot(self, metric: str | Sequence[str] | None = None, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure with a panel for each metric, by default for all. With `path`, it is saved too."""
        names = self.metrics if metric is None else [metric] if isinstance(metric, str) else list(metric)
        for name in names:
            require_choice("metric", name, self.metrics)
        require_extra("Plotting the sweep", "matplotlib", "plot")
        from matplotlib import pyplot

        figure, panels = pyplot.subplots(1, len(names), figsize=(3.6 * len(names), 2.8), squeeze=False)
        rows = sorted(self.table, key=lambda row: row["sigma_rel"])
        for panel, name in zip(panels[0], names, strict=True):
            panel.plot([row["sigma_rel"] for row in rows], [row.get(name, math.nan) for row in rows], "o-")
            panel.set_xlabel("Width (sigma_rel)")
            panel.set_ylabel(name.replace("$", r"\$"))
        figure.tight_layout()
        if path is not None:
            figure.savefig(path)
            pyplot.close(figure)
        return figure

    def __str__(self) -> str:
        names = ["sigma_rel", *self.metrics]
        lines = [names, *([f"{row[name]:.6g}" if name in row else "" for name in names] for row in self.table)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def sweep_ema(
    trainer: Trainer,
    model: Module,
    dirpath: str | os.PathLike[str],
    dataloaders: Any = None,
    *,
    sigma_rels: Sequence[float] = (0.025, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25),
    step: Steps = None,
    **options: Any,
) -> EMASweep:
    """Run `trainer.validate` once for each width, with the same random draws. Call it on every rank.

    Afterwards `model` has its own weights again. `options`, such as `datamodule`, go to `validate`.
    """
    widths = require_widths(sigma_rels)
    if not isinstance(model, torch.nn.Module):
        raise ConfigurationError(f"sweep_ema takes the Trainer and then the module, and got {model!r} for that.")
    if SwapStack.of(model).active:
        raise ConfigurationError("sweep_ema inside `averaged()` would validate that average. Call it outside.")
    trial = _Trial(Reconstruction(dirpath, step))
    table = []
    trainer.callbacks = [trial, *trainer.callbacks]
    try:
        for trial.sigma_rel in widths:
            with rng.isolated():
                by_loader = trainer.validate(model, dataloaders, **{"verbose": False, **options})
            metrics = {name: value for of_loader in by_loader for name, value in of_loader.items()}
            if not metrics:
                raise ConfigurationError("validate gave no metric to compare. Call self.log in validation_step.")
            table.append({**metrics, "sigma_rel": trial.sigma_rel})
    finally:
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not trial]
    if len(table) > 1 and all({**row, "sigma_rel": 0} == {**table[0], "sigma_rel": 0} for row in table):
        rank_zero_warn(
            "Every width has given the same metrics. Check that validation uses the weights that were averaged, and "
            "not an average that the module or a callback keeps."
        )
    return EMASweep(table)


class _Trial(Callback):
    """During a pass the module holds the reconstruction, and no other average. Each rank reads only its share.

    It goes in before all hooks and leaves after them, because a module may set its weights aside and put them back.
    """

    def __init__(self, reconstruction: Reconstruction) -> None:
        self.sigma_rel = 0.0
        self._reconstruction = reconstruction
        self._random_state: rng.RandomState | None = None

    @contextmanager
    def _while_evaluating(self, trainer: Trainer, pl_module: Module) -> Iterator[None]:
        average = WeightAverage("sweep", device=torch.device("cpu"))
        average.attach(pl_module, trainer.strategy)
        average.load_state_dict(self._state_for(pl_module))
        with average.swapped_in():
            average.swap_stack.is_pinned = True
            try:
                yield
            finally:
                average.swap_stack.is_pinned = False

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        device = trainer.strategy.device  # It is not known before the first run.
        self._random_state = self._random_state or rng.capture(device)
        rng.restore(self._random_state, device)

    def _state_for(self, module: Module) -> dict[str, Any]:
        weights = self._reconstruction.lazy_state_dict(self.sigma_rel)
        selection = TensorSelection(module, None)
        parameters = {name: live for name, live in selection.all_parameters().items() if not is_lazy(live)}
        fitting = {name for name, live in parameters.items() if name in weights and weights[name].shape == live.shape}
        # A module may leave frozen weights out of its state dict.
        needed = {name for name, live in parameters.items() if live.requires_grad or name in weights}
        if not fitting or (module.strict_loading and needed - fitting):
            example = min(needed - fitting or selection.all_parameters(), default="the weights")
            raise ConfigurationError(
                f"The snapshots in {self._reconstruction.folder} are of another model: they lack "
                f"{example!r} of this one, or have it in another shape."
            )
        return {
            "parameters": {name: weights[name] for name in parameters if name in fitting},
            "buffers": {place.name: weights[place.name] for place in selection.buffers[""] if place.name in weights},
            **{"aliases": {}, "steps": {}, "counts": {}},
        }
