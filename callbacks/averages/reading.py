"""Reading averaged weights out of a loaded checkpoint."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fulmen.strategies.common.errors import ConfigurationError, require_choice


def averages_in(checkpoint: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The state of each average in a loaded checkpoint, by its name."""
    callbacks = checkpoint.get("callbacks")
    if not isinstance(callbacks, Mapping):  # In a Fabric's checkpoint, this key may hold anything.
        return {}
    states = [state for state in callbacks.values() if isinstance(state, dict)]
    return {state["name"]: state for state in states if state.keys() >= {"name", "parameters", "buffers", "aliases"}}


def averaged_state_dict(checkpoint: Mapping[str, Any], name: str | None = None) -> dict[str, Any]:
    """A loaded checkpoint's `state_dict`, with averages in place of the weights that have one.

    `name` chooses among several averages. It is needless if they cover different weights.
    """
    found = averages_in(checkpoint)
    weights = copy.copy(checkpoint["state_dict"])  # This keeps its metadata.
    if not found and name is None and "averaging_state" in checkpoint:  # Lightning's weights are the average.
        return weights
    if not found:
        raise ConfigurationError(
            "The checkpoint holds no average. Train with the EMA callback, and save without `weights_only`."
        )
    if name is not None:
        require_choice("ema", name, found)
        found = {name: found[name]}
    averages: dict[str, Tensor] = {}
    for state in found.values():
        tensors = state["parameters"] | state["buffers"]
        if tensors.keys() & averages.keys():
            raise ConfigurationError(f"The checkpoint holds the averages {list(found)}. Choose one by its name.")
        averages |= tensors
        averages |= {alias: tensors[first] for alias, first in state["aliases"].items() if first in tensors}
    if averages and averages.keys().isdisjoint(weights):
        raise ConfigurationError(
            f"The checkpoint's state_dict has none of the averaged names, such as {next(iter(averages))!r}. "
            "Leave its keys as the module has them."
        )
    weights.update({key: value for key, value in averages.items() if key in weights})
    return weights
