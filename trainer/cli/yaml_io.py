"""Reading and writing the YAML of a config: strictly, within limits, and with the line of each key."""

import codecs
import re
from typing import IO, Any, NamedTuple, NoReturn

import yaml
from yaml.composer import Composer
from yaml.constructor import SafeConstructor

from fulmen.cli import quoting
from fulmen.cli.quoting import BOOL, FLOAT, INT, MERGE, NULL, STR, TAG_PREFIX, Quoted

MAX_BYTES = 2**20
MAX_DEPTH = 40
#: With aliases expanded. A value counts once, and once more for each `_CHARACTERS_PER_VALUE` of its text.
MAX_VALUES = 50_000
_CHARACTERS_PER_VALUE = 100
#: With aliases expanded. jsonargparse's time grows with the square of their number, and is minutes at this one.
MAX_CLASSES = 1000
#: In a list under one of these keys, plain text names a class too.
_CLASS_LISTS = ("callbacks", "logger")

#: Characters that look like a space or like nothing, and are text to YAML. Web pages and word processors insert them.
_ODD_SPACES = "\xa0\u2000-\u200b\u202f\u205f\u2060\u3000"
#: One of them, unless it stands between two words.
_MISPLACED_SPACE = re.compile(rf"(?<![\w.])[{_ODD_SPACES}]|[{_ODD_SPACES}](?!\w)")
_QUOTED_OR_COMMENT = re.compile(r"""(?<![^ \[{,])("[^"]*"|'[^']*'|#.*)""")

_TOO_DEEP = f"The config is nested more than {MAX_DEPTH} levels deep. Flatten it."
_READABLE_TAGS = {STR, INT, FLOAT, BOOL, NULL, MERGE, TAG_PREFIX + "map", TAG_PREFIX + "seq"}

#: The keys and list indices that lead to a value.
Keys = tuple[Any, ...]


class ConfigError(ValueError):
    """The text is not a config. The message gives the line."""


class Document(NamedTuple):
    value: Any
    #: The line on which each key is written.
    lines: dict[Keys, int]
    #: The keys that have nothing after their colon. Of a dotted key, its last part.
    blanks: set[str]
    #: A sentence on a non-breaking space or the like, for an error about this file. Otherwise empty.
    odd_space: str = ""


def read_file(file: IO[Any]) -> Document:
    return read(file.read(MAX_BYTES + 1))


