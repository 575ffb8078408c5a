"""Which files ModelCheckpoint keeps. As in files.py, the private methods have Lightning's names."""

from __future__ import annotations

import logging
import math
import os
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fulmen.callbacks.checkpointing.files import CheckpointFiles
from fulmen.callbacks.checkpointing.paths import write_text

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

#: What may be monitored, or named in a file name, without being logged.
COUNTERS = ("epoch", "step")


class RankedFiles(CheckpointFiles):
    """A file is ranked only by a score of the weights in it."""

    monitor: str | None
    mode: str
    save_top_k: int
    verbose: bool
    best_k_models: dict[str, Tensor]
    best_model_path: str
    kth_best_model_path: str
    best_model_score: Tensor | None
    current_score: Tensor | None
    kth_value: Tensor
    #: A ranked save is due, and has no score yet.
    _waiting: bool
    #: The global step at the newest ranking.
    _ranked_step: int

    @property
    def _sign(self) -> int:
        """A score times this is lower when it is better."""
        return 1 if self.mode == "min" else -1

    def _has_score(self, trainer: Trainer, monitor_candidates: dict[str, Any]) -> bool:
        if self.monitor is None or self.monitor in COUNTERS:
            return True
        if self.monitor in trainer.callback_metrics:
            return trainer.metric_is_current(self.monitor)
        return isinstance(monitor_candidates.get(self.monitor), Tensor)  # A subclass has supplied it.

    def _save_topk_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        """Rank the present weights, and save them if they are kept. Without a score, that waits for the next one."""
        self._waiting = self.save_top_k != 0 and not self._has_score(trainer, monitor_candidates)
        if self.save_top_k == 0 or self._waiting:
            return
        self._ranked_step = trainer.global_step
        if self.monitor is None:
            self._save_none_monitor_checkpoint(trainer, monitor_candidates)
        else:
            self._save_monitor_checkpoint(trainer, monitor_candidates)

    def _save_none_monitor_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        previous = self.best_model_path
        self.best_model_path = self._get_metric_interpolated_filepath_name(monitor_candidates, trainer, previous)
        self._report(trainer, f"saving {self.best_model_path}")
        self._write(trainer, monitor_candidates, self.best_model_path, previous if self.save_top_k == 1 else "")

    def _save_monitor_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        score = monitor_candidates[str(self.monitor)].detach().to("cpu", copy=True)
        if self.check_monitor_top_k(trainer, score):
            self._update_best_and_save(score, trainer, monitor_candidates)
        else:
            self._report(trainer, f"{self.monitor} is {score.item():.5g}, outside the best {self.save_top_k}")

    def check_monitor_top_k(self, trainer: Trainer, current: Tensor | None = None) -> bool:
        """Whether weights with this score would be kept."""
        if current is None:
            return False
        worst = self._first_to_drop()
        return not worst or self._sign * float(current) < self._badness(worst)

    def _badness(self, path: str) -> float:
        return self._sign * self.best_k_models[path].item()

    def _first_to_drop(self) -> str:
        """The worst file if there is no room for another, or else ""."""
        return max(self.best_k_models, key=self._badness) if 0 < self.save_top_k <= len(self.best_k_models) else ""

    def _update_best_and_save(self, current: Tensor, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        score = torch.tensor(self._sign * math.inf) if current.isnan() else current
        dropped = self._first_to_drop()
        path = self._get_metric_interpolated_filepath_name(monitor_candidates, trainer, dropped)
        kept = dict(self.best_k_models)  # A new dict, so that a failed save can put the old one back.
        kept.pop(dropped, None)
        kept[path] = self.current_score = score
        # If nothing has dropped out, only the new file can take the place of the best or of the worst.
        extremes = [self.best_model_path, self.kth_best_model_path]
        only_adds = len(kept) > len(self.best_k_models) and all(extreme in kept for extreme in extremes)
        candidates = [*extremes, path] if only_adds and self.save_top_k == -1 else list(kept)
        self.best_k_models = kept
        self.best_model_path = min(candidates, key=self._badness)
        self.best_model_score = kept[self.best_model_path]
        if len(kept) >= self.save_top_k:
            self.kth_best_model_path = max(candidates, key=self._badness)
            self.kth_value = kept[self.kth_best_model_path]
        self._report(trainer, f"{self.monitor} is {score.item():.5g}, saving {path}")
        self._write(trainer, monitor_candidates, path, dropped)

    def _report(self, trainer: Trainer, text: str) -> None:
        if self.verbose and trainer.is_global_zero:
            logging.getLogger("fulmen").info("Epoch %d, step %d: %s", trainer.current_epoch, trainer.global_step, text)

    def to_yaml(self, filepath: str | os.PathLike[str] | None = None) -> None:
        """Write the paths and scores of `best_k_models`, by default to best_k_models.yaml in `dirpath`."""
        import yaml

        scores = {path: score.item() for path, score in self.best_k_models.items()}
        path = os.fspath(filepath or os.path.join(self.dirpath or "", "best_k_models.yaml"))
        write_text(path, yaml.safe_dump(scores, allow_unicode=True))
