"""What the capturing callbacks share: which steps are captured, and how a step becomes a batch of rows."""

from __future__ import annotations

import operator
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.rank_zero import rank_zero_warn
from torch.utils.hooks import RemovableHandle
from torch.utils.module_tracker import ModuleTracker

from fulmen.callbacks.base import Callback
from fulmen.callbacks.capture_pass import CapturePass
from fulmen.callbacks.rows.columns import Part, as_tensor, fields_of, has_rows, is_in, pick
from fulmen.callbacks.rows.fingerprints import Input, has_only_numbers, main_inputs, padded_by, parts_of
from fulmen.callbacks.rows.masks import read_mask
from fulmen.callbacks.rows.pairs import AMBIGUOUS_AXIS
from fulmen.callbacks.rows.step_rows import Rules, StepRows, matches
from fulmen.callbacks.rows.writer import Batch
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.checksum import checksum
from fulmen.strategies.common.errors import ConfigurationError, reject_unknown, require_choice, require_int, suggest
from fulmen.strategies.common.torch_private import is_sharded
from fulmen.strategies.common.tree import map_batch
from fulmen.strategies.engine.shards import whole_tensor

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer

EVALUATION = ("validate", "test", "predict")
#: A pass continues another only if these are the same.
_SETTINGS = ["key", "layers", "inputs", "stop_early", "transform", "dtype", "top_k"]
_SETTINGS += ["mask", "labels", "indices", "fingerprint", "batch_dim"]
_TRACKER = ModuleTracker()  # Its `is_bw` says whether a backward pass is running.


