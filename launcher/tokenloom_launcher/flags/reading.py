"""Gathers flags from every place that has them, and turns them into settings or into a list of all that is wrong."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokenloom_launcher.flags.aliases import SIXTEEN_BIT_CACHES, TGI_VARIABLES
from tokenloom_launcher.flags.catalog import CONFIG, HELP, SPELLINGS, belongs_to
from tokenloom_launcher.flags.command_line import CommandLine
from tokenloom_launcher.flags.config_file import ConfigFile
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
from tokenloom_launcher.flags.variables import is_under_torchrun, sagemaker_flags
from tokenloom_launcher.settings import Command, Settings, flag
from tokenloom_proto.errors import StartupError

log = logging.getLogger(__name__)


class Flags:
    """Owns the flags of one start, from all their sources, and every problem that was found in them.

    The sources, from weakest to strongest, are TGI's variables, the `--config` file, SageMaker's variables and the
    command line. Nothing is raised or logged until `settings` is called.
    """

    def __init__(self, words: Sequence[str], environment: Mapping[str, str], command: Command = "serve") -> None:
        self.values: dict[str, Any] = {}  # by setting, not yet checked
        self._sources: dict[str, str] = {}
        self._environment = environment
        self._command = command
        self._problems: list[str] = []
        self._notes: list[str] = []
        uses = self._gather(words)
        self._notes += _warn_of_sglangs_cache_size(uses) + _warn_of_cache_types(uses)
        uses = with_our_drafts(uses, command)
        self._given = _last_uses(uses)
        self.wants_help = any(given.flag is HELP for given in self._given)
        for given in sorted(self._given, key=_is_overriding):
            self._apply(given)

    def settings(self) -> Settings:
        """Give the settings and log the flags that have no effect, or raise `BadSettings`."""
        problems = list(self._problems)
        notes = list(self._notes)
        settled = self.values
        try:
            settings = read_settings(self.values, self._environment, self._command, self._sources)
            settled = dict(settings)
        except BadSettings as error:
            problems += error.problems
        except StartupError as error:  # the settings do not fit together
            if not problems:  # or else a flag that could not be read may be the cause
                problems.append(str(error))
        for given in self._given:
            if not isinstance(given.flag, Refused) or given.text.lower() in NEUTRAL_VALUES:
                continue
            if given.flag.is_harmless(given.text, settled):
                notes.append(_no_effect(given, given.flag.reason))
            else:
                problems.append(_refusal(given, given.flag))
        if problems:
            raise BadSettings(problems)
        for note in notes:
            log.warning(note)
        return settings

    def as_typed(self, message: str) -> str:
        """Rewrite a later error, which knows only our names for the flags, with the names that the user typed."""
        typed = {}
        for given in self._given:
            is_typed = not given.source.startswith("The ")  # as variables and the bare model are called
            if is_typed and isinstance(given.flag, SettingFlag) and given.flag.arity is not Arity.SWITCH:
                typed[flag(given.flag.setting)] = given.source
        return re.sub(r"(?<![\w-])--[\w-]+", lambda found: typed.get(found[0], found[0]), message)

    def _gather(self, words: Sequence[str]) -> list[Given]:
        """List every use of a flag, the strongest last."""
        line = CommandLine(words, self._command)
        self._problems += line.problems
        stronger = _with_lists_added_up(self._sagemaker_flags() + line.given)
        weaker = self._tgi_variables()
        for config in stronger:
            if config.flag is CONFIG:
                file = ConfigFile(config, self._command)
                self._problems += file.problems
                weaker += file.given
        return weaker + stronger

    def _tgi_variables(self) -> list[Given]:
        """Read those of TGI's variables that are not settings of ours. `read_variables` takes the others."""
        found = []
        for variable in TGI_VARIABLES.split():
            if variable.startswith("MASTER_") and is_under_torchrun(self._environment, self._command):
                continue  # these are then torchrun's, and are used
            spelling = SPELLINGS[flag(variable.lower())]
            text = self._environment.get(variable, "").strip()
            if text and belongs_to(spelling.flag, self._command):
                is_on = text.lower() not in (*NEUTRAL_VALUES, "0")
                value = is_on if spelling.flag.arity is Arity.SWITCH else text
                found.append(Given(spelling.flag, spelling.name, value, f"The variable {variable}"))
        return found

    def _sagemaker_flags(self) -> list[Given]:
        found: list[Given] = []
        if self._command == "serve":
            for variable, word in sagemaker_flags(self._environment).items():
                line = CommandLine([word], self._command)
                self._problems += [f"The variable {variable}: {problem}" for problem in line.problems]
                found += [replace(given, source=f"The variable {variable}") for given in line.given]
        return found

    def _apply(self, given: Given) -> None:
        match given.flag:
            case NoEffect(reason=reason):
                self._notes.append(_no_effect(given, reason))
            case SettingFlag(arity=Arity.OPTIONAL) if given.text.lower() in ("true", "false"):
                pass  # it was given as a switch
            case SettingFlag(setting=setting):
                self._set(setting, given.value, given.source)
            case Translated(setting=setting, convert=convert) if given.value is not False:
                if _is_overriding(given) and setting in self.values:
                    self._notes.append(f"{given.source} overrides {self._sources[setting]}")
                try:
                    self._set(setting, convert(given.value), given.source)
                except ValueError as error:
                    self._problems.append(f"{given.source} is {given.value!r}: {error}")

    def _set(self, setting: str, value: object, source: str) -> None:
        self.values[setting] = value
        self._sources[setting] = source


def _is_overriding(given: Given) -> bool:
    """A switch such as --disable-custom-kernels beats the flag of its setting, wherever each was given."""
    return isinstance(given.flag, Translated) and given.flag.arity is Arity.SWITCH


def _last_uses(uses: list[Given]) -> list[Given]:
    last: dict[Flag, Given] = {}
    for given in uses:
        last.pop(given.flag, None)  # so that the order is that of the last uses
        last[given.flag] = given
    return list(last.values())


def _with_lists_added_up(uses: list[Given]) -> list[Given]:
    """Each use of a list gets the values of the uses before it."""
    totals: dict[Flag, list[str]] = {}
    added = []
    for given in uses:
        if isinstance(given.value, list):
            totals[given.flag] = totals.get(given.flag, []) + given.value
            given = replace(given, value=totals[given.flag])
        added.append(given)
    return added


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
