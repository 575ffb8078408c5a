"""The micro-batches of one update, weighted so that their gradient is the gradient of one large batch."""

from dataclasses import dataclass


@dataclass(slots=True)
class Accumulation:
    """The accumulated gradient is always `sum(weight * gradient) / divisor`.

    The total weight is known only at the last micro-batch. Until then the divisor is a forecast, which keeps the
    numbers in range for 16-bit types and is exact when the batches are equal, so that nothing has to be rescaled.
    """

    #: How many each rank has run since the last update.
    micro_batches: int = 0
    #: Their weights on all ranks together.
    weight: float = 0.0
    divisor: float = 0.0

    def forecast(self, weight: float, planned: int, is_last: bool) -> None:
        """Choose a divisor, if there is none yet, for a micro-batch whose weight is only expected. `add` follows."""
        self.divisor = self.divisor or weight * (1 if is_last else planned / (self.micro_batches + 1))

    def add(self, weight: float, planned: int, is_last: bool) -> float:
        """Count one of the `planned` micro-batches. Returns the factor for the gradient so far."""
        self.micro_batches += 1
        self.weight += weight
        previous = self.divisor
        if is_last:
            self.divisor = self.weight
        elif self.weight > previous:
            self.divisor = self.weight * planned / self.micro_batches
        return previous / self.divisor if previous and self.divisor else 1.0
