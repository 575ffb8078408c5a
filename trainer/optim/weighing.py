"""Finding out what a micro-batch weighs on all ranks together, with as few exchanges as will do.

In a steady step the ranks do not ask each other before the backward pass. They expect the total of the step before,
hear the true one in the exchange that ends the pass, and correct the gradients if it differs.
"""

from typing import NamedTuple

from torch import Tensor

from fulmen.optim.accumulation import Accumulation
from fulmen.strategies import Strategy
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.optimizers import runs_only_torch
from fulmen.strategies.common.user_code import user_methods


class MicroBatch(NamedTuple):
    """All ranks must agree on everything but the `weight`."""

    weight: float
    #: How many the update is to have, and whether this one ends it.
    planned: int
    is_last: bool
    #: It is like most others: not an epoch's last, and every rank has a batch.
    is_usual: bool = False
    #: Its forward pass has used a collective, so its backward pass may.
    communicates: bool = False


class Weigher:
    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        # A subclass's methods may count on the true total, or read the gradients.
        overridden = {name for _, name, _ in user_methods(type(strategy)) if hasattr(Strategy, name)} - {"__init__"}
        self._may_defer = not overridden
        #: The total weight of the last usual micro-batch, or 0.
        self.forecast = 0.0
        self._is_deferred = False
        #: So far in this update, the exchanges that ended the backward passes have told the ranks all they need.
        self.is_steady = False

    def begin(self, batch: MicroBatch, accumulation: Accumulation, may_defer: bool, are_gradients_read: bool) -> bool:
        """Give `accumulation` its divisor for the backward pass. Returns whether there is to be one."""
        strategy, exchange = self._strategy, self._strategy.step_exchange
        is_possible = exchange.can_defer and self._may_defer and self.forecast > 0 and strategy.mesh.data.size > 1
        self._is_deferred = is_possible and batch.is_usual and may_defer
        if self._is_deferred:
            exchange.defer(batch.weight, not are_gradients_read and all(map(runs_only_torch, strategy.optimizers)))
            accumulation.forecast(self.forecast, batch.planned, batch.is_last)
            return True
        self.is_steady = False
        self._add(batch, accumulation, strategy.exchange(batch.weight))
        return accumulation.weight > 0

    def end(self, batch: MicroBatch, accumulation: Accumulation) -> None:
        """After the backward pass."""
        if not self._is_deferred:
            return
        strategy, exchange = self._strategy, self._strategy.step_exchange
        self.is_steady = exchange.was_usual and (self.is_steady or accumulation.micro_batches == 0)
        strategy.mesh.data.is_settled = self.is_steady and all(map(runs_only_torch, strategy.optimizers))
        self._add(batch, accumulation, exchange.total_weight)

    def _add(self, batch: MicroBatch, accumulation: Accumulation, total: float) -> None:
        if batch.is_usual and total:
            self.forecast = total
        correction = accumulation.add(total, batch.planned, batch.is_last)
        if correction != 1:
            self._strategy.scale_gradients(correction)


def lacks_some_losses(strategy: Strategy, loss: Tensor | None, tag: str) -> bool:
    """Whether only some ranks have a loss. That is an error if the backward pass is known to need them all."""
    numbers = [loss is None, strategy.step_exchange.backward_communicates]
    lacks, communicates = zip(*strategy.mesh.data.gather_numbers(numbers, tag), strict=True)
    if all(lacks) or not any(lacks):
        return False
    if any(communicates):
        raise ConfigurationError(
            f"training_step returned None on rank {lacks.index(True)}, but a layer such as SyncBatchNorm needs every "
            'rank in the backward pass. To leave a batch out, return {"loss": loss, "num_items": 0}.'
        )
    return True
