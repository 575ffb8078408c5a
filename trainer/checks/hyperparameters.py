"""Hyperparameters that a checkpoint cannot hold."""

from fulmen.checkpoints.safe_types import to_safe_types
from fulmen.hparams import HasHyperparameters


def unstorable_hyperparameters(owner: HasHyperparameters) -> dict[str, str]:
    """The hyperparameters that only pickle could store, and the types that stand in the way."""
    return {where[0]: kind for where, kind in to_safe_types(dict(owner.hparams)).unsafe.items() if where}
