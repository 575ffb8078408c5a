"""`fabric.save` and `fabric.load`: a script's dict, in a checkpoint that every other reader takes too.

For those readers the first model is also the `state_dict`, and the averages are `callbacks`. The entry
`["fulmen"]["fabric"]` records which keys are the script's, and under which of them the `state_dict` belongs.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from fulmen.checkpoints import frozen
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
from fulmen.strategies.common.tree import leaves
from fulmen.strategies.engine.shards import Shard, consolidate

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
    header = {"fabric": record}
    if left_out := {} if models.saves_frozen else _leave_out_frozen(models, state, checkpoint):
        record["frozen"] = left_out

    if averages := models.averages.saved_with(state):
        checkpoint["callbacks"] = {average.state_key: average.state_dict() for average in averages}
    if "state_dict" not in checkpoint:
        model_key = next((key for key, value in state.items() if isinstance(value, nn.Module)), None)
        record["state_dict"] = model_key
        checkpoint["state_dict"] = {} if model_key is None else checkpoint[model_key]
        if model_key is not None and store_of(models.strategy).chooses_folder(models.strategy):
            del checkpoint[model_key]  # Unlike a file, a folder would store each tensor twice.
    if (first_key := record.get("state_dict", "state_dict")) in left_out:
        header["frozen"] = left_out[first_key]
    checkpoint["fulmen"] = header
    return checkpoint


def _leave_out_frozen(models: Models, state: Mapping[str, Any], checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Returns the fingerprints of what is left out, by the model's key."""
    left_out = {}
    for key, value in state.items():
        if (prefix := models.prefix_of_module(unwrap(value))) is not None:
            left_out[key] = frozen.leave_out(models.root, checkpoint[key], models.strategy.mesh.world, prefix)
    return {key: fingerprints for key, fingerprints in left_out.items() if fingerprints}


def load(models: Models, path: PathLike, state: dict[str, Any], strict: bool, weights_only: bool | None) -> Any:
    """Returns the entries that `state` does not name."""
    saved = _open(models, path, weights_only, group=_readers(models, state.values()))
    left_out = {"state_dict": frozen.left_out_of(saved)}
    record = saved.pop("fulmen", {}).get("fabric", {})
    left_out |= record.get("frozen", {})
    if "state_dict" in record:  # `save` has added it.
        weights = saved.pop("state_dict")
        if record["state_dict"] is not None:
            saved[record["state_dict"]] = weights
    for key in _keys_without_averages(models, state):
        if strict and key not in saved:
            raise KeyError(f"{path} holds no {key!r}. {suggest(key, saved)} To skip it, pass strict=False.")
    _restore(models, state, saved, strict, left_out, path)
    if record and "callbacks" not in record["keys"] and models.averages.saved_with(state):
        saved.pop("callbacks", None)
    return clone_state({key: value for key, value in saved.items() if key not in state})


def load_raw(models: Models, path: PathLike, target: Any, strict: bool, weights_only: bool | None) -> None:
    group = _readers(models, [target])
    saved = _open(models, path, weights_only, loads=["state_dict"], group=group)
    weights, left_out = saved.get("state_dict", saved), frozen.left_out_of(saved)
    _restore(models, {"": target}, {"": weights}, strict, {"": left_out}, path)
    prefix = models.prefix_of_module(unwrap(target))
    if prefix is not None and not left_out and not models.saves_frozen:  # This is how a script gives a model its base.
        for name in weights:
            frozen.base_of(models.root).pop(prefix + name, None)
        models.remember_base()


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


def _restore(
    models: Models, state: dict[str, Any], saved: dict[str, Any], strict: bool, left_out: dict[str, Any], path: PathLike
) -> None:
    with models.averages.live_weights():
        partial = [key for key in state if left_out.get(key) and isinstance(unwrap(state[key]), nn.Module)]
        for key in partial:
            present = local_state(models, state[key])
            group = models.strategy.mesh.world if leaves(present, Shard) else Group()
            frozen.confirm_base(present, saved[key], left_out[key], group, strict, path)
            if (prefix := models.prefix_of_module(unwrap(state[key]))) is not None:
                frozen.note_loaded(models.root, [prefix + name for name in saved[key]])
        for key in _keys_without_averages(models, state):
            if key not in saved:
                continue
            if is_stateful(state[key]):
                load_state(models, state[key], saved[key], strict and key not in partial)
            else:
                state[key] = clone_state(saved[key])
        for average in models.averages.saved_with(state):
            models.averages.restart(average)  # Without a saved state, it starts from the weights that have just come.
            if average_state := saved.get("callbacks", {}).get(average.state_key):
                average.load_state_dict(average_state)
