"""Metrics as a CSV file."""

from __future__ import annotations

import csv
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.rank_zero import rank_zero_only
from torch import Tensor

from fulmen.loggers.base import FolderLogger
from fulmen.strategies.common.errors import require_int

if TYPE_CHECKING:
    from argparse import Namespace


class CSVLogger(FolderLogger):
    """Writes metrics.csv, with a row for each call and a column for each name, and hparams.yaml."""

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
        return ExperimentWriter(self.log_dir)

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


class ExperimentWriter:
    """Buffers rows and appends them to metrics.csv. The file is rewritten only when a new column appears."""

    NAME_METRICS_FILE = "metrics.csv"

    def __init__(self, log_dir: str) -> None:
        self.log_dir = log_dir
        self.metrics_file_path = os.path.join(log_dir, self.NAME_METRICS_FILE)
        self.metrics: list[dict[str, Any]] = []
        self._rows_logged = 0
        # A full disk or a kill may have cut the last row short, and the next must not run on in its line.
        # A missing or empty file raises an OSError, and needs nothing.
        with suppress(OSError), open(self.metrics_file_path, "rb+") as file:
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                file.write(b"\n")

    def log_metrics(self, metrics_dict: Mapping[str, Any], step: int | None = None) -> None:
        row = {_cell(str(name)): _cell(value) for name, value in metrics_dict.items()}
        row["step"] = self._rows_logged if step is None else _cell(step)
        self.metrics.append(row)
        self._rows_logged += 1

    def save(self) -> None:
        if not self.metrics:
            return
        # The header is read each time, because an earlier run or a forked process may have added columns.
        with open(self.metrics_file_path, "a+", newline="", encoding="utf-8") as file:
            file.seek(0)
            columns = next(csv.reader(file), [])
        if new_columns := set().union(*self.metrics).difference(columns):
            columns = sorted([*columns, *new_columns])
            self._rewrite_with(columns)
        with open(self.metrics_file_path, "a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, columns).writerows(self.metrics)
        self.metrics = []

    def _rewrite_with(self, columns: list[str]) -> None:
        temporary = f"{self.metrics_file_path}.tmp"
        with (
            open(self.metrics_file_path, newline="", encoding="utf-8") as old,
            open(temporary, "w", newline="", encoding="utf-8") as new,
        ):
            writer = csv.DictWriter(new, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(csv.DictReader(old))
        os.replace(temporary, self.metrics_file_path)


def _cell(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item()
    # A leading apostrophe keeps a spreadsheet from running text as a formula. Text that already has one gets
    # another, so that two names never share a column.
    if isinstance(value, str) and value.lstrip("'").startswith(("=", "+", "-", "@", "\t", "\r")):
        return f"'{value}"
    return value
