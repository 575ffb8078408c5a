"""Shows progress: a live bar in a terminal or a notebook, and occasional plain lines in a log file."""

from __future__ import annotations

import math
import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fulmen.callbacks.base import Callback
from fulmen.strategies.common.errors import ConfigurationError, require_int

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer

_SECONDS_PER_REDRAW = 0.1
_SECONDS_PER_LINE = 10.0
_EPOCHS_ALWAYS_PRINTED = 20  # Later epochs get a line only when one is due by the clock.


@dataclass
class _Pass:
    """A run over some batches. Only those after `initial` count towards the rate."""

    title: str = ""
    total: float = math.inf
    initial: int = 0
    done: int = 0
    started: float = field(default_factory=time.time)


class TQDMProgressBar(Callback):
    """One line on global rank 0 that follows whichever pass is running. Override `get_metrics` to change its values."""

    runs_last = True  # So that an epoch's line has what the module logs in `on_train_epoch_end`.

    def __init__(self, refresh_rate: int = 1, process_position: int = 0, leave: bool = False) -> None:
        require_int("refresh_rate", refresh_rate, 0)
        require_int("process_position", process_position, 0)
        for name in dir(self):
            if name.startswith("init_") and name.endswith("_tqdm"):
                raise ConfigurationError(
                    f"{type(self).__name__}.{name} would never be called, because all passes share one bar. "
                    "Remove it. Override `get_metrics` to change what the bar shows."
                )
        self.refresh_rate = refresh_rate
        self.process_position = process_position
        self._leave = leave
        self._enabled = True
        self._on_rank_zero = True
        #: Whether the output can be redrawn, as in a terminal or a notebook.
        self._live = False
        self._bar: Any = None
        self._train = self._evaluation = _Pass()
        self._next_draw = 0.0
        self._epochs = 0
        self._epoch_shown = True

    @property
    def is_enabled(self) -> bool:
        return self._enabled and self._on_rank_zero and self.refresh_rate > 0

    @property
    def is_disabled(self) -> bool:
        return not self.is_enabled

    def enable(self) -> None:
        self._enabled = True
        self._next_draw = 0.0

    def disable(self) -> None:
        self._enabled = False
        self._close()

    def get_metrics(self, trainer: Trainer, pl_module: Module) -> dict[str, Any]:
        """The values after the bar: the loggers' version, and all that is logged with `prog_bar=True`."""
        versions = list(dict.fromkeys(logger.version for logger in trainer.loggers))
        version = versions[0] if len(versions) == 1 else "_".join(map(str, versions))
        if version in ("", None):
            return dict(trainer.progress_bar_metrics)
        return {"v_num": version[-4:] if isinstance(version, str) else version, **trainer.progress_bar_metrics}

    def print(self, *args: Any, **kwargs: Any) -> None:
        """Like the built-in `print`, above the bar."""
        if self._bar is not None:
            self._bar.clear()
        print(*args, **kwargs)
        if self._bar is not None:
            self._bar.refresh()

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        self._on_rank_zero = trainer.is_global_zero
        notebook = type(sys.stdout).__module__.startswith(("ipykernel", "google.colab"))
        self._live = notebook or (sys.stdout is not None and sys.stdout.isatty())
        self._next_draw = 0.0 if self._live else time.monotonic() + _SECONDS_PER_LINE

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        self._close()

    # Training

    def on_train_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._epochs = 0
        self._next_draw = 0.0
        self._epoch_shown = True

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Module) -> None:
        done = trainer.progress.batches_done
        self._train = _Pass(f"Epoch {trainer.current_epoch}", trainer.num_training_batches, done, done)
        self._draw_if_due(trainer, self._train)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        done = trainer.progress.batches_done
        self._train.initial += done - self._train.done - 1  # A resume with another batch size moves the count.
        self._train.done = done
        if time.monotonic() >= self._next_draw:
            self._draw_if_due(trainer, self._train)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._epochs += 1
        early = not self._live and self._epochs <= _EPOCHS_ALWAYS_PRINTED
        self._epoch_shown = self._leave or early or time.monotonic() >= self._next_draw
        if self._epoch_shown:
            self._draw(trainer, self._train)
        if self._leave:
            self._close()

    def on_train_end(self, trainer: Trainer, pl_module: Module) -> None:
        if not self._epoch_shown:
            self._draw(trainer, self._train)
        self._close()

    # Evaluation

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.sanity_checking:
            self._start(trainer, "Sanity check", trainer.num_sanity_val_batches)
        else:
            self._start(trainer, "Validation", trainer.num_val_batches)

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._start(trainer, "Testing", trainer.num_test_batches)

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._start(trainer, "Predicting", trainer.num_predict_batches)

    def _start(self, trainer: Trainer, title: str, batches: list[Any]) -> None:
        self._evaluation = _Pass(title, sum(batches))
        self._draw_if_due(trainer, self._evaluation)

    def _advance(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.is_filler_batch:
            self._evaluation.done += 1
        if time.monotonic() >= self._next_draw:
            self._draw_if_due(trainer, self._evaluation)

    def _finish(self, trainer: Trainer, pl_module: Module) -> None:
        if trainer.state.fn == "fit":
            self._train.started += time.time() - self._evaluation.started  # Validation does not slow the rate.
        else:
            self._draw(trainer, self._evaluation)
            self._close()

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _advance
    on_validation_end = on_test_end = on_predict_end = _finish

    # Drawing

    def _draw_if_due(self, trainer: Trainer, shown: _Pass) -> None:
        is_refresh_step = shown.done in (shown.initial, shown.total) or shown.done % (self.refresh_rate or 1) == 0
        if is_refresh_step and time.monotonic() >= self._next_draw:
            self._draw(trainer, shown)

    def _draw(self, trainer: Trainer, shown: _Pass) -> None:
        if not self.is_enabled:
            self._next_draw = math.inf
            return
        metrics = self.get_metrics(trainer, trainer.lightning_module) if trainer.state.fn == "fit" else {}
        postfix = ", ".join(f"{name}={_text(value)}" for name, value in metrics.items())
        total = None if math.isinf(shown.total) else int(shown.total)
        if self._live:
            self._redraw_bar(shown, total, postfix)
        else:
            _print_line(shown, total, postfix)
        self._next_draw = time.monotonic() + (_SECONDS_PER_REDRAW if self._live else _SECONDS_PER_LINE)

    def _redraw_bar(self, shown: _Pass, total: int | None, postfix: str) -> None:
        from tqdm import tqdm

        if self._bar is None:
            self._bar = tqdm(
                file=sys.stdout,
                position=self.process_position,
                desc=shown.title,
                total=total,
                initial=shown.initial,
                **_size_options(),
                smoothing=0,
            )
        bar = self._bar
        bar.desc = shown.title
        bar.total = total
        bar.initial = shown.initial
        bar.n = shown.done
        bar.start_t = shown.started
        bar.last_print_t = time.time()
        bar.set_postfix_str(postfix)

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_bar": None}


def _print_line(shown: _Pass, total: Any, postfix: str) -> None:
    from tqdm import tqdm

    line = tqdm.format_meter(
        shown.done,
        total,
        time.time() - shown.started,
        prefix=shown.title,
        bar_format="{desc}: {n}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]",
        postfix=postfix,
        initial=shown.initial,
    )
    print(line, flush=True)


def _size_options() -> dict[str, Any]:
    """On a terminal that reports no size, as in some containers, tqdm would draw nothing."""
    with suppress(OSError, ValueError, AttributeError):
        if not all(os.get_terminal_size(sys.stdout.fileno())):
            return {"ncols": 120, "nrows": 24}
    return {"dynamic_ncols": True}


def _text(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
