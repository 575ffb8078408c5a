"""A Fabric's models as the one module that a strategy runs, with their optimizers and averages."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fulmen.callbacks.averaging import StepAveraging
from fulmen.checkpoints.frozen import remember_base
from fulmen.fabric.averages import Averages
from fulmen.optim.proxy import unwrap
from fulmen.optim.updater import filler_flag
from fulmen.strategies import Strategy
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.names import clone_state, plain_name
from fulmen.strategies.common.optimizers import parameters_of, replace_parameters, states_of
from fulmen.strategies.engine.shards import consolidate


class Models:
    """All models are entries of one list, so that a loss, an optimizer or a tied weight may span several."""

    #: Fabric's `save_frozen_weights`.
    saves_frozen = True

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self._clear()

    def _clear(self) -> None:
        self.root = nn.ModuleList()
        self.optimizers: list[Optimizer] = []
        self.averages = Averages(self.strategy, self)
        #: Whether the strategy has been given the optimizers.
        self._is_training = False
        #: The names of parameters that the strategy has replaced. An optimizer may have been built on them.
        #: It is None until needed, since a weak dict cannot be pickled for spawned workers.
        self._replaced_names: Any = None

    # Checks

    def check_new(self, module: Any, optimizers: Sequence[Any], emas: list[Any]) -> None:
        """Raise unless `add` can take these."""
        if module is None and not (optimizers and self.root):
            raise ConfigurationError("setup_optimizers takes one or more optimizers, after setup_module.")
        if module is not None and not isinstance(module, nn.Module):
            raise ConfigurationError(f"setup takes a torch.nn.Module first, and got a {type(module).__name__}.")
        for optimizer in optimizers:
            if not hasattr(optimizer, "param_groups"):
                raise ConfigurationError(
                    f"A {type(optimizer).__name__} is no optimizer. Pass a scheduler as scheduler=."
                )
        for given in (module, *optimizers):
            original = unwrap(given)
            if original is not given or original in (*self.root, *self.optimizers):
                raise ConfigurationError(f"This {type(original).__name__} is set up already. Pass it only once.")
        self.averages.check_new(emas)

    def require_set_up(self, *given: Any) -> None:
        """Raise unless each of these is an optimizer, a model or a model's layer that has been added."""
        for original in map(unwrap, given):
            is_known = original in self.optimizers or original in self.root
            if not is_known and self.prefix_of_module(original) is None:
                raise ConfigurationError(
                    f"This {type(original).__name__} is not set up. Pass it to fabric.setup first."
                )

    def require_values(self) -> None:
        if self.strategy.uninitialised:
            names = sorted(name.partition(".")[2] for name in self.strategy.uninitialised)
            raise ConfigurationError(
                f"{names[:5]} came on the meta device, and nothing gives them values. Set them in a reset_parameters "
                "method of the layer that holds them, or load them with fabric.load."
            )

    # Setting up

    def add(self, module: nn.Module | None, optimizers: Sequence[Optimizer], emas: list[StepAveraging]) -> None:
        """A strategy sets up only once. So it tears down what it has, and sets up the old and the new together."""
        strategy = self.strategy
        scaler = strategy.scaler if self._is_training else None
        parameters_before = _by_plain_name(nn.ModuleList([*self.root, *([] if module is None else [module])]))
        saved_states = []
        if module is not None or self._is_training:
            saved_states = [self._take_state(optimizer) for optimizer in self.optimizers]
            self._place_again(module)
        self.optimizers = [*self.optimizers, *optimizers]
        self._point_optimizers_at_new_parameters(parameters_before)

        self._is_training = False
        if self.optimizers:
            self.prepare_training()
            strategy.scaler = scaler or strategy.scaler
        for optimizer, state in zip(self.optimizers, saved_states, strict=False):
            if state is not None:
                strategy.load_optimizer_state(optimizer, state)
        if module is not None:
            self.averages.add(emas, module)
        self.averages.bind()

    def _place_again(self, new_module: nn.Module | None) -> None:
        uninitialised = set(self.strategy.uninitialised)
        if self.root:
            self.strategy.sync_weights()
            self.strategy.teardown(failed=False)
        if new_module is not None:
            self.root.append(new_module)
        self.strategy.setup_module(self.root)
        self.strategy.uninitialised |= uninitialised
        self.remember_base()

    def remember_base(self) -> None:
        if not self.saves_frozen:
            remember_base(self.root, self.strategy.module_state(), self.strategy.mesh.world)

    def _point_optimizers_at_new_parameters(self, parameters_before: Mapping[str, nn.Parameter]) -> None:
        """A strategy may replace a parameter. The replacement is found by its name."""
        present = _by_plain_name(self.root)
        if self._replaced_names is None:
            self._replaced_names = WeakIdKeyDictionary()
        kept = set(present.values())
        for name, parameter in parameters_before.items():
            if parameter not in kept:
                self._replaced_names[parameter] = name
        for optimizer in self.optimizers:
            names = {old: self._replaced_names[old] for old in parameters_of(optimizer) if old in self._replaced_names}
            if not set(names.values()) <= present.keys():
                raise ConfigurationError("Setting up has renamed the model's parameters. Build the optimizer after it.")
            replace_parameters(optimizer, {old: present[name] for old, name in names.items()})

    def _take_state(self, optimizer: Optimizer) -> dict[str, Any] | None:
        """Empty the optimizer, and return its state, whole on every rank. The ranks' shards are about to change."""
        group = self.strategy.mesh.world
        if not group.any(bool(states_of(optimizer)), "fabric.setup"):
            return None
        whole = clone_state(consolidate(self.strategy.optimizer_state(optimizer), group))
        states_of(optimizer).clear()
        return group.broadcast(whole, 0, "fabric.setup")

    def prepare_training(self) -> None:
        if not self.root:
            raise ConfigurationError("This Fabric has no model. Pass yours to fabric.setup first.")
        if not self._is_training:
            with filler_flag(self.strategy, False):
                self.strategy.setup_optimizers(self.optimizers, manual=True)
            self._is_training = True

    def release(self) -> None:
        """Give everything back to the user."""
        self.averages.end_training()
        if self.root:
            self.strategy.sync_weights()
            self.strategy.weight_replicas.check()
            self.strategy.teardown(failed=False)
        self.averages.bind()
        self._clear()

    # Names

    def prefix_of_module(self, module: Any) -> str | None:
        """What the module's names begin with in `root`, or None if it is not set up."""
        return next((plain_name(name) + "." for name, layer in self.root.named_modules() if layer is module), None)

    def prefix_of_optimizer(self, optimizer: Optimizer) -> str:
        """The prefix of the optimizer's model. If it has several models, their prefixes stay in the names."""
        names: dict[Any, str] = {parameter: name for name, parameter in self.root.named_parameters()}
        indices = {names[parameter].partition(".")[0] for parameter in parameters_of(optimizer) if parameter in names}
        return f"{indices.pop()}." if len(indices) == 1 else ""


def _by_plain_name(module: nn.Module) -> dict[str, nn.Parameter]:
    return {plain_name(name): parameter for name, parameter in module.named_parameters()}
