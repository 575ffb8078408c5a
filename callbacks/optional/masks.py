"""Weights that torch.nn.utils.prune has masked: a layer's `weight` is then `weight_orig * weight_mask`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fulmen.strategies.common.names import plain_name
from fulmen.strategies.engine.shards import Shard

#: A layer, and the name of one of its parameters.
Place = tuple[nn.Module, str]


def is_masked(layer: nn.Module, name: str) -> bool:
    return hasattr(layer, f"{name}_orig") and hasattr(layer, f"{name}_mask")


def parameter_at(layer: nn.Module, name: str) -> Tensor:
    """The tensor that the optimizer trains."""
    return getattr(layer, f"{name}_orig" if is_masked(layer, name) else name)


def masked_places(module: nn.Module) -> dict[str, Place]:
    """By the name that each weight has without its mask."""
    places = {}
    for path, _ in module.named_buffers(remove_duplicate=False):
        layer_path, _, name = path.removesuffix("_mask").rpartition(".")
        if path.endswith("_mask") and is_masked(layer := module.get_submodule(layer_path), name):
            places[plain_name(path.removesuffix("_mask"))] = layer, name
    return places


@torch.no_grad()
def update_masked(module: nn.Module) -> None:
    """torch computes a masked weight only in the layer's forward pass, so after an update it is out of date."""
    for layer, name in masked_places(module).values():
        setattr(layer, name, parameter_at(layer, name) * getattr(layer, f"{name}_mask"))


def apply_mask(state: dict[str, Any], name: str) -> None:
    """In a state dict, put the masked weight in place of its two factors."""
    weight, mask = state.pop(f"{name}_orig"), state.pop(f"{name}_mask")
    if not isinstance(weight, Shard):
        state[name] = weight * mask.to(weight)
    elif weight.rows is None:
        state[name] = weight
    else:
        state[name] = replace(weight, rows=weight.rows * mask[weight.region].to(weight.rows))


def match_masks(layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before a layer loads `state`: a weight that is masked on one side only gets the form that the layer has."""
    for name in {name.removesuffix("_orig") for name, _ in layer.named_parameters(recurse=False)}:
        key = prefix + name
        if is_masked(layer, name) and key in state:
            state[f"{key}_mask"] = torch.ones(state[key].shape)
            state[f"{key}_orig"] = state.pop(key)
        elif not is_masked(layer, name) and f"{key}_orig" in state and f"{key}_mask" in state:
            apply_mask(state, key)
