"""Finding out what a micro-batch weighs on all ranks together, with as few exchanges as will do.

In a steady step the ranks do not ask each other before the backward pass. They expect the total of the step before,
hear the true one in the exchange that ends the pass, and correct the gradients if it differs. No correction undoes an
overflow or what a gradient hook has done, so where totals vary and that may happen, the ranks always ask first.
"""

from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from fulmen.optim.accumulation import Accumulation
from fulmen.strategies import Strategy
from fulmen.strategies.comm.messages import Flag
from fulmen.strategies.comm.step_exchange import Deferred
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.optimizers import is_elementwise, parameters_of, runs_only_torch
from fulmen.strategies.common.torch_private import gradient_hooks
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
    #: The step has returned its weight, which may therefore vary widely.
    counts_items: bool = False


class Weigher:
    def __init__(self, strategy: Strategy) -> None:
        self._strategy = strategy
        # A subclass's methods may count on the true total, or read the gradients.
        overridden = {name for _, name, _ in user_methods(type(strategy)) if hasattr(Strategy, name)} - {"__init__"}
        self._may_defer = not overridden
        #: The total weights of the last three usual micro-batches. The newest one is the forecast.
        self._totals: list[float] = []
        self._always_asks = False
        self._is_deferred = False
        #: So far in this update, the exchanges that ended the backward passes have told the ranks all they need.
        self.is_steady = False

    def begin(self, batch: MicroBatch, accumulation: Accumulation, may_defer: bool, reads_gradients: bool) -> bool:
        """Give `accumulation` its divisor for the backward pass. Returns whether there is to be one."""
        strategy = self._strategy
        if strategy.mesh.data.size == 1:
            self._add(batch, accumulation, strategy.exchange(batch.weight))
            return accumulation.weight > 0
        exchange = strategy.step_exchange
        is_possible = exchange.can_defer and self._may_defer and not self._always_asks
        varies = len(set(self._totals)) > 1
        if is_possible and (varies or batch.counts_items) and self._depends_on_scale():
            strategy.mesh.data.raise_flag(Flag.NO_FORECASTS)
        has_forecast = len(self._totals) >= (3 if varies else 2)  # by when that flag has reached all ranks
        self._is_deferred = is_possible and has_forecast and batch.is_usual and may_defer
        if self._is_deferred:
            has_unusual_step = not all(map(self._has_plain_step, strategy.optimizers))
            exchange.defer(Deferred(batch.weight, reads_gradients or has_unusual_step, has_unusual_step))
            accumulation.forecast(self._totals[-1], batch.planned, batch.is_last)
            return True
        self.is_steady = False
        self._add(batch, accumulation, strategy.exchange(batch.weight))
        return accumulation.weight > 0

    def end(self, batch: MicroBatch, accumulation: Accumulation) -> None:
        """After the backward pass."""
        if not self._is_deferred:
            return
        exchange = self._strategy.step_exchange
        is_usual = exchange.was_usual and not exchange.total.has_unusual_step
        self.is_steady = is_usual and (self.is_steady or accumulation.micro_batches == 0)
        self._strategy.mesh.data.is_settled = self.is_steady
        self._add(batch, accumulation, exchange.total.weight)

    def state_dict(self) -> dict[str, Any]:
        return {"totals": list(self._totals), "always_asks": self._always_asks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._totals, self._always_asks = list(state.get("totals", ())), state.get("always_asks", False)

    def _has_plain_step(self, optimizer: Optimizer) -> bool:
        return runs_only_torch(optimizer) and (is_elementwise(optimizer) or not self._strategy.layout.blocks)

    def _depends_on_scale(self) -> bool:
        strategy = self._strategy
        if strategy.precision.name.startswith("16") or strategy.step_exchange.depends_on_scale:
            return True
        hooks = (hook for optimizer in strategy.optimizers for hook in gradient_hooks(parameters_of(optimizer)))
        return any(not str(getattr(hook, "__module__", "")).startswith("fulmen.") for hook in hooks)

    def _add(self, batch: MicroBatch, accumulation: Accumulation, total: float) -> None:
        group = self._strategy.mesh.data
        if group.size > 1 and batch.is_usual and total:
            self._totals = [*self._totals[-2:], total]
        if group.size > 1 and group.has_seen(Flag.NO_FORECASTS):
            group.lower_flag(Flag.NO_FORECASTS)
            self._always_asks = True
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
