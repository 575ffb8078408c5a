"""Hyperparameters that a checkpoint cannot hold."""

from fulmen.checkpoints.safe_types import Plain
from fulmen.hparams import HasHyperparameters


def unstorable_hyperparameters(owner: HasHyperparameters) -> dict[str, str]:
    """The hyperparameters that only pickle could store, and the types that stand in the way."""
    return {where[0]: kind for where, kind in Plain(dict(owner.hparams)).unsafe.items() if where}
