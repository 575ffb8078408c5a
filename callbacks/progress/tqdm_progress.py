"""Shows progress: a live bar in a terminal or a notebook, and occasional plain lines in a log file."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from fulmen.callbacks.progress.progress_bar import SECONDS_PER_REDRAW, BuiltInBar
from fulmen.callbacks.progress.tqdm_line import SECONDS_PER_LINE, Tqdm, convert_inf, is_live
from fulmen.strategies.common.errors import require_int

if TYPE_CHECKING:
    from fulmen.module import Module
    from fulmen.trainer import Trainer

_EPOCHS_ALWAYS_PRINTED = 20  # Later epochs get a line in a file only when one is due by the clock.
_BARS = ("_train_progress_bar", "_val_progress_bar", "_test_progress_bar", "_predict_progress_bar")


def _bar_in(attribute: str) -> Any:
    """The property for a bar that is kept in `attribute`."""

    def read(callback: TQDMProgressBar) -> tqdm:
        if (bar := getattr(callback, attribute)) is None:
            raise AttributeError(f"{type(callback).__name__} has no {attribute[1:]} until that stage has started.")
        return bar

    return property(read, lambda callback, bar: setattr(callback, attribute, bar))


class TQDMProgressBar(BuiltInBar):
    """One line on global rank 0 that follows whichever pass is running.

    Override `get_metrics` to change its values, and the `init_*_tqdm` methods to change or hide a stage's bar.
    """

    BAR_FORMAT = "{l_bar}{bar}{r_bar}"

    train_progress_bar: tqdm = _bar_in("_train_progress_bar")
    val_progress_bar: tqdm = _bar_in("_val_progress_bar")
    test_progress_bar: tqdm = _bar_in("_test_progress_bar")
    predict_progress_bar: tqdm = _bar_in("_predict_progress_bar")

    def __init__(self, refresh_rate: int = 1, process_position: int = 0, leave: bool = False) -> None:
        require_int("process_position", process_position, 0)
        super().__init__(refresh_rate, leave)
        self._process_position = process_position
        self._train_progress_bar: tqdm | None = None
        self._val_progress_bar: tqdm | None = None
        self._test_progress_bar: tqdm | None = None
        self._predict_progress_bar: tqdm | None = None
        self._needs_train_bar = False
        self._validation_started = 0.0
        self._epochs = 0
        self._epoch_shown = True

    @property
    def process_position(self) -> int:
        return self._process_position

    @process_position.setter
    def process_position(self, process_position: int) -> None:
        self._process_position = process_position

    def __getstate__(self) -> dict[str, Any]:
        return {name: None if isinstance(value, tqdm) else value for name, value in super().__getstate__().items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        TQDMProgressBar.__init__(self)  # A pickle of version 0.1.0 lacks some attributes,
        for name, value in state.items():
            setattr(self, name, value)  # and holds others that are properties now.

    def enable(self) -> None:
        self._needs_train_bar |= not self._enabled
        self._next_draw = 0.0
        super().enable()

    def disable(self) -> None:
        super().disable()
        self._close()

    def print(self, *args: Any, **kwargs: Any) -> None:
        shown = self._open_bars()[-1:]
        for bar in shown:
            bar.clear()
        print(*args, **kwargs)
        for bar in shown:
            bar.refresh()

    def setup(self, trainer: Trainer, pl_module: Module, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._wait_for_next_draw()

    def on_exception(self, trainer: Trainer, pl_module: Module, exception: BaseException) -> None:
        self._close()

    # The bars. They share a line, on which a validation pass takes the place of training for a while.

    def init_sanity_tqdm(self) -> tqdm:
        return self._new_bar(self.sanity_check_description, leave=False)

    def init_train_tqdm(self) -> tqdm:
        return self._new_bar(self.train_description, leave=True)

    def init_validation_tqdm(self) -> tqdm:
        return self._new_bar(self.validation_description, leave=self.trainer.state.fn != "fit")

    def init_test_tqdm(self) -> tqdm:
        return self._new_bar(self.test_description, leave=True)

    def init_predict_tqdm(self) -> tqdm:
        return self._new_bar(self.predict_description, leave=True)

    def _new_bar(self, title: str, leave: bool) -> tqdm:
        return Tqdm(
            file=sys.stdout,
            desc=title,
            bar_format=self.BAR_FORMAT,
            dynamic_ncols=True,
            smoothing=0,
            position=self.process_position,
            leave=leave,
            disable=self.is_disabled,
        )

    # Training. Some hooks have defaults, because subclasses call Lightning's without arguments.

    def on_sanity_check_start(self, trainer: Any = None, pl_module: Any = None) -> None:
        self._trainer = trainer or self._trainer
        self.train_progress_bar = Tqdm(disable=True)
        self.val_progress_bar = self.init_sanity_tqdm()

    def on_sanity_check_end(self, trainer: Any = None, pl_module: Any = None) -> None:
        self.val_progress_bar.close()

    def on_train_start(self, trainer: Any = None, pl_module: Any = None) -> None:
        self._trainer = trainer or self._trainer
        self.train_progress_bar = self.init_train_tqdm()
        self._needs_train_bar = False
        self._epochs = 0
        self._next_draw = 0.0
        self._epoch_shown = True

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any = None) -> None:
        self._trainer = trainer
        if self._needs_train_bar or self._train_progress_bar is None:
            self.train_progress_bar = self.init_train_tqdm()
            self._needs_train_bar = False
        self.train_progress_bar.set_description_str(f"Epoch {trainer.current_epoch}", refresh=False)
        done, total = self._begin_epoch(trainer)
        if getattr(self.train_progress_bar, "unit", None) in ("it", "step"):
            self.train_progress_bar.unit = "step" if self._clock.counts_steps else "it"
        self._restart(self.train_progress_bar, total, done)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int) -> None:
        bar = self._train_progress_bar
        if bar is not None and not bar.disable:
            self._clock.end_batch(trainer)
            done = self._clock.done(trainer)
            if not self._clock.counts_steps:
                bar.initial += done - bar.n - 1  # A resume with another batch size moves the count.
            bar.n = done
            self._draw_if_due(bar)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Module) -> None:
        self._epochs += 1
        is_early = self._epochs <= _EPOCHS_ALWAYS_PRINTED and not is_live(sys.stdout)
        self._epoch_shown = self._leave or is_early or time.monotonic() >= self._next_draw
        if self._epoch_shown:
            self._draw(self.train_progress_bar)
        if self._leave:
            self.train_progress_bar.close()
            self._needs_train_bar = True

    def on_train_end(self, trainer: Any = None, pl_module: Any = None) -> None:
        if not self._epoch_shown:
            self._draw(self.train_progress_bar)
        self._close()

    # Evaluation. One bar counts the batches of all loaders.

    def on_validation_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._trainer = trainer
        self._validation_started = time.time()
        if trainer.sanity_checking:
            self._restart(self.val_progress_bar, sum(trainer.num_sanity_val_batches))
            return
        for bar in self._open_bars():
            bar.clear()
        self.val_progress_bar = self.init_validation_tqdm()
        self._restart(self.val_progress_bar, sum(trainer.num_val_batches))

    def on_test_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._trainer = trainer
        self.test_progress_bar = self.init_test_tqdm()
        self._restart(self.test_progress_bar, sum(trainer.num_test_batches))

    def on_predict_start(self, trainer: Trainer, pl_module: Module) -> None:
        self._trainer = trainer
        self.predict_progress_bar = self.init_predict_tqdm()
        self._restart(self.predict_progress_bar, sum(trainer.num_predict_batches))

    def _begin_batch(
        self, trainer: Trainer, pl_module: Module, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self.has_dataloader_changed(dataloader_idx)

    def _end_batch(
        self, trainer: Trainer, pl_module: Module, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        bar = self._evaluation_bar(trainer)
        if bar is not None and not bar.disable and not trainer.is_filler_batch:
            bar.n += 1
            self._draw_if_due(bar)

    def _end_pass(self, trainer: Trainer, pl_module: Module) -> None:
        self.reset_dataloader_idx_tracker()
        if (bar := self._evaluation_bar(trainer)) is not None:
            if trainer.state.fn != "fit":
                self._draw(bar)
            bar.close()
        training = self._train_progress_bar
        if training is not None and not training.disable and self._validation_started:
            paused = time.time() - self._validation_started  # Validation does not slow the rate.
            training.start_t += paused
            training.last_print_t += paused
            if is_live(sys.stdout):
                training.refresh()

    on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin_batch
    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch
    on_validation_end = on_test_end = on_predict_end = _end_pass

    def _evaluation_bar(self, trainer: Trainer) -> tqdm | None:
        if trainer.testing:
            return self._test_progress_bar
        return self._predict_progress_bar if trainer.predicting else self._val_progress_bar

    # Drawing

    def _restart(self, bar: tqdm, total: float, done: int = 0) -> None:
        """Only the batches after `done` count towards the rate."""
        bar.total = convert_inf(total)
        if not isinstance(bar, Tqdm):
            bar.reset(bar.total)  # A notebook's widget learns its length in no other way.
        bar.n = bar.initial = done
        bar.start_t = bar.last_print_t = time.time()
        self._draw_if_due(bar)

    def _should_update(self, current: float, total: float | None) -> bool:
        return self.is_enabled and (current == total or current % self.refresh_rate == 0)

    def _draw_if_due(self, bar: tqdm) -> None:
        if time.monotonic() >= self._next_draw and (bar.n == bar.initial or self._should_update(bar.n, bar.total)):
            self._draw(bar)

    def _draw(self, bar: tqdm) -> None:
        if bar.disable or self.is_disabled:
            return
        if self.trainer.state.fn == "fit":
            metrics = self.get_metrics(self.trainer, self.trainer.lightning_module)
            bar.set_postfix_str(", ".join(f"{name}={_text(value)}" for name, value in metrics.items()), refresh=False)
        if isinstance(bar, Tqdm):
            if bar is self._train_progress_bar:
                bar.run_times = self.trainer.progress.seconds, self._clock.seconds_left(self.trainer)
            bar.draw()
        else:
            bar.refresh()
        self._wait_for_next_draw()

    def _wait_for_next_draw(self) -> None:
        self._next_draw = time.monotonic() + (SECONDS_PER_REDRAW if is_live(sys.stdout) else SECONDS_PER_LINE)

    def _open_bars(self) -> list[tqdm]:
        """The last is the one on the screen."""
        bars = (getattr(self, attribute) for attribute in _BARS)
        return [bar for bar in bars if bar is not None and not bar.disable]

    def _close(self) -> None:
        for bar in reversed(self._open_bars()):
            bar.close()


def _update_n(bar: tqdm, value: int) -> None:
    """For subclasses that move a bar themselves, as Lightning's do."""
    bar.n = value
    bar.refresh()


def _text(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
