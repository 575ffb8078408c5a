"""`fabric.save` and `fabric.load`: a script's dict, in a checkpoint that every other reader takes too.

For those readers the first model is also the `state_dict`, and the averages are `callbacks`. The entry
`["fulmen"]["fabric"]` records which keys are the script's, and under which of them the `state_dict` belongs.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from fulmen.checkpoints.io import PathLike, mode_for
from fulmen.checkpoints.saver import save_now
from fulmen.checkpoints.store import store_of
from fulmen.data.iterable import is_stateful
from fulmen.fabric.models import Models
from fulmen.fabric.state import load_state, local_state
from fulmen.optim.proxy import unwrap
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.errors import ConfigurationError, require_choice, suggest
from fulmen.strategies.common.names import clone_state
from fulmen.strategies.engine.shards import consolidate

Filters = Mapping[str, Callable[[str, Any], bool]]


def save(models: Models, path: PathLike, state: Mapping[str, Any], filters: Filters) -> None:
    for key in filters:
        require_choice("filter", key, state)
    reserved_keys = ["fulmen", "callbacks"] if models.averages.saved_with(state) else ["fulmen"]
    for key in reserved_keys:
        if key in state:
            raise ConfigurationError(f"The checkpoint needs the key {key!r} for itself. Use another.")
    strategy = models.strategy
    strategy.mesh.world.gather(None, "fabric.save")
    strategy.sync_weights()
    strategy.weight_replicas.check()
    with models.averages.live_weights():
        checkpoint = _build_checkpoint(models, state, filters)
        if not (is_folder := store_of(strategy).chooses_folder(strategy)):
            checkpoint = consolidate(checkpoint, strategy.mesh.world)
        save_now(checkpoint, path, is_folder, strategy.mesh.world, store_of(strategy))


def _build_checkpoint(models: Models, state: Mapping[str, Any], filters: Filters) -> dict[str, Any]:
    checkpoint = {key: local_state(models, state[key]) for key in _keys_without_averages(models, state)}
    for key, keeps in filters.items():
        checkpoint[key] = {name: value for name, value in checkpoint[key].items() if keeps(name, value)}
    record: dict[str, Any] = {"keys": list(checkpoint)}

    if averages := models.averages.saved_with(state):
        checkpoint["callbacks"] = {average.state_key: average.state_dict() for average in averages}
    if "state_dict" not in checkpoint:
        model_key = next((key for key, value in state.items() if isinstance(value, nn.Module)), None)
        record["state_dict"] = model_key
        checkpoint["state_dict"] = {} if model_key is None else checkpoint[model_key]
        if model_key is not None and store_of(models.strategy).chooses_folder(models.strategy):
            del checkpoint[model_key]  # Unlike a file, a folder would store each tensor twice.
    checkpoint["fulmen"] = {"fabric": record}
    return checkpoint


def load(models: Models, path: PathLike, state: dict[str, Any], strict: bool, weights_only: bool | None) -> Any:
    """Returns the entries that `state` does not name."""
    saved = _open(models, path, weights_only, group=_readers(models, state.values()))
    record = saved.pop("fulmen", {}).get("fabric", {})
    if "state_dict" in record:  # `save` has added it.
        weights = saved.pop("state_dict")
        if record["state_dict"] is not None:
            saved[record["state_dict"]] = weights
    for key in _keys_without_averages(models, state):
        if strict and key not in saved:
            raise KeyError(f"{path} holds no {key!r}. {suggest(key, saved)} To skip it, pass strict=False.")
    _restore(models, state, saved, strict)
    if record and "callbacks" not in record["keys"] and models.averages.saved_with(state):
        saved.pop("callbacks", None)
    return clone_state({key: value for key, value in saved.items() if key not in state})


def load_raw(models: Models, path: PathLike, target: Any, strict: bool, weights_only: bool | None) -> None:
    group = _readers(models, [target])
    saved = _open(models, path, weights_only, loads=["state_dict"], group=group)
    _restore(models, {"": target}, {"": saved.get("state_dict", saved)}, strict)


def _open(models: Models, path: PathLike, weights_only: bool | None, **verifying: Any) -> dict[str, Any]:
    return store_of(models.strategy).open(path, weights_only, mode_for(models.strategy), **verifying)


def _readers(models: Models, targets: Collection[Any]) -> Group | None:
    """The ranks that verify a checkpoint together. A rank that loads only whole weights needs no other."""
    has_split_weights = any(models.strategy.layout.is_split(parameter) for parameter in models.root.parameters())
    has_optimizer = any(unwrap(target) is optimizer for target in targets for optimizer in models.optimizers)
    return models.strategy.mesh.world if has_optimizer or (targets and has_split_weights) else None


def _keys_without_averages(models: Models, state: Mapping[str, Any]) -> list[str]:
    """The keys that are stored as they are. An average is stored under "callbacks"."""
    return [key for key, value in state.items() if value not in models.averages]


def _restore(models: Models, state: dict[str, Any], saved: dict[str, Any], strict: bool) -> None:
    with models.averages.live_weights():
        for key in _keys_without_averages(models, state):
            if key not in saved:
                continue
            if is_stateful(state[key]):
                load_state(models, state[key], saved[key], strict)
            else:
                state[key] = clone_state(saved[key])
        for average in models.averages.saved_with(state):
            models.averages.restart(average)  # Without a saved state, it starts from the weights that have just come.
            if average_state := saved.get("callbacks", {}).get(average.state_key):
                average.load_state_dict(average_state)
