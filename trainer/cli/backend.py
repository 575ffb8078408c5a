"""What Fulmen takes from jsonargparse, and the settings that it needs from it.

jsonargparse keeps its settings for the whole process. So an import only adds entries, such as Fulmen's parser mode.
A setting that another parser would notice is changed only for the length of a call of Fulmen's parser.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import yaml

from fulmen.cli import yaml_io
from fulmen.cli.quoting import FreeText, Quoted
from fulmen.compat.lightning import translate

try:
    import jsonargparse
    from jsonargparse import ArgumentParser, Namespace, Path, class_from_function

    # The public `set_parsing_settings` can neither tell the present mode, nor switch on URLs and fsspec together.
    from jsonargparse._optionals import _get_config_read_mode, _set_config_read_mode
    from jsonargparse.typing import get_registered_type, register_type
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Configs and the command line need jsonargparse. Install Fulmen with its cli extra, "
        'or run: pip install "jsonargparse[signatures]>=4.54,<5"',
        name="jsonargparse",
    ) from error

__all__ = ["ArgumentParser", "Namespace", "Path", "class_from_function"]

#: The name of Fulmen's YAML loader and dumper within jsonargparse.
PARSER_MODE = "fulmen"
#: The keys that the running parse has found without a value. It is global because a loader is not told its parser.
blank_keys: set[str] = set()


def load_value(text: str) -> Any:
    """jsonargparse calls this for every piece of text: a whole file, or the value of one option."""
    if isinstance(text, Quoted):
        return text
    document = yaml_io.read(text)
    blank_keys.update(document.blanks)
    value = document.value
    has_only_keys = isinstance(value, dict) and value and not any(value.values())
    if has_only_keys and ": " not in text and "\n" not in text:
        is_json = '":' in text
        return value if is_json else text  # Otherwise it is a file name, such as {epoch} or C:.
    return translate(value)


jsonargparse.set_loader(PARSER_MODE, load_value, exceptions=(yaml_io.ConfigError,))
jsonargparse.set_dumper(PARSER_MODE, yaml_io.write)
register_type(Quoted, serializer=Quoted, deserializer=Quoted)
register_type(FreeText, serializer=FreeText, deserializer=FreeText)
jsonargparse.register_unresolvable_import_paths(torch)  # torch.relu, for one, does not know its own path.


@contextmanager
def remote_configs() -> Iterator[None]:
    """Inside, a config or a section of one may be on any file system that fsspec knows."""
    mode = _get_config_read_mode()
    _set_config_read_mode(urls_enabled="u" in mode, fsspec_enabled=True)
    try:
        yield
    finally:
        _set_config_read_mode(urls_enabled="u" in mode, fsspec_enabled="s" in mode)


@contextmanager
def strict_timedeltas() -> Iterator[None]:
    """Inside, only a timedelta is written as one. jsonargparse would also turn `max_time: {hours: 2}` into text."""
    handler: Any = get_registered_type(timedelta)
    serialize = handler.serializer

    def serialize_timedelta_only(value: Any) -> Any:
        if not isinstance(value, timedelta):
            raise TypeError(f"Expected a timedelta. Got: {value!r}")
        return serialize(value)

    handler.serializer = serialize_timedelta_only
    try:
        yield
    finally:
        handler.serializer = serialize


@contextmanager
def quoted_text_in_safe_dump() -> Iterator[None]:
    """Inside, `yaml.safe_dump` can write marked text. jsonargparse's own formats, such as with comments, use it."""
    representers = yaml.SafeDumper.yaml_representers
    added = {Quoted, FreeText} - representers.keys()
    representers.update(dict.fromkeys(added, yaml_io.represent_text))
    try:
        yield
    finally:
        for kind in added:
            del representers[kind]
