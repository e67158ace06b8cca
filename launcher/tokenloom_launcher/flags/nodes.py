"""Reads flags, and the entries of a list of models, from YAML's nodes.

Nodes know their line and their text. As a number, an API key of `0123` would become 83.
"""

import json
from collections.abc import Callable

import yaml

from tokenloom_launcher.flags.catalog import CONFIG, HELP, MODEL, SPELLINGS, find, without_effect
from tokenloom_launcher.flags.command_line import switch_value
from tokenloom_launcher.flags.kinds import Arity, BadFlag, Entry, Given, SettingFlag, Spelling, Translated
from tokenloom_launcher.flags.values import KEY_SETTINGS
from tokenloom_launcher.settings import Command, ServerSettings


class Loader(yaml.SafeLoader):  # type: ignore[misc]  # PyYAML has no types
    """Remembers which keys a mapping had before `<<` gave it those of others, which its own may repeat."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.own_keys: dict[yaml.Node, set[yaml.Node]] = {}

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        self.own_keys.setdefault(node, {key for key, _ in node.value})
        super().flatten_mapping(node)


class NodeReader:
    """Reads the nodes of a document that `loader` has constructed, and adds what is wrong with them to `problems`.

    `locate` gives the words by which messages name a key, from its path and its node.
    """

    def __init__(
        self, loader: Loader, command: Command, locate: Callable[[str, yaml.Node], str], problems: list[str]
    ) -> None:
        self._loader = loader
        self._command = command
        self._locate = locate
        self._problems = problems

    def read_top_flag(self, key: yaml.Node, node: yaml.Node) -> list[Given]:
        """Give the use of a flag that this key is, unless it is empty or wrong."""
        source = self._locate(key.value, key)
        try:
            spelling = self._find(key)
            is_key = isinstance(spelling.flag, SettingFlag) and spelling.flag.setting in KEY_SETTINGS
            if is_key and (is_empty(node) or isinstance(node, yaml.MappingNode)):
                if spelling.flag is SPELLINGS["--api-keys-file"].flag:
                    raise BadFlag("must be the path of a file that has the keys")
                raise BadFlag("must be the key's text; quote it if it begins with # or {")
            if not is_empty(node):
                return [Given(spelling.flag, spelling.name, self._value(spelling, node), source)]
        except BadFlag as error:
            self._problems.append(f"{source} {error}")
        return []

    def read_entry(self, node: yaml.Node, place: str, prefix: str) -> Entry:
        """Read a model's id, or a mapping of its flags. `prefix` goes before their names in messages."""
        if isinstance(node, yaml.SequenceNode):
            self._problems.append(f"{place} is a list, but must be a model's id, or `model-id` and its flags")
            return Entry(place, [], has_id=False)
        if isinstance(node, yaml.MappingNode):
            uses = self._read_own_flags(node, prefix)
        else:
            uses = [Given(MODEL, "--model-id", None if is_empty(node) else node.value, place)]
        ids = [given for given in uses if given.flag is MODEL]
        has_id = bool(ids and ids[-1].value and ids[-1].text.strip())
        if not has_id:
            self._problems.append(f"{place} needs `model-id`: a Hub id, a folder or a GGUF file")
        return Entry(place, uses, has_id)

    def _read_own_flags(self, mapping: yaml.MappingNode, prefix: str) -> list[Given]:
        uses = []
        earlier: dict[str, str] = {}  # the source of each name that the mapping has itself
        for key, node in mapping.value:
            source = self._locate(prefix + key.value, key)
            try:
                spelling = _within_entry(self._find(key))
                if key in self._loader.own_keys[mapping]:
                    _refuse_repeat(spelling, source, earlier)
                value = None if is_empty(node) else self._value(spelling, node)
                uses.append(Given(spelling.flag, spelling.name, value, source))
            except BadFlag as error:
                self._problems.append(f"{source} {error}")
        return uses

    def _find(self, key: yaml.Node) -> Spelling:
        spelling = find(key.value if key.value.startswith("-") else f"--{key.value}", self._command)
        if spelling.flag in (CONFIG, HELP):
            raise BadFlag("can only be used on the command line")
        return spelling

    def _value(self, spelling: Spelling, node: yaml.Node) -> bool | str | list[str]:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if spelling.flag.arity is Arity.SWITCH:
            return switch_value(spelling, self._text(node))
        if spelling.flag.arity is Arity.MANY:
            return [self._text(item) for item in items]
        if not isinstance(spelling.flag, SettingFlag):  # its one value may be a JSON list
            return self._text(node)
        if len(items) != 1:
            hint = "; several models go under `models:`, one to an entry" if spelling.flag is MODEL else ""
            raise BadFlag(f"takes one value, but has {len(items)}{hint}")
        if spelling.flag is MODEL and not isinstance(items[0], yaml.ScalarNode):
            raise BadFlag("must be text: a Hub id, a folder or a GGUF file")
        return self._text(items[0])

    def _text(self, node: yaml.Node) -> str:
        """Give a scalar as it was written, and anything else as JSON."""
        if isinstance(node, yaml.ScalarNode):
            return str(node.value)
        return json.dumps(self._loader.construct_document(node), default=str)


def _within_entry(spelling: Spelling) -> Spelling:
    """Refuse a flag of the whole server, unless it only says how much to log."""
    if spelling.name == "--log-level" or (isinstance(spelling.flag, Translated) and spelling.flag.is_advisory):
        return without_effect(spelling, "the log is the whole server's; give it at the top level")
    if isinstance(spelling.flag, SettingFlag | Translated) and spelling.flag.setting in ServerSettings.model_fields:
        raise BadFlag("is the whole server's, not one model's; give it at the top level, or as a flag")
    return spelling


def _refuse_repeat(spelling: Spelling, source: str, earlier: dict[str, str]) -> None:
    """A key that an entry has twice is most often the sign of two entries with one dash."""
    name = MODEL.names[0] if spelling.flag is MODEL else spelling.name
    if name in earlier:
        hint = "; each model needs an entry of its own, which begins with a dash" if spelling.flag is MODEL else ""
        raise BadFlag(f"repeats {earlier[name]}{hint}")
    earlier[name] = source


def count_values(node: yaml.Node, counts: dict[yaml.Node, int]) -> int:
    """Count the values that a node has once its aliases are written out. `counts` has those of nodes seen before."""
    if node not in counts:
        children = []
        if isinstance(node, yaml.MappingNode):
            children = [value for _, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = node.value
        counts[node] = 1 + sum(count_values(child, counts) for child in children)
    return counts[node]


def is_empty(node: yaml.Node) -> bool:
    """Tell whether it is null or an empty list."""
    return str(node.tag).endswith(":null") or (isinstance(node, yaml.SequenceNode) and not node.value)
