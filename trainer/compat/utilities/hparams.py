"""Helpers for hyperparameters and for the arguments of a running `__init__`."""

import inspect
import pickle
from collections.abc import Iterable, Mapping, MutableMapping
from types import FrameType
from typing import Any

from fulmen.hparams import HasHyperparameters
from fulmen.module import Module
from fulmen.utilities import rank_zero_warn


def is_picklable(obj: object) -> bool:
    try:
        pickle.dumps(obj)
    except Exception:  # An object's own `__reduce__` may raise anything.
        return False
    return True


def clean_namespace(hparams: MutableMapping[str, Any]) -> None:
    """Remove the values that cannot be pickled."""
    for name in [name for name, value in hparams.items() if not is_picklable(value)]:
        rank_zero_warn(f"The hyperparameter {name!r} cannot be pickled, and is left out.")
        del hparams[name]


def update_hparams(hparams: MutableMapping[str, Any], updates: Mapping[str, Any]) -> None:
    """Like `hparams.update`, but a nested dict keeps the entries that `updates` does not mention."""
    for name, value in updates.items():
        if isinstance(value, Mapping) and isinstance(hparams.get(name), MutableMapping):
            update_hparams(hparams[name], value)
        else:
            hparams[name] = value


def save_hyperparameters(
    obj: HasHyperparameters, *args: Any, ignore: Iterable[str] | str | None = None, frame: FrameType | None = None
) -> None:
    """The method of that name, as a function. It does not change whether the values are logged."""
    caller = frame or inspect.stack(0)[1].frame
    HasHyperparameters.save_hyperparameters(obj, *args, ignore=ignore, frame=caller, logger=obj.logs_hparams)


def parse_class_init_keys(cls: type) -> tuple[str, str | None, str | None]:
    """What the class's `__init__` calls `self`, `*args` and `**kwargs`."""
    specification = inspect.getfullargspec(inspect.unwrap(cls.__init__))  # type: ignore[misc]
    return specification.args[0], specification.varargs, specification.varkw


def get_init_args(frame: FrameType) -> dict[str, Any]:
    """The arguments of the `__init__` that runs in `frame`, by name. Empty for any other function."""
    if frame.f_code.co_name != "__init__":
        return {}
    names, _, keywords, values = inspect.getargvalues(frame)
    return {name: values[name] for name in names[1:] if name in values} | values.get(keywords or "", {})


def collect_init_args(
    frame: FrameType | None, path_args: list[dict[str, Any]], inside: bool = False, classes: tuple[type, ...] = ()
) -> list[dict[str, Any]]:
    """Add to `path_args` the arguments of the nearest chain of `__init__` calls, innermost first."""
    while frame is not None:
        names, _, _, values = inspect.getargvalues(frame)
        if frame.f_code.co_name == "__init__" and names and isinstance(values.get(names[0]), classes or object):
            path_args.append(get_init_args(frame))
            inside = True
        elif inside:
            break
        frame = frame.f_back
    return path_args


def _holders(model: Module, attribute: str) -> list[Any]:
    """Which of the module, its datamodule and their `hparams` have the attribute. The last one counts."""
    datamodule = getattr(model._trainer, "datamodule", None)
    owners = [owner for owner in (model, datamodule) if owner is not None]
    return [holder for owner in owners for holder in (owner, owner.hparams) if hasattr(holder, attribute)]


def _required_holders(model: Module, attribute: str) -> list[Any]:
    if holders := _holders(model, attribute):
        return holders
    raise AttributeError(f"Neither {type(model).__name__}, its datamodule nor their hparams have {attribute!r}.")


def lightning_hasattr(model: Module, attribute: str) -> bool:
    return bool(_holders(model, attribute))


def lightning_getattr(model: Module, attribute: str) -> Any:
    return getattr(_required_holders(model, attribute)[-1], attribute)


def lightning_setattr(model: Module, attribute: str, value: Any) -> None:
    for holder in _required_holders(model, attribute):
        setattr(holder, attribute, value)
