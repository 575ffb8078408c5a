"""Metrics as TensorBoard event files."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_only

from fulmen.callbacks.summary.example_input import example_input, undisturbed
from fulmen.loggers.base import FolderLogger, explaining_errors
from fulmen.strategies.common.errors import ConfigurationError, require_choice

if TYPE_CHECKING:
    from argparse import Namespace

    from torch.utils.tensorboard import SummaryWriter

    from fulmen.callbacks import ModelCheckpoint

#: With torch's 10, a wide row would wait for the disk.
_QUEUED_VALUES = 1000


class TensorBoardLogger(FolderLogger):
    """Writes event files and hparams.yaml. `experiment` is torch's SummaryWriter, which also gets `kwargs`."""

    def __init__(
        self,
        save_dir: str | os.PathLike[str],
        name: str | None = "lightning_logs",
        version: int | str | None = None,
        log_graph: bool = False,
        default_hp_metric: bool = True,
        prefix: str = "",
        sub_dir: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(save_dir, name, version, prefix)
        arguments = inspect.signature(TensorBoardLogger).parameters.keys() - {"kwargs"}
        if kwargs.get("comment") == "":  # jsonargparse passes the default of each of SummaryWriter's arguments.
            del kwargs["comment"]
        for key in kwargs:
            require_choice("argument", key, [*arguments, "purge_step", "max_queue", "flush_secs", "filename_suffix"])
        self._save_dir = os.path.expandvars(self._save_dir)
        self.sub_dir = None if sub_dir is None else os.fspath(sub_dir)
        self._log_graph = log_graph
        self._default_hp_metric = default_hp_metric
        self._kwargs = kwargs

    @property
    def log_dir(self) -> str:
        return os.path.join(super().log_dir, self.sub_dir) if self.sub_dir else super().log_dir

    @property
    def writes_on_a_thread(self) -> bool:
        return type(self).save is TensorBoardLogger.save  # A subclass's `save` may do more, and must follow each row.

    def begin_run(self) -> None:
        self._write_hparams(None)

    def _open(self) -> SummaryWriter:
        from torch.utils.tensorboard import SummaryWriter

        self._kwargs.setdefault("max_queue", _QUEUED_VALUES)
        return SummaryWriter(self.log_dir, **self._kwargs)  # jsonargparse finds the arguments by this very form.

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary
        from torch.utils.tensorboard import SummaryWriter

        writer, row = self.experiment, Summary()
        # One event for the row costs the writer's thread least. Any other writer gets the usual calls.
        takes_rows = type(writer) is SummaryWriter and "add_scalar" not in vars(writer) and writer.file_writer
        with explaining_errors(self.log_dir):  # The writer's thread reports a failed write at the next call.
            for name, value in self._prefixed(metrics).items():
                if isinstance(value, dict):
                    writer.add_scalars(name, value, step)
                elif takes_rows:
                    row.value.add(tag=name, simple_value=_as_number(name, value))
                else:
                    writer.add_scalar(name, _as_number(name, value), step)
            if row.value:
                writer.file_writer.add_summary(row, step)

    @rank_zero_only
    def log_hyperparams(
        self, params: Mapping[str, Any] | Namespace, metrics: Any = None, step: int | None = None
    ) -> None:
        """Write hparams.yaml, and fill TensorBoard's HParams tab, where `metrics` name the columns of results."""
        from torch.utils.tensorboard.summary import hparams

        added = self._write_hparams(params)
        if metrics is None:
            metrics = {"hp_metric": -1} if self._default_hp_metric else {}
        elif not isinstance(metrics, dict):
            metrics = {"hp_metric": metrics}
        if metrics:
            self.log_metrics(metrics, step)
            # SummaryWriter.add_hparams would start a second run in a sub-folder.
            for summary in hparams(dict(_flatten(added)), dict(self._prefixed(metrics))):
                self.experiment.file_writer.add_summary(summary, step)

    @rank_zero_only
    def log_graph(self, model: Any, input_array: Any = None) -> None:
        if not self._log_graph:
            return
        example = model.example_input_array if input_array is None else input_array
        if not isinstance(example, (torch.Tensor, tuple)):
            raise ConfigurationError(
                "TensorBoardLogger(log_graph=True) has no input to trace the model with. "
                "Set `self.example_input_array` to a tensor, or to a tuple of the arguments of `forward`."
            )
        with undisturbed(model):
            self.experiment.add_graph(model, example_input(model, example))

    @rank_zero_only
    def save(self) -> None:
        if self._is_open:
            with explaining_errors(self.log_dir):
                self.experiment.flush()

    def after_save_checkpoint(self, checkpoint_callback: ModelCheckpoint) -> None:
        if self.writes_on_a_thread:
            self.save()  # A resume will not log the rows before the checkpoint again.

    @rank_zero_only
    def finalize(self, status: str) -> None:
        if self._is_open:
            self._write_hparams(None)
            writer, self._experiment = self._experiment, None
            with explaining_errors(self.log_dir):
                writer.close()


def _as_number(name: str, value: Any) -> float:
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        raise ConfigurationError(
            f"The metric {name!r} is {value!r}, not one number. Use `logger.experiment` for other data."
        ) from None


def _flatten(params: dict[Any, Any], parent: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings as `outer/inner` names, with the value types that the HParams tab takes."""
    for key, value in params.items():
        if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            yield from _flatten(value, f"{parent}{key}/")
        else:
            yield f"{parent}{key}", value if isinstance(value, (int, float, str)) else str(value)
