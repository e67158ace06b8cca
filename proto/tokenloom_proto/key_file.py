"""Reads --api-keys-file, a YAML mapping from names to keys.

Any word in the file may be a secret in the wrong place. So a message gives a line's number, and never its text.
"""

import difflib
import hashlib
import json
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tokenloom_proto.errors import StartupError

DEFAULT = "default"  # the name of --api-key, and of every caller of a server that needs no key
ADMIN = "admin"  # the name of --admin-key
MAX_FILE_BYTES = 2**22

NAME = re.compile(r"\w[\w.@+-]{0,63}")
LOOKS_SECRET = re.compile(r"^sk[-_]\S{12}|(?=[A-Za-z]*\d)[A-Za-z\d]{24}|[\da-f]{8}(-[\da-f]{4}){3}")
VALUE = re.compile(r"[!-~]{1,4096}")  # what both an HTTP header and gRPC metadata can carry
PLACEHOLDER = re.compile(r"\$\{.*\}|\$\(.*\)|\$[A-Z_]+|<.*>")
COUNT = re.compile(r"[1-9]\d{0,14}|[1-9]\d{0,2}([_,]\d{3}){1,4}", re.ASCII)
YAML_TAG = "tag:yaml.org,2002:"
FORM = "write each key as `name: key`, with a space after the colon"


@dataclass(frozen=True)
class Key:
    """What the operator has said of one key. It does not hold the key's value, so it is safe to show."""

    name: str
    max_open_requests: int | None = None
    tokens_per_minute: int | None = None
    crosses_priority: bool = False  # its requests' priority also counts against other keys' requests
    cache_group: str = ""  # keys share prefix-cache entries only if this is equal


NO_KEY = Key(DEFAULT)  # stands for every caller of a server that needs none


class BadKeyFile(StartupError):
    """The key file cannot be used. The message does not name the file."""


def digest_of(value: bytes) -> bytes:
    return hashlib.sha256(value).digest()


def read_content(path: Path) -> bytes:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # a pipe could be read only once, and by one process
            raise BadKeyFile("it is not a regular file")
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadKeyFile(f"it cannot be read ({error.strerror})") from None
    if len(content) > MAX_FILE_BYTES:
        raise BadKeyFile(f"it is over the limit of {MAX_FILE_BYTES} bytes")
    return content


def parse_keys(content: bytes, of_flags: Mapping[bytes, Key]) -> dict[bytes, Key]:
    """Returns the file's keys by the digests of their values, none of which may be among `of_flags`."""
    keys: dict[bytes, Key] = {}
    lines: dict[bytes, int] = {}
    names = []
    for name_node, entry in _pairs(_document(content), "name"):
        names.append(name_node)
        key, value_nodes = _read_entry(name_node, entry)
        for node in value_nodes:
            digest = digest_of(_value(node).encode())
            if digest in of_flags:
                raise _mistake(node, "this key is also --api-key or --admin-key")
            if digest in keys and keys[digest] is not key:
                raise _mistake(node, f"this key already has another name, on line {lines[digest]}")
            keys[digest] = key
            lines[digest] = _line(node)
    for node in names:
        digest = digest_of(node.value.encode())
        if digest in keys or digest in of_flags:
            raise _mistake(node, "this name is also a key, but names appear in logs and metrics")
    return keys


