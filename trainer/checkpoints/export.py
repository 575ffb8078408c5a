"""Writing a saved checkpoint again: as one file, or as its weights alone."""

import os
from typing import Any

import torch
from torch import Tensor

from fulmen.callbacks.averages.reading import averaged_state_dict
from fulmen.checkpoints import storage
from fulmen.checkpoints.frozen import left_out_of
from fulmen.checkpoints.io import PathLike, Snapshot, explaining_write_errors, open_checkpoint
from fulmen.checkpoints.storage import StoragePath
from fulmen.checkpoints.weights_file import safetensors_bytes
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.tree import map_leaves
from fulmen.utilities import rank_zero_warn

_KEYS_KEPT_WITH_AVERAGE = (
    *("epoch", "global_step", "pytorch-lightning_version"),
    *("hyper_parameters", "hparams_name", "hparams_type"),
)


def export_checkpoint(
    path: PathLike, out: PathLike, *, ema: bool | str = False, weights_only: bool | None = True
) -> None:
    """Write a checkpoint file or folder as one `.ckpt` file, or its weights alone if `out` ends in `.safetensors`.

    `ema=True`, or the name of an EMA callback, writes the averaged weights, and nothing to resume from.
    """
    is_weights_file = os.fspath(out).endswith(".safetensors")
    checkpoint = open_checkpoint(path, weights_only, loads=() if ema or is_weights_file else None)
    if left_out := left_out_of(checkpoint):
        rank_zero_warn(f"{path} leaves out {len(left_out)} frozen weight(s), and so does {out}. Keep the base too.")
    if ema:
        checkpoint = with_average(checkpoint, averaged_state_dict(checkpoint, None if ema is True else ema))
        checkpoint["fulmen"] = {"frozen": left_out} if left_out else {}
    write_export(checkpoint, out)


def with_average(checkpoint: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of these weights, with the other's hyperparameters and nothing to resume from."""
    return {**{key: checkpoint[key] for key in _KEYS_KEPT_WITH_AVERAGE if key in checkpoint}, "state_dict": weights}


def write_export(checkpoint: dict[str, Any], out: PathLike) -> None:
    if os.fspath(out).endswith(".safetensors"):
        _write_safetensors(checkpoint["state_dict"], left_out_of(checkpoint), storage.resolve(out))
    else:
        _write_one_file(checkpoint, out)


def _write_one_file(checkpoint: dict[str, Any], out: PathLike) -> None:
    # Any operation on a tensor that is still on disk reads it.
    loaded = map_leaves(checkpoint, Tensor, lambda tensor: tensor.detach())
    snapshot = Snapshot(loaded, is_folder=False, group=Group())
    # The copy keeps the original's time, so that ckpt_path="last" does not take it for the newest checkpoint.
    if saved_at := checkpoint.get("fulmen", {}).get("saved_at"):
        snapshot.content["fulmen"]["saved_at"] = saved_at
    snapshot.write(out, Group())


def _write_safetensors(state_dict: dict[str, Any], left_out: dict[str, Any], destination: StoragePath) -> None:
    # Every tensor is cloned, because safetensors cannot store tied weights.
    weights = {
        name: value.clone(memory_format=torch.contiguous_format)
        for name, value in state_dict.items()
        if isinstance(value, Tensor)
    }
    data = safetensors_bytes(weights, left_out)
    with explaining_write_errors(destination), destination.replacement() as temporary, temporary.writing() as file:
        file.write(data)
