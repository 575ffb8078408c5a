"""Module and optimizer state keyed by parameter name, with no trace of wrappers or of parameter order."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.common.torch_private import COMPILED_PREFIX
from fulmen.strategies.common.tree import leaves, map_leaves, tree_map
from fulmen.strategies.common.user_code import is_user_code


def plain_name(name: str) -> str:
    """`name` as it would be if nothing were compiled."""
    return (name + ".").replace(COMPILED_PREFIX, "")[:-1]


def clone_state(saved: Any) -> Any:
    """A copy of state from a checkpoint. An optimizer would keep the tensors themselves, which live in the file."""
    return map_leaves(saved, Tensor, Tensor.clone)


def module_state(module: nn.Module) -> dict[str, Any]:
    """`module.state_dict()` under plain names."""
    state = module.state_dict()
    return rename_keys(state, plain_name)


def load_module_state(module: nn.Module, state: dict[str, Any], strict: bool) -> Any:
    """Load `state`, whichever parts were compiled when it was saved and whichever are compiled in `module`."""
    present = module.state_dict()
    present_names = {plain_name(name): name for name in [*present, *getattr(present, "_metadata", ())]}
    renamed = rename_keys(state, lambda name: present_names.get(plain_name(name), plain_name(name)))
    return module.load_state_dict(renamed, strict=strict)


def with_ties(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """`state` with a tied weight under each of its names. A safetensors file may have only one of them."""
    named = [(plain_name(name), parameter) for name, parameter in module.named_parameters(remove_duplicate=False)]
    given = {parameter: state[name] for name, parameter in named if name in state}
    missing = {name: given[parameter] for name, parameter in named if parameter in given and name not in state}
    completed = copy.copy(state)  # This keeps its `_metadata`.
    if missing and missing.keys() <= module_state(module).keys():
        completed.update(missing)
    return completed


def rename_keys(state: Mapping[str, Any], rename: Callable[[str], str | None]) -> dict[str, Any]:
    """A module's state under other names. An entry for which `rename` gives None is left out.

    `rename` also gets the names of the layers, by which `_metadata` holds the versions that their loading code reads.
    """

    def with_new_names(entries: Mapping[str, Any]) -> Any:
        pairs = ((rename(name), value) for name, value in entries.items())
        return OrderedDict((name, value) for name, value in pairs if name is not None)

    renamed = with_new_names(state)
    if hasattr(state, "_metadata"):
        renamed._metadata = with_new_names(state._metadata)
    return renamed


def parameter_names(module: nn.Module, optimizer: Optimizer) -> list[str]:
    """The names of the optimizer's parameters, in its order. One that the module does not own is `#position`."""
    names = {id(parameter): plain_name(name) for name, parameter in module.named_parameters()}
    return [names.get(id(parameter), f"#{index}") for index, parameter in enumerate(parameters_of(optimizer))]


