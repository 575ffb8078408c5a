"""How ModelCheckpoint names, writes and deletes its files.

The private methods have Lightning's names and arguments, because subclasses call and override them.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fulmen.callbacks.checkpointing.base import Checkpoint
from fulmen.callbacks.checkpointing.paths import fill_template, replace_with_link, require_short_name
from fulmen.strategies.common.members import with_members

if TYPE_CHECKING:
    from fulmen.trainer import Trainer


@with_members("fulmen.compat.members.files:CheckpointMembers", "_fs")
class CheckpointFiles(Checkpoint):
    """Every rank must call the methods that take a Trainer."""

    CHECKPOINT_JOIN_CHAR = "-"
    CHECKPOINT_EQUALS_CHAR = "="
    CHECKPOINT_NAME_LAST = "last"
    FILE_EXTENSION = ".ckpt"
    STARTING_VERSION = 1

    dirpath: str | None
    filename: str | None
    save_last: bool | Literal["link"] | None
    save_weights_only: bool
    auto_insert_metric_name: bool
    last_model_path: str
    _enable_version_counter: bool
    #: The best file of the folder that the run came from.
    _inherited: str
    #: The global step and the path of the newest write.
    _saved_step: int
    _last_checkpoint_saved = ""
    #: During a save: the files that it has written, and those that they replace.
    _written: list[str] | None = None
    _replaced: list[str]

    # Names

    def format_checkpoint_name(
        self, metrics: Mapping[str, Any], filename: str | None = None, ver: int | None = None, prefix: str | None = None
    ) -> str:
        """The path that `filename`, or else this callback's template, gives for these values."""
        options: dict[str, Any] = {} if prefix is None else {"prefix": prefix}
        stem = self._format_checkpoint_name(
            filename or self.filename, metrics, auto_insert_metric_name=self.auto_insert_metric_name, **options
        )
        name = stem + ("" if ver is None else f"{self.CHECKPOINT_JOIN_CHAR}v{ver}") + self.FILE_EXTENSION
        require_short_name(self.dirpath, name)
        return os.path.join(self.dirpath or "", name)

    def _format_checkpoint_name(
        self,
        filename: str | None,
        metrics: Mapping[str, Any],
        prefix: str | None = None,
        auto_insert_metric_name: bool = True,
    ) -> str:
        template = filename or f"{{epoch}}{self.CHECKPOINT_JOIN_CHAR}{{step}}"
        stem = fill_template(template, metrics, self.CHECKPOINT_EQUALS_CHAR if auto_insert_metric_name else None)
        return stem if prefix is None else prefix + self.CHECKPOINT_JOIN_CHAR + stem

    def file_exists(self, filepath: str | os.PathLike[str], trainer: Trainer) -> bool:
        """Rank 0 decides, because the others may see another disk."""
        return trainer.strategy.broadcast(trainer.is_global_zero and trainer.checkpoint_exists(filepath))

    def _get_metric_interpolated_filepath_name(
        self, monitor_candidates: dict[str, Any], trainer: Trainer, del_filepath: str | None = None
    ) -> str:
        return self._free_path(trainer, monitor_candidates, self.filename, del_filepath)

    def _free_path(
        self, trainer: Trainer, metrics: dict[str, Any], filename: str | None, reusable: str | None, taken: str = ""
    ) -> str:
        """The first version of rank 0's name that is `reusable` or unused."""
        path = trainer.strategy.broadcast(self.format_checkpoint_name(metrics, filename))
        version = self.STARTING_VERSION
        counts_up = self._enable_version_counter
        while counts_up and (path == taken or (path != reusable and self.file_exists(path, trainer))):
            path = trainer.strategy.broadcast(self.format_checkpoint_name(metrics, filename, version))
            version += 1
        return path

    # Writing

    @contextmanager
    def _one_save(self, trainer: Trainer) -> Iterator[None]:
        """Only when all files inside are written are the loggers told, and the files deleted that they replace."""
        if self._written is not None:
            yield
            return
        written = self._written = []
        self._replaced = []
        try:
            yield
        finally:
            self._written = None
        if written and trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.after_save_checkpoint(self)
        for path in self._replaced:
            if path not in (*written, self.last_model_path):
                self._remove_checkpoint(trainer, path)

    def _write(self, trainer: Trainer, metrics: dict[str, Any], path: str, replaces: str = "") -> None:
        """Write a file other than last.ckpt. That is named first, so that the state in each knows of both."""
        with self._one_save(trainer):
            self._name_last(trainer, metrics, taken=path)
            self._save_checkpoint(trainer, path)
            self._note_written(trainer, path)  # An override of that method need not call this class's.
            if replaces and self._should_remove_checkpoint(trainer, replaces, path):
                self._replaced.append(replaces)

    def _name_last(self, trainer: Trainer, metrics: dict[str, Any], taken: str = "") -> None:
        if self.save_last:
            previous = self.last_model_path
            self.last_model_path = self._free_path(trainer, metrics, self.CHECKPOINT_NAME_LAST, previous, taken)
            if previous not in ("", self.last_model_path):
                self._replaced.append(previous)

    def _save_last_checkpoint(self, trainer: Trainer, monitor_candidates: dict[str, Any]) -> None:
        if not self.save_last:
            return
        with self._one_save(trainer):
            ranked = self._written[-1] if self._written else ""
            if not ranked:
                self._name_last(trainer, monitor_candidates)
            if ranked == self.last_model_path:
                return
            # A link to a file that is still being written would lead nowhere after a kill.
            if self.save_last == "link" and ranked and not trainer.save_in_background:
                self._link_checkpoint(trainer, ranked, self.last_model_path)
            else:
                self._save_checkpoint(trainer, self.last_model_path)
            self._note_written(trainer, self.last_model_path)

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        with self._one_save(trainer):
            trainer.save_checkpoint(filepath, self.save_weights_only)
            self._note_written(trainer, filepath)

    def _link_checkpoint(self, trainer: Trainer, filepath: str, linkpath: str) -> None:
        """Where there are no links, `linkpath` becomes a checkpoint of its own."""
        if not trainer.strategy.broadcast(trainer.is_global_zero and replace_with_link(linkpath, filepath)):
            self._save_checkpoint(trainer, linkpath)

    def _note_written(self, trainer: Trainer, path: str) -> None:
        assert self._written is not None
        self._written.append(path)
        self._saved_step = trainer.global_step
        self._last_checkpoint_saved = path

    # Deleting

    def _should_remove_checkpoint(self, trainer: Trainer, previous: str, current: str) -> bool:
        is_inside = Path(os.path.abspath(self.dirpath or "")) in Path(os.path.abspath(previous)).parents
        return is_inside and previous not in (current, self._inherited)

    def _remove_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        trainer.remove_checkpoint(filepath)
