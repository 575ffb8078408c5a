"""Mistakes in the arguments of fit, validate, test and predict."""

from collections.abc import Iterable, Iterator
from typing import Any

from fulmen.checks.absent import from_lightning
from fulmen.checks.findings import Finding
from fulmen.datamodule import DataModule
from fulmen.strategies.common.errors import suggest

#: What `fit(restore=...)` can name. "schedule" is the schedulers and the optimizers' settings, such as the rate.
CHECKPOINT_PARTS = ("weights", "optimizer", "schedule", "progress", "callbacks")


def check_not_running(name: str, running: str | None) -> Iterator[Finding]:
    """`running` is the entry point that the Trainer is in already, if any."""
    if running is not None:
        yield Finding("error", f"{name} was called inside {running}.", "Use a second Trainer for it.")


def check_type(what: str, value: Any, base: type) -> Iterator[Finding]:
    if not isinstance(value, base):
        found = f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
        remedy = f"Give an instance of a subclass of fulmen.{base.__name__}{from_lightning(value)}."
        yield Finding("error", f"The {what} is {found}.", remedy)


def check_datamodule(name: str, datamodule: Any, loaders: Iterable[Any]) -> Iterator[Finding]:
    if datamodule is None:
        return
    yield from check_type("datamodule", datamodule, DataModule)
    if any(loader is not None for loader in loaders):
        yield Finding("error", f"{name} got both loaders and a DataModule.", "Pass one or the other.")


def check_restore(restore: Any, ckpt_path: object) -> Iterator[Finding]:
    if restore is None:
        return
    if ckpt_path is None:
        yield Finding("error", f"restore={restore!r} names parts of a checkpoint.", "Give ckpt_path too.")
    for part in as_parts(restore):
        if part not in CHECKPOINT_PARTS:
            yield Finding("error", f"restore={part!r} is not known.", suggest(part, CHECKPOINT_PARTS))


def as_parts(restore: Any) -> list[str]:
    """`restore` is one name or several."""
    return list(restore) if isinstance(restore, Iterable) and not isinstance(restore, str) else [restore]