def _document(content: bytes) -> yaml.MappingNode:
    """Nodes keep their lines, and their text as it was typed: a key such as 0123 or 1e5 does not become a number."""
    text = content.decode(json.detect_encoding(content), errors="replace")
    text = text.replace("\N{NO-BREAK SPACE}", " ").expandtabs()
    try:
        document: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:  # its own message quotes the file
        marks = [mark for mark in (error.context_mark, error.problem_mark) if mark]
        is_unclosed = "scanning" in (error.context or "")
        line = marks[0 if is_unclosed else -1].line + 1
        remedy = f"{FORM}, indent its fields alike, and put a key with symbols in quotes"
        raise BadKeyFile(f"line {line}: this is not YAML; {remedy}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise BadKeyFile(f"line {line}: this is not text") from None
    except (RecursionError, ValueError, OverflowError):  # deep nesting, or an escape for no character
        raise BadKeyFile(f"it is not YAML; {FORM}") from None
    if document is None or _is_null(document):
        raise BadKeyFile("it is empty; to have no keys in it, write {}")
    if not isinstance(document, yaml.MappingNode):
        raise _mistake(document, FORM)
    return document


def _pairs(mapping: yaml.MappingNode, what: str) -> Iterator[tuple[yaml.ScalarNode, yaml.Node]]:
    """YAML libraries let the last of two equal names win, which would drop a key or a limit without a word."""
    lines: dict[str, int] = {}
    for name, value in mapping.value:
        if not isinstance(name, yaml.ScalarNode):
            raise _mistake(name, FORM)
        if name.value in lines:
            remedy = "to give a name two keys, list them as [old, new]"
            raise _mistake(name, f"this {what} is already on line {lines[name.value]}; {remedy}")
        lines[name.value] = _line(name)
        yield name, value


def _read_entry(name_node: yaml.ScalarNode, entry: yaml.Node) -> tuple[Key, list[yaml.Node]]:
    """An entry is a value, a list of values, or a mapping that has either as `key`."""
    name = _name(name_node)
    if name in (DEFAULT, ADMIN):
        raise _mistake(name_node, f"the names `{DEFAULT}` and `{ADMIN}` belong to --api-key and --admin-key")
    if _field_name(name_node) in FIELDS:
        raise _mistake(name_node, f"`{_field_name(name_node)}` is a field: indent it under a name, beside `key`")

    options: dict[str, Any] = {"cache_group": name}
    values = entry
    if isinstance(entry, yaml.MappingNode):
        fields = _fields(entry)
        if "key" not in fields:
            raise _mistake(name_node, "this name has no `key`")
        values = fields.pop("key")
        options |= {field: OPTIONS[field](node) for field, node in fields.items()}
    value_nodes = values.value if isinstance(values, yaml.SequenceNode) else [values]
    if not value_nodes:
        raise _mistake(values, "the list of keys is empty")
    return Key(name, **options), value_nodes


def _fields(entry: yaml.MappingNode) -> dict[str, yaml.Node]:
    """Returns an entry's fields, and beneath them those that it takes from another entry with `<<: *anchor`."""
    fields: dict[str, yaml.Node] = {}
    chain = [entry]
    for mapping in chain:
        for field, value in _pairs(mapping, "field"):
            if field.tag != f"{YAML_TAG}merge":
                fields.setdefault(_known_field(field), value)
            elif isinstance(value, yaml.MappingNode) and value not in chain:
                chain.append(value)
            else:
                raise _mistake(field, "`<<` takes the fields of one other name, as in `<<: *anchor`")
    return fields


def _field_name(node: yaml.ScalarNode) -> str:
    return str(node.value).lower().replace("-", "_")


def _known_field(node: yaml.ScalarNode) -> str:
    field = _field_name(node)
    if field in FIELDS:
        return field
    near = difflib.get_close_matches(field[:64], FIELDS, n=1)
    remedy = f"did you mean `{near[0]}`?" if near else f"the fields are {', '.join(FIELDS)}"
    raise _mistake(node, f"a key has no such field ({remedy})")


def _name(node: yaml.Node) -> str:
    name = _text(node)
    if LOOKS_SECRET.search(name[:128]):
        raise _mistake(node, f"this name looks like a key, but names appear in logs and metrics; {FORM}")
    if not NAME.fullmatch(name):
        raise _mistake(node, "a name has 1 to 64 letters, digits and characters among _ . @ + -")
    return name


def _value(node: yaml.Node) -> str:
    value = _text(node)
    if not value or _is_null(node) or not node.tag.startswith(YAML_TAG):
        raise _mistake(node, "the key is missing; if it begins with a symbol, put it in quotes")
    if not VALUE.fullmatch(value):
        raise _mistake(node, "a key has up to 4096 printable ASCII characters, and no spaces")
    if isinstance(node, yaml.ScalarNode) and not node.style:
        if PLACEHOLDER.fullmatch(value):
            raise _mistake(node, "this looks like a placeholder, and none is filled in; if it is the key, quote it")
        if "," in value:
            raise _mistake(node, "this key has a comma; list several as [old, new], or put one in quotes")
    return value


def _limit(node: yaml.Node) -> int | None:
    if _text(node) and _is_null(node):
        return None
    if not COUNT.fullmatch(_text(node)):
        raise _mistake(node, "a limit is a whole number above 0, such as 60000; leave it out to have none")
    return int(_text(node).replace(",", ""))


def _switch(node: yaml.Node) -> bool:
    is_on = yaml.SafeLoader.bool_values.get(_text(node).lower())
    if is_on is None:
        raise _mistake(node, "this must be true or false")
    return bool(is_on)


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _mistake(node, "this must be one value, not a list or a mapping")
    return str(node.value).strip()


def _is_null(node: yaml.Node) -> bool:
    return str(node.tag) == f"{YAML_TAG}null"


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _mistake(node: yaml.Node, problem: str) -> BadKeyFile:
    return BadKeyFile(f"line {_line(node)}: {problem}")


OPTIONS: dict[str, Callable[[yaml.Node], object]] = {
    "max_open_requests": _limit,
    "tokens_per_minute": _limit,
    "crosses_priority": _switch,
    "cache_group": _name,
}
FIELDS = ("key", *OPTIONS)
