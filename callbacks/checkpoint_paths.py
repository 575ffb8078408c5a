"""ModelCheckpoint's paths: name templates such as "{epoch}-{val_loss:.2f}", and what it asks of the file system."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fulmen.strategies.common.errors import ConfigurationError, suggest

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

# str.format cannot do this: it reads "." and "[" in a metric's name as a look-up.
_FIELD = re.compile(r"\{\{|\}\}|\{(?P<name>[^{}:]+)(?::(?P<spec>[^{}]*))?\}")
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
    """The template with each field replaced by its value, after its name and `equals` unless that is None."""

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
            text = format(value, spec)
        except ValueError:
            raise ConfigurationError(
                f"filename={template!r} has a format that does not fit a number: {field[0]}. Use one such as ':.2f'."
            ) from None
        return text if equals is None else _NOT_IN_A_FILE_NAME.sub("_", name) + equals + text

    return _FIELD.sub(replace, template)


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
