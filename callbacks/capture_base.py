"""What the capturing callbacks share: which steps are captured, and how a step becomes a batch of rows."""

from __future__ import annotations

import operator
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch.utils.hooks import RemovableHandle
from torch.utils.module_tracker import ModuleTracker

from fulmen.callbacks.base import Callback
from fulmen.callbacks.rows.columns import Part, as_tensor, has_rows, pick, tensors_in
from fulmen.callbacks.rows.writer import Batch, PassWriter, begin_pass
from fulmen.strategies.common.errors import ConfigurationError, reject_unknown, require_choice, require_int, suggest

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer

EVALUATION = ("validate", "test", "predict")
_TRACKER = ModuleTracker()  # Its `is_bw` says whether a backward pass is running.


class Capture(Callback):
    """Stores a row for each sample. A subclass says of what. Hooks exist only while a captured step runs."""

    def __init__(
        self,
        dirpath: str | os.PathLike[str],
        stages: str | Sequence[str] = EVALUATION,
        transform: Callable[[Any], Any] | None = None,
        dtype: torch.dtype | str | None = None,
        *,
        labels: Part | None = None,
        indices: Part | None = None,
        batch_dim: int | Mapping[str, int | None] = 0,
        every_n_steps: int | None = None,
        chunk_bytes: int = 8 * 2**20,
        **unknown: Any,
    ) -> None:
        reject_unknown(type(self), unknown)
        is_local_path = isinstance(dirpath, str | os.PathLike) and "://" not in str(dirpath)
        require("dirpath", dirpath, is_local_path, "a local path")
        self.dirpath = Path(dirpath).expanduser().absolute()
        self.stages = tuple(stages) if isinstance(stages, list | tuple | set) else (stages,)
        require("stages", stages, bool(self.stages), "at least one stage")
        for stage in self.stages:
            require_choice("stages", stage, ("train", *EVALUATION))
        require("transform", transform, transform is None or callable(transform), "a function")
        self.dtype: Any = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
        is_float = isinstance(self.dtype, torch.dtype) and self.dtype.is_floating_point
        require("dtype", dtype, dtype is None or is_float, "a floating-point type, such as torch.float16")
        for name, part in {"labels": labels, "indices": indices}.items():
            is_valid = part is None or callable(part) or type(part) in (str, int)
            require(name, part, is_valid, "a key or a position in the batch, or a function of the batch")
        axes = batch_dim if isinstance(batch_dim, Mapping) else {"*": batch_dim}
        is_valid = all(isinstance(key, str) and (axis is None or type(axis) is int) for key, axis in axes.items())
        require("batch_dim", batch_dim, is_valid and batch_dim is not None, "an axis, or a dict of axes by column")
        if every_n_steps is not None:
            require_int("every_n_steps", every_n_steps, 1)
            require("every_n_steps", every_n_steps, "train" in self.stages, "it only with 'train' among the stages")
        require_int("chunk_bytes", chunk_bytes, 1)
        self.transform = transform
        self.labels = labels
        self.indices = indices
        self.batch_dim = batch_dim
        self.every_n_steps = every_n_steps or 1
        self.chunk_bytes = chunk_bytes
        #: The passes that are being captured, by stage: a validation pass may come in the middle of a training epoch.
        #: Ranks that compute one batch together have the same rows, so all but the first of them have None.
        self._writers: dict[str, PassWriter | None] = {}
        #: What the running step has given, if it is captured.
        self._batch: Batch | None = None
        self._hooks = ExitStack()
        #: How often this step has stored each name.
        self._calls: Counter[str] = Counter()
        self._in_training = False
        self._step_is_over = False

    def _prepare(self, pl_module: Module) -> None:
        """Before a fit and before each pass."""

    def _register_hooks(self, pl_module: Module, batch: Batch) -> None:
        """Before a step: register forward hooks, if it needs any, and pass each to `_keep_hook`."""

    def _collect(self, outputs: Any, batch: Batch) -> None:
        """After a step, with what it returned."""

    def _expected_names(self) -> list[str]:
        """The names under which a pass should have stored something."""
        raise NotImplementedError

    # Passes

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        folders = [callback.dirpath for callback in trainer.callbacks if isinstance(callback, Capture)]
        if folders.count(self.dirpath) > 1:
            raise ConfigurationError(f"Two callbacks capture into {self.dirpath}. Give each a folder of its own.")
        try:
            self.dirpath.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigurationError(f"dirpath cannot be used: {error}. Give a folder that you can write to.") from None

    def on_fit_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._prepare(pl_module)  # `setup` is too early: it comes before configure_model.

    def _begin_pass(self, trainer: Trainer, pl_module: Module) -> None:
        stage = str(trainer.state.stage)
        if stage not in self.stages:
            return
        self._prepare(pl_module)
        mesh = trainer.strategy.mesh
        batch_counts = {"validate": trainer.num_val_batches, "test": trainer.num_test_batches}
        facts = {
            "stage": stage,
            "epoch": trainer.current_epoch,
            "step": trainer.global_step,
            "start": trainer.progress.position if trainer.training else 0,
            "loaders": 1 if trainer.training else len(batch_counts.get(stage, trainer.num_predict_batches)),
            "world_size": mesh.data.size,
        }
        name = trainer.strategy.broadcast(begin_pass(self.dirpath, **facts) if trainer.is_global_zero else None)
        is_writer = mesh.tensor.rank == 0
        self._writers[stage] = PassWriter(self.dirpath / name, mesh.data.rank, self.chunk_bytes) if is_writer else None

    def _end_pass(self, trainer: Trainer, pl_module: Module) -> None:
        self._remove_hooks()  # The module may have ended the epoch in on_train_batch_start.
        stage = str(trainer.state.stage)
        if stage not in self._writers:
            return
        local_names: set[str] = set()
        if writer := self._writers.pop(stage):
            writer.close(complete=True)
            local_names = writer.names
        # This also waits for all ranks, so that the module's own hook can read the pass.
        names = set().union(*trainer.strategy.gather(local_names))
        if names or not trainer.training:
            self._warn_of_missing_columns(names)

    def _warn_of_missing_columns(self, names: set[str]) -> None:
        # "lstm#2/1" shows that "lstm" gave something. A name that the user chose may have a "/" of its own.
        stems = {name[:end] for name in names for end, mark in enumerate(name + "/") if mark in "/#"}
        if silent := [name for name in self._expected_names() if name not in stems]:
            rank_zero_warn(
                f"Nothing was captured for {silent}: the step did not call them, or they gave no tensor with a batch "
                "axis. A layer must be called as layer(x), not as layer.forward(x)."
            )
        for pattern, axis in self._axes_by_pattern().items():
            if axis is not None and not any(_matches(name, pattern) for name in names):
                rank_zero_warn(f"batch_dim names {pattern!r}, which is no column. {suggest(pattern, names)}")

    on_train_epoch_start = on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = _begin_pass
    on_train_epoch_end = on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end_pass

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        if writer := self._writers.get("train"):  # A run that resumes from here does not repeat these steps.
            writer.flush()

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        self._remove_hooks()
        while self._writers:
            _, writer = self._writers.popitem()
            if writer is not None:
                with suppress(OSError):  # The first error is the one to report.
                    writer.close(complete=False)

    # Steps

    def _begin_batch(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._in_training = trainer.training
        self._step_is_over = False
        progress = trainer.progress
        is_due = not trainer.training or progress.logger_step % self.every_n_steps == 0
        if trainer.state.stage in self._writers and is_due and not trainer.is_filler_batch:
            place = progress.position if trainer.training else batch_idx
            self._batch = Batch(dataloader_idx, place, trainer.global_step)
            self._register_hooks(pl_module, self._batch)

    def on_after_backward(self, trainer: Trainer, pl_module: Module) -> None:
        self._step_is_over = pl_module.automatic_optimization  # LBFGS goes on to repeat the step.

    def _end_batch(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        captured = self._batch
        if captured is None:
            return
        self._collect(outputs, captured)
        self._remove_hooks()
        if not captured.columns:
            return
        if self.labels is not None:
            labels = pick("labels", self.labels, outputs, batch)
            self._put(captured, "labels", labels if has_rows(labels) else as_tensor("labels", labels), 0, None)
        captured.indices = self._indices(trainer, outputs, batch)
        size = len(next(iter(captured.columns.values())) if captured.indices is None else captured.indices)
        for name, tensor in captured.columns.items():
            if len(tensor) != size:
                raise ConfigurationError(
                    f"{name!r} has {len(tensor)} rows, but the batch has {size} samples. Name its batch axis with "
                    f"batch_dim={{{name!r}: axis}}, leave it out with None as the axis, or reshape it in `transform`. "
                    "If the collate function adds or drops samples, take their numbers from the batch with `indices`."
                )
        if writer := self._writers[str(trainer.state.stage)]:
            writer.add(captured)

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin_batch
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch

    def _indices(self, trainer: Trainer, outputs: Any, batch: Any) -> list[int] | None:
        if self.indices is not None:
            given = as_tensor("indices", pick("indices", self.indices, outputs, batch))
            require("indices", self.indices, given.ndim == 1 and not given.is_floating_point(), "one integer a sample")
            return given.tolist()
        if trainer.training and isinstance(trainer.train_dataloader, list | tuple | Mapping):
            return None  # The batch mixes several data sets.
        try:
            return [operator.index(index) for index in trainer.batch_indices]  # type: ignore[union-attr]
        except TypeError:  # There are none, or they are keys of another kind.
            return None

    def _keep_hook(self, handle: RemovableHandle) -> None:
        """Keep a forward hook until the step has ended."""
        self._hooks.callback(handle.remove)
        self._hooks.enter_context(_uncompiled())

    def _remove_hooks(self) -> None:
        self._hooks.close()
        self._calls.clear()
        self._batch = None

    # Values

    def _is_repeat(self) -> bool:
        """Whether this forward pass only recomputes an earlier one, as activation checkpointing does in backward."""
        return self._step_is_over or _TRACKER.is_bw

    def _store(self, name: str, value: Any) -> None:
        assert self._batch is not None
        self._calls[name] += 1
        if self.transform is not None:
            devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
            # A transform that draws random numbers must not take them from training.
            with torch.no_grad(), torch.random.fork_rng(devices, enabled=self._in_training):
                value = self.transform(value)
        column = name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"
        default_axis = 0 if isinstance(self.batch_dim, Mapping) else self.batch_dim
        self._put(self._batch, column, value, default_axis, self.dtype)

    def _axes_by_pattern(self) -> Mapping[str, int | None]:
        return self.batch_dim if isinstance(self.batch_dim, Mapping) else {}

    def _put(self, batch: Batch, prefix: str, value: Any, default_axis: int, dtype: torch.dtype | None) -> None:
        axes = self._axes_by_pattern()
        for name, tensor, is_batch_first in tensors_in(prefix, value):
            axis = next((axis for pattern, axis in axes.items() if _matches(name, pattern)), default_axis)
            if axis is None:
                continue
            axis = 0 if is_batch_first else axis
            if not -tensor.ndim <= axis < tensor.ndim:
                raise ConfigurationError(
                    f"{name!r} has the shape {tuple(tensor.shape)}, so {axis} is not its batch axis. "
                    f"Name the right one with batch_dim={{{name!r}: axis}}."
                )
            if name in batch.columns:
                raise ConfigurationError(f"Two captured tensors are named {name!r}. Use a callback for each.")
            batch.put(name, tensor.movedim(axis, 0), dtype if dtype and tensor.is_floating_point() else tensor.dtype)


def require(setting: str, value: Any, is_valid: bool, wanted: str) -> None:
    if not is_valid:
        raise ConfigurationError(f"{setting}={value!r} is not valid. Give {wanted}.")


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


_stance = ExitStack()
_stance_users = 0


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Code that was compiled earlier never sees a new hook. Users are counted, as they leave in any order."""
    global _stance_users
    if not _stance_users and "torch._dynamo" in sys.modules:  # Otherwise nothing has been compiled.
        _stance.enter_context(torch.compiler.set_stance("force_eager"))
    _stance_users += 1
    try:
        yield
    finally:
        _stance_users -= 1
        if not _stance_users:
            _stance.close()
