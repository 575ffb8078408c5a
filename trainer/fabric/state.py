"""The state of a Fabric's models and optimizers, under the names that the user's objects have.

The strategy sees all models as one list, so its names begin with a model's index: "0.head.weight".
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from fulmen.data.iterable import is_stateful
from fulmen.fabric.loaders import FabricLoader
from fulmen.fabric.models import Models
from fulmen.optim.proxy import unwrap
from fulmen.optim.updater import filler_flag
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.names import (
    clone_state,
    load_module_state,
    module_state,
    parameter_keys,
    plain_name,
    rename_keys,
    with_parameter_keys,
    with_ties,
)
from fulmen.strategies.common.tree import leaves
from fulmen.strategies.engine.shards import Shard, consolidate


class IncompatibleKeys(NamedTuple):
    """What torch's `load_state_dict` returns."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def local_state(models: Models, value: Any) -> Any:
    """What a checkpoint holds for `value`. It has Shards where this rank holds only a part."""
    value = _state_owner(value)
    if isinstance(value, nn.Module):
        prefix = models.prefix_of_module(value)
        return module_state(value) if prefix is None else _without_prefix(models.strategy.module_state(), prefix)
    if any(value is optimizer for optimizer in models.optimizers):
        prefix = models.prefix_of_optimizer(value)
        state = models.strategy.optimizer_state(value)
        return with_parameter_keys(state, lambda key: key.removeprefix(prefix) if _is_name(key) else key)
    return value.state_dict() if is_stateful(value) else value


def whole_state(models: Models, value: Any) -> Any:
    """What `value.state_dict()` would be without a strategy. It communicates only if the ranks hold shards."""
    with filler_flag(models.strategy, False):
        state = local_state(models, value)
    if leaves(state, Shard):
        group = models.strategy.mesh.world
        state = group.broadcast(clone_state(consolidate(state, group)), 0, "state_dict")
    if isinstance(value, nn.Module):
        return state
    return with_parameter_keys(state, {name: position for position, name in enumerate(parameter_keys(state))}.get)


def load_state(models: Models, value: Any, saved: Any, strict: bool) -> Any:
    """Give `value` a state that is whole, whatever part of it this rank keeps."""
    value = _state_owner(value)
    if isinstance(value, nn.Module):
        with filler_flag(models.strategy, False):
            return _load_weights(models, value, saved, strict)
    if any(value is optimizer for optimizer in models.optimizers):
        prefix = models.prefix_of_optimizer(value)
        saved = with_parameter_keys(saved, lambda key: prefix + key if _is_name(key) else key)
        with filler_flag(models.strategy, False):
            return models.strategy.load_optimizer_state(value, saved)
    return value.load_state_dict(clone_state(saved))


def _load_weights(models: Models, module: nn.Module, saved: dict[str, Any], strict: bool) -> Any:
    prefix = models.prefix_of_module(module)
    if prefix is None:
        return load_module_state(module, saved, strict)
    saved = with_ties(module, saved)
    present_names = set(local_state(models, module))
    saved_names = set(map(plain_name, saved))
    missing = sorted(present_names - saved_names)
    unexpected = sorted(saved_names - present_names)
    if strict and (missing or unexpected):
        raise ConfigurationError(
            f"The saved weights do not fit this {type(module).__name__}. Missing: {missing[:5]}. "
            f"Unexpected: {unexpected[:5]}. To load the others, pass strict=False."
        )
    models.strategy.load_module_state(_with_prefix(saved, prefix), strict=False)
    return IncompatibleKeys(missing, unexpected)


def _state_owner(value: Any) -> Any:
    """A loader's proxy keeps the position in the data. Any other proxy's state is that of the inner object."""
    return value if type(value) is FabricLoader else unwrap(value)


def _with_prefix(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    # In a state's `_metadata`, the name of the module itself is empty.
    return rename_keys(state, lambda name: prefix + name if name else prefix.removesuffix("."))


def _without_prefix(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Entries that do not have the prefix are left out."""
    return rename_keys(state, lambda name: name[len(prefix) :] if f"{name}.".startswith(prefix) else None)


def _is_name(key: Any) -> bool:
    """Whether an optimizer's key is a parameter's name. The others are positions, such as 3 or "#3"."""
    return isinstance(key, str) and not key.startswith("#")
