"""Metrics as a CSV file."""

from __future__ import annotations

import itertools
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.rank_zero import rank_zero_only
from torch import Tensor

from fulmen.loggers.base import FolderLogger, add_hparams, explaining_errors
from fulmen.loggers.csv_file import CSVFile
from fulmen.strategies.common.errors import require_int
from fulmen.strategies.common.file_locks import using_folder
from fulmen.utilities import rank_zero_warn

if TYPE_CHECKING:
    from argparse import Namespace


class CSVLogger(FolderLogger):
    """Writes metrics.csv, with a row for each call and a column for each name, and hparams.yaml."""

    #: During a run: what marks the folder as in use, and whether another live run had marked it first.
    _folder_lock: ExitStack | None = None
    _shares_folder = False

    def __init__(
        self,
        save_dir: str | os.PathLike[str],
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        prefix: str = "",
        flush_logs_every_n_steps: int = 100,
    ) -> None:
        super().__init__(save_dir, name, version, prefix)
        require_int("flush_logs_every_n_steps", flush_logs_every_n_steps, 1)
        self._flush_every = flush_logs_every_n_steps

    def _open(self) -> ExperimentWriter:
        writer = ExperimentWriter(self.log_dir)
        writer.hparams = self.hparams
        return writer

    def begin_run(self) -> None:
        if self._folder_lock is not None:
            return
        self._folder_lock = ExitStack()
        self._shares_folder = self._folder_lock.enter_context(using_folder(self.log_dir))
        if self._shares_folder:
            rank_zero_warn(
                f"Another run is logging to {self.log_dir} right now, so metrics.csv will mix the rows of both. "
                "Give each run its own version or name, or leave version out."
            )

    def resume_at(self, step: int) -> None:
        # In a shared folder the later rows are the other run's. A subclass may have a writer of its own.
        if not self._shares_folder and isinstance(self.experiment, ExperimentWriter):
            self.experiment.resume_at(step)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        writer = self.experiment
        writer.log_metrics(self._prefixed(metrics), step)
        first_step = writer.metrics[0]["step"]
        next_step = writer.metrics[-1]["step"] + 1
        has_passed_interval = next_step // self._flush_every != first_step // self._flush_every
        if has_passed_interval or len(writer.metrics) >= self._flush_every:
            writer.save()

    @rank_zero_only
    def log_hyperparams(self, params: Mapping[str, Any] | Namespace | None = None) -> None:
        self._write_hparams(params)

    @rank_zero_only
    def save(self) -> None:
        if self._is_open:
            self.experiment.save()

    @rank_zero_only
    def finalize(self, status: str) -> None:
        with self._folder_lock or ExitStack():
            self._folder_lock = None
            self.save()
            if self._is_open and isinstance(self.experiment, ExperimentWriter):
                self.experiment.end_run()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_folder_lock": None}


class ExperimentWriter:
    """Buffers rows and appends them to metrics.csv."""

    NAME_METRICS_FILE = "metrics.csv"
    NAME_HPARAMS_FILE = FolderLogger.NAME_HPARAMS_FILE

    def __init__(self, log_dir: str) -> None:
        self.log_dir = log_dir
        self.metrics_file_path = os.path.join(log_dir, self.NAME_METRICS_FILE)
        self.metrics: list[dict[str, Any]] = []
        self.hparams: dict[str, Any] = {}
        self._file = CSVFile(self.metrics_file_path)
        self._rows_logged = 0
        self._earlier: _EarlierRows | None = None

    @property
    def metrics_keys(self) -> list[str]:
        """The columns that have been written."""
        return sorted(self._file.columns)

    def log_hparams(self, params: Mapping[str, Any]) -> None:
        add_hparams(self.hparams, params, Path(self.log_dir, self.NAME_HPARAMS_FILE))

    def resume_at(self, step: int) -> None:
        """The run goes on with update `step`, and may log again what the file has."""
        self.save()
        with explaining_errors(self.metrics_file_path):
            self._earlier = _EarlierRows(self._file.read(), step)

    def log_metrics(self, metrics_dict: Mapping[str, Any], step: int | None = None) -> None:
        row = {_cell(str(name)): _cell(value) for name, value in metrics_dict.items()}
        row["step"] = self._rows_logged if step is None else _cell(step)
        if self._earlier is not None and step is not None and (indices := self._earlier.replaced_by(row)):
            self._earlier = None
            self._set_aside(indices)
        self.metrics.append(row)
        self._rows_logged += 1

    def save(self) -> None:
        if self.metrics:
            with explaining_errors(self.metrics_file_path):
                self._file.append(self.metrics)
            self.metrics = []

    def end_run(self) -> None:
        self._earlier = None
        with explaining_errors(self.metrics_file_path):
            self._file.tidy()

    def _set_aside(self, indices: set[int]) -> None:
        paths = (f"{self.metrics_file_path}.replaced-{number}" for number in itertools.count(1))
        with explaining_errors(self.metrics_file_path):
            self._file.move_rows(indices, next(itertools.filterfalse(os.path.exists, paths)))


class _EarlierRows:
    """The rows that a crashed run may have written after the checkpoint from which it is resumed.

    Their steps cannot tell which ones the resume repeats: rows of the checkpoint's own step lie on both sides of it,
    and evaluation and the user count in other ways. So the first value that is logged again marks the place.
    """

    def __init__(self, rows: list[dict[str, str]], resumed_step: int) -> None:
        # Only the rows with an epoch are known to count updates.
        steps = {index: row.get("step", "") for index, row in enumerate(rows) if "epoch" in row}
        counted = [index for index, step in steps.items() if step.isdecimal()]
        before = {index for index in counted if int(steps[index]) < resumed_step - 1}
        # The last such row may be newer than the crash, as from a `validate` before the resumed `fit`.
        last_later = max(set(counted) - before, default=len(rows))
        first = max((index + 1 for index in before if index < last_later), default=0)
        self._indices = [index for index in range(first, len(rows)) if index not in before]
        #: By step and name. A pair that is in several rows marks no place, and has None.
        self._index_of: dict[tuple[str, str], int | None] = {}
        for index in self._indices:
            for key in _keys(rows[index]):
                self._index_of[key] = None if key in self._index_of else index

    def replaced_by(self, row: Mapping[str, Any]) -> set[int]:
        """If `row` repeats an earlier one: the indices of that one and of all that followed it."""
        repeated = [index for key in _keys(row) if (index := self._index_of.get(key)) is not None]
        return {index for index in self._indices if index >= min(repeated)} if repeated else set()


def _keys(row: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(str(row.get("step")), name) for name in row if name not in ("step", "epoch")]


def _cell(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item()
    # A leading apostrophe keeps a spreadsheet from running text as a formula. Text that already has one gets
    # another, so that two names never share a column.
    if isinstance(value, str) and value.lstrip("'").startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return value
