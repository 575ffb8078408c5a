"""Making jsonargparse's errors short, and adding a remedy. It gives only their text, so that is what is matched."""

import importlib
import itertools
import re
from collections.abc import Iterable

from fulmen.checks.absent import ABSENT_ARGUMENTS
from fulmen.strategies.common.errors import suggest

_UNKNOWN_KEY = re.compile(
    r"(?:Subcommand '\w+' does not accept option|Group '(?P<group>\S+)' does not accept option|Option)"
    r" '(?P<key>[^'\n]+)'(?: is not accepted$)?|unrecognized arguments: --(?P<option>[^=\s]+).*"
)
#: The beginnings of the lines with which jsonargparse says that a value fits no type of a union.
_UNION_LINES = ("Does not validate against", "Subtypes:", "Errors:", "Expected a <", "Given value")


def with_remedy(message: str, known: Iterable[str]) -> str:
    """A message about an unknown key, with the closest of the `known` ones. Any other message as it is."""
    match = _UNKNOWN_KEY.fullmatch(message)
    if match is None:
        return message
    key = match["option"] or ".".join(filter(None, [match["group"], match["key"]]))
    known_paths = [known_key.split(".") for known_key in known]

    # Of an unknown section, jsonargparse names some key inside it. Go up to the first part that is unknown.
    *section, name = key.split(".")
    while section and not any(path[: len(section)] == section for path in known_paths):
        name = section.pop()
    depth = len(section)
    siblings = {path[depth] for path in known_paths if path[:depth] == section and len(path) > depth}

    if name in ("class_path", "init_args"):
        if not section or "help" in siblings:  # jsonargparse has taken the whole mapping for arguments.
            return "Only init_args and dict_kwargs may stand beside class_path. Move the arguments under init_args."
        remedy = f"The class is fixed, so give its arguments directly under {section[-1]}."
    elif section[-1:] == ["trainer"] and name in ABSENT_ARGUMENTS:
        remedy = ABSENT_ARGUMENTS[name]
    else:
        remedy = suggest(name, siblings - {"help"} or {"class_path", "init_args", "dict_kwargs"})
    return f"Unknown key {'.'.join([*section, name])!r}. {remedy}"


def shortened(message: str) -> str:
    """jsonargparse explains why each type of a union did not fit. If one got as far as a class, only it matters."""
    indented_lines = message.splitlines()
    lines = [line.strip().removeprefix("- ") for line in indented_lines]
    for index, line in enumerate(lines):
        if line.startswith("Problem with given class_path"):
            cause = "\n".join(_lines_nested_under(index, indented_lines)).strip()
            return f"{lines[0]}\n  {line}\n  {shortened(cause)}"

    if match := re.search(r"Import path (\S+) does not correspond to a subclass of (\w+)", message):
        return f"{lines[0]} {match[1]} is no {match[2]}. If it derives from Lightning's, make it import fulmen instead."
    if match := re.search(r"Unable to load config '(.*)'", message):
        return f"{lines[0]} {match[1]!r} is neither a mapping nor a config's path. A key needs a space after its colon."
    if match := re.fullmatch(r"module '(fulmen\.\w+)' has no attribute '(\w+)'", message):
        classes = [name for name in getattr(importlib.import_module(match[1]), "__all__", []) if name[0].isupper()]
        return f"{match[1]} has no {match[2]}. {suggest(match[2], classes)}"
    match = re.search(r"Subtypes: \[(.*)]\n(?s:.*)Given value: (.*)", message)
    if match and all(line.startswith(_UNION_LINES) for line in lines[1:]):
        types = re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", match[1]).replace("NoneType", "null")
        return f"{lines[0]} Expected one of {types}. Got: {match[2]}"
    return " ".join(lines) if len(lines) == 2 else message


def _lines_nested_under(index: int, lines: list[str]) -> Iterable[str]:
    return itertools.takewhile(lambda line: _indentation(line) > _indentation(lines[index]), lines[index + 1 :])


def _indentation(line: str) -> int:
    return len(line) - len(line.lstrip(" -"))
