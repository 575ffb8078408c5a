"""File name templates, such as "{epoch}-{val_loss:.2f}"."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fulmen.strategies.common.errors import ConfigurationError, suggest

# str.format cannot do this: it reads "." and "[" in a metric's name as a look-up.
_FIELD = re.compile(r"\{\{|\}\}|\{(?P<name>[^{}:]+)(?::(?P<spec>[^{}]*))?\}")
_NOT_IN_A_FILE_NAME = re.compile(r'[\x00-\x1f/\\<>"|?*]')


def names_in(template: str) -> list[str]:
    """The names in the template's fields. Raises if the template is malformed."""
    if re.search("[{}]", _FIELD.sub("", template)):
        raise ConfigurationError(
            f"filename={template!r} has a brace that belongs to no field. "
            "Write a field as '{name}' or '{name:.2f}', and a brace itself as '{{' or '}}'."
        )
    names = [field["name"] for field in _FIELD.finditer(template) if field["name"]]
    fill(template, dict.fromkeys(names, 0), None)
    return names


def fill(template: str, metrics: Mapping[str, Any], equals: str | None) -> str:
    """The template with each field replaced by its value, after its name and `equals` unless that is None."""

    def replace(field: re.Match[str]) -> str:
        name = field["name"]
        if name is None:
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