class Capture(Callback):
    """Stores a row for each sample. A subclass says of what. Hooks exist only while a captured step runs."""

    # Pickles from earlier versions lack these.
    mask: Part | None = None
    fingerprint: str | int | None = None
    resume: bool | None = None
    top_k: int | None = None
    stop_early = False
    _is_axis_given = _is_split = False
    #: During a step, the ranks that compute it together; and the names whose values they have compared.
    _peers: Group | None = None
    _compared: frozenset[str] = frozenset()
    _step: StepRows | None = None

    def __init__(
        self,
        dirpath: str | os.PathLike[str],
        stages: str | Sequence[str] = EVALUATION,
        transform: Callable[[Any], Any] | None = None,
        dtype: torch.dtype | str | None = None,
        *,
        labels: Part | None = None,
        indices: Part | None = None,
        mask: Part | None = None,
        fingerprint: str | int | None = None,
        resume: bool | None = None,
        batch_dim: int | Mapping[str, int | None] | None = None,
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
        for name, part in {"labels": labels, "indices": indices, "mask": mask}.items():
            is_valid = part is None or callable(part) or type(part) in (str, int)
            require(name, part, is_valid, "a key or a position in the batch, or a function of the batch")
        is_valid = fingerprint is None or type(fingerprint) in (str, int)
        require("fingerprint", fingerprint, is_valid, "a key or a position that the batch and a sample both have")
        require("resume", resume, resume is None or isinstance(resume, bool), "True or False")
        require("resume", resume, not resume or self.stages != ("train",), "it for evaluation. A fit takes ckpt_path")
        axes = batch_dim if isinstance(batch_dim, Mapping) else {"*": batch_dim}
        is_valid = all(isinstance(key, str) and (axis is None or type(axis) is int) for key, axis in axes.items())
        require("batch_dim", batch_dim, is_valid, "an axis, or a dict of axes by column")
        if every_n_steps is not None:
            require_int("every_n_steps", every_n_steps, 1)
            require("every_n_steps", every_n_steps, "train" in self.stages, "it only with 'train' among the stages")
        require_int("chunk_bytes", chunk_bytes, 1)
        self.transform = transform
        self.labels = labels
        self.indices = indices
        self.mask = mask
        self.fingerprint = fingerprint
        self.resume = resume
        self.batch_dim = 0 if batch_dim is None else batch_dim
        self._is_axis_given = batch_dim is not None
        self.every_n_steps = every_n_steps or 1
        self.chunk_bytes = chunk_bytes
        #: The passes that are being captured, by stage: a validation pass may come in the middle of a training epoch.
        self._passes: dict[str, CapturePass] = {}
        #: What the running step has given, if it is captured.
        self._step = None
        self._hooks = ExitStack()
        #: How often this step has stored each name.
        self._calls: Counter[str] = Counter()
        self._in_training = False
        self._step_is_over = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_passes": {}, **state})

    def _prepare(self, pl_module: Module) -> None:
        """Before a fit and before each pass."""

    def _register_hooks(self, pl_module: Module, batch: Batch) -> None:
        """Before a step: register forward hooks, if it needs any, and pass each to `_keep_hook`."""

    def _watch_step(self, trainer: Trainer, pl_module: Module) -> None:
        """After that, and also before a step of the pass that is not stored, such as a filler's."""

    def _own_facts(self) -> dict[str, Any]:
        """More entries for the pass's index."""
        return {}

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
        rules = Rules(self.batch_dim if self._is_axis_given else None, self.dtype, self.mask, self.top_k)
        settings = {name: getattr(self, name, None) for name in _SETTINGS}
        self._passes[stage] = CapturePass(
            trainer, self.dirpath, rules, self.chunk_bytes, self.resume, settings, self._own_facts()
        )
        self.skips_step = None if trainer.training else False

    def _end_pass(self, trainer: Trainer, pl_module: Module) -> None:
        self._remove_hooks()  # The module may have ended the epoch in on_train_batch_start.
        self.skips_step = None
        running = self._passes.pop(str(trainer.state.stage), None)
        if running is None:
            return
        # This also waits for all ranks, so that the module's own hook can read the pass.
        results = trainer.strategy.gather((running.close(), running.rules.is_axis_certain))
        names = set().union(*(names for names, _ in results))
        if names or not (trainer.training or running.is_continued):
            self._warn_of_missing_columns(names, running.rules.axes)
        is_axis_certain = running.is_continued or any(is_certain for _, is_certain in results)
        if names and running.rules.selects and not is_axis_certain:  # Otherwise it is left to `paired_with`.
            rank_zero_warn(AMBIGUOUS_AXIS)

    def _warn_of_missing_columns(self, names: set[str], axes: Mapping[str, int | None]) -> None:
        # "lstm#2/1" shows that "lstm" gave something. A name that the user chose may have a "/" of its own.
        stems = {name[:end] for name in names for end, mark in enumerate(name + "/") if mark in "/#"}
        if silent := [name for name in self._expected_names() if name not in stems]:
            rank_zero_warn(
                f"Nothing was captured for {silent}: the step did not call them, or they gave no tensor with a batch "
                "axis. A layer must be called as layer(x), not as layer.forward(x)."
            )
        for pattern, axis in axes.items():
            if axis is not None and pattern != "mask" and not any(matches(name, pattern) for name in names):
                rank_zero_warn(f"batch_dim names {pattern!r}, which is no column. {suggest(pattern, names)}")

    on_train_epoch_start = on_validation_epoch_start = on_test_epoch_start = on_predict_epoch_start = _begin_pass
    on_train_epoch_end = on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end = _end_pass

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Module, checkpoint: dict[str, Any]) -> None:
        if (running := self._passes.get("train")) and running.writer:  # A resume does not repeat these steps.
            running.writer.flush()

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        self._remove_hooks()
        self.skips_step = None
        while self._passes:
            if writer := self._passes.popitem()[1].writer:
                with suppress(OSError):  # The first error is the one to report.
                    writer.close(complete=False)

    # Steps

    def _begin_batch(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._in_training = trainer.training
        self._step_is_over = False
        progress, running = trainer.progress, self._passes.get(str(trainer.state.stage))
        if running is None or (trainer.training and progress.logger_step % self.every_n_steps):
            return
        captured = Batch(dataloader_idx, progress.position if trainer.training else batch_idx, trainer.global_step)
        inputs, size, mask = [], None, None
        if not trainer.is_filler_batch:
            captured.indices = self._early_indices(trainer, batch, running.rules)
            size = None if captured.indices is None else len(captured.indices)
            if self.mask is not None and is_in(self.mask, batch):
                mask = read_mask(pick("mask", self.mask, None, batch), self.mask)
            padded = padded_by(mask.values, batch) if mask is not None and mask.values.ndim == 1 else batch
            inputs = self._inputs(padded, size, running.rules)
            if self.indices is None and running.rules.selects:
                running.check_order(captured, inputs)
        is_stored, skips_step = running.is_stored(captured, inputs)
        self.skips_step = None if trainer.training else skips_step
        if not is_stored and not trainer.is_filler_batch:
            self._step = StepRows(captured, running.rules, size, inputs)
            self._peers = trainer.strategy.mesh.tensor
            self._is_split = self._peers.size > 1
            if mask is not None:
                self._step.set_mask(mask)
            self._register_hooks(pl_module, captured)
        self._watch_step(trainer, pl_module)

    def _inputs(self, batch: Any, size: int | None, rules: Rules) -> list[Input]:
        """The parts of the batch from which the fingerprints are made."""
        parts = []
        with suppress(Exception):  # A batch may hold anything. `paired_with` refuses rows without a fingerprint.
            parts = list(parts_of(batch, size, rules.is_time_major))
        if self.fingerprint is not None:
            parts = [part for part in parts if part.keys[:1] == (self.fingerprint,)]
            require("fingerprint", self.fingerprint, bool(parts), "a part of the batch with a value for each sample")
        inputs = main_inputs(parts, self.fingerprint is not None or has_only_numbers(batch))
        return [part for part in inputs if len(part.rows) == len(inputs[0].rows)]

    def on_after_backward(self, trainer: Trainer, pl_module: Module) -> None:
        self._step_is_over = pl_module.automatic_optimization  # LBFGS goes on to repeat the step.

    def _end_batch(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        step = self._step
        if step is not None:
            if isinstance(self.mask, str) and self.mask in (fields_of(outputs) or {}):
                step.set_mask(read_mask(self._whole(pick("mask", self.mask, outputs, batch)), self.mask))
            self._collect(outputs, step.batch)
        self._remove_hooks()
        if running := self._passes.get(str(trainer.state.stage)):
            running.add(None if step is None or step.is_empty else self._finish(trainer, step, outputs, batch))

    def _finish(self, trainer: Trainer, step: StepRows, outputs: Any, batch: Any) -> Batch:
        if self.mask is not None and not step.batch.columns:
            pick("mask", self.mask, outputs, batch)  # It has not come, and this says where it was looked for.
        if self.labels is not None:
            labels = self._whole(pick("labels", self.labels, outputs, batch))
            step.put("labels", labels if has_rows(labels) else as_tensor("labels", labels), is_labels=True)
        was_called = callable(self.indices) and step.batch.indices is not None
        return step.finish(step.batch.indices if was_called else self._indices(trainer, outputs, batch))

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin_batch
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch

    def _early_indices(self, trainer: Trainer, batch: Any, rules: Rules) -> list[int] | None:
        """The indices, if they are known before the step."""
        if callable(self.indices):  # It may read what the step adds to the batch, so it waits unless there is a need.
            is_needed = rules.selects or self.resume or self.fingerprint is not None
            return self._indices(trainer, None, batch) if is_needed else None
        with suppress(ConfigurationError):  # The step may return them.
            return self._indices(trainer, None, batch)
        return None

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
        self._step = self._peers = None

    # Values

    def _is_repeat(self) -> bool:
        """Whether this forward pass only recomputes an earlier one, as activation checkpointing does in backward."""
        return self._step_is_over or _TRACKER.is_bw

    def _store(self, name: str, value: Any) -> None:
        assert self._step is not None
        self._calls[name] += 1
        value = self._whole(value)
        if self._is_split and self._peers is not None and name not in self._compared:
            self._compared |= {name}
            _require_equal(name, value, self._peers)
        if self.transform is not None:
            devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
            # A transform that draws random numbers must not take them from training.
            with torch.no_grad(), torch.random.fork_rng(devices, enabled=self._in_training):
                value = self.transform(value)
        column = name if self._calls[name] == 1 else f"{name}#{self._calls[name]}"
        self._step.put(column, value)

    def _whole(self, value: Any) -> Any:
        """Ranks that compute one batch together may each hold a part of a tensor. All of them come here."""
        if not self._is_split:
            return value
        return map_batch(value, torch.Tensor, lambda part: whole_tensor(part.detach()) if is_sharded(part) else part)


def _require_equal(name: str, value: Any, peers: Group) -> None:
    sums: list[int] = []
    map_batch(value, torch.Tensor, lambda tensor: sums.append(checksum(tensor)))
    if any(other != sums for other in peers.gather(sums, "a capture")):
        raise ConfigurationError(
            f"{name!r} differs between the ranks that compute one batch, because each has only a part of it. Capture a "
            "layer whose output is whole, such as the block, or capture under another strategy."
        )


def require(setting: str, value: Any, is_valid: bool, wanted: str) -> None:
    if not is_valid:
        raise ConfigurationError(f"{setting}={value!r} is not valid. Give {wanted}.")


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
