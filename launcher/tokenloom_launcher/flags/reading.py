"""Gathers flags from every place that has them, and turns them into settings or into a list of all that is wrong."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from tokenloom_launcher.flags.aliases import TGI_VARIABLES
from tokenloom_launcher.flags.catalog import CONFIG, HELP, MODEL, SPELLINGS, belongs_to
from tokenloom_launcher.flags.command_line import CommandLine
from tokenloom_launcher.flags.config_file import ConfigFile
from tokenloom_launcher.flags.kinds import NEUTRAL_VALUES, Arity, Entry, Flag, Given
from tokenloom_launcher.flags.level import Level
from tokenloom_launcher.flags.model_list import ModelList
from tokenloom_launcher.flags.posted import read_posted
from tokenloom_launcher.flags.validation import BadSettings
from tokenloom_launcher.flags.variables import is_under_torchrun, sagemaker_flags
from tokenloom_launcher.settings import Command, ListedSettings, Settings, as_typed, flag
from tokenloom_proto.keys import key_file_problems

log = logging.getLogger(__name__)


class Flags:
    """Owns the flags of one start, from all their sources, and every problem that was found in them.

    The sources, from weakest to strongest, are TGI's variables, the `--config` file, SageMaker's variables and the
    command line. Together they are the top level, which a model's own entry beats.
    Nothing is raised or logged until `settings` or `models` is called.
    """

    def __init__(self, words: Sequence[str], environment: Mapping[str, str], command: Command = "serve") -> None:
        self._environment = environment
        self._command = command
        self._problems: list[str] = []
        self._notes: list[str] = []
        self._entries: list[Entry] | None = None  # None if the top level names the one model
        self._top = Level(self._gather(words), command)
        self.values = self._top.values  # by setting, not yet checked
        self.wants_help = any(given.flag is HELP for given in self._top.given)

    def settings(self) -> Settings:
        """Give the top level's settings, with the first model's id, or raise `BadSettings`."""
        return self._settled[0]

    def models(self) -> list[ListedSettings]:
        """Give every model's settings, in the order in which they were listed, or raise `BadSettings`."""
        return list(self._settled[1])

    def added_model(self, entry: object) -> ListedSettings:
        """Read an entry that an admin has posted, over the top level's flags, or raise `InvalidRequest`."""
        return read_posted(entry, self._top, self._environment)

    def as_typed(self, message: str) -> str:
        """Rewrite a later error, which knows only our names for the flags, with the names that the user typed."""
        return as_typed(message, self._top.typed)

    @cached_property
    def _settled(self) -> tuple[Settings, list[ListedSettings]]:
        """Check everything, and log the flags that have no effect."""
        listed = ModelList(self._top, self._entries, self._environment, self._command)
        problems = self._problems + listed.problems
        if listed.server:
            problems += key_file_problems(listed.server)
        if problems or listed.misfits:  # a flag that could not be read may be the cause of a misfit
            raise BadSettings(list(dict.fromkeys(problems or listed.misfits)))
        for note in dict.fromkeys(self._notes + listed.notes):
            log.warning(note)
        assert listed.server
        return listed.server, listed.models

    def _gather(self, words: Sequence[str]) -> list[Given]:
        """List every use of a flag at the top level, the strongest last, and find the list of models."""
        line = CommandLine(words, self._command)
        self._problems += line.problems
        self._notes += _warn_of_lost_models(line.given)
        stronger = _with_lists_added_up(self._sagemaker_flags() + line.given)
        files = [ConfigFile(given, self._command) for given in stronger if given.flag is CONFIG]
        uses = self._tgi_variables()
        for file in files:
            self._problems += file.problems
            self._notes += _warn_of_lost_models(file.given)
            uses += file.given
        uses += stronger
        if lists := [file for file in files if file.entries is not None]:
            self._take_list(lists[-1], uses)
        elif len(line.models) > 1:
            self._entries = [Entry(model, [Given(MODEL, "--model-id", model, "The model")]) for model in line.models]
        return uses

    def _take_list(self, file: ConfigFile, uses: list[Given]) -> None:
        """A model beside the list may be meant to join it or to replace it, so we do not guess."""
        self._entries = file.entries
        for given in uses:
            if given.flag is MODEL:
                self._problems.append(
                    f"{given.source} is {given.text!r}, but {file.list_source} lists the models; "
                    "add it to that list, or leave it out"
                )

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


def _warn_of_lost_models(uses: list[Given]) -> list[str]:
    """Whoever types `--model A --model B` or `--model A B` may expect both to be served."""
    models = list(dict.fromkeys(given.text for given in reversed(uses) if given.flag is MODEL))
    if len(models) < 2:
        return []
    return [f"{models[0]} takes the place of {models[1]}; several models are given as `serve A B`, or under `models:`"]
