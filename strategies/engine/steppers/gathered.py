"""Whole copies of split weights, for an optimizer that cannot step a slice of a tensor."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fulmen.strategies.engine.placements.base import Placement
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.shards import whole_tensor


class GatheredCopies:
    """Each parameter's copy is the same object at every step, and is empty between steps."""

    def __init__(self, run: RunState, placement: Placement) -> None:
        self._group = run.mesh.data
        self._layout = run.layout
        self._placement = placement
        self._copies: dict[Tensor, Tensor] = {}

    def of(self, parameter: Tensor) -> Tensor:
        if parameter not in self._copies:
            self._copies[parameter] = self._placement.local_weight(parameter).new_empty(0)
        return self._copies[parameter]

    def clear(self) -> None:
        self._copies.clear()

    @contextmanager
    def filled(self, parameters: list[Tensor], on_every_rank: bool) -> Iterator[None]:
        """Inside, the copies have the weights and gradients: at the owners, or everywhere. Then the shards get them."""
        with torch.no_grad():
            for parameter in parameters:
                weight = whole_tensor(parameter)
                gradient = None if parameter.grad is None else whole_tensor(parameter.grad)
                if on_every_rank or self._layout.is_owned_here(parameter):
                    copy = self.of(parameter)
                    copy.data = weight
                    copy.grad = gradient
                    copy.requires_grad_(parameter.requires_grad)
        yield
        with torch.no_grad():
            for parameter in parameters:
                copy, shard = self.of(parameter), self._placement.local_weight(parameter)
                is_here = on_every_rank or self._layout.is_owned_here(parameter)
                weight = copy.data if is_here else shard.new_empty(parameter.shape)
                if not on_every_rank:
                    self._group.broadcast_tensors([weight], self._layout.owner(parameter) or 0)
                elif copy.grad is None:  # the optimizer has called its own `zero_grad`
                    parameter.grad = None
                shard.copy_(self._layout.partition(parameter).local(weight))
                copy.grad = None
                copy.data = shard.new_empty(0)
