"""Fabric: the Trainer's strategies, for a loop that the user writes."""

from fulmen.data.seeding import seed_everything
from fulmen.fabric.fabric import Fabric
from fulmen.optim.proxy import Proxy

__all__ = ["Fabric", "is_wrapped", "seed_everything"]


def is_wrapped(obj: object) -> bool:
    """Whether `obj` is a model, an optimizer or a loader that a Fabric has set up."""
    return issubclass(type(obj), Proxy)
