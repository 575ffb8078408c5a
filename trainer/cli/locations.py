"""Finding the file and the line that one of jsonargparse's errors is about."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from fulmen.cli import yaml_io
from fulmen.cli.yaml_io import ConfigError, Document, Keys

_KEY_IN_MESSAGE = re.compile(r'Parser key "([^"\n]+)"|Unknown key \'([^\'\n]+)\'')
#: The keys that a file may have and that jsonargparse leaves out of its messages.
_UNMENTIONED_KEYS = ("", "init_args", "dict_kwargs", "<<")
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
#: Files that name each other are followed no further than this many keys.
_MAX_SECTION_DEPTH = 8


class _File(NamedTuple):
    name: str
    content: Document | ConfigError
    #: The keys of the section that the file stands for. A whole config has none.
    section: Keys = ()


def with_location(
    message: str, arguments: list[str], configs: Mapping[str, Document], reading: tuple[str, Document] | None
) -> str:
    """`message`, with the file and the line of its key in front.

    `configs` are the `--config` files that have been read, by name. `reading` is the one being applied, if any.
    """
    if not message.startswith(("Unknown key", "Parser key")):
        return message if reading is None or reading[0] in message else f"{reading[0]}: {message}"

    files = _all_files(arguments, configs, reading)
    for file in files:
        if isinstance(file.content, ConfigError) and Path(file.name).name in message:
            return in_file(file.name, file.content)

    wanted = _names(part for groups in _KEY_IN_MESSAGE.findall(message) for part in groups)
    option_names = [_names([option[2:]])[-1:] for option, _ in options_in(arguments)]
    is_from_option = reading is None and wanted[-1:] in option_names
    for file in files:
        lines = _lines_of(wanted, file)
        if lines and (file.section or not is_from_option):
            return f"{file.name}, line {' or '.join(map(str, lines))}: {message}"
    return message if reading is None else f"{reading[0]}: {message}"


def with_likely_causes(
    message: str, arguments: list[str], configs: Mapping[str, Document], reading: tuple[str, Document] | None
) -> str:
    """`message`, and what an editor does not show of the files: that one is empty, or has a non-breaking space."""
    lacks_a_key = "arguments are required" in message
    causes = []
    for file in _all_files(arguments, configs, reading):
        if isinstance(file.content, ConfigError):
            continue
        if file.content.odd_space:
            causes.append(f"{file.name}: {file.content.odd_space}")
        is_file = file.section or file.name in configs  # A checkpoint's hyperparameters are read as a config too.
        if is_file and not file.content.value and (lacks_a_key or Path(file.name).name in message):
            causes.append(f"{file.name} is empty: it sets nothing.")
        elif lacks_a_key and file.name in configs:
            causes.append(f"{file.name} does not set it.")
    return "\n".join([message, *dict.fromkeys(causes)])


def _all_files(
    arguments: list[str], configs: Mapping[str, Document], reading: tuple[str, Document] | None
) -> list[_File]:
    """The file whose setting would win comes first."""
    files: list[_File] = []
    if reading is not None:
        name, document = reading
        files += [_File(name, document), *_section_files(document.value, (), Path())]
    return files + list(_files_in(arguments, configs))[::-1]


def in_file(name: str, error: ConfigError) -> str:
    separator = "," if str(error).startswith("line ") else ":"
    return f"{name}{separator} {error}"


def options_in(arguments: list[str]) -> Iterator[tuple[str, str]]:
    """Each option of a command line, with the word that follows it."""
    words: list[str] = []
    for argument in map(str, arguments):
        words += argument.split("=", 1) if argument.startswith("--") else [argument]
    return ((option, value) for option, value in itertools.pairwise(words) if option.startswith("-"))


def _lines_of(wanted: list[str], file: _File) -> list[int]:
    """The lines on which a file sets a key. Messages do not tell the items of a list apart, so there may be several."""
    if isinstance(file.content, ConfigError):
        return []
    lines = set()
    for keys, line in file.content.lines.items():
        names = _names((*file.section, *keys))
        # Either may have a subcommand in front.
        is_same = wanted in (names, names[1:]) or (len(names) > 1 and names == wanted[1:])
        if is_same and _names(keys[-1:]):
            lines.add(line)
    return sorted(lines)


def _names(keys: Iterable[Any]) -> list[str]:
    """Keys as jsonargparse's messages have them."""
    parts = [part.removesuffix("+") for key in keys if isinstance(key, str) for part in key.split(".")]
    return [part for part in parts if part not in _UNMENTIONED_KEYS]


def _files_in(arguments: list[str], configs: Mapping[str, Document]) -> Iterator[_File]:
    for option, value in options_in(arguments):
        if option in ("-c", "--config"):
            if value in configs:
                yield _File(value, configs[value])
                yield from _section_files(configs[value].value, (), Path(value).parent)
        elif option.startswith("--"):
            yield from _section_files(value, (option[2:],), Path())


def _section_files(value: Any, section: Keys, folder: Path) -> Iterator[_File]:
    """The files that `value` names in place of sections.

    jsonargparse opens these itself, and gives the loader their text without a name. So they are read again here.
    """
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _section_files(item, (*section, key), folder)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _section_files(item, (*section, index), folder)
    elif isinstance(value, str) and value.endswith(_CONFIG_SUFFIXES) and len(section) < _MAX_SECTION_DEPTH:
        path = folder / value
        try:
            if not path.is_file():
                return
            with path.open("rb") as file:
                document = yaml_io.read_file(file)
        except OSError:
            return
        except ConfigError as error:
            yield _File(str(path), error, section)
        else:
            yield _File(str(path), document, section)
            yield from _section_files(document.value, section, path.parent)
