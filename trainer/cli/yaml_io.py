"""Reading and writing the YAML of a config: strictly, within limits, and with the line of each key."""

import codecs
import copy
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, NoReturn

import yaml

MAX_BYTES = 2**20
MAX_DEPTH = 40
#: With aliases expanded. A value counts once, and once more for each `_CHARACTERS_A_VALUE` of its text.
MAX_VALUES = 50_000
_CHARACTERS_A_VALUE = 100

#: The keys and list indices that lead to a value.
Keys = tuple[Any, ...]

_TAG = "tag:yaml.org,2002:"
_SCALAR_TAGS = {_TAG + name for name in ("str", "int", "float", "bool", "null")}
#: YAML 1.1 takes 1e-3 for text, 010 for 8, 1:00:00 for 3600 and 2020-01-01 for a date. These rules do not.
_NUMBERS = {
    "int": r"[-+]?(\d[\d_]*|0x[\da-fA-F_]+)",
    "float": r"[-+]?((\d[\d_]*\.?[\d_]*|\.\d[\d_]*)([eE][-+]?\d+)?|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
}
_SYNTAX = re.compile(r"""^[-?\s]*$|^[-?]\s|^[\s\[{&*!|>%'"#]|:(\s|$)|\s#|\s$|\n""")


class ConfigError(ValueError):
    """The text is no config. The message gives the line."""


class Quoted(str):
    """Text that was in quotes, and without them would be read as something else, such as "1e-3".

    Where it has no type to go by, jsonargparse reads every `str` again. It leaves a subclass alone.
    """


class FreeText(Quoted):
    """The same in `dict_kwargs`, where jsonargparse makes a number of any text whose `strip()` looks like one."""

    def strip(self, chars: str | None = None) -> str:
        return repr(self)


class Document(NamedTuple):
    value: Any
    lines: dict[Keys, int]
    #: The keys that have nothing after their colon. Of a dotted one, its last part.
    blanks: set[str]


def read_file(file: IO[Any]) -> Document:
    """A file in UTF-8, or in the UTF-16 that PowerShell's `>` writes."""
    data = file.read(MAX_BYTES + 1)
    _check_size(len(data))
    if isinstance(data, str):
        return read(data)
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return read(data.decode(encoding))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"line {line}: This is not UTF-8. Save the file as UTF-8.") from None


def read(text: str) -> Document:
    _check_size(len(text))
    text = str(text).removeprefix("\ufeff")
    try:
        return _Reader(text).document()
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark is not None
        number = error.problem_mark.line
        if "\t" in "".join(text.split("\n")[number : number + 1]):
            raise ConfigError(f"line {number + 1}: YAML cannot take a tab here. Use spaces.") from None
        begun = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        raise ConfigError(f"line {number + 1}: This is not valid YAML: {error.problem}{begun}.") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise ConfigError(f"This is not YAML text: {str(error).splitlines()[0]}.") from None


def write(value: Any) -> str:
    """YAML that `read`, and any other reader, turns into `value` again."""
    return yaml.dump(value, Dumper=_Writer, allow_unicode=True, sort_keys=False, default_flow_style=False)


def protected(text: str) -> str:
    """`text`, marked if it would otherwise be read as something else."""
    return Quoted(text) if _SYNTAX.search(text) or _tag_of(text) != _TAG + "str" else text


def unmarked(value: Any) -> Any:
    """`value` with a `str` for each `Quoted`. Lists and dicts stay the same objects, for they may be shared."""
    if isinstance(value, Quoted):
        return str(value)
    if type(value) in (tuple, set):
        return type(value)(map(unmarked, value))
    if type(value) in (list, dict):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            value[key] = unmarked(item)
    return value


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ConfigError("A config may have 1 MB at most. Keep data in a file of its own, and give its path.")


_resolver = yaml.resolver.Resolver()


def _tag_of(text: str) -> str:
    for name, pattern in _NUMBERS.items():
        if len(text) < _CHARACTERS_A_VALUE * 4 and re.fullmatch(pattern, text, re.ASCII):
            return _TAG + name
    tag = _resolver.resolve(yaml.ScalarNode, text[:6], (True, False))  # the longest such word is "false"
    return tag if tag in (_TAG + "bool", _TAG + "null") else _TAG + "str"


