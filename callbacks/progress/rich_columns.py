"""The columns of RichProgressBar. Only this file needs Rich when it is imported."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from rich.console import RenderableType
from rich.progress import BarColumn, Progress, ProgressColumn, Task
from rich.style import StyleType
from rich.text import Text

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

# Lightning's name. Rich's own class does the job, because a task of unknown length has no total here.
CustomBarColumn = BarColumn
_ANY_WIDTH = 10_000


class CustomProgress(Progress):
    """Where the console is too narrow for the metrics beside the bars, they go below them."""

    def get_renderables(self) -> Iterator[RenderableType]:
        tasks, columns = self.tasks, self.columns
        table = self.make_tasks_table(tasks)
        metrics = columns[-1]
        if not tasks or not isinstance(metrics, MetricsTextColumn) or self._fits(table):
            yield table
            return
        self.columns = columns[:-1]
        table = self.make_tasks_table(tasks)
        self.columns = columns
        yield table
        yield from filter(None, map(metrics.render, tasks))

    def _fits(self, table: RenderableType) -> bool:
        console = self.console
        return console.measure(table, options=console.options.update_width(_ANY_WIDTH)).maximum <= console.width


class _StyledColumn(ProgressColumn):
    def __init__(self, style: StyleType) -> None:
        super().__init__()
        self.style = style


class BatchesProcessedColumn(_StyledColumn):
    def render(self, task: Task) -> Text:
        return Text(f"{task.completed:.0f}/{'?' if task.total is None else task.total}", self.style)


class CustomTimeColumn(_StyledColumn):
    """The time so far, and the time to come. For training, those of the whole fit."""

    def render(self, task: Task) -> Text:
        times = task.fields.get("run_times") or (task.finished_time or task.elapsed, task.time_remaining)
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
