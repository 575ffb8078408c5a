"""The base class of the callbacks that save checkpoints."""

from fulmen.callbacks.base import Callback


class Checkpoint(Callback):
    """A subclass takes the place of the default ModelCheckpoint, and is called after the other callbacks."""
