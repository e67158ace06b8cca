"""The ways in which models write a tool call's arguments, as data.

The shard makes a notation's grammar from it and the router its reader, so the two cannot disagree.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

TYPE = "{type}"  # stands for the label of a value's type
MAX_GAP = 16  # characters of whitespace between two tags; without a bound, a model can go on writing it for ever


@dataclass(frozen=True)
class Json:
    """A JSON object, with its braces: `{"path": "a.py", "limit": 5}`."""

    kind: Literal["json"] = "json"

    def texts(self) -> list[str]:
        """Give the fixed texts that a reader must see, even if they hold special tokens."""
        return []

    def write(self, arguments: Mapping[str, Any]) -> str:
        return _as_json(arguments)


@dataclass(frozen=True)
class Tagged:
    """Pairs of a key and a value between tags: `<parameter=path>a.py</parameter>`.

    A string has no quotes or escapes, and any other value is JSON. Whitespace may stand before, between and after the
    pairs, and belongs to the arguments. They end where something other than a pair begins.
    """

    before_key: str
    after_key: str  # may hold TYPE
    after_value: str
    before_value: str = ""  # a tag of the value's own, which whitespace may precede
    labels: tuple[tuple[str, str], ...] = ()  # each type of JSON schema but "integer", with what TYPE is for it
    has_python_literals: bool = False  # whether values may also be written as Python prints them
    has_cdata: bool = False  # whether a string may be wrapped in an XML CDATA section
    gap: str = "\n"  # the whitespace that `write` puts around pairs
    kind: Literal["tagged"] = "tagged"

    def __post_init__(self) -> None:
        if not (self.before_key.strip() and self.key_end and self.after_value.strip()):
            raise ValueError("before_key, after_key and after_value must each be a tag")

    @property
    def key_end(self) -> str:
        """What follows every key, whatever its value's type."""
        return self.after_key.partition(TYPE)[0]

    @property
    def empty_value(self) -> str | None:
        """Where a value has lines of its own, an empty string may also have none. This text then follows its key."""
        bare = self.after_value.lstrip()
        return bare if bare != self.after_value else None

    def texts(self) -> list[str]:
        return [self.before_key, self.after_key, self.before_value, self.after_value]

    def after_key_of(self, value_type: str) -> str:
        """Give what follows the key of a value of this type."""
        labels = dict(self.labels)
        return self.after_key.replace(TYPE, labels.get("number" if value_type == "integer" else value_type, ""))

    def write(self, arguments: Mapping[str, Any]) -> str:
        before_value = self.gap + self.before_value if self.before_value else ""
        pairs = []
        for key, value in arguments.items():
            text = value if isinstance(value, str) else _as_json(value)
            if self.has_cdata and isinstance(value, str) and set(value) & set("<&\n"):
                text = f"{CDATA}{value}{END_CDATA}"
            after_key = self.after_key_of(type_of(value))
            pairs.append(f"{self.before_key}{key}{after_key}{before_value}{text}{self.after_value}{self.gap}")
        return self.gap + "".join(pairs)


@dataclass(frozen=True)
class Elements:
    """An element for each value, named for its key, at every depth: `<path>a.py</path><lines><item>5</item></lines>`.

    Nothing has quotes or escapes. Whitespace may stand around the outermost elements, and belongs to the arguments.
    """

    prefix: str  # comes before every tag, and so tells it from text
    item: str = "item"  # the name of each element of an array
    kind: Literal["elements"] = "elements"

    def __post_init__(self) -> None:
        if not self.prefix.strip():
            raise ValueError("prefix must not be empty")

    @property
    def opening(self) -> str:
        return f"{self.prefix}<"

    @property
    def closing(self) -> str:
        return f"{self.prefix}</"

    def texts(self) -> list[str]:
        return [self.opening, self.closing]

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, Mapping):
            children = list(arguments.items())
        elif isinstance(arguments, list):
            children = [(self.item, item) for item in arguments]
        else:
            return arguments if isinstance(arguments, str) else _as_json(arguments)
        return "".join(f"{self.opening}{name}>{self.write(value)}{self.closing}{name}>" for name, value in children)


@dataclass(frozen=True)
class Delimited:
    """An object with bare keys, and with unescaped strings between delimiters: `{path:<|"|>a.py<|"|>,limit:5}`."""

    delimiter: str
    kind: Literal["delimited"] = "delimited"

    def texts(self) -> list[str]:
        return [self.delimiter]

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, str):
            return f"{self.delimiter}{arguments}{self.delimiter}"
        if isinstance(arguments, Mapping):
            return "{" + ",".join(f"{key}:{self.write(value)}" for key, value in arguments.items()) + "}"
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write, arguments)) + "]"
        return _as_json(arguments)


@dataclass(frozen=True)
class Keywords:
    """Python's keyword arguments, with their parentheses: `(path='a.py', limit=5)`. A value may also be JSON."""

    kind: Literal["keywords"] = "keywords"

    def texts(self) -> list[str]:
        return []

    def write(self, arguments: Mapping[str, Any]) -> str:
        return "(" + ", ".join(f"{key}={value!r}" for key, value in arguments.items()) + ")"


Notation = Json | Tagged | Elements | Delimited | Keywords

CDATA = "<![CDATA["
END_CDATA = "]]>"
BRACKETS = {"array": "[", "object": "{"}  # with which a value of each of these types begins
LABELLED_TYPES = ("string", "number", "boolean", "null", "array", "object")

JSON = Json()
PYTHON = Keywords()
GEMMA = Delimited('<|"|>')
QWEN = Tagged("<parameter=", ">\n", "\n</parameter>", has_python_literals=True)
SEED = Tagged("<parameter=", ">", "</parameter>", has_python_literals=True)
GLM = Tagged("<arg_key>", "</arg_key>", "</arg_value>", before_value="<arg_value>")
MINIMAX = Tagged('<parameter name="', '">', "</parameter>")
MINIMAX_M3 = Elements("]<]minimax[>[")
MINICPM = Tagged('<param name="', '">', "</param>", has_python_literals=True, has_cdata=True, gap="")
DSML = Tagged(
    '<｜DSML｜parameter name="',
    f'" string="{TYPE}">',
    "</｜DSML｜parameter>",
    labels=tuple((name, "true" if name == "string" else "false") for name in LABELLED_TYPES),
)
KIMI_K3 = Tagged(
    '<|open|>argument key="',
    f'" type="{TYPE}"<|sep|>',
    "<|close|>argument<|sep|>",
    labels=tuple((name, name) for name in LABELLED_TYPES),
    gap="",
)


def arguments_node(notation: Notation, schema: Mapping[str, Any], is_strict: bool) -> dict[str, Any]:
    """Give the node of a structural tag that holds one call's arguments to a tool's schema."""
    return {"type": "json_schema", "json_schema": schema, "style": asdict(notation), "any_order": not is_strict}


def type_of(value: object) -> str:
    """Give the narrowest type of JSON schema that a value has."""
    match value:
        case None:
            return "null"
        case bool():
            return "boolean"
        case int():
            return "integer"
        case float():
            return "integer" if value.is_integer() else "number"
        case str():
            return "string"
        case list():
            return "array"
    return "object"


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
