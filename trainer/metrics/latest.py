"""The newest value of each metric, as callbacks, loggers and the bar read them."""

from dataclasses import dataclass, field

from torch import Tensor

from fulmen.metrics.series import MetricKey


@dataclass
class LatestMetrics:
    """The newest value of each metric. It outlives the run, as `trainer.callback_metrics` and its siblings."""

    callback: dict[str, Tensor] = field(default_factory=dict)
    logged: dict[str, Tensor] = field(default_factory=dict)
    bar: dict[str, Tensor] = field(default_factory=dict)
    #: Every name that a callback could monitor, whether or not it has a value yet.
    names: set[str] = field(default_factory=set)
    #: For an epoch's or a pass's result, `Progress.total_batches` when it was measured.
    measured_at: dict[str, int] = field(default_factory=dict)

    def put(self, key: MetricKey, names: tuple[str, ...], value: Tensor, for_callbacks: bool = True) -> None:
        """Callbacks may monitor the value under any of its `names`. The loggers and the bar get the first."""
        if for_callbacks:
            for name in names:
                self.callback[name] = value
        if key.logger:
            self.logged[names[0]] = value
        if key.prog_bar:
            self.bar[names[0]] = value

    def clear_values(self) -> None:
        for values in (self.callback, self.logged, self.bar, self.measured_at):
            values.clear()
