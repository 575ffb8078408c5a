"""A run's loggers and callbacks: those that the user gave, and the default ones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from fulmen.callbacks import Callback, Checkpoint, ModelCheckpoint, ModelSummary, ProgressBar, TQDMProgressBar
from fulmen.checks.absent import from_lightning
from fulmen.loggers import TensorBoardLogger
from fulmen.loggers.null import NullLogger
from fulmen.strategies.common.errors import ConfigurationError

if TYPE_CHECKING:
    from fulmen.module import Module

_LOGGER_METHODS = ("log_metrics", "log_hyperparams", "save", "finalize", "after_save_checkpoint")
_LOGGER_ATTRIBUTES = (*_LOGGER_METHODS, "name", "version", "save_dir")


def choose_loggers(given: Any, root: str, is_trial: bool) -> list[Any]:
    """Anything with a logger's attributes will do. A trial run gets one that writes nothing."""
    if given is False:
        return []
    if given is None or given is True:
        given = TensorBoardLogger(save_dir=root)
    loggers = _as_list(given)
    for logger in loggers:
        # `dir` comes first, because reading a property such as `version` may choose a folder or start a run.
        missing = [name for name in _LOGGER_ATTRIBUTES if name not in dir(logger) and not hasattr(logger, name)]
        if missing or isinstance(logger, type):
            reason = f", for it lacks {missing}" if missing else ""
            raise ConfigurationError(
                f"logger={logger!r} is not a logger{reason}. "
                "Give an instance of a fulmen.loggers class or of a subclass of Logger, or False."
            )
    return [NullLogger()] if is_trial and loggers else loggers


def choose_callbacks(
    given: Any, checkpoints: bool | None, bar: bool | None, summary: bool | None, by_default: bool
) -> list[Callback]:
    """The user's callbacks, and the default of each kind that is neither among them nor switched off."""
    callbacks = as_callbacks(given)
    switches: list[tuple[str, bool | None, type[Callback], type[Callback]]] = [
        ("enable_progress_bar", bar, ProgressBar, TQDMProgressBar),
        ("enable_model_summary", summary, ModelSummary, ModelSummary),
        ("enable_checkpointing", checkpoints, Checkpoint, ModelCheckpoint),
    ]
    for flag, enabled, kind, default in switches:
        present = [type(callback).__name__ for callback in callbacks if isinstance(callback, kind)]
        if present and enabled is False and kind is not ModelSummary:
            raise ConfigurationError(f"{flag}=False, but callbacks holds a {present[0]}. Remove one of the two.")
        is_wanted = by_default if enabled is None else enabled
        if is_wanted and not present:
            callbacks.append(default())
    return in_order(callbacks)


def with_module_callbacks(callbacks: list[Callback], module: Module) -> list[Callback]:
    """Those of `configure_callbacks` take the place of any that have the same type, or a parent's."""
    added = as_callbacks(module.configure_callbacks())
    kept = [old for old in callbacks if not any(isinstance(new, type(old)) for new in added)]
    return in_order(kept + added)


def as_callbacks(given: Any) -> list[Callback]:
    """None, one callback or several, as a list."""
    callbacks = [] if given is None else _as_list(given)
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise ConfigurationError(
                f"{callback!r} is not a callback. Give an instance of a subclass of fulmen.Callback"
                f"{from_lightning(callback)}."
            )
    return callbacks


def in_order(callbacks: list[Callback]) -> list[Callback]:
    """A Checkpoint comes last, so that it saves the others' finished state."""
    return sorted(callbacks, key=lambda callback: isinstance(callback, Checkpoint))


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) else [given]
