"""Checkpoint files: written whole or not at all, and read without running code."""

import os
import pickle
import uuid
from pathlib import Path
from typing import IO, Any

import torch

from fulmen.plain import Plain, revive
from fulmen.utilities import rank_zero_warn

FORMAT_VERSION = 1
PathLike = str | os.PathLike[str]


class CheckpointError(RuntimeError):
    """A checkpoint cannot be read. The message gives its path and the cause."""


def write_checkpoint(checkpoint: dict[str, Any], path: PathLike) -> None:
    """Write beside `path` and rename, so that a crash leaves either the old file or the new one."""
    plain = Plain(checkpoint)
    for where, kind in plain.unsafe.items():
        rank_zero_warn(
            f"checkpoint{''.join(f'[{key!r}]' for key in where)} is a {kind}, so the file may load only with "
            "weights_only=False. Store tensors, numbers, text, lists and dicts."
        )
    content = plain.value
    content["fulmen"] = {**content.get("fulmen", {}), "version": FORMAT_VERSION, "conversions": plain.conversions}
    destination = Path(path).expanduser()
    destination.parent.mkdir(parents=True, exist_ok=True)
    temporary = destination.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(destination)
    finally:
        temporary.unlink(missing_ok=True)


def load_checkpoint(path: PathLike | IO[bytes], *, weights_only: bool | None = True) -> dict[str, Any]:
    """A checkpoint as one dict with Lightning's keys, on the CPU.

    No code in the file is run, unless you trust it and pass `weights_only=False`.
    """
    source: Any = Path(path).expanduser() if isinstance(path, str | os.PathLike) else path
    if isinstance(source, Path) and not source.exists():
        raise FileNotFoundError(f"There is no checkpoint at {source}.")
    try:
        checkpoint = torch.load(source, map_location="cpu", weights_only=weights_only is not False)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} is no checkpoint, or holds Python objects whose loading would run code. "
            "If you trust the file, pass weights_only=False."
        ) from error
    except (RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError) as error:
        raise CheckpointError(f"{path} cannot be read: it is empty, cut short or no checkpoint ({error!r}).") from error
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise CheckpointError(f"{path} has no 'state_dict'. If it holds bare weights, use module.load_state_dict.")
    own = checkpoint.get("fulmen", {})
    if own.get("version", 0) > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {own['version']}, and this Fulmen reads up to {FORMAT_VERSION}. Upgrade Fulmen."
        )
    return revive(checkpoint, own.pop("conversions", []))


def remove_checkpoint(path: PathLike) -> None:
    Path(path).expanduser().unlink(missing_ok=True)


def read_hparams_file(path: PathLike) -> dict[str, Any]:
    """The hyperparameters in a YAML file, such as the one that a logger writes."""
    import yaml

    values = yaml.safe_load(Path(path).read_bytes())
    if not isinstance(values, dict | None):
        raise CheckpointError(f"{path} holds no hyperparameters. Give a YAML file of names and values.")
    return values or {}
