"""A Fabric's models as the one module that a strategy runs, with their optimizers, averages and state."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fulmen.callbacks import EMA
from fulmen.data.iterable import is_stateful
from fulmen.fabric.loaders import FabricLoader
from fulmen.fabric.proxies import unwrap
from fulmen.strategies import Strategy
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.names import in_memory, load_module_state, module_state, plain_name, with_ties
from fulmen.strategies.common.optimizers import parameters_of, replace_parameters, states_of
from fulmen.strategies.common.tree import leaves
from fulmen.strategies.engine.shards import Shard, consolidate


class Misfits(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Models:
    """One module for all, so that a loss, an optimizer or a tied weight may span several.

    To an EMA, this stands in for the Trainer.
    """

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        self._forget()

    def _forget(self) -> None:
        self.root = nn.ModuleList()
        self.optimizers: list[Optimizer] = []
        #: Each average, and its model.
        self.averages: dict[Any, Any] = {}
        self._started: set[EMA] = set()
        #: Whether the strategy has been given the optimizers.
        self._is_training = False
        #: The names of parameters that the strategy has replaced. An optimizer may have been built on them.
        #: It is None until needed, since a weak dict cannot be pickled for spawned workers.
        self._replaced: Any = None

    # Checks

    def check(self, module: Any, optimizers: Sequence[Any], averages: list[Any]) -> None:
        if module is None and not (optimizers and self.root):
            raise ConfigurationError("setup_optimizers takes one or more optimizers, after setup_module.")
        if module is not None and not isinstance(module, nn.Module):
            raise ConfigurationError(f"setup takes a torch.nn.Module first, and got a {type(module).__name__}.")
        for optimizer in optimizers:
            if not hasattr(optimizer, "param_groups"):
                raise ConfigurationError(
                    f"A {type(optimizer).__name__} is no optimizer. Pass a scheduler as scheduler=."
                )
        for each in (module, *optimizers):
            if unwrap(each) in (*self.root, *self.optimizers) or unwrap(each) is not each:
                raise ConfigurationError(f"This {type(unwrap(each)).__name__} is set up already. Pass it only once.")
        if not all(isinstance(each, EMA) for each in averages):
            raise ConfigurationError(f"ema={averages!r} is not valid. Give a fulmen.callbacks.EMA, or a list of them.")
        names = [each.name for each in (*self.averages, *averages)]
        if len(set(names)) < len(names):
            raise ConfigurationError(f"The averages are called {names}. Give each EMA its own `name`.")

    def require(self, *given: Any) -> None:
        for each in map(unwrap, given):
            if each not in self.optimizers and each not in self.root and self._prefix_of(each) is None:
                raise ConfigurationError(f"This {type(each).__name__} is not set up. Pass it to fabric.setup first.")

    def require_values(self) -> None:
        if self.strategy.uninitialised:
            names = sorted(name.partition(".")[2] for name in self.strategy.uninitialised)
            raise ConfigurationError(
                f"{names[:5]} came on the meta device, and nothing gives them values. Set them in a reset_parameters "
                "method of the layer that holds them, or load them with fabric.load."
            )

    # Setting up

    def add(self, module: nn.Module | None, optimizers: Sequence[Optimizer], averages: list[EMA]) -> None:
        """A strategy sets up once, so for a newcomer it gives everything back and starts over."""
        strategy, saved = self.strategy, []
        scaler = strategy.scaler if self._is_training else None
        before = dict(self.root.named_parameters())
        if module is not None or self._is_training:
            saved = [self._take_state(optimizer) for optimizer in self.optimizers]
            self._place_anew(module)
        self.optimizers = [*self.optimizers, *optimizers]
        self._follow_replacements(before)
        self._is_training = False
        if self.optimizers:
            self.prepare_training()
            strategy.scaler = scaler or strategy.scaler
        for optimizer, state in zip(self.optimizers, saved, strict=False):
            if state is not None:
                strategy.load_optimizer_state(optimizer, state)
        self.averages |= dict.fromkeys(averages, module)
        for average, model in self.averages.items():
            average._follow(model, strategy)

    def _place_anew(self, newcomer: nn.Module | None) -> None:
        unset = set(self.strategy.uninitialised)
        if self.root:
            self.strategy.teardown(failed=False)
        if newcomer is not None:
            self.root.append(newcomer)
        self.strategy.setup_module(self.root)
        self.strategy.uninitialised |= unset

    def _follow_replacements(self, before: Mapping[str, nn.Parameter]) -> None:
        """Give the optimizers the parameters that now have the names of theirs."""
        present = dict(self.root.named_parameters())
        self._replaced = self._replaced or WeakIdKeyDictionary()
        self._replaced.update({each: name for name, each in before.items() if each is not present[name]})
        for optimizer in self.optimizers:
            named = ((each, present.get(self._replaced.get(each), each)) for each in parameters_of(optimizer))
            replace_parameters(optimizer, {old: new for old, new in named if old is not new})

    def _take_state(self, optimizer: Optimizer) -> dict[str, Any] | None:
        """The optimizer's state, whole on every rank, for the ranks' shares are about to change."""
        group = self.strategy.group
        if not group.any(bool(states_of(optimizer)), "fabric.setup"):
            return None
        whole = in_memory(consolidate(self.strategy.optimizer_state(optimizer), group))
        states_of(optimizer).clear()
        return group.broadcast(whole, 0, "fabric.setup")

    def prepare_training(self) -> None:
        if not self.root:
            raise ConfigurationError("This Fabric has no model. Pass yours to fabric.setup first.")
        if not self._is_training:
            self.strategy.setup_optimizers(self.optimizers, manual=True)
            self._is_training = True

    def release(self) -> None:
        if self.root:
            self.strategy.teardown(failed=False)
        for average, model in self.averages.items():
            average._follow(model, self.strategy)
        self._forget()

    # The averages

    def before_step(self, optimizer: Optimizer) -> None:
        for average, model in self.averages.items():
            if average not in self._started:  # only now, for weights may be loaded after `setup`
                average.on_train_start(self, model)
                self._started.add(average)
            average.on_before_optimizer_step(self, model, optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        for average, model in self.averages.items():
            average.on_after_optimizer_step(self, model, optimizer)
            average.on_train_batch_end(self, model, None, None, 0)

    def restart(self, average: EMA) -> None:
        average._forget()
        self._started.discard(average)

    def averages_of(self, state: Mapping[str, Any]) -> list[EMA]:
        """Those that `state` holds, or whose models it holds."""
        held = {id(unwrap(value)) for value in state.values()}
        return [average for average, model in self.averages.items() if held & {id(average), id(model)}]

    @contextmanager
    def live_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            for average in self.averages:
                stack.enter_context(average._while_saving())
            yield

    # State, under the names that the user's own objects have

    def state_of(self, value: Any) -> Any:
        value = _original(value)
        if isinstance(value, nn.Module):
            prefix = self._prefix_of(value)
            return module_state(value) if prefix is None else _renamed(self.strategy.module_state(), prefix, "")
        if isinstance(value, Optimizer) and value in self.optimizers:
            prefix = self._prefix_in(value)
            return _with_keys(self.strategy.optimizer_state(value), lambda key: _moved(key, prefix, ""))
        return value.state_dict() if is_stateful(value) else value

    def whole_state(self, value: Any) -> Any:
        """What `value.state_dict()` would be without a strategy. It communicates only if the ranks hold shares."""
        state, group = self.state_of(value), self.strategy.group
        if leaves(state, Shard):
            state = group.broadcast(in_memory(consolidate(state, group)), 0, "state_dict")
        if isinstance(value, nn.Module):
            return state
        keys = [key for each in state.get("param_groups", []) for key in each["params"]]
        positions = {key: position for position, key in enumerate(keys)}
        return _with_keys(state, lambda key: positions.get(key, key))

    def load_state(self, value: Any, saved: Any, strict: bool) -> Any:
        value = _original(value)
        if isinstance(value, nn.Module) and (prefix := self._prefix_of(value)) is not None:
            saved = with_ties(value, saved)
            own, theirs = set(self.state_of(value)), set(map(plain_name, saved))
            if strict and own != theirs:
                raise ConfigurationError(
                    f"The saved weights do not fit this {type(value).__name__}. Missing: {sorted(own - theirs)[:5]}. "
                    f"Unexpected: {sorted(theirs - own)[:5]}. To load the others, pass strict=False."
                )
            self.strategy.load_module_state(_renamed(saved, "", prefix), strict=False)
            return Misfits(sorted(own - theirs), sorted(theirs - own))
        if isinstance(value, nn.Module):
            return load_module_state(value, saved, strict)
        if isinstance(value, Optimizer) and value in self.optimizers:
            place = self._prefix_in(value)
            return self.strategy.load_optimizer_state(value, _with_keys(saved, lambda key: _moved(key, "", place)))
        return value.load_state_dict(in_memory(saved))

    def _prefix_of(self, module: Any) -> str | None:
        """What the module's names begin with in `root`, or None if it is not set up."""
        return next((plain_name(name) + "." for name, each in self.root.named_modules() if each is module), None)

    def _prefix_in(self, optimizer: Optimizer) -> str:
        """The place of the optimizer's model. If it has several, their places stay in the names."""
        names: dict[Any, str] = {each: name for name, each in self.root.named_parameters()}
        places = {names[each].partition(".")[0] for each in parameters_of(optimizer) if each in names}
        return f"{places.pop()}." if len(places) == 1 else ""