class _Reader:
    """Builds values from the parser's events, so that it can stop at a limit before the work is done."""

    def __init__(self, text: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self._lines: dict[Keys, int] = {}
        self._blanks: set[str] = set()
        #: For each anchor: its value, how much that counts, and how deep it is.
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._count = self._deepest = 0

    def document(self) -> Document:
        values: list[Any] = []
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                value = self._value(next(self._events), ())
                values += [] if value is None else [value]
                if len(values) > 1:
                    _refuse(event, "A second document begins here. Merge the two, or give each its own --config.")
        return Document(values[0] if values else None, self._lines, self._blanks)

    def _value(self, event: Any, keys: Keys) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                _refuse(event, f"*{event.anchor} has no complete &{event.anchor} before it.")
            value, count, depth = self._anchors[event.anchor]
            self._spend(event, count, len(keys) + depth)
            return copy.deepcopy(value)  # an override of one use must not change the others
        count, outer, self._deepest = self._count, self._deepest, 0
        self._spend(event, 1 + len(getattr(event, "value", "")) // _CHARACTERS_A_VALUE, len(keys))
        if event.tag not in (None, "!", _TAG + "map", _TAG + "seq", *_SCALAR_TAGS):
            _refuse(event, f"The tag {event.tag.replace(_TAG, '!!')} is not read. Use plain values and class_path.")
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(keys)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), yaml.SequenceEndEvent):
                value.append(self._value(item, (*keys, len(value))))
        else:
            value = _scalar(event, keys)
            if value is None and not event.value:
                self._blanks.update(str(key).rpartition(".")[2] for key in keys[-1:])
        if event.anchor is not None:
            self._anchors[event.anchor] = value, self._count - count, self._deepest - len(keys)
        self._deepest = max(outer, self._deepest)
        return value

    def _mapping(self, keys: Keys) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = unmarked(self._value(event, (*keys, None)))
            if isinstance(key, list | dict):
                _refuse(event, "A key cannot be a list or a mapping. If this is text, put it in quotes.")
            if isinstance(key, str) and key.startswith("\xa0"):  # as after copying from a web page
                _refuse(event, "The line is indented with non-breaking spaces. Use ordinary ones.")
            if key in own:
                _refuse(event, f"The key {key!r} is already on line {self._lines[(*keys, key)]}. Remove one.")
            self._lines[(*keys, key)] = event.start_mark.line + 1
            value = self._value(next(self._events), (*keys, key))
            if key != "<<":
                own[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    _refuse(event, "<< merges mappings. Give it the alias of one, or a list of them.")
                merged |= {name: item for name, item in source.items() if name not in merged}
        self._lines |= {(*keys, key): self._lines[(*keys, "<<")] for key in merged if key not in own}
        return merged | own

    def _spend(self, event: Any, count: int, depth: int) -> None:
        self._count, self._deepest = self._count + count, max(self._deepest, depth)
        if depth > MAX_DEPTH:
            _refuse(event, f"The config is nested more than {MAX_DEPTH} levels deep. Flatten it.")
        if self._count > MAX_VALUES:
            _refuse(event, f"The config expands to more than {MAX_VALUES:,} values. Keep data in a file of its own.")


def _scalar(event: Any, keys: Keys) -> Any:
    text, is_plain = event.value, event.tag is None and not event.style
    tag = _tag_of(text) if is_plain else event.tag if event.tag in _SCALAR_TAGS else _TAG + "str"
    if tag == _TAG + "str":
        text = text if is_plain else protected(text)
        return FreeText(text) if isinstance(text, Quoted) and keys[-2:-1] == ("dict_kwargs",) else text
    try:
        if tag == _TAG + "int":
            return int(text.replace("_", ""), 16 if "0x" in text else 10)
        return yaml.constructor.SafeConstructor().construct_object(yaml.ScalarNode(tag, text))
    except (ValueError, LookupError):
        _refuse(event, f"{text!r} is no {tag.removeprefix(_TAG)}. Put it in quotes, without a tag.")


def _refuse(event: Any, message: str) -> NoReturn:
    raise ConfigError(f"line {event.start_mark.line + 1}: {message}")


class _Writer(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: Any, text: str) -> yaml.ScalarNode:
    needs_quotes = isinstance(text, Quoted) or _tag_of(text) != _TAG + "str"
    return dumper.represent_scalar(_TAG + "str", str(text), style="'" if needs_quotes else None)


for _dumper in (yaml.SafeDumper, yaml.Dumper):  # for users who dump a parsed config themselves
    _dumper.add_multi_representer(Quoted, _represent_text)
_Writer.add_representer(str, _represent_text)
