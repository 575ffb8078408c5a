"""Module and optimizer state keyed by parameter name, with no trace of wrappers or of parameter order."""

import copy
from collections import OrderedDict
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.optimizers import (
    parameters_of,
)
from fulmen.strategies.common.torch_private import COMPILED_PREFIX
from fulmen.strategies.common.tree import map_leaves


def plain_name(name: str) -> str:
    """`name` as it would be if nothing were compiled."""
    return (name + ".").replace(COMPILED_PREFIX, "")[:-1]


def in_memory(saved: Any) -> Any:
    """A copy of state from a checkpoint. An optimizer would keep the tensors themselves, which live in the file."""
    return map_leaves(saved, Tensor, Tensor.clone)


def module_state(module: nn.Module) -> dict[str, Any]:
    """`module.state_dict()` under plain names."""
    state = module.state_dict()
    return _renamed(state, {name: plain_name(name) for name in [*state, *getattr(state, "_metadata", ())]})


def load_module_state(module: nn.Module, state: dict[str, Any], strict: bool) -> Any:
    """Load `state`, whichever parts were compiled when it was saved and whichever are now."""
    own = module.state_dict()
    own_names = {plain_name(name): name for name in [*own, *getattr(own, "_metadata", ())]}
    saved_names = [*state, *getattr(state, "_metadata", ())]
    names = {name: own_names.get(plain_name(name), plain_name(name)) for name in saved_names}
    return module.load_state_dict(_renamed(state, names), strict=strict)


def with_ties(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
    """`state` with a tied weight under each of its names. A safetensors file may have only one of them."""
    named = [(plain_name(name), each) for name, each in module.named_parameters(remove_duplicate=False)]
    given = {each: state[name] for name, each in named if name in state}
    missing = {name: given[each] for name, each in named if each in given and name not in state}
    completed = copy.copy(state)  # keeps its metadata
    completed.update(missing if missing and missing.keys() <= module_state(module).keys() else {})
    return completed


def _renamed(state: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    renamed: Any = OrderedDict((names[name], value) for name, value in state.items())
    if hasattr(state, "_metadata"):  # the layers' versions, which their loading code reads
        renamed._metadata = OrderedDict((names[name], value) for name, value in state._metadata.items())
    return renamed


def parameter_names(module: nn.Module, optimizer: Optimizer) -> list[str]:
    """The names of the optimizer's parameters, in its order. One that the module does not own is `#position`."""
    names = {id(parameter): plain_name(name) for name, parameter in module.named_parameters()}
    return [names.get(id(parameter), f"#{index}") for index, parameter in enumerate(parameters_of(optimizer))]


def optimizer_state(module: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """`optimizer.state_dict()` with names where torch has positions. torch's own `load_state_dict` accepts it."""
    state = optimizer.state_dict()
    if "param_groups" not in state or "state" not in state:
        return state  # a wrapper with a layout of its own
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
    saved = [group["params"] for group in state.get("param_groups", [])]
    if any(isinstance(name, str) for group in saved for name in group):
        names = iter(parameter_names(module, optimizer))
        own = [[next(names) for _ in group["params"]] for group in optimizer.param_groups]
        if list(map(set, own)) != list(map(set, saved)):
            raise ConfigurationError(_describe_mismatch(own, saved))
        groups = [{**group, "params": params} for group, params in zip(state["param_groups"], own, strict=True)]
        state = {**state, "param_groups": groups}
    return state


def _describe_mismatch(own: list[list[str]], saved: list[list[str]]) -> str:
    def placed(groups: list[list[str]]) -> set[str]:
        return {f"{name} (group {index})" for index, group in enumerate(groups) for name in group}

    return (
        f"The checkpoint's optimizer has {len(saved)} parameter group(s) and this one {len(own)}. Only in the "
        f"checkpoint: {sorted(placed(saved) - placed(own))[:5]}. Only here: {sorted(placed(own) - placed(saved))[:5]}. "
        "Build the same groups in configure_optimizers, or pass restore='weights' to fit."
    )
