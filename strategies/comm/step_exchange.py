"""The exchange that ends a backward pass. In a steady step it is the only one."""

from fulmen.strategies.comm.group import Group

_TAG = "the end of a backward pass"
#: A float holds so many bits exactly.
_HASH_MASK = 2**52 - 1


class StepExchange:
    """It says whether the ranks have used the same parameters, and can carry their batch weights too."""

    def __init__(self, group: Group) -> None:
        self._group = group
        #: The reducer calls `finish` in every backward pass, so the weights need no exchange before it.
        self.can_defer = False
        #: This rank's batch weight, while the other ranks have yet to hear of it.
        self._weight: float | None = None
        #: In such a pass: none of the user's code will look at the gradients.
        self.hides_gradients = False
        #: Of the last exchange: the sum of the weights, and whether no rank had anything more to tell.
        self.total_weight = 0.0
        self.was_usual = False
        #: A layer has made a collective in this rank's backward pass, so no rank can sit one out.
        self.backward_communicates = False

    @property
    def is_deferred(self) -> bool:
        return self._weight is not None

    def defer(self, weight: float, hides_gradients: bool) -> None:
        """In place of `Strategy.exchange`. Every rank must call this, or none."""
        self._weight = weight
        self.hides_gradients = hides_gradients

    def finish(self, usage: object, is_unusual: bool = False) -> bool:
        """Whether all ranks have the same `usage`, and none is unusual. Its hash must not depend on the process."""
        numbers = self._weight or 0, hash(usage) & _HASH_MASK, is_unusual
        self._weight, self.hides_gradients = None, False
        weights, hashes, unusual = zip(*self._group.gather_numbers(numbers, _TAG), strict=True)
        self.total_weight = sum(weights)
        self.was_usual = len(set(hashes)) == 1 and not any(unusual)
        return self.was_usual
