"""Shows progress with Rich."""

from __future__ import annotations

import importlib
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from fulmen.callbacks.progress.progress_bar import SECONDS_PER_REDRAW, BuiltInBar
from fulmen.callbacks.progress.tqdm_line import convert_inf
from fulmen.strategies.common.errors import require_extra

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress, ProgressColumn, Task, TaskID

    from fulmen.callbacks.progress.rich_columns import MetricsTextColumn
    from fulmen.module import Module
    from fulmen.trainer import Trainer

#: For each value of `trainer.state.stage`: the attributes that hold its task, its title, and its loader's length.
_PASSES = {
    "sanity_check": ("val_sanity_progress_bar_id", "sanity_check_description", "total_val_batches_current_dataloader"),
    "validate": ("val_progress_bar_id", "validation_description", "total_val_batches_current_dataloader"),
    "test": ("test_progress_bar_id", "test_description", "total_test_batches_current_dataloader"),
    "predict": ("predict_progress_bar_id", "predict_description", "total_predict_batches_current_dataloader"),
}


def __getattr__(name: str) -> Any:
    """Lightning's module of this path has the columns too."""
    if not (name.endswith("Column") or name == "CustomProgress"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("fulmen.callbacks.progress.rich_columns"), name)


@dataclass
class RichProgressBarTheme:
    """A Rich style, as text or as an object, for each part of the bar; and how the metrics are written."""

    description: Any = ""
    progress_bar: Any = "#6206E0"
    progress_bar_finished: Any = "#6206E0"
    progress_bar_pulse: Any = "#6206E0"
    batch_progress: Any = ""
    time: Any = "dim"
    processing_speed: Any = "dim underline"
    metrics: Any = "italic"
    metrics_text_delimiter: str = " "
    metrics_format: str = ".3f"