def read(content: str | bytes) -> Document:
    """PyYAML gets bytes, and decodes them itself: as UTF-8, or as UTF-16 if they begin with its BOM."""
    data = content.encode(errors="surrogatepass") if isinstance(content, str) else content
    if len(data) > MAX_BYTES:
        raise ConfigError("A config may have 1 MB at most. Keep data in a file of its own, and give its path.")
    try:
        return _Loader(data).document()._replace(odd_space=_describe_odd_space(data))
    except RecursionError:
        raise ConfigError(_TOO_DEEP) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        problem = f"This is not UTF-8, or not YAML text: {error.reason}."
        raise ConfigError(f"line {line}: {problem} Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark is not None
        index = error.problem_mark.line
        if b"\t" in b"".join(data.splitlines()[index : index + 1]):
            raise ConfigError(f"line {index + 1}: YAML cannot take a tab here. Use spaces.") from None
        context = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        message = f"line {index + 1}: This is not valid YAML: {error.problem}{context}. {_describe_odd_space(data)}"
        raise ConfigError(message.rstrip()) from None


def _describe_odd_space(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for number, line in enumerate(data.decode("utf-16" if is_utf16 else "utf-8", "replace").split("\n"), 1):
        if not line.isascii() and (match := _MISPLACED_SPACE.search(_QUOTED_OR_COMMENT.sub("", line))):
            kind = "non-breaking" if match[0] in "\xa0\u2007\u202f" else "typographic"
            return f"Line {number} has a {kind} space (U+{ord(match[0]):04X}), which is text to YAML. Use a plain one."
    return ""


def write(value: Any) -> str:
    """YAML that `read`, and any other reader, turns into `value` again."""
    return yaml.dump(value, Dumper=_Dumper, allow_unicode=True, sort_keys=False, default_flow_style=False)


class _Loader(Composer, SafeConstructor, quoting.Resolver):
    """The parts of `yaml.SafeLoader`, with Fulmen's rules for numbers, and a check before any value is built."""

    def __init__(self, data: bytes) -> None:
        Composer.__init__(self)
        SafeConstructor.__init__(self)
        quoting.Resolver.__init__(self)
        # Unlike PyYAML's parser in Python, the one in C accepts tabs between values, as in JSON indented with tabs.
        parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(data)
        self.check_event = parser.check_event
        self.peek_event = parser.peek_event
        self.get_event = parser.get_event

        self._lines: dict[Keys, int] = {}
        self._blanks: set[str] = set()
        self._value_count = 0
        self._class_count = 0

    def document(self) -> Document:
        root = self._only_root()
        if root is None:
            return Document(None, {}, set())
        self._check(root, ())
        # The copy gives each alias its own lists and dicts, so that an override of one use leaves the others alone.
        value = quoting.marked(self.construct_document(root), lambda text: isinstance(text, Quoted))
        return Document(value, self._lines, self._blanks)

    def _only_root(self) -> yaml.Node | None:
        """Empty documents, as after a trailing `---`, do not count."""
        root = None
        while self.check_node():
            start = self.peek_event()
            node = self.get_node()
            if node is None or node.tag == NULL:
                continue
            if root is not None:
                _refuse(start, "A second document begins here. Merge the two, or give each its own --config.")
            root = node
        return root

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets an anchor's name be used again, and PyYAML does not.
        elif event.anchor not in self.anchors or self.anchors[event.anchor].end_mark is None:
            _refuse(event, f"*{event.anchor} has no complete &{event.anchor} before it.")
        return super().compose_node(parent, index)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Several `<<` keys count as one with a list, in which the first mapping wins. PyYAML would take the last."""
        node = super().compose_mapping_node(anchor)
        merges = [(key, value) for key, value in node.value if key.tag == MERGE]
        if len(merges) > 1:
            sources: list[yaml.Node] = []
            for _, value in merges:
                sources += value.value if isinstance(value, yaml.SequenceNode) else [value]
            first_key = merges[0][0]
            node.value = [(key, value) for key, value in node.value if key.tag != MERGE]
            node.value.append((first_key, yaml.SequenceNode(TAG_PREFIX + "seq", sources, first_key.start_mark)))
        return node

    def _check(self, node: yaml.Node, keys: Keys) -> None:
        """Check the limits and the tags, and note lines and blanks. A node is visited once for each of its aliases."""
        self._value_count += 1
        if isinstance(node, yaml.ScalarNode):
            self._value_count += len(node.value) // _CHARACTERS_PER_VALUE
        if len(keys) > MAX_DEPTH:
            _refuse(node, _TOO_DEEP)
        if self._value_count > MAX_VALUES:
            _refuse(node, f"The config expands to more than {MAX_VALUES:,} values. Keep data in a file of its own.")
        self._class_count += isinstance(node, yaml.ScalarNode) and _names_a_class(keys)
        if self._class_count > MAX_CLASSES:
            _refuse(node, f"The config expands to more than {MAX_CLASSES:,} classes. Build that many in Python.")
        if node.tag not in _READABLE_TAGS:
            tag = node.tag.replace(TAG_PREFIX, "!!")
            _refuse(node, f"The tag {tag} is not read. Use plain values and class_path.")

        if isinstance(node, yaml.MappingNode):
            self._check_mapping(node, keys)
        elif isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self._check(item, (*keys, index))
        elif keys and node.tag == NULL and not node.value:
            self._blanks.add(str(keys[-1]).rpartition(".")[2])

    def _check_mapping(self, node: yaml.MappingNode, keys: Keys) -> None:
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                _refuse(key_node, "A key cannot be a list or a mapping. If this is text, put it in quotes.")
            if key_node.value.startswith("\xa0"):  # To YAML these are part of the key, so the nesting would be lost.
                _refuse(key_node, "The line is indented with non-breaking spaces. Use ordinary ones.")
            self._check(key_node, (*keys, None))
            key = quoting.unmarked(self.construct_object(key_node))
            path = (*keys, key)
            if path in self._lines:
                _refuse(key_node, f"The key {key!r} is already on line {self._lines[path]}. Remove one.")
            self._lines[path] = key_node.start_mark.line + 1
            self._check(value_node, path)


def _names_a_class(keys: Keys) -> bool:
    """Whether the text at `keys` does."""
    if keys and isinstance(keys[-1], int):
        return len(keys) > 1 and str(keys[-2]).rstrip("+").endswith(_CLASS_LISTS)
    return keys[-1:] == ("class_path",)


def _construct_text(loader: Any, node: Any) -> str:
    text = loader.construct_scalar(node)
    is_plain = not node.style and quoting.resolves_to_text(text)
    return text if is_plain else quoting.protected(text)


def _construct_number_or_bool(loader: Any, node: Any) -> Any:
    text = loader.construct_scalar(node)
    try:
        if node.tag == INT:  # PyYAML would read 010 as an octal number.
            return int(text.replace("_", ""), 16 if "0x" in text else 10)
        return SafeConstructor.yaml_constructors[node.tag](loader, node)
    except (ValueError, LookupError):
        _refuse(node, f"{text!r} is no {node.tag.removeprefix(TAG_PREFIX)}. Put it in quotes, without a tag.")


_Loader.add_constructor(STR, _construct_text)
_Loader.add_constructor(MERGE, _construct_text)
_Loader.add_constructor(INT, _construct_number_or_bool)
_Loader.add_constructor(FLOAT, _construct_number_or_bool)
_Loader.add_constructor(BOOL, _construct_number_or_bool)


def _refuse(node_or_event: Any, message: str) -> NoReturn:
    raise ConfigError(f"line {node_or_event.start_mark.line + 1}: {message}")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def represent_text(dumper: Any, text: str) -> yaml.ScalarNode:
    """PyYAML adds the quotes that its own rules need. This adds those that Fulmen's rules need."""
    needs_quotes = isinstance(text, Quoted) or not quoting.resolves_to_text(text)
    return dumper.represent_scalar(STR, str(text), style="'" if needs_quotes else None)


_Dumper.add_representer(str, represent_text)
_Dumper.add_multi_representer(Quoted, represent_text)
