"""Turns the flags of one level, the top or one model's entry, into the values of settings."""

from collections.abc import Mapping
from typing import Any, Self

from tokenloom_launcher.flags.aliases import SIXTEEN_BIT_CACHES
from tokenloom_launcher.flags.catalog import SPELLINGS
from tokenloom_launcher.flags.drafts import with_our_drafts
from tokenloom_launcher.flags.kinds import (
    NEUTRAL_VALUES,
    Arity,
    Flag,
    Given,
    NoEffect,
    Refused,
    SettingFlag,
    Translated,
)
from tokenloom_launcher.flags.validation import BadSettings, read_settings
from tokenloom_launcher.settings import Command, Settings, flag


class Level:
    """The flags that count, of `uses` (the strongest last) and of the top level that `defaults` is for an entry."""

    def __init__(self, uses: list[Given], command: Command, defaults: Self | None = None) -> None:
        self.values: dict[str, Any] = {}  # by setting, not yet checked
        self.sources: dict[str, str] = {}
        self.problems: list[str] = []
        self.notes = _warn_of_sglangs_cache_size(uses) + _warn_of_cache_types(uses)
        self._command = command
        own = _last_uses(with_our_drafts(uses, command))
        own_flags = {given.flag for given in own}
        inherited = [given for given in defaults.given if given.flag not in own_flags] if defaults else []
        self.given: list[Given] = inherited + own
        for given in sorted(inherited, key=_strength) + sorted(own, key=_strength):
            self._apply(given)

    def settle(self, environment: Mapping[str, str]) -> Settings | None:
        """Give the settings. A bad value is left out of them, and added to `problems`.

        Good values that do not fit together raise a `StartupError`.
        """
        try:
            return read_settings(self.values, environment, self._command, self.sources)
        except BadSettings as error:
            self.problems += error.problems
            return error.rest

    def check_refused(self, settings: Settings | None) -> None:
        """Let other servers' flags through where they ask for what these settings do anyway."""
        settled = dict(settings) if settings else self.values
        for given in self.given:
            if not isinstance(given.flag, Refused) or given.text.lower() in NEUTRAL_VALUES:
                continue
            if given.flag.is_harmless(given.text, settled):
                self.notes.append(_no_effect(given, given.flag.reason))
            else:
                self.problems.append(_refusal(given, given.flag))

    @property
    def typed(self) -> dict[str, str]:
        """How the user wrote each flag that has a value, by our name for it."""
        typed = {}
        for given in self.given:
            is_typed = not given.source.startswith("The ")  # as variables and bare models are called
            if is_typed and isinstance(given.flag, SettingFlag) and given.flag.arity is not Arity.SWITCH:
                typed[flag(given.flag.setting)] = given.source
        return typed

    def _apply(self, given: Given) -> None:
        match given.flag:
            case NoEffect(reason=reason) if given.value is not None:
                self.notes.append(_no_effect(given, reason))
            case SettingFlag(arity=Arity.OPTIONAL) if given.text.lower() in ("true", "false"):
                pass  # it was given as a switch
            case SettingFlag(setting=setting):
                self._set(setting, given.value, given.source)
            case Translated(setting=setting, convert=convert, is_advisory=True) if given.value not in (False, None):
                if (value := convert(given.value)) is not None:
                    self._set(setting, value, given.source)
            case Translated(setting=setting, convert=convert) if given.value not in (False, None):
                if _is_overriding(given) and setting in self.values:
                    self.notes.append(f"{given.source} overrides {self.sources[setting]}")
                try:
                    self._set(setting, convert(given.value), given.source)
                except ValueError as error:
                    self.problems.append(f"{given.source} is {given.value!r}: {error}")

    def _set(self, setting: str, value: object, source: str) -> None:
        self.values[setting] = value
        self.sources[setting] = source


def _strength(given: Given) -> int:
    """Flags are applied from the weakest to the strongest."""
    if isinstance(given.flag, Translated) and given.flag.is_advisory:
        return -1
    return int(_is_overriding(given))


def _is_overriding(given: Given) -> bool:
    """A switch such as --disable-custom-kernels beats the flag of its setting, wherever each was given."""
    return isinstance(given.flag, Translated) and given.flag.arity is Arity.SWITCH


def _last_uses(uses: list[Given]) -> list[Given]:
    last: dict[Flag, Given] = {}
    for given in uses:
        last.pop(given.flag, None)  # so that the order is that of the last uses
        last[given.flag] = given
    return list(last.values())


def _warn_of_sglangs_cache_size(uses: list[Given]) -> list[str]:
    """Whoever gives both of these probably has SGLang's meaning of --max-total-tokens in mind."""
    if {"--context-length", "--max-total-tokens"} <= {given.name for given in uses}:
        return [
            "--max-total-tokens and --context-length are one setting here, and the last counts; "
            "the size of the whole cache is --max-batch-total-tokens"
        ]
    return []


def _warn_of_cache_types(uses: list[Given]) -> list[str]:
    """Other servers can choose among 16-bit types for the cache, and llama.cpp a type for keys and one for values."""
    own = [given for given in uses if given.flag is SPELLINGS["--kv-cache-dtype"].flag]
    if not own:
        return []
    last = own[-1]
    for_keys = {given.text for given in own if given.name in ("--cache-type-k", "-ctk")}
    for_values = {given.text for given in own if given.name in ("--cache-type-v", "-ctv")}
    is_in_sixteen_bits = last.text.lower() in SIXTEEN_BIT_CACHES
    if for_keys != for_values:
        chosen = "that of --dtype" if is_in_sixteen_bits else last.text
        return [f"Keys and values have one type here, and the last flag counts: {last.source} makes it {chosen}"]
    if is_in_sixteen_bits:
        return [_no_effect(last, "unless it is int8 or fp8, the cache has the type of --dtype")]
    return []


def _no_effect(given: Given, reason: str) -> str:
    return f"{given.source} has no effect here: {reason}"


def _refusal(given: Given, refused: Refused) -> str:
    """The value is named where another value would have been let through. Other values may be secrets."""
    depends_on_value = refused.harmless or refused.same_as
    is_named = depends_on_value and refused.arity is not Arity.SWITCH
    what = f"{given.source} cannot be {given.text!r}" if is_named else f"{given.source} cannot be used"
    return f"{what}: {refused.reason}; {refused.remedy}" if refused.remedy else f"{what}: {refused.reason}"
