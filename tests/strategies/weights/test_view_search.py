"""The search for views that outlive their block does not depend on when the garbage collector runs."""

import gc

import torch
from torch import nn

from fulmen.strategies.engine.placements.escaped_views import ViewSearch


def test_a_collection_during_the_search_neither_hides_a_view_nor_adds_one():
    weight, thresholds = nn.Parameter(torch.ones(2, 2)), gc.get_threshold()
    search = ViewSearch([weight])
    gc.set_threshold(50, 10**6, 10**6)
    try:
        for filling in range(150):  # so that a collection comes at every possible moment
            gc.collect(1)
            search.begin()
            earlier = [[] for _ in range(filling)]
            kept, output = weight[0], weight @ weight.t()  # only autograd holds the second view
            assert list(map(id, search.find())) == [id(kept)], filling
            del earlier, kept, output
    finally:
        gc.set_threshold(*thresholds)
    assert gc.isenabled()
