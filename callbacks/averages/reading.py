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
    states += [profile for state in posthoc_states(checkpoint) for profile in state["profiles"]]
    return {state["name"]: state for state in states if state.keys() >= {"name", "parameters", "buffers", "aliases"}}


def posthoc_states(checkpoint: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The state of each PostHocEMA in a loaded checkpoint."""
    callbacks = checkpoint.get("callbacks")
    states = callbacks.values() if isinstance(callbacks, Mapping) else ()
    return [state for state in states if isinstance(state, dict) and state.keys() >= {"profiles", "sigma_rels", "run"}]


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
    else:  # A PostHocEMA's averages need a name, and do not hide an EMA beside them.
        profiles = {profile["name"] for state in posthoc_states(checkpoint) for profile in state["profiles"]}
        found = {name: state for name, state in found.items() if name not in profiles} or found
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
