"""The three parts of a strategy. They are built for each run, and closed when it ends."""

from typing import NamedTuple

from fulmen.strategies.engine.placements.base import Placement
from fulmen.strategies.engine.reducers.base import Reducer
from fulmen.strategies.engine.steppers.base import Stepper


class Parts(NamedTuple):
    #: Where the weights are.
    placement: Placement
    #: How the ranks' gradients are combined.
    reducer: Reducer
    #: Which tensors the optimizer steps on this rank.
    stepper: Stepper
