"""A logged mean is weighted by the number of samples, whatever holds them."""

from collections import UserDict
from dataclasses import dataclass, field
from types import MappingProxyType

import numpy
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import fulmen as L
from support.matrix import Setup


@dataclass(frozen=True)
class Frozen:
    x: object
    unset: int = field(init=False)


class Named(UserDict):
    def __init__(self, name, x):
        super().__init__(name=name, x=x)


def packed(size):
    return pack_sequence([torch.ones(length + 2, 1) for length in range(size)], enforce_sorted=False)


BATCHES = {
    "packed": packed,
    "packed-first": lambda size: (packed(size), torch.ones(7)),
    "packed-in-a-dict": lambda size: MappingProxyType({"text": "a", "x": packed(size)}),
    "nested": lambda size: [torch.nested.nested_tensor([torch.ones(length + 1) for length in range(size)])],
    "sparse": lambda size: torch.ones(size, 2).to_sparse(),
    "scalar-first": lambda size: {"step": torch.tensor(3), "x": torch.ones(size)},
    "dataclass": lambda size: Frozen(torch.ones(size)),
    "own-constructor": lambda size: Named("a", torch.ones(size)),
    "array": lambda size: {"x": numpy.ones((size, 2))},
    "texts": lambda size: {"texts": ["a"] * size},
}


class Logs(L.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def validation_step(self, batch, batch_idx):
        self.log("mean", [0.0, 0.0, 9.0][batch_idx])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("kind", BATCHES)
def test_the_mean_of_batches_of_4_4_and_1(kind):
    batches = (BATCHES[kind](size) for size in (4, 4, 1))
    assert Setup("auto", 1).trainer().validate(Logs(), batches, verbose=False) == [{"mean": 1.0}]
