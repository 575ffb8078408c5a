"""Making jsonargparse's errors short, and finding the file and the line that they are about."""

import importlib
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fulmen.checks.absent import ABSENT_ARGUMENTS
from fulmen.cli import yaml_io
from fulmen.cli.yaml_io import ConfigError, Document, Keys
from fulmen.strategies.common.errors import suggest

_UNKNOWN = re.compile(
    r"(?:Subcommand '\w+' does not accept option|Group '(?P<group>\S+)' does not accept option|Option)"
    r" '(?P<key>[^'\n]+)'(?: is not accepted$)?|unrecognized arguments: --(?P<option>[^=\s]+).*"
)
_KEY = re.compile(r'Parser key "([^"\n]+)"|Unknown key \'([^\'\n]+)\'')
_BOILERPLATE = ("Does not validate against", "Subtypes:", "Errors:", "Expected a <", "Given value")
#: The keys that a file stands under, its name, and what it holds.
_File = tuple[Keys, str, Document | ConfigError]
_SUFFIXES = (".yaml", ".yml", ".json")


def with_remedy(message: str, known: Iterable[str]) -> str:
    """A message about an unknown key, with the closest of the `known` ones. Any other message as it is."""
    match = _UNKNOWN.fullmatch(message)
    if match is None:
        return message
    key = match["option"] or ".".join(filter(None, [match["group"], match["key"]]))
    # Of an unknown section, jsonargparse names some key inside it.
    paths, parts = [each.split(".") for each in known], key.split(".")
    while len(parts) > 1 and not any(path[: len(parts) - 1] == parts[:-1] for path in paths):
        parts.pop()
    *section, name = parts
    siblings = [path[len(section)] for path in paths if path[: len(section)] == section and len(path) > len(section)]
    names = set(siblings) - {"help"} or {"class_path", "init_args", "dict_kwargs"}
    remedy = ABSENT_ARGUMENTS.get(name) if section[-1:] == ["trainer"] else None
    if name in ("class_path", "init_args"):
        if not section or "help" in siblings:  # jsonargparse took the whole mapping for arguments
            return "Only init_args and dict_kwargs may stand beside class_path. Move the arguments under init_args."
        remedy = f"The class is fixed, so give its arguments directly under {section[-1]}."
    return f"Unknown key {'.'.join(parts)!r}. {remedy or suggest(name, names)}"


def shortened(message: str) -> str:
    """jsonargparse explains why each type of a union did not fit. If one got as far as a class, only it matters."""
    lines = [line.strip().removeprefix("- ") for line in message.splitlines()]
    for index, line in enumerate(lines):
        if line.startswith("Problem with given class_path"):
            ends = (n for n in range(index + 1, len(lines)) if _indent(message, n) <= _indent(message, index))
            cause = message.splitlines()[index + 1 : next(ends, len(lines))]
            return "\n".join([lines[0], f"  {line}", "  " + shortened("\n".join(cause).strip())])
    if other := re.search(r"Import path (\S+) does not correspond to a subclass of (\w+)", message):
        return f"{lines[0]} {other[1]} is no {other[2]}. If it derives from Lightning's, make it import fulmen instead."
    if text := re.search(r"Unable to load config '(.*)'", message):
        return f"{lines[0]} {text[1]!r} is neither a mapping nor a config's path. A key needs a space after its colon."
    if absent := re.fullmatch(r"module '(fulmen\.\w+)' has no attribute '(\w+)'", message):
        names = [name for name in getattr(importlib.import_module(absent[1]), "__all__", []) if name[0].isupper()]
        return f"{absent[1]} has no {absent[2]}. {suggest(absent[2], names)}"
    union = re.search(r"Subtypes: \[(.*)]\n(?s:.*)Given value: (.*)", message)
    if union and all(line.startswith(_BOILERPLATE) for line in lines[1:]):
        types = re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", union[1]).replace("NoneType", "null")
        return f"{lines[0]} Expected one of {types}. Got: {union[2]}"
    return " ".join(lines) if len(lines) == 2 else message


def _indent(message: str, number: int) -> int:
    line = message.splitlines()[number]
    return len(line) - len(line.lstrip(" -"))


def with_place(message: str, arguments: list[str], reading: tuple[str, Document] | None) -> str:
    """`message` after the file and the line of its key. `reading` is the file that it came from, if that is known."""
    if not message.startswith(("Unknown key", "Parser key")):
        return message if reading is None or reading[0] in message else f"{reading[0]}: {message}"
    wanted = _names(part for groups in _KEY.findall(message) for part in groups)
    overridden = [_names([option[2:]])[-1:] for option, _ in options_in(arguments)]
    is_override = reading is None and wanted[-1:] in overridden
    documents: list[_File] = [((), *reading), *_named_by(reading[1].value, (), Path())] if reading else []
    documents += reversed(list(_given_in(arguments)))
    for _, name, document in documents:
        if isinstance(document, ConfigError) and Path(name).name in message:
            return in_file(name, document)
    for under, name, document in documents:
        found = {} if isinstance(document, ConfigError) else document.lines
        lines = [line for keys, line in found.items() if _names(keys[-1:]) and _is_same((*under, *keys), wanted)]
        if lines and (under or not is_override):
            return f"{name}, line {' or '.join(map(str, lines))}: {message}"
    return f"{reading[0]}: {message}" if reading else message


def in_file(name: str, error: ConfigError) -> str:
    return f"{name}{',' if str(error).startswith('line ') else ':'} {error}"


def _names(keys: Iterable[Any]) -> list[str]:
    parts = [part.removesuffix("+") for key in keys if isinstance(key, str) for part in key.split(".")]
    return [part for part in parts if part not in ("", "init_args", "dict_kwargs")]


def _is_same(keys: Keys, wanted: list[str]) -> bool:
    """But for a subcommand in front of either."""
    names = _names(keys)
    return wanted in (names, names[1:]) or (len(names) > 1 and names == wanted[1:])


def options_in(arguments: list[str]) -> Iterator[tuple[str, str]]:
    """Each option of a command line, with what follows it."""
    words = [word for each in map(str, arguments) for word in (each.split("=", 1) if each[:2] == "--" else [each])]
    return ((option, value) for option, value in itertools.pairwise(words) if option.startswith("-"))


def _given_in(arguments: list[str]) -> Iterator[_File]:
    for option, value in options_in(arguments):
        if option in ("-c", "--config"):
            yield from _opened(value, (), Path())
        elif option.startswith("--"):
            yield from _named_by(value, (option[2:],), Path())


def _named_by(value: Any, under: Keys, folder: Path) -> Iterator[_File]:
    """The files that stand for sections of a config, with the keys that they stand under."""
    if isinstance(value, str) and value.endswith(_SUFFIXES) and len(under) < 8:
        yield from _opened(value, under, folder)
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _named_by(item, (*under, key), folder)


def _opened(name: str, under: Keys, folder: Path) -> Iterator[_File]:
    path = folder / name
    try:
        if not path.is_file():
            return
        with path.open("rb") as file:
            document = yaml_io.read_file(file)
    except OSError:
        return
    except ConfigError as error:
        yield under, str(path), error
    else:
        yield under, str(path), document
        yield from _named_by(document.value, under, path.parent)
