"""`fabric.save` and `fabric.load`: a script's own dict, in a checkpoint that every other reader takes too.

For those readers the first model is also the `state_dict`, and the averages are `callbacks`.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from fulmen.callbacks import EMA
from fulmen.checkpoints.io import PathLike, mode_for, open_saved_dict
from fulmen.checkpoints.saver import save_now
from fulmen.data.iterable import is_stateful
from fulmen.fabric.models import Models
from fulmen.strategies.common.errors import ConfigurationError, require_choice, suggest
from fulmen.strategies.common.names import in_memory
from fulmen.strategies.engine.shards import consolidate


def save(models: Models, path: PathLike, state: Mapping[str, Any], filters: Mapping[str, Callable[..., bool]]) -> None:
    strategy, averages = models.strategy, models.averages_of(state)
    for key in filters:
        require_choice("filter", key, state)
    for key in ("fulmen", "callbacks") if averages else ("fulmen",):
        if key in state:
            raise ConfigurationError(f"The checkpoint needs the key {key!r} for itself. Use another.")
    strategy.group.gather(None, "fabric.save")
    with models.live_weights():
        content = {key: models.state_of(state[key]) for key in _own_keys(models, state)}
        for key, keeps in filters.items():
            content[key] = {name: each for name, each in content[key].items() if keeps(name, each)}
        own: dict[str, Any] = {"keys": list(content)}
        if averages:
            content["callbacks"] = {each.state_key: each.state_dict() for each in averages}
        if "state_dict" not in content:
            first = own["state_dict"] = next((key for key, each in state.items() if isinstance(each, nn.Module)), None)
            content["state_dict"] = {} if first is None else content[first]
            if first is not None and strategy.saves_folders:  # unlike a file, a folder would store each tensor twice
                del content[first]
        content["fulmen"] = {"fabric": own}
        content = content if strategy.saves_folders else consolidate(content, strategy.group)
        save_now(content, path, strategy.saves_folders, strategy.group)


def load(models: Models, path: PathLike, state: dict[str, Any], strict: bool, weights_only: bool | None) -> Any:
    saved = open_saved_dict(path, weights_only, mode_for(models.strategy))
    own = saved.pop("fulmen", {}).get("fabric", {})
    if "state_dict" in own:  # `save` added it
        weights = saved.pop("state_dict")
        if own["state_dict"] is not None:
            saved[own["state_dict"]] = weights
    for key in _own_keys(models, state):
        if strict and key not in saved:
            raise KeyError(f"{path} holds no {key!r}. {suggest(key, saved)} To skip it, pass strict=False.")
    _restore(models, state, saved, strict)
    if own and "callbacks" not in own["keys"] and models.averages_of(state):
        saved.pop("callbacks", None)
    return in_memory({key: each for key, each in saved.items() if key not in state})


def load_raw(models: Models, path: PathLike, target: Any, strict: bool, weights_only: bool | None) -> None:
    saved = open_saved_dict(path, weights_only, mode_for(models.strategy))
    _restore(models, {"": target}, {"": saved.get("state_dict", saved)}, strict)


def _own_keys(models: Models, state: Mapping[str, Any]) -> list[str]:
    """The keys that are stored under their own names: all but those of averages."""
    return [key for key, each in state.items() if not (isinstance(each, EMA) and each in models.averages)]


def _restore(models: Models, state: dict[str, Any], saved: dict[str, Any], strict: bool) -> None:
    with models.live_weights():
        for key in _own_keys(models, state):
            if key in saved and is_stateful(state[key]):
                models.load_state(state[key], saved[key], strict)
            elif key in saved:
                state[key] = in_memory(saved[key])
        for average in models.averages_of(state):
            models.restart(average)  # without a saved state, from the weights that have just come
            if average_state := saved.get("callbacks", {}).get(average.state_key):
                average.load_state_dict(average_state)
