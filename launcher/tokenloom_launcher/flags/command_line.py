"""Splits a command line into flags and their values, and goes on after a bad one."""

import json
import os
import re
from collections import deque
from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter

from tokenloom_launcher.flags.catalog import SPELLINGS, find
from tokenloom_launcher.flags.kinds import Arity, BadFlag, Flag, Given, SettingFlag, Spelling
from tokenloom_launcher.settings import Command

MODEL = SPELLINGS["--model-id"].flag
API_KEY = SPELLINGS["--api-key"].flag
SECRETS = (API_KEY, SPELLINGS["--admin-key"].flag, SPELLINGS["--hf-token"].flag)
HUB_ID = re.compile(r"[\w.-]+/[\w.-]+(:[\w.-]+)?")
FLAG_WORD = re.compile(r"--?[^\W\d][^\s=]*(=.*)?|--", re.DOTALL)  # not -1, nor a template that begins with a dash
JOINED_SHORT_FLAG = re.compile(r"(-[a-zA-Z])(\d+)")  # -p8080, -O3


class CommandLine:
    """Parses a command line into `given`, which has every use of a flag, and `problems`.

    A use that sets one field of a JSON object has the earlier uses' fields too.
    """

    def __init__(self, words: Sequence[str], command: Command) -> None:
        self.given: list[Given] = []
        self.problems: list[str] = []
        self._command = command
        self._words = deque(words)
        self._bare_words: list[tuple[str, Given | None]] = []  # each with the flag before it
        previous = None
        while self._words:
            word = self._words.popleft()
            if word == "--":
                self._bare_words += [(rest, None) for rest in self._words]
                break
            if FLAG_WORD.fullmatch(word):
                previous = self._read_flag(word)
            else:
                self._bare_words.append((word, previous))
        self._read_model()

    def _read_flag(self, word: str) -> Given | None:
        if joined := JOINED_SHORT_FLAG.fullmatch(word):
            word = f"{joined[1]}={joined[2]}"
        typed, equals, inline = word.partition("=")
        name, dot, path = typed.partition(".")
        try:
            spelling = find(name, self._command)
            value = self._take_value(spelling, inline if equals else None)
            if dot:
                value = _with_field(self._last_use(spelling.flag), path, value)
        except BadFlag as error:
            self.problems.append(f"{typed} {error}")
            self._take_words()  # its values, which would otherwise be reported too
            return None
        self.given.append(Given(spelling.flag, spelling.name, value, name))
        return self.given[-1]

    def _last_use(self, flag: Flag) -> Given | None:
        return next((given for given in reversed(self.given) if given.flag is flag), None)

    def _take_value(self, spelling: Spelling, inline: str | None) -> bool | str | list[str]:
        """A flag that may do without a value, and has none, gives True."""
        arity = spelling.flag.arity
        if arity is Arity.SWITCH:
            if inline is None and self._has_value() and self._words[0].lower() in ("true", "false"):
                inline = self._words.popleft()
            return spelling.is_on if inline is None else switch_value(spelling, inline)
        if inline is not None:
            return [inline] if arity is Arity.MANY else inline
        if self._has_value():
            return self._take_words() if arity is Arity.MANY else self._words.popleft()
        is_other_servers_list = arity is Arity.MANY and not isinstance(spelling.flag, SettingFlag)
        if arity is Arity.OPTIONAL or is_other_servers_list:
            return True
        if spelling.flag in SECRETS and self._words:
            next_name = self._words[0].partition("=")[0].replace("_", "-")
            if next_name not in SPELLINGS:
                self._words.popleft()  # probably the key, which must not be shown as an unknown flag
            raise BadFlag("needs a value; join one that begins with a dash to the flag with =")
        raise BadFlag("needs a value")

    def _has_value(self) -> bool:
        return bool(self._words) and not FLAG_WORD.fullmatch(self._words[0])

    def _take_words(self) -> list[str]:
        words = []
        while self._has_value():
            words.append(self._words.popleft())
        return words

    def _read_model(self) -> None:
        """The first word that belongs to no flag is the model, and beats --model-id. An empty word is no model."""
        has_model = False
        for word, previous in self._bare_words:
            if not word:
                continue
            if previous and self._is_second_key(word, previous.flag, has_model):
                problem = f"{previous.source} takes only one key"  # the second is a secret too, so it is not shown
            elif FLAG_WORD.fullmatch(word.partition(" ")[0]):
                problem = f"{word.partition(' ')[0]} and its value are one argument; make them two, or join them with ="
            elif not has_model:
                has_model = True
                self.given.append(Given(MODEL, "--model-id", word, "The model"))
                continue
            elif previous:
                takes = "no value" if previous.flag.arity is Arity.SWITCH else "one value"
                problem = f"{word!r} is not a flag, and {previous.source} before it takes {takes}"
            else:
                problem = f"{word!r} is not a flag, and a server has only one model"
            self.problems.append(problem)

    def _is_second_key(self, word: str, previous: Flag, has_model: bool) -> bool:
        """vLLM's --api-key takes several keys. Beside --model, a second must not be sent to the Hub as a model."""
        if has_model:
            return previous in SECRETS
        is_path = os.path.exists(word)  # noqa: PTH110 (Path.exists raises on a long key)
        return previous is API_KEY and bool(self._last_use(MODEL)) and not (is_path or HUB_ID.fullmatch(word))


def switch_value(spelling: Spelling, text: str) -> bool:
    """Tell whether the switch is on, if this spelling of it is given this value: `--no-x=false` turns it on."""
    try:
        return TypeAdapter(bool).validate_python(text) == spelling.is_on
    except ValueError:
        raise BadFlag(f"is {text!r}, but a switch is true or false") from None


def _with_field(earlier: Given | None, path: str, text: object) -> str:
    """vLLM's `--flag.a.b 1` sets one field of a JSON value, and `--flag.a+ x,y` adds to a list in it."""
    if not isinstance(text, str):
        raise BadFlag("names a field, but that flag takes no JSON")
    root = _json_or_text(earlier.text) if earlier else None
    if not isinstance(root, dict):
        root = {}
    *parents, last = path.removesuffix("+").split(".")
    fields = root
    for key in parents:
        if not isinstance(fields.get(key), dict):
            fields[key] = {}
        fields = fields[key]
    if not path.endswith("+"):
        fields[last] = _json_or_text(text)
    elif isinstance(fields.get(last), list):
        fields[last] += text.split(",")
    else:
        fields[last] = text.split(",")
    return json.dumps(root)


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
