"""Finding the views of a gathered weight that outlive its block's forward pass, as in `self.w = self.weight.t()`.

Their memory is about to be freed. Autograd holds views too, but reads them only when the block is gathered again. The
two kinds differ in whether Python code refers to them, so the objects that the forward pass made are searched.
"""

import gc
import sys

from torch import Tensor
from torch.distributed.tensor import DTensor

from fulmen.strategies.common import torch_private

#: With the garbage collector off, the youngest generation may hold every object. It is then searched only so often.
_MOST_YOUNG_OBJECTS = 20_000
_LONG_SEARCHES = 2


class ViewSearch:
    def __init__(self, parameters: list[Tensor]) -> None:
        self._ids = set(map(id, parameters))
        self._long_searches = 0
        self.begin()

    def begin(self) -> None:
        self._collections = _collections()

    def find(self) -> list[Tensor]:
        """The views that were made since `begin`, and that someone other than autograd holds."""
        was_enabled = gc.isenabled()
        gc.disable()  # A collection would move a view past the search, or have it counted twice.
        try:
            return self._search()
        finally:
            if was_enabled:
                gc.enable()

    def _search(self) -> list[Tensor]:
        if gc.get_count()[0] > _MOST_YOUNG_OBJECTS:
            self._long_searches += 1
            if self._long_searches > _LONG_SEARCHES:
                return []
        # A collection moves what survives it to the next generation.
        collected = [index for index, count in enumerate(_collections()) if count != self._collections[index]]
        generations = range(min(max(collected, default=-1) + 2, len(self._collections)))
        views = [
            value
            for generation in generations
            for value in gc.get_objects(generation)
            if type(value) is Tensor and id(torch_private.base_of(value)) in self._ids
        ]
        if views:
            # Autograd saves a tensor-parallel weight as a DTensor, which holds its view in a Python attribute.
            saved = {
                id(torch_private.held_by_dtensor(value))
                for generation in generations
                for value in gc.get_objects(generation)
                if type(value) is DTensor
            }
            views = [view for view in views if id(view) not in saved]
        # The list and the call refer to each view. So does torch, if anything in C++ holds it.
        counts = [sys.getrefcount(views[index]) - 2 for index in range(len(views))]
        return [view for view, count in zip(views, counts, strict=True) if count > (torch_private.use_count(view) > 1)]


def _collections() -> list[int]:
    return [statistics["collections"] for statistics in gc.get_stats()]
