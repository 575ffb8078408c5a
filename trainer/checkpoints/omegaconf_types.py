"""OmegaConf's configs as plain dicts and lists, and back. Reading a config raises where it has `???`."""

import importlib
import importlib.util
import re
import sys
from typing import Any

from fulmen.utilities import AttributeDict


def is_config(value: Any) -> bool:
    package = sys.modules.get("omegaconf")
    return package is not None and package.OmegaConf.is_config(value)


def split_entries(config: Any) -> tuple[dict[Any, Any], dict[Any, str]]:
    """A config's entries that have a value, and the text of the others: `???`, or an interpolation that fails."""
    package = sys.modules["omegaconf"]
    written = package.OmegaConf.to_container(config)
    values, unset = {}, {}
    for key in written if isinstance(written, dict) else range(len(written)):
        try:
            values[key] = config[key]
        except package.errors.OmegaConfBaseException:
            unset[key] = written[key]
    return values, unset


def to_containers(config: Any) -> Any:
    """Interpolations are resolved, because what they refer to may be outside the config, or gone when it is loaded."""
    written = sys.modules["omegaconf"].OmegaConf.to_container(config)
    if not isinstance(written, dict | list | tuple):  # The whole config is None or `???`.
        return written
    plain = written if isinstance(written, dict) else list(written)
    for key, value in split_entries(config)[0].items():
        plain[key] = to_containers(value) if is_config(value) else escaped(value)
    return tuple(plain) if isinstance(written, tuple) else plain


def escaped(value: Any) -> Any:
    """A text that has `${` in it must not become an interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def from_containers(value: Any) -> Any:
    """A config, or without OmegaConf, dicts whose keys can be used as attributes."""
    if importlib.util.find_spec("omegaconf") is None:
        return _with_attribute_access(value)
    return importlib.import_module("omegaconf").OmegaConf.create(value, flags={"allow_objects": True})


def _with_attribute_access(value: Any) -> Any:
    if isinstance(value, dict):
        return AttributeDict({key: _with_attribute_access(item) for key, item in value.items()})
    return [_with_attribute_access(item) for item in value] if isinstance(value, list) else value