class RichProgressBar(BuiltInBar):
    """A row for training and one for the running evaluation, on global rank 0. Override `configure_columns` for others.

    `refresh_rate` is the most redraws a second, and counts as 10 above that. `console_kwargs` go to Rich's Console.
    """

    def __init__(
        self,
        refresh_rate: int = 100,
        leave: bool = False,
        theme: RichProgressBarTheme | None = None,
        console_kwargs: dict[str, Any] | None = None,
    ) -> None:
        require_extra(type(self).__name__, "rich", "rich")
        super().__init__(refresh_rate, leave)
        self.theme = theme or RichProgressBarTheme()
        self._console_kwargs = console_kwargs or {}
        self._console: Console | None = None
        self.progress: Progress | None = None
        self._metric_component: MetricsTextColumn | None = None
        self._progress_stopped = True
        self._reset_progress_bar_ids()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), **dict.fromkeys(("progress", "_console", "_metric_component"))}

    def configure_columns(self, trainer: Trainer) -> list[ProgressColumn]:
        """The columns before the metrics."""
        from rich.progress import BarColumn, TextColumn

        from fulmen.callbacks.progress import rich_columns

        theme = self.theme
        return [
            TextColumn("{task.description}"),
            BarColumn(40, "bar.back", theme.progress_bar, theme.progress_bar_finished, theme.progress_bar_pulse),
            rich_columns.BatchesProcessedColumn(theme.batch_progress),
            rich_columns.CustomTimeColumn(theme.time),
            rich_columns.ProcessingSpeedColumn(theme.processing_speed),
        ]

    def get_metrics(self, trainer: Trainer, pl_module: Module) -> dict[str, Any]:
        return apply_to_collection(super().get_metrics(trainer, pl_module), Tensor, Tensor.item)

    def disable(self) -> None:
        super().disable()
        self._stop_progress()

    # Rich's tasks

    @property
    def train_progress_bar(self) -> Task:
        return self._task(self.train_progress_bar_id)

    @property
    def val_sanity_check_bar(self) -> Task:
        return self._task(self.val_sanity_progress_bar_id)

    @property
    def val_progress_bar(self) -> Task:
        return self._task(self.val_progress_bar_id)

    @property
    def test_progress_bar(self) -> Task:
        return self._task(self.test_progress_bar_id)

    def _task(self, task_id: TaskID | None) -> Task:
        if self.progress is None or task_id is None:
            raise AttributeError(f"{type(self).__name__} has no such bar until that stage has started.")
        return self.progress.tasks[task_id]

    def _reset_progress_bar_ids(self) -> None:
        self.train_progress_bar_id: TaskID | None = None
        self.val_sanity_progress_bar_id: TaskID | None = None
        self.val_progress_bar_id: TaskID | None = None
        self.test_progress_bar_id: TaskID | None = None
        self.predict_progress_bar_id: TaskID | None = None

    def _add_task(self, total_batches: float, description: str, visible: bool = True) -> TaskID:
        assert self.progress is not None
        return self.progress.add_task(self._styled(description), total=convert_inf(total_batches), visible=visible)

    def _restart(self, task_id: TaskID | None, total_batches: float, description: str, done: int = 0) -> TaskID:
        """The same task again, or a new one. Only the batches after `done` count towards the rate."""
        assert self.progress is not None
        if task_id is None:
            task_id = self._add_task(total_batches, description, visible=False)
        self._task(task_id).total = convert_inf(total_batches)  # To `reset`, None would mean the total that it had.
        self.progress.reset(task_id, completed=done, description=self._styled(description), visible=True)
        return task_id

    def _styled(self, description: str) -> str:
        return f"[{self.theme.description}]{description}" if self.theme.description else description

    # The display

    def _init_progress(self, trainer: Trainer) -> None:
        self._trainer = trainer
        if self.is_disabled or (self.progress is not None and not self._progress_stopped):
            return
        import rich

        from fulmen.callbacks.progress.rich_columns import CustomProgress, MetricsTextColumn

        if self._console_kwargs:
            rich.reconfigure(**self._console_kwargs)
        self._console = rich.get_console()  # What others write to the shared console appears above the bar.
        theme = self.theme
        metrics = MetricsTextColumn(trainer, theme.metrics, theme.metrics_text_delimiter, theme.metrics_format)
        self._metric_component = metrics
        self._reset_progress_bar_ids()
        columns = self.configure_columns(trainer)
        self.progress = CustomProgress(*columns, metrics, console=self._console, auto_refresh=False)
        self.progress.start()
        self._progress_stopped = False

    def _stop_progress(self) -> None:
        if self.progress is not None and not self._progress_stopped:
            self.progress.stop()
        self._progress_stopped = True

    def refresh(self, hard: bool = False) -> None:
        """Redraw if that is due, or with `hard` in any case."""
        if self.progress is not None and self.is_enabled and (hard or time.monotonic() >= self._next_draw):
            self.progress.refresh()
            self._next_draw = time.monotonic() + max(SECONDS_PER_REDRAW, 1 / self.refresh_rate)

    def _update(self, progress_bar_id: TaskID | None, current: int, visible: bool = True, hard: bool = False) -> None:
        if self.progress is not None and progress_bar_id is not None:
            self.progress.update(progress_bar_id, completed=current, visible=visible)
            self.refresh(hard)

    def _update_metrics(self, trainer: Trainer, pl_module: Module) -> None:
        if self._metric_component is not None and self.is_enabled:
            self._metric_component.update(self.get_metrics(trainer, pl_module))
        if self.progress is not None and self.train_progress_bar_id is not None:
            run_times = trainer.progress.seconds, self._clock.seconds_left(trainer)
            self.progress.update(self.train_progress_bar_id, run_times=run_times)

    def _start(self, trainer: Trainer, pl_module: Module) -> None:
        self._init_progress(trainer)

    on_sanity_check_start = on_train_start = on_validation_start = on_test_start = on_predict_start = _start

    def teardown(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._stop_progress()

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        self._stop_progress()

    # Training

    def _get_train_description(self, current_epoch: int) -> str:
        epochs = self.trainer.max_epochs or -1
        return f"Epoch {current_epoch}/{epochs - 1}" if epochs > 0 else f"Epoch {current_epoch}"

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        if self._leave and self.train_progress_bar_id is not None:
            self._stop_progress()
        self._init_progress(trainer)
        if self.is_enabled:
            title = self._get_train_description(trainer.current_epoch)
            done, total = self._begin_epoch(trainer)
            self.train_progress_bar_id = self._restart(self.train_progress_bar_id, total, title, done)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._clock.end_batch(trainer)
        if time.monotonic() >= self._next_draw:
            self._update_metrics(trainer, pl_module)
        self._update(self.train_progress_bar_id, self._clock.done(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._update_metrics(trainer, pl_module)
        self.refresh()

    # Evaluation

    def _begin_batch(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self.has_dataloader_changed(dataloader_idx) and self.is_enabled:
            self._init_progress(trainer)
            task, title, total = _PASSES[str(trainer.state.stage)]
            setattr(self, task, self._restart(getattr(self, task), getattr(self, total), getattr(self, title)))

    def _end_batch(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.is_filler_batch:
            self._update(self._evaluation_task(trainer), batch_idx + 1)

    def _end_pass(self, trainer: Trainer, pl_module: Module) -> None:
        self.reset_dataloader_idx_tracker()
        if trainer.state.fn != "fit":
            self._stop_progress()  # Before the results are printed.
        elif self.progress is not None and (task_id := self._evaluation_task(trainer)) is not None:
            self.progress.update(task_id, visible=False)
            self._update_metrics(trainer, pl_module)
            self.refresh()

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin_batch
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch
    on_validation_end = on_test_end = on_predict_end = _end_pass

    def _evaluation_task(self, trainer: Trainer) -> TaskID | None:
        return getattr(self, _PASSES[str(trainer.state.stage)][0])
