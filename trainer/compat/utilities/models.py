"""Questions about a model: its gradients, its tied weights and its hooks."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fulmen.callbacks import Callback
from fulmen.datamodule import DataModule
from fulmen.module import Module
from fulmen.strategies.base import Strategy, running_strategies
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.user_code import overrides
from fulmen.strategies.engine.shards import local_tensor


def grad_norm(module: nn.Module, norm_type: float | str, group_separator: str = "/") -> dict[str, Tensor]:
    """The norm of each parameter's gradient, and of all of them. Where gradients are sharded, call it on every rank."""
    order = float(norm_type)
    if not order > 0:
        raise ConfigurationError(f"norm_type={norm_type!r} is not valid. Give a number above 0, or 'inf'.")
    parameters = dict(module.named_parameters())
    strategy = _strategy_that_shards(parameters.values())
    parts = {}
    for name, parameter in parameters.items():
        if parameter.grad is None or (strategy is not None and not strategy.layout.counts_in_norm(parameter)):
            continue
        if (gradient := local_tensor(parameter.grad).detach()).numel():
            values = gradient.coalesce().values() if gradient.is_sparse else gradient
            parts[name] = values.norm(order, dtype=torch.promote_types(values.dtype, torch.float32))
    if strategy is not None:
        by_rank = strategy.mesh.world.gather({name: norm.cpu() for name, norm in parts.items()}, "grad_norm")
        found = {name: [norms[name] for norms in by_rank if name in norms] for name in parameters}
        parts = {name: _norm_of(norms, order) for name, norms in found.items() if norms}
    result = {f"grad_{order}_norm{group_separator}{name}": norm for name, norm in parts.items()}
    return result | {f"grad_{order}_norm_total": _norm_of(list(parts.values()), order)} if parts else {}


def _norm_of(norms: list[Tensor], order: float) -> Tensor:
    return torch.stack([norm.to(norms[0].device) for norm in norms]).norm(order)


def _strategy_that_shards(parameters: Iterable[Tensor]) -> Strategy | None:
    """The strategy under which no rank has all gradients of these parameters, if one is running."""
    wanted = set(parameters)
    for strategy in running_strategies:
        is_sharding = strategy.sharding is not None and not strategy.sharding.keeps_whole_gradients
        mine = wanted.intersection(strategy.module.parameters())
        if mine and (is_sharding or any(map(strategy.layout.is_split, mine))):
            return strategy
    return None


def find_shared_parameters(module: nn.Module) -> list[list[str]]:
    """For each parameter that has several names, those names."""
    names: dict[Tensor, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return [group for group in names.values() if len(group) > 1]


def set_shared_parameters(module: nn.Module, shared_params: Iterable[Sequence[str]]) -> nn.Module:
    """Tie the names of each group to the parameter of its first."""
    for first, *others in shared_params:
        for name in others:
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, module.get_parameter(first))
    return module


def is_overridden(method_name: str, instance: object = None, parent: type | None = None) -> bool:
    """Whether `instance` has its own version of a method of `parent`: by default Module, DataModule or Callback."""
    if instance is None or not hasattr(instance, method_name):
        return False
    parent = parent or next((base for base in (Module, DataModule, Callback) if isinstance(instance, base)), None)
    if parent is None or not hasattr(parent, method_name):
        raise ConfigurationError(f"Pass as `parent` the base of {type(instance).__name__} that has {method_name!r}.")
    return overrides(instance, method_name, parent)


def is_param_in_hook_signature(
    hook_fx: Callable[..., Any], param: str, explicit: bool = False, min_args: int | None = None
) -> bool:
    """Whether a method names `param`, takes at least `min_args` arguments or, unless `explicit`, takes any number."""
    specification = inspect.getfullargspec(inspect.unwrap(hook_fx))
    names = specification.args[1:]
    takes_any = specification.varargs is not None and not explicit
    return param in names or takes_any or (min_args is not None and len(names) >= min_args)
