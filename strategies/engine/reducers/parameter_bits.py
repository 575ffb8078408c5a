"""Sets of parameters as bit masks, which are cheap to compare and to send."""

import zlib
from collections.abc import Iterable

from torch import Tensor

from fulmen.strategies.comm.group import Group


class ParameterBits(dict[Tensor, int]):
    """Each parameter's bit. All ranks must add the parameters in the same order."""

    def add(self, parameter: Tensor) -> int:
        bit = self[parameter] = 1 << len(self)
        return bit

    def mask(self, parameters: Iterable[Tensor]) -> int:
        return sum({self[parameter] for parameter in parameters})

    def select(self, mask: int) -> list[Tensor]:
        return [parameter for parameter, bit in self.items() if bit & mask] if mask else []


def fingerprint(*masks: int) -> int:
    """The hash of a large integer is only its remainder, which many masks share."""
    return zlib.crc32(b" ".join(b"%x" % mask for mask in masks))


def on_any_rank(group: Group, mask: int, tag: str) -> int:
    if len({other for (other,) in group.gather_numbers([fingerprint(mask)], tag)}) > 1:
        for received in group.gather(mask, tag):
            mask |= received
    return mask
