"""Averages from whose snapshots an EMA of any width can be made after training."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from fulmen.callbacks.averages.average import WeightAverage
from fulmen.callbacks.averages.posthoc.profiles import decay_at, exponent_of, require_widths
from fulmen.callbacks.averages.posthoc.recorder import Recorder, absolute_path
from fulmen.callbacks.averages.selection import Selection
from fulmen.callbacks.averaging import Averaging, StepAveraging
from fulmen.strategies.common.errors import ConfigurationError, reject_unknown, require_int

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer

#: What other libraries call these arguments.
_OTHER_NAMES = {
    "checkpoint_folder": "Use dirpath.",
    "checkpoint_every_num_steps": "Use every_n_steps.",
    "decay": "Its averages have widths, sigma_rels, in place of a decay.",
    "update_every": "Its averages are exact only if they follow every step. every_n_steps spaces the snapshots.",
}


class PostHocEMA(StepAveraging):
    """Keeps a power-function average for each width in `sigma_rels`, and writes snapshots of them to `dirpath`.

    A sub-network gets a snapshot at every `every_n_steps`th of its own steps, and at the end of a fit.
    `reconstruct_ema` makes an average of any width from those. With `evaluate`, evaluation uses the first width.
    """

    #: Each of the averages has a name of its own, with its width.
    name: Any = None

    def __init__(
        self,
        dirpath: str | os.PathLike[str],
        sigma_rels: Sequence[float] = (0.05, 0.10),
        every_n_steps: int = 1000,
        modules: Selection | str | nn.Module | None = None,
        *,
        device: torch.device | str | None = None,
        evaluate: bool = False,
        name: str = "posthoc",
        average_buffers: bool = False,
        **unknown: Any,
    ) -> None:
        reject_unknown(PostHocEMA, unknown, _OTHER_NAMES)
        require_int("every_n_steps", every_n_steps, 1)
        super().__init__(name, modules, device, evaluate, average_buffers)
        self.dirpath = absolute_path(dirpath)
        self.sigma_rels = require_widths(sigma_rels)
        self.every_n_steps = every_n_steps
        self.name = name
        self._exponents = list(map(exponent_of, self.sigma_rels))
        self.weight_average, *self._further_averages = (
            WeightAverage(f"{name}-{width:g}", self.modules, self.device, average_buffers) for width in self.sigma_rels
        )
        #: The run in `dirpath` that has brought the averages to where they are.
        self._run_name: str | None = None
        self._recorder: Recorder | None = None
        self._writes = True

    def __getstate__(self) -> dict[str, Any]:
        further = list(map(copy.copy, self._further_averages))
        return {**super().__getstate__(), "_further_averages": further, "_recorder": None}

    @property
    def state_key(self) -> str:
        return f"PostHocEMA[{self.name}]"

    @property
    def weight_averages(self) -> list[WeightAverage]:
        return [self.weight_average, *self._further_averages]

    def averaged(self, sigma_rel: float | None = None) -> AbstractContextManager[None]:
        """Inside, the module holds the average of one of the `sigma_rels`, by default the first."""
        if sigma_rel is None or self.weight_average.module is None:
            return super().averaged()
        if sigma_rel not in self.sigma_rels:
            raise ConfigurationError(
                f"sigma_rel={sigma_rel!r} is not tracked. Give one of {self.sigma_rels}, or use reconstruct_ema."
            )
        return self.weight_averages[self.sigma_rels.index(sigma_rel)].swapped_in()

    def snapshot(self) -> None:
        """Write a snapshot of each sub-network that has moved since its last, and wait. Call it on every rank."""
        if self.weight_average.module is None or not any(self.steps.values()):
            raise ConfigurationError(f"The average {self.name!r} has had no step yet, so there is nothing to write.")
        self._write_all(is_closing=False)

    # Writing

    @contextmanager
    def _recording(self) -> Iterator[Recorder]:
        """A failure ends the run in the folder. The next one takes over the snapshots that are whole."""
        if self._recorder is None:
            profiles = dict(zip(self.sigma_rels, self.weight_averages, strict=True))
            self._recorder = Recorder(self.dirpath, profiles, self._run_name)
            self._run_name = self._recorder.run.name
        try:
            yield self._recorder
        except BaseException:
            self._stop_recording()
            raise

    def _stop_recording(self) -> None:
        if self._recorder is not None:
            self._recorder.wait()
        self._recorder = None

    def _write_due(self) -> None:
        if self._recorder is not None and not self._recorder.is_current:
            self._stop_recording()
        if self._writes and (self._recorder is None or self._recorder.has_work(self.every_n_steps)):
            with self._recording() as recorder:
                recorder.work(self.every_n_steps)

    def _write_all(self, is_closing: bool) -> None:
        self._write_due()
        if self._writes:
            with self._recording() as recorder:
                recorder.take(list(self.steps), is_closing)
                recorder.finish()

    # Hooks

    def _check_among(self, averages: Sequence[Averaging]) -> None:
        super()._check_among(averages)
        if [average.dirpath for average in averages if isinstance(average, PostHocEMA)].count(self.dirpath) > 1:
            raise ConfigurationError(
                f"Several PostHocEMAs write to {self.dirpath}. Give each its own dirpath, or one of them all `modules`."
            )

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._writes = not trainer.fast_dev_run

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        super().on_fit_start(trainer, pl_module)
        if any(self.steps.values()):  # Later snapshots count no more, even if there is nothing left to train.
            self._write_due()

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        super().on_train_start(trainer, pl_module)
        self._write_due()

    def on_after_optimizer_step(self, trainer: Trainer, pl_module: Module, optimizer: Optimizer) -> None:
        for network in self.weight_average.stepped_networks(optimizer):
            step = self.steps[network] + 1
            for average, exponent in zip(self.weight_averages, self._exponents, strict=True):
                average.update(network, 1.0 - decay_at(step, exponent))
                average.steps[network] = average.counts[network] = step
        if self.modules is not None and self._recorder is not None:
            self._recorder.stepped.update(trainer.strategy.updated_parameters(optimizer))

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        self._write_due()

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        super().on_train_end(trainer, pl_module)
        self._write_all(is_closing=True)

    def teardown(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        if stage == "fit" and self._recorder is not None:
            with self._recording() as recorder:
                recorder.finish()
            self._stop_recording()
        super().teardown(trainer, pl_module, stage)

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        super().on_exception(trainer, pl_module, exception)
        self._stop_recording()

    # Checkpoints

    def reset(self) -> None:
        super().reset()
        self._stop_recording()
        self._run_name = None

    def state_dict(self) -> dict[str, Any]:
        if self._is_other_module:
            return {}
        if self._recorder is not None:
            self._recorder.wait()  # A failure is raised at the next step, so that it does not cost the checkpoint.
        return {
            "name": self.name,
            "sigma_rels": list(self.sigma_rels),
            "profiles": [average.state_dict() for average in self.weight_averages],
            "dirpath": self.dirpath,
            "run": self._run_name,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = dict(zip(state_dict["sigma_rels"], state_dict["profiles"], strict=True))
        if saved.keys() != set(self.sigma_rels):
            raise ConfigurationError(
                f"The checkpoint has averages of the widths {tuple(saved)}, and sigma_rels={self.sigma_rels} cannot go "
                "on from those. Put them back: reconstruct_ema gives any other width."
            )
        self._stop_recording()
        for width, average in zip(self.sigma_rels, self.weight_averages, strict=True):
            average.load_state_dict(saved[width])
        self._run_name = state_dict["run"]
