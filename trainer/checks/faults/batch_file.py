"""The file that keeps a faulty batch. `torch.load(weights_only=True)` opens it."""

from __future__ import annotations

import io
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fulmen.checkpoints import storage
from fulmen.checkpoints.io import PathLike
from fulmen.checkpoints.safe_types import from_safe_types, replace_at, to_safe_types
from fulmen.checks.faults.layers import tensors_in
from fulmen.checks.faults.replay import Batch
from fulmen.checks.faults.search import Fault
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.tree import map_batch
from fulmen.strategies.engine.shards import consolidate

if TYPE_CHECKING:
    from fulmen.loops.parts import Session

_VERSION = 1
_MOST_WEIGHT_BYTES = 2**30


def save(session: Session, fault: Fault) -> list[str]:
    """Every rank must call this, and the first one writes. Returns its sentences about the file."""
    trainer, strategy = session.trainer, session.strategy
    weights = None
    if sum(weight.numel() * weight.element_size() for weight in session.module.parameters()) <= _MOST_WEIGHT_BYTES:
        weights = consolidate(strategy.module_state(), strategy.mesh.world)
    if not trainer.is_global_zero:
        return []
    try:
        path = storage.resolve(trainer.default_root_dir) / f"nonfinite-step={fault.batch.step}.pt"
        content = _content(session, fault, weights)
        with path.replacement() as temporary, temporary.writing() as file:
            torch.save(content, file)
    except Exception as error:
        return [f"The batch could not be saved: {type(error).__name__}: {error}"]
    options = ", weights_only=False" if "pickled_batch" in content else ""
    kept = "The batch and the weights are saved." if weights else "The batch is saved, without the large weights."
    return [f"{kept} To reproduce it:", f"    import fulmen; fulmen.replay_batch(model, {str(path)!r}{options})"]


def _content(session: Session, fault: Fault, weights: dict[str, Any] | None) -> dict[str, Any]:
    trainer, batch = session.trainer, fault.batch
    data = map_batch(batch.data, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))  # A view has more.
    safe_batch = to_safe_types(data)
    content = {
        "version": _VERSION,
        "batch": _without_unsafe(safe_batch.value, safe_batch.unsafe),
        "conversions": safe_batch.conversions,
        "batch_idx": batch.batch_idx,
        "step": batch.step,
        "epoch": trainer.current_epoch,
        "indices": _safe(fault.indices),
        "faulty_rows": None if fault.samples is None else fault.samples.faulty,
        "random_state": batch.random_state,
        "state_dict": _safe(weights),
        "trainer": {
            "accelerator": session.strategy.device.type,
            "precision": trainer.precision,
            "max_epochs": trainer.max_epochs,
            "max_steps": trainer.max_steps,
        },
    }
    if safe_batch.unsafe:
        pickled = io.BytesIO()
        with suppress(Exception):
            torch.save(data, pickled)
            content["pickled_batch"] = pickled.getvalue()
    return content


def _safe(value: Any) -> Any:
    converted = to_safe_types(value)
    return _without_unsafe(converted.value, converted.unsafe)


def _without_unsafe(value: Any, unsafe: dict[Any, str]) -> Any:
    """An object of the user's class becomes a list of the tensors in it."""
    for where in unsafe:
        value = replace_at(value, where, lambda inner: [tensor.detach().cpu() for tensor in tensors_in(inner)])
    return value


def load(path: PathLike, weights_only: bool) -> tuple[Batch, dict[str, Any]]:
    """The batch, and all that the file holds."""
    with storage.resolve(path).open("rb") as file:
        content = torch.load(file, "cpu", weights_only=True)
    if not isinstance(content, dict) or not {"version", "batch", "random_state"} <= content.keys():
        raise ConfigurationError(f"{path} holds no batch. Give the file that a NonFiniteError has named.")
    if content["version"] > _VERSION:
        raise ConfigurationError(f"{path} is from a newer version of Fulmen. Upgrade to replay it.")
    if "pickled_batch" not in content:
        data = from_safe_types(content["batch"], content["conversions"])
    elif weights_only:
        raise ConfigurationError(
            f"The batch in {path} holds objects that only pickle can rebuild. If you trust it, pass weights_only=False."
        )
    else:
        data = torch.load(io.BytesIO(content["pickled_batch"]), "cpu", weights_only=False)
    return Batch(data, content["batch_idx"], content["step"], content["random_state"]), content
