"""The EMAs of a Fabric's models. Fabric calls their training hooks around each optimizer step."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from fulmen.callbacks.averaging import StepAveraging
from fulmen.optim.proxy import unwrap
from fulmen.optim.updater import filler_flag
from fulmen.strategies import Strategy
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.engine.scaler import Moved


class Averages:
    """`owner` is what the hooks get in place of a Trainer. It has the `optimizers` and the `strategy`."""

    def __init__(self, strategy: Strategy, owner: Any) -> None:
        self._owner = owner
        self._strategy = strategy
        self._model_of: dict[StepAveraging, Any] = {}
        self._started: set[StepAveraging] = set()

    def __contains__(self, value: object) -> bool:
        return isinstance(value, StepAveraging) and value in self._model_of

    def check_new(self, emas: list[Any]) -> None:
        if not all(isinstance(ema, StepAveraging) for ema in emas):
            raise ConfigurationError(f"ema={emas!r} is not valid. Give an EMA or a PostHocEMA, or a list of them.")
        for ema in emas:
            ema._check_among([*self._model_of, *emas])

    def add(self, emas: list[StepAveraging], model: nn.Module) -> None:
        self._model_of.update(dict.fromkeys(emas, model))

    def bind(self) -> None:
        """Whenever the strategy has placed the models or given them back, the averages move with them."""
        for ema, model in self._model_of.items():
            for average in ema.weight_averages:
                average.bind(model, self._strategy)

    def end_training(self) -> None:
        for ema, model in self._model_of.items():
            if ema in self._started:
                ema.on_train_end(self._owner, model)

    # Around an optimizer's step

    def before_step(self, optimizer: Optimizer) -> None:
        for ema, model in self._model_of.items():
            with filler_flag(self._strategy, False):
                if ema not in self._started:  # It starts this late because weights may be loaded after `setup`.
                    ema.on_train_start(self._owner, model)
                    self._started.add(ema)
                ema.on_before_optimizer_step(self._owner, model, optimizer)

    def after_step(self, optimizer: Optimizer, moved: Moved) -> None:
        if not (self._model_of and moved):
            return
        for ema, model in self._model_of.items():
            with filler_flag(self._strategy, False):
                ema.on_after_optimizer_step(self._owner, model, optimizer)
                ema.on_train_batch_end(self._owner, model, None, None, 0)

    # Checkpoints

    def saved_with(self, state: Mapping[str, Any]) -> list[StepAveraging]:
        """Those that `state` holds, or whose models it holds."""
        held = {id(unwrap(value)) for value in state.values()}
        return [ema for ema, model in self._model_of.items() if id(ema) in held or id(model) in held]

    def restart(self, ema: StepAveraging) -> None:
        ema.reset()
        self._started.discard(ema)

    @contextmanager
    def live_weights(self) -> Iterator[None]:
        """Inside, the models hold the weights that are trained, also within `ema.averaged()`."""
        with ExitStack() as stack:
            for ema in self._model_of:
                stack.enter_context(ema.weight_average.live_weights())
            yield
