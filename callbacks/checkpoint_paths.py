"""What ModelCheckpoint asks of the file system."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fulmen.strategies.common.errors import ConfigurationError

if TYPE_CHECKING:
    from fulmen.trainer import Trainer


def absolute(path: str) -> str:
    return path.rstrip("/") if "://" in path else os.path.realpath(os.path.expanduser(path))


def require_writable(trainer: Trainer, folder: str) -> None:
    """Now, rather than at the first save, which may be hours away."""
    if "://" in folder:
        trainer.checkpoint_exists(folder)  # raises if the store is unknown or out of reach
        return
    existing = next(each for each in Path(folder, "file").absolute().parents if os.path.exists(each))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ConfigurationError(
            f"{existing} is no folder that you can write to. Give ModelCheckpoint another dirpath."
        )


def write_text(path: str, text: str) -> None:
    if "://" in path:
        from fsspec.core import url_to_fs

        store, path = url_to_fs(path)
        store.pipe_file(path, text.encode())
    else:
        Path(path).write_text(text, encoding="utf-8")


def link(path: str, target: str) -> bool:
    """Point `path` at `target` in one move. False if the file system has no links."""
    if "://" in path:
        return False
    temporary = Path(f"{path}.link")
    try:
        temporary.unlink(missing_ok=True)
        temporary.symlink_to(os.path.relpath(target, os.path.dirname(path)))
        temporary.replace(path)
    except OSError:
        with suppress(OSError):
            temporary.unlink()
        return False
    return True


def after_move(trainer: Trainer, state: dict[str, Any], new: str | None) -> dict[str, Any] | None:
    """A ModelCheckpoint's `state` with its paths in `new`, if its old folder is gone and the files are there."""
    old = state.get("dirpath")
    if not old or not new or "://" in old or os.path.exists(old):
        return None

    def moved(path: Any) -> Any:
        return new + path[len(old) :] if isinstance(path, str) and path.startswith(old + os.sep) else path

    kept = {moved(path): score for path, score in state.get("best_k_models", {}).items()}
    state = {**{key: moved(value) for key, value in state.items()}, "best_k_models": kept, "dirpath": new}
    files = [path for path in (state.get("best_model_path"), state.get("last_model_path"), *kept) if path]
    return state if all(map(trainer.checkpoint_exists, files)) else None
