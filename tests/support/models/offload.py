"""What the tests of offload to disk share."""

from fulmen.strategies import OffloadStrategy
from support.matrix import Setup
from support.sharding import Net

ONE = Setup("auto", 1)


def disk(**options):
    return OffloadStrategy("a store, with spaces", **{"resident_blocks": 2, **options})


class Twice(Net):
    def forward(self, x):
        first = self.blocks[0](self.stem(x))
        return self.head(first + self.blocks[2](self.blocks[0](first)))  # the block between is skipped


class Tied(Net):
    def build(self):
        self.blocks[2].up.weight = self.blocks[0].up.weight
