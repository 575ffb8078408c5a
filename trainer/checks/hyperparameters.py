"""Hyperparameters that a checkpoint or a logger cannot hold."""

from typing import Any

from fulmen.checkpoints.pickled_hparams import can_be_pickled
from fulmen.checkpoints.safe_types import to_safe_types
from fulmen.hparams import HasHyperparameters
from fulmen.loggers.base import as_plain


def object_hyperparameters(owner: HasHyperparameters) -> dict[str, str]:
    """The hyperparameters that only pickle could store, and the types that stand in the way."""
    return {where[0]: kind for where, kind in to_safe_types(dict(owner.hparams)).unsafe.items() if where}


def unstorable_hyperparameters(owner: HasHyperparameters) -> dict[str, str]:
    """Those of them that a checkpoint leaves out."""
    return {
        name: kind
        for name, kind in object_hyperparameters(owner).items()
        if not (owner.pickles_hparams and can_be_pickled(owner.hparams[name]))
    }


def conflicting_hyperparameters(module: HasHyperparameters, datamodule: HasHyperparameters | None) -> list[str]:
    """The names under which the two would log different values."""
    if datamodule is None or not (module.logs_hparams and datamodule.logs_hparams):
        return []
    first, second = module.hparams_initial, datamodule.hparams_initial
    shared = first.keys() & second.keys() - {"_class_path"}
    return sorted(name for name in shared if not _are_equal(first[name], second[name]))


def _are_equal(first: Any, second: Any) -> bool:
    """Arrays have no plain `==`, and other objects may print their address."""
    return as_plain(first) == as_plain(second) or (not hasattr(first, "shape") and (first == second) is True)