def _original(value: Any) -> Any:
    """A loader's stand-in has state of its own. The others' state is that of the original."""
    return value if type(value) is FabricLoader else unwrap(value)


def _renamed(state: Mapping[str, Any], old: str, new: str) -> dict[str, Any]:
    """The entries under the prefix `old`, with `new` in its place."""
    renamed: Any = OrderedDict((new + name[len(old) :], each) for name, each in state.items() if name.startswith(old))
    if hasattr(state, "_metadata"):  # the layers' versions, by names that lack the last dot
        dotted = _renamed({f"{name}.".lstrip("."): each for name, each in state._metadata.items()}, old, new)
        renamed._metadata = OrderedDict((name[:-1], each) for name, each in dotted.items())
    return renamed


def _moved(key: Any, old: str, new: str) -> Any:
    """Only a name has a prefix. Any other key is a position."""
    return new + key.removeprefix(old) if isinstance(key, str) and key[0] != "#" else key


def _with_keys(state: dict[str, Any], rename: Callable[[Any], Any]) -> dict[str, Any]:
    """An optimizer's state with other keys for its parameters."""
    if "param_groups" not in state or "state" not in state:  # a wrapper with a layout of its own
        return state
    groups = [{**group, "params": list(map(rename, group["params"]))} for group in state["param_groups"]]
    return {**state, "state": {rename(key): each for key, each in state["state"].items()}, "param_groups": groups}
