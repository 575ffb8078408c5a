"""Lightning's `utilities.deepspeed`: one file with the float32 weights of a checkpoint folder."""

import os
from typing import Any

import torch

from fulmen.checkpoints import storage
from fulmen.checkpoints.deepspeed import find_tag_folder
from fulmen.checkpoints.io import PathLike, open_checkpoint
from fulmen.checkpoints.lazy import StoredTensor
from fulmen.checkpoints.saver import save_now
from fulmen.strategies.comm.group import Group
from fulmen.strategies.common.tree import leaves, map_leaves


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: PathLike, output_file: PathLike, tag: str | None = None, *, weights_only: bool | None = True
) -> dict[str, Any]:
    """Write a checkpoint without its optimizer's state to one file, and return it. `tag` names a sub-folder.

    A script that calls this after its fit passes a checkpoint of Fulmen's, so those are taken too.
    """
    if storage.resolve(output_file).path == storage.resolve(checkpoint_dir).path:
        raise ValueError(
            f"{output_file} would replace the checkpoint, whose optimizer state it lacks. Give another path."
        )
    is_tagged = not storage.resolve(checkpoint_dir).is_whole()
    source = os.path.join(checkpoint_dir, tag) if tag and is_tagged else checkpoint_dir
    checkpoint = open_checkpoint(source, weights_only, loads=("state_dict",))
    checkpoint.pop("optimizer_states", None)
    distinct = {id(tensor): tensor for tensor in leaves(checkpoint, StoredTensor)}  # Tied weights stay one tensor.
    values = {identity: tensor.read() for identity, tensor in distinct.items()}
    checkpoint = map_leaves(checkpoint, StoredTensor, lambda tensor: values[id(tensor)])
    for name, value in checkpoint["state_dict"].items():
        if getattr(value, "dtype", None) in (torch.float16, torch.bfloat16):
            checkpoint["state_dict"][name] = value.float()
    save_now(checkpoint, output_file, False, Group())
    return checkpoint


def ds_checkpoint_dir(checkpoint_dir: PathLike, tag: str | None = None) -> str:
    """The sub-folder that holds DeepSpeed's files."""
    folder = storage.resolve(checkpoint_dir)
    found = find_tag_folder(folder if tag is None else folder / tag)
    if found is None:
        raise FileNotFoundError(f"{folder} has no files of DeepSpeed's under the tag {tag or 'latest'!r}.")
    return found.path
