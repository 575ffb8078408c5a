"""Fabric: the Trainer's strategies, for a loop that the user writes."""

from fulmen.fabric.fabric import Fabric

__all__ = ["Fabric"]
