"""What a Fabric knows of the current batch: its weight in the loss, and whether it is a filler."""

import math

import torch
from torch import Tensor

from fulmen.data import seeding
from fulmen.strategies import Strategy
from fulmen.strategies.common.errors import ConfigurationError


class BatchTracker:
    """The loaders report their batches here. Their loops may be nested, as a validation is inside a training loop."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        #: The ranks were seeded alike, and have not been given separate random states yet.
        self.draws_alike = False
        #: The weight of the newest batch of each running loop, the innermost last. A filler weighs 0.
        self._weights: dict[object, float] = {}
        #: The loop that began or gave a batch last. It may have ended since.
        self._latest_loop: object = None
        self._weight_at_forward: float | None = None

    # What the loaders report

    def begin_loop(self) -> object:
        """Returns the key by which the loop names itself. Every rank must call this."""
        self.strategy.sync_weights()
        self.strategy.weight_replicas.check()
        self._latest_loop = object()
        self.update_strategy_flag()
        self.separate_random_states()
        return self._latest_loop

    def begin_batch(self, loop: object, weight: float) -> None:
        self._weights.pop(loop, None)  # This makes it the last entry again.
        self._weights[loop] = weight
        self._latest_loop = loop
        self.update_strategy_flag()

    def end_loop(self, loop: object) -> None:
        self._weights.pop(loop, None)
        self.update_strategy_flag()

    # Fillers

    @property
    def is_filler(self) -> bool:
        return self._newest_weight() == 0

    @property
    def is_left_out(self) -> bool:
        """Whether the script's collectives skip this rank. After an inner loop they concern that loop's batches."""
        return self._weights.get(self._latest_loop) == 0

    def update_strategy_flag(self) -> None:
        """The script's `strategy.reduce` and `strategy.all_gather` skip the same ranks as Fabric's collectives."""
        self.strategy.is_filler_batch = self.is_left_out

    # The weight of the loss

    def record_forward(self) -> None:
        """Remember the batch's weight, since a loop may fetch its next batch before the backward pass."""
        self.separate_random_states()
        if torch.is_grad_enabled():
            self._weight_at_forward = self._newest_weight()

    def take_weight(self, num_items: float | Tensor | None) -> float:
        """What this rank's loss weighs in a backward pass."""
        weight = self._newest_weight() if self._weight_at_forward is None else self._weight_at_forward
        self._weight_at_forward = None
        if num_items is None:
            return weight
        if not 0 <= float(num_items) < math.inf:
            raise ConfigurationError(
                f"num_items={num_items} is not valid. Give the count that the loss is a mean over."
            )
        return float(num_items) if weight else 0

    def _newest_weight(self) -> float:
        return next(reversed(self._weights.values()), 1.0)

    # Random states

    def compare_random_states(self) -> None:
        self.draws_alike = seeding.is_shared(self.strategy.mesh.data, self.strategy.device)

    def separate_random_states(self) -> None:
        """This waits for the first batch. Until then the script may split its data, which all ranks must do alike."""
        if self.draws_alike:
            seeding.separate_ranks(self.strategy.mesh.data, self.strategy.device)
            self.draws_alike = False