def optimizer_state(module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """`optimizer.state_dict()` with names where torch has positions. torch's own `load_state_dict` accepts it."""
    state = optimizer.state_dict()
    if is_user_code(type(optimizer)):
        state = _with_portable_keys(state, parameters_of(optimizer))
    positions, names = parameter_keys(state), parameter_names(module, optimizer)
    if len(positions) != len(names):
        return state  # It has a layout of its own.
    return with_parameter_keys(state, dict(zip(positions, names, strict=True)).__getitem__)


def for_loading(module: nn.Module, optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """What `optimizer_state` gave, as this optimizer's own `state_dict` would have given it."""
    state = in_own_order(module, optimizer, state)
    state = with_parameter_keys(state, {key: position for position, key in enumerate(parameter_keys(state))}.get)
    return _with_live_keys(state, parameters_of(optimizer)) if is_user_code(type(optimizer)) else state


def has_torch_layout(state: Any) -> bool:
    """Whether an optimizer's state dict has torch's two entries. It may have further ones."""
    if not (isinstance(state, Mapping) and isinstance(state.get("state"), Mapping) and "param_groups" in state):
        return False
    return all(isinstance(group, Mapping) and "params" in group for group in state["param_groups"])


def parameter_keys(state: Any) -> list[Any]:
    """The positions or names by which an optimizer's state dict knows its parameters. None in another layout."""
    return [key for group in state["param_groups"] for key in group["params"]] if has_torch_layout(state) else []


def with_parameter_keys(state: Any, rename: Callable[[Any], Any]) -> Any:
    """An optimizer's state dict with other `parameter_keys`. An entry of "state" that is for no parameter stays."""
    if not has_torch_layout(state):
        return state
    keys = set(parameter_keys(state))
    return {
        **state,
        "state": {rename(key) if key in keys else key: values for key, values in state["state"].items()},
        "param_groups": [{**group, "params": list(map(rename, group["params"]))} for group in state["param_groups"]],
    }


def _with_portable_keys(state: Any, parameters: list[Tensor]) -> Any:
    """A key that is a parameter, or its id, means nothing to another process. It becomes a pair with its position."""
    positions = {id(parameter): position for position, parameter in enumerate(parameters)}

    def portable(key: Any) -> Any:
        if type(key) is int and key in positions:
            return "id of parameter", positions[key]
        return ("parameter", positions[id(key)]) if id(key) in positions else key

    return _map_keys(state, portable)


def _with_live_keys(state: Any, parameters: list[Tensor]) -> Any:
    live: dict[Any, Any] = {}
    for position, parameter in enumerate(parameters):
        live |= {("parameter", position): parameter, ("id of parameter", position): id(parameter)}
    return _map_keys(state, lambda key: live.get(key, key))


def _map_keys(tree: Any, change: Callable[[Any], Any]) -> Any:
    def with_new_keys(entries: dict[Any, Any]) -> dict[Any, Any]:
        changed = copy.copy(entries)  # This keeps the class.
        changed.clear()
        for key, value in entries.items():
            changed[change(key)] = _map_keys(value, change)
        return changed

    return tree_map(lambda value: isinstance(value, dict), with_new_keys, tree)


def in_own_order(module: nn.Module, optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """What `optimizer_state` gave, with the names in this optimizer's order. Positions are left as they are."""
    if not any(isinstance(key, str) for key in parameter_keys(state)):
        return state
    present = {_unwrapped(name): name for name in parameter_names(module, optimizer)}
    state = with_parameter_keys(state, lambda name: present.get(_unwrapped(name), name))
    saved_groups = [group["params"] for group in state["param_groups"]]
    names = iter(parameter_names(module, optimizer))
    present_groups = [[next(names) for _ in group["params"]] for group in optimizer.param_groups]
    if list(map(set, present_groups)) != list(map(set, saved_groups)):
        raise ConfigurationError(_describe_mismatch(present_groups, saved_groups))
    own_entries = [key for key in state if key not in ("state", "param_groups") and leaves(state[key], Tensor)]
    if own_entries and present_groups != saved_groups:
        raise ConfigurationError(
            f"The checkpoint's optimizer has its parameters in another order, and its {own_entries[0]!r} does not name "
            "them. Build the groups in the same order, or pass restore='weights' to fit."
        )
    groups = [{**group, "params": params} for group, params in zip(state["param_groups"], present_groups, strict=True)]
    return {**state, "param_groups": groups}


def _unwrapped(name: Any) -> str:
    """torch's `checkpoint_wrapper` leaves its name out of the module's state dict, but not out of its parameters'."""
    return str(name).replace("_checkpoint_wrapped_module.", "")


def _describe_mismatch(present_groups: list[list[str]], saved_groups: list[list[str]]) -> str:
    def labels(groups: list[list[str]]) -> set[str]:
        return {f"{name} (group {index})" for index, group in enumerate(groups) for name in group}

    only_saved = sorted(labels(saved_groups) - labels(present_groups))
    only_present = sorted(labels(present_groups) - labels(saved_groups))
    return (
        f"The checkpoint's optimizer has {len(saved_groups)} parameter group(s) and this one {len(present_groups)}. "
        f"Only in the checkpoint: {only_saved[:5]}. Only here: {only_present[:5]}. "
        "Build the same groups in configure_optimizers, or pass restore='weights' to fit."
    )
