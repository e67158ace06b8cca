"""Reads the YAML file of vLLM's and SGLang's `--config`, whose keys are flags without their dashes."""

import json
import re
from pathlib import Path

import yaml

from tokenloom_launcher.flags.catalog import CONFIG, HELP, find
from tokenloom_launcher.flags.command_line import switch_value
from tokenloom_launcher.flags.kinds import Arity, BadFlag, Given, SettingFlag, Spelling
from tokenloom_launcher.flags.values import KEY_SETTINGS
from tokenloom_launcher.settings import Command

NO_BREAK_SPACE = "\u00a0"
QUOTED_WORD = re.compile(r"(?:(?<=alias)|(?<=tag)) '.*")  # YAML takes a key that begins with * or ! for one of these


class ConfigFile:
    """Parses a file of flags into `given` and `problems`, as `CommandLine` does a command line.

    It works on YAML's nodes, which know their line and their text. As a number, an API key of `0123` would become 83.
    """

    def __init__(self, config: Given, command: Command) -> None:
        self.given: list[Given] = []
        self.problems: list[str] = []
        self._name = config.text
        self._command = command
        try:
            data = Path(self._name).expanduser().read_bytes()
            self._read(data)
        except OSError as error:
            self.problems.append(f"{config.source} is {self._name!r}, which cannot be read: {error.strerror}")
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            problem = QUOTED_WORD.sub("", error.problem or "")
            hint = "; the file has no-break spaces, as pasted text may" if NO_BREAK_SPACE.encode() in data else ""
            self.problems.append(f"{self._name}, line {line}: this is not valid YAML: {problem}{hint}")
        except yaml.reader.ReaderError as error:
            self.problems.append(f"{self._name} is not text ({error.reason}); save it as UTF-8")
        except (ValueError, TypeError, RecursionError) as error:  # such as a 13th month, or a value that holds itself
            self.problems.append(f"{self._name} has a value that cannot be read: {error}")

    def _read(self, data: bytes) -> None:
        self._loader = yaml.SafeLoader(data)
        root = self._loader.get_single_node()
        if root is None or _is_empty(root):
            return
        if not isinstance(root, yaml.MappingNode):
            self.problems.append(f"{self._name} must have a line for each flag, such as `port: 8000`")
            return
        self._loader.construct_document(root)  # refuses tags that would make Python objects, and applies YAML's `<<`
        for key, node in root.value:
            name = self._text(key)
            source = f"{name} ({self._name}, line {key.start_mark.line + 1})"
            try:
                self._read_entry(name, node, source)
            except BadFlag as error:
                self.problems.append(f"{source} {error}")

    def _read_entry(self, name: str, node: yaml.Node, source: str) -> None:
        spelling = find(name if name.startswith("-") else f"--{name}", self._command)
        if spelling.flag in (CONFIG, HELP):
            raise BadFlag("cannot be used in a file")
        is_key = isinstance(spelling.flag, SettingFlag) and spelling.flag.setting in KEY_SETTINGS
        if is_key and (_is_empty(node) or isinstance(node, yaml.MappingNode)):
            raise BadFlag("must be the key's text; quote it if it begins with # or {")
        if not _is_empty(node):
            self.given.append(Given(spelling.flag, spelling.name, self._value(spelling, node), source))

    def _value(self, spelling: Spelling, node: yaml.Node) -> bool | str | list[str]:
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if spelling.flag.arity is Arity.SWITCH:
            return switch_value(spelling, self._text(node))
        if spelling.flag.arity is Arity.MANY:
            return [self._text(item) for item in items]
        if not isinstance(spelling.flag, SettingFlag):  # its one value may be a JSON list
            return self._text(node)
        if len(items) != 1:
            raise BadFlag(f"takes one value, but has {len(items)}")
        return self._text(items[0])

    def _text(self, node: yaml.Node) -> str:
        """Give a scalar as it was written, and anything else as JSON."""
        if isinstance(node, yaml.ScalarNode):
            return str(node.value)
        return json.dumps(self._loader.construct_document(node), default=str)


def _is_empty(node: yaml.Node) -> bool:
    """Tell whether it is null or an empty list."""
    return str(node.tag).endswith(":null") or (isinstance(node, yaml.SequenceNode) and not node.value)
