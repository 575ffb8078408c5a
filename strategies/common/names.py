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
from fulmen.strategies.common.tree import map_leaves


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
    if "param_groups" not in state or "state" not in state:
        return state  # It is a wrapper optimizer with another format.
    positions = [position for group in state["param_groups"] for position in group["params"]]
    names = dict(zip(positions, parameter_names(module, optimizer), strict=True))
    return {
        **state,
        "state": {names.get(key, key): value for key, value in state["state"].items()},
        "param_groups": [
            {**group, "params": [names[position] for position in group["params"]]} for group in state["param_groups"]
        ],
    }


def in_own_order(module: nn.Module, optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """What `optimizer_state` gave, with the names in this optimizer's order. Positions are left as they are."""
    saved_groups = [group["params"] for group in state.get("param_groups", [])]
    if not any(isinstance(name, str) for group in saved_groups for name in group):
        return state
    names = iter(parameter_names(module, optimizer))
    present_groups = [[next(names) for _ in group["params"]] for group in optimizer.param_groups]
    if list(map(set, present_groups)) != list(map(set, saved_groups)):
        raise ConfigurationError(_describe_mismatch(present_groups, saved_groups))
    groups = [{**group, "params": params} for group, params in zip(state["param_groups"], present_groups, strict=True)]
    return {**state, "param_groups": groups}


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
