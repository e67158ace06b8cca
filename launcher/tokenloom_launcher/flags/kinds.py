"""What a flag can be: a setting, a translation into settings, without effect, or refused."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

MAX_MODELS = 1000  # in a list; each is downloaded and sized at the start
# Values with which any refused flag asks for nothing.
NEUTRAL_VALUES = ("", "false", "off", "no", "none", "null", "auto", "{}")


class Arity(Enum):
    """How many values follow a flag."""

    SWITCH = auto()
    ONE = auto()
    OPTIONAL = auto()
    MANY = auto()


@dataclass(frozen=True, eq=False)
class Flag:
    names: tuple[str, ...]  # with their dashes; the usual one is first
    arity: Arity


@dataclass(frozen=True, eq=False)
class SettingFlag(Flag):
    """A flag whose value is that of one of our settings."""

    setting: str


@dataclass(frozen=True, eq=False)
class Translated(Flag):
    """Another server's flag that works, but whose value is not our setting's value."""

    setting: str
    convert: Callable[[Any], object]  # raises ValueError. A switch that is off is not converted
    summary: str  # for the manual
    # It gives way to the setting's own flag, `convert` may give None to say nothing, and where the setting cannot be
    # given, it has no effect.
    is_advisory: bool = False


@dataclass(frozen=True, eq=False)
class NoEffect(Flag):
    """Another server's flag that is accepted, and named in the log as having no effect."""

    reason: str


@dataclass(frozen=True, eq=False)
class Refused(Flag):
    """Another server's flag that stops the start. refused.toml explains the fields."""

    reason: str
    remedy: str = ""
    harmless: tuple[str, ...] = ()
    harmless_keys: tuple[str, ...] = ()
    same_as: str = ""

    def is_harmless(self, text: str, settings: Mapping[str, Any]) -> bool:
        """Tell whether this value asks for what we do anyway."""
        if text.lower() in self.harmless or text == settings.get(self.same_as):
            return True
        try:
            fields = json.loads(text)
        except ValueError:
            return False
        return isinstance(fields, dict) and fields.keys() <= set(self.harmless_keys)


@dataclass(frozen=True)
class Spelling:
    """One of the names by which a flag may be written."""

    name: str
    flag: Flag
    is_on: bool  # false for a switch's opposite, such as its --no- form


@dataclass(frozen=True)
class Given:
    """One use of a flag."""

    flag: Flag
    name: str  # which of the flag's names was used, written in full
    value: bool | str | list[str] | None  # None takes back, for one model, what the top level gave
    source: str  # how messages name it: the flag as it was typed, or a variable, or a line of a file

    @property
    def text(self) -> str:
        return " ".join(self.value) if isinstance(self.value, list) else str(self.value)


@dataclass(frozen=True)
class Entry:
    """One model of a list, with the flags that are its own."""

    place: str  # how messages name it
    given: list[Given]
    has_id: bool = True


class BadFlag(Exception):
    """Its message follows the flag's name: `is not a flag here`."""
