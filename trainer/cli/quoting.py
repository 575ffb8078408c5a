"""Which unquoted text stands for a number, and how text that was in quotes stays text.

Where it has no type to go by, jsonargparse reads every `str` again, and so would turn '1e-3' into a float. Its public
API cannot switch that off, but it leaves a subclass of `str` alone. So such text is marked with one, `Quoted`, for as
long as jsonargparse handles it. `cli.config` and the user's constructors get an ordinary `str`.
"""

import re
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import yaml

TAG_PREFIX = "tag:yaml.org,2002:"
STR, INT, FLOAT, BOOL, NULL, MERGE = (TAG_PREFIX + name for name in ("str", "int", "float", "bool", "null", "merge"))

_INT_PATTERN = r"[-+]?(\d[\d_]*|0x[\da-fA-F_]+)$"
_FLOAT_PATTERN = r"([-+]?((\d[\d_]*(\.[\d_]*)?|\.\d[\d_]*)([eE][-+]?\d+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN))$"
#: Matches text that YAML would take for a list, a mapping, a comment or the like, or would strip.
_YAML_SYNTAX = re.compile(r"""^[-?\s]*$|^[-?]\s|^[\s\[{&*!|>%'"#]|:(\s|$)|\s#|\s$|\n""")


class Resolver(yaml.resolver.BaseResolver):
    """Gives unquoted text its type.

    PyYAML's own rules take 1e-3 for text, 010 for 8, 1:00:00 for 3600 and 2020-01-01 for a date. These do not.
    """

    yaml_implicit_resolvers = {
        first_character: [(tag, pattern) for tag, pattern in rules if tag in (BOOL, NULL, MERGE)]
        for first_character, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


Resolver.add_implicit_resolver(INT, re.compile(_INT_PATTERN, re.ASCII), "-+0123456789")
Resolver.add_implicit_resolver(FLOAT, re.compile(_FLOAT_PATTERN, re.ASCII), "-+0123456789.")


class Quoted(str):
    """Text that would be read as something else without its quotes."""


class FreeText(Quoted):
    """The same in `dict_kwargs`. There, jsonargparse makes a number of any text whose `strip()` looks like one."""

    def strip(self, chars: str | None = None) -> str:
        return repr(self)


def resolves_to_text(text: str) -> bool:
    """False if `text`, without quotes, is a number, a bool or null."""
    return Resolver().resolve(yaml.ScalarNode, text, (True, False)) == STR


def protected(text: str) -> str:
    """`text`, marked if it would otherwise be read as something else."""
    return Quoted(text) if _YAML_SYNTAX.search(text) or not resolves_to_text(text) else text


def marked(value: Any, needs_mark: Callable[[str], bool], keys: tuple[Any, ...] = ()) -> Any:
    """A copy of `value`, in which the chosen texts are marked. No list or dict occurs twice in the copy."""
    if isinstance(value, str) and needs_mark(value):
        return FreeText(value) if keys[-2:-1] == ("dict_kwargs",) else Quoted(value)
    if isinstance(value, Namespace):
        copy = type(value)()
        vars(copy).update(marked(vars(value), needs_mark, keys))
        return copy
    if type(value) is dict:
        return {unmarked(key): marked(item, needs_mark, (*keys, key)) for key, item in value.items()}
    if type(value) in (list, tuple, set):
        return type(value)(marked(item, needs_mark, (*keys, index)) for index, item in enumerate(value))
    return value


def unmarked(value: Any, found: set[str] | None = None) -> Any:
    """`value` with a `str` for each marked text, which is also added to `found`.

    Namespaces, lists and dicts are changed in place, because linked arguments may share them.
    """
    if isinstance(value, Quoted):
        if found is not None:
            found.add(str(value))
        return str(value)
    if type(value) in (tuple, set):
        return type(value)(unmarked(item, found) for item in value)
    if isinstance(value, Namespace):
        unmarked(vars(value), found)
    elif type(value) is list:
        value[:] = [unmarked(item, found) for item in value]
    elif type(value) is dict:
        value.update({key: unmarked(item, found) for key, item in value.items()})
    return value
