"""The batches of one update, weighted so that their gradient is the gradient of one large batch."""

from dataclasses import dataclass


@dataclass(slots=True)
class Accumulation:
    """The accumulated gradient is always `sum(weight * gradient) / divisor`.

    The total weight is known only at the last round. Until then the divisor is a forecast, which keeps the numbers in
    range for 16-bit types and is exact when the batches are equal, so that nothing has to be rescaled.
    """

    rounds: int = 0
    weight: float = 0.0
    divisor: float = 0.0

    def add(self, weight: float, size: int, is_last: bool) -> float:
        """Count a round of `weight`, in a window of `size` rounds. Returns the factor for the gradient so far."""
        self.rounds += 1
        self.weight += weight
        previous = self.divisor
        if is_last:
            self.divisor = self.weight
        elif self.weight > previous:
            self.divisor = self.weight * size / self.rounds
        return previous / self.divisor if previous else 1.0

    def clear(self) -> None:
        self.rounds, self.weight, self.divisor = 0, 0.0, 0.0
