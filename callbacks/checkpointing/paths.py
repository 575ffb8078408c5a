"""ModelCheckpoint's paths: name templates such as "{epoch}-{val_loss:.2f}", and what it asks of the file system."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_utilities.core.rank_zero import rank_zero_warn
from torch import Tensor

from fulmen.strategies.common.errors import ConfigurationError, suggest
from fulmen.strategies.common.file_locks import using_folder

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

# str.format cannot do this: it reads "." and "[" in a metric's name as a look-up.
_FIELD = re.compile(r"\{\{|\}\}|\{(?P<name>[^{}:]+)(?::(?P<spec>[^{}]*))?\}")
#: File systems take 255 bytes, and a checkpoint's backup has a name that is 10 longer.
_MAX_NAME_BYTES = 245
_NOT_IN_A_FILE_NAME = re.compile(r'[\x00-\x1f/\\<>"|?*]')


def template_fields(template: str) -> list[str]:
    """The names in the template's fields. Raises if the template is malformed."""
    if re.search("[{}]", _FIELD.sub("", template)):
        raise ConfigurationError(
            f"filename={template!r} has a brace that belongs to no field. "
            "Write a field as '{name}' or '{name:.2f}', and a brace itself as '{{' or '}}'."
        )
    names = [field["name"] for field in _FIELD.finditer(template) if field["name"]]
    fill_template(template, dict.fromkeys(names, 0), None)
    return names


def fill_template(template: str, metrics: Mapping[str, Any], equals: str | None) -> str:
    """The template with each field replaced by its value, after its name and `equals` unless that is None.

    A value may name a sub-folder, but it never leads out of the folder that the template names.
    """
    filled = _fill(template, metrics, equals, clean=str)
    return _fill(template, metrics, equals, clean=_as_one_name) if _leaves_folder(filled) else filled


def _as_one_name(text: str) -> str:
    return _NOT_IN_A_FILE_NAME.sub("_", text).strip(".") or "_"


def _leaves_folder(path: str) -> bool:
    return os.path.isabs(path) or os.pardir in Path(path).parts or "\0" in path


def _fill(template: str, metrics: Mapping[str, Any], equals: str | None, clean: Callable[[str], str]) -> str:
    def replace(field: re.Match[str]) -> str:
        name = field["name"]
        if name is None:  # A doubled brace stands for itself.
            return field[0][0]
        if name not in metrics:
            raise ConfigurationError(
                f"filename={template!r} names {name!r}, which is unknown. {suggest(name, metrics)}"
            )
        value = metrics[name].item() if isinstance(metrics[name], Tensor) else metrics[name]
        spec = field["spec"] or ""
        if isinstance(value, float) and spec.endswith("d"):  # Logged counts arrive as floats.
            spec = spec[:-1] + ".0f"
        try:
            text = clean(format(value, spec))
        except ValueError:
            raise ConfigurationError(
                f"filename={template!r} has a format that does not fit a number: {field[0]}. Use one such as ':.2f'."
            ) from None
        return text if equals is None else _NOT_IN_A_FILE_NAME.sub("_", name) + equals + text

    return _FIELD.sub(replace, template)


def default_folder(trainer: Trainer) -> str:
    """Where checkpoints go without a `dirpath`: beside the first logger's files."""
    logger = trainer.logger
    if logger is None:
        return os.path.join(trainer.default_root_dir, "checkpoints")
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return os.path.join(runs_folder(trainer, logger), version, "checkpoints")


def runs_folder(trainer: Trainer, logger: Any) -> str:
    """The folder that holds a folder for each of the logger's runs."""
    return os.path.join(trainer.default_root_dir if logger.save_dir is None else logger.save_dir, logger.name or "")


def require_short_name(folder: str | None, name: str) -> None:
    """The system's own error would come only with the first save."""
    length = len(os.fsencode(os.path.basename(name)))
    if length > _MAX_NAME_BYTES and "://" not in (folder or ""):
        raise ConfigurationError(
            f"The checkpoint's file name {name[:40]}... is too long: its length is {length} bytes, and at most "
            f"{_MAX_NAME_BYTES} fit. Shorten ModelCheckpoint's filename, or set auto_insert_metric_name=False."
        )


def absolute(path: str) -> str:
    return path.rstrip("/") if "://" in path else os.path.realpath(os.path.expanduser(path))


def require_writable(trainer: Trainer, folder: str) -> None:
    """Fail at the start of the run, rather than at the first save, which may be hours away."""
    if "://" in folder:
        trainer.checkpoint_exists(folder)  # This raises if the store is unknown or out of reach.
        return
    existing = next(parent for parent in Path(folder, "file").absolute().parents if os.path.exists(parent))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ConfigurationError(
            f"{existing} is no folder that you can write to. Give ModelCheckpoint another dirpath."
        )


def mark_as_in_use(trainer: Trainer, folder: str) -> None:
    """Until this run ends, a second run that saves to `folder` is warned at its start."""
    if "://" not in folder and trainer.strategy.cleanup.enter_context(using_folder(folder)):
        rank_zero_warn(
            f"Another run is saving checkpoints to {folder} right now. The two may overwrite each other's files, and "
            "ckpt_path='last' may resume the other run. Give each run its own dirpath or default_root_dir."
        )


def write_text(path: str, text: str) -> None:
    if "://" in path:
        from fsspec.core import url_to_fs

        store, path = url_to_fs(path)
        store.pipe_file(path, text.encode())
    else:
        Path(path).write_text(text, encoding="utf-8")


def replace_with_link(path: str, target: str) -> bool:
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


def state_after_move(trainer: Trainer, state: dict[str, Any], new: str | None) -> dict[str, Any] | None:
    """A ModelCheckpoint's `state` with its paths in `new`, if its old folder is gone and the files are there."""
    old = state.get("dirpath")
    if not old or not new or "://" in old or os.path.exists(old):
        return None

    def moved(path: Any) -> Any:
        return new + path[len(old) :] if isinstance(path, str) and path.startswith(old + os.sep) else path

    kept = {moved(path): score for path, score in state.get("best_k_models", {}).items()}
    state = {key: moved(value) for key, value in state.items()}
    state.update(best_k_models=kept, dirpath=new)
    files = [path for path in (state.get("best_model_path"), state.get("last_model_path"), *kept) if path]
    return state if all(map(trainer.checkpoint_exists, files)) else None
