"""The columns of RichProgressBar. Only this file needs Rich when it is imported."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich.progress import BarColumn, Progress, ProgressColumn, Task
from rich.style import StyleType
from rich.text import Text

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

# Lightning's names. Rich's own classes do the job, because a task of unknown length has no total here.
CustomBarColumn = BarColumn
CustomProgress = Progress


class _StyledColumn(ProgressColumn):
    def __init__(self, style: StyleType) -> None:
        super().__init__()
        self.style = style


class BatchesProcessedColumn(_StyledColumn):
    def render(self, task: Task) -> Text:
        return Text(f"{task.completed:.0f}/{'?' if task.total is None else task.total}", self.style)


class CustomTimeColumn(_StyledColumn):
    """The time so far, and the time to come."""

    def render(self, task: Task) -> Text:
        times = (task.finished_time or task.elapsed, task.time_remaining)
        texts = ("?" if seconds is None else str(timedelta(seconds=round(seconds))) for seconds in times)
        return Text("<".join(texts), self.style)


class ProcessingSpeedColumn(_StyledColumn):
    def render(self, task: Task) -> Text:
        return Text("?it/s" if task.speed is None else f"{task.speed:.2f}it/s", self.style)


class MetricsTextColumn(_StyledColumn):
    """The values that `update` was given last, beside the training bar."""

    def __init__(self, trainer: Trainer, style: StyleType, text_delimiter: str, metrics_format: str) -> None:
        super().__init__(style)
        self._trainer = trainer
        self._text_delimiter = text_delimiter
        self._metrics_format = metrics_format
        self._metrics: Mapping[str, Any] = {}

    def update(self, metrics: Mapping[str, Any]) -> None:
        self._metrics = metrics

    def render(self, task: Task) -> Text:
        if task.id != getattr(self._trainer.progress_bar_callback, "train_progress_bar_id", None):
            return Text()
        return Text(self._text_delimiter.join(self._generate_metrics_texts()), self.style)

    def _generate_metrics_texts(self) -> list[str]:
        return [
            f"{name}: {format(value, self._metrics_format) if isinstance(value, float) else value}"
            for name, value in self._metrics.items()
        ]
