"""The exchange that ends a backward pass. In a steady step it is the only one."""

from typing import NamedTuple

from fulmen.strategies.comm.group import Group

_TAG = "the end of a backward pass"
#: A float holds so many bits exactly.
_HASH_MASK = 2**52 - 1


class Deferred(NamedTuple):
    """What a rank has yet to tell the others about its batch."""

    weight: float
    #: The user's code may look at the gradients.
    reads_gradients: bool = True
    #: The optimizer's step needs exchanges of its own, because it runs the user's code or fetches weights.
    has_unusual_step: bool = True


class StepExchange:
    """It says whether the ranks have used the same parameters, and can carry their batch weights too."""

    def __init__(self, group: Group, ranks_per_batch: int = 1) -> None:
        self._group = group
        self._ranks_per_batch = ranks_per_batch
        #: The reducer calls `finish` in every backward pass, so the weights need no exchange before it.
        self.can_defer = False
        #: The reducer rounds or compresses gradients in a way that depends on their size.
        self.depends_on_scale = False
        self._deferred: Deferred | None = None
        #: Of the last exchange: what holds for all ranks together, and whether none had anything more to tell.
        self.total = Deferred(0.0)
        self.was_usual = False
        #: A layer has made a collective in this rank's backward pass, so no rank can sit one out.
        self.backward_communicates = False

    @property
    def is_deferred(self) -> bool:
        return self._deferred is not None

    def defer(self, deferred: Deferred) -> None:
        """In place of `Strategy.exchange`. Every rank must call this, or none."""
        self._deferred = deferred

    def finish(self, usage: object, is_unusual: bool = False) -> bool:
        """Whether all ranks have the same `usage`, and none is unusual. Its hash must not depend on the process."""
        numbers = *(self._deferred or Deferred(0.0)), hash(usage) & _HASH_MASK, is_unusual
        self._deferred = None
        weights, reads, steps, hashes, unusual = zip(*self._group.gather_numbers(numbers, _TAG), strict=True)
        self.total = Deferred(sum(weights[:: self._ranks_per_batch]), any(reads), any(steps))
        self.was_usual = len(set(hashes)) == 1 and not any(unusual)
        return self.was_usual
