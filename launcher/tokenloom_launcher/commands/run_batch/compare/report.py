"""Gives each line of a finished batch its verdict, and the whole an exit status."""

import collections
import enum
import json
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from tokenloom_launcher.commands.remote import printable
from tokenloom_launcher.commands.run_batch.batch import Batch
from tokenloom_launcher.commands.run_batch.compare.answers import answer_of
from tokenloom_launcher.commands.run_batch.compare.chance import samples_without_seed
from tokenloom_launcher.commands.run_batch.compare.difference import differences
from tokenloom_launcher.commands.run_batch.compare.earlier import EarlierFile, Output
from tokenloom_launcher.commands.run_batch.compare.model_files import ModelFiles
from tokenloom_launcher.commands.run_batch.lines import RequestLine, is_mishap, to_json

DIFFERENT_STATUS = 3  # 1 is that of a run that has failed, and 2 that of a wrong command
UNPROVEN_STATUS = 4
UNSEEDED = "it samples without a seed, so any two runs may differ. Give it a seed, or a temperature of 0"


class Outcome(enum.Enum):
    IDENTICAL = "identical"
    DIFFERENT = "different"
    NOT_COMPARABLE = "not comparable"


class Verdict(NamedTuple):
    outcome: Outcome
    detail: str = ""


class Comparison:
    """Compares a batch that has all its outputs with an earlier file."""

    def __init__(self, batch: Batch, earlier: EarlierFile) -> None:
        self._batch = batch
        self._earlier = earlier
        self._files = ModelFiles(batch.models)
        self._num_without_id = 0
        self._has_other_stamp = False
        self._has_compared_answers = False

    def report(self) -> int:
        """Print a line for each id and a summary, and give the exit status."""
        counts: collections.Counter[Outcome] = collections.Counter()
        for custom_id, (outcome, detail) in self._verdicts():
            counts[outcome] += 1
            print(printable(f"{to_json(custom_id).decode()}: {outcome.value}{': ' if detail else ''}{detail}"))
        if self._num_without_id:
            print(f"Bad lines that have no id of their own are left out: {self._num_without_id:,}")
        if self._has_other_stamp:
            print("The earlier run had another model, or other settings that change answers")
        if not self._has_compared_answers:
            print("No line has an answer to the same request in both files, so nothing is proven")
        totals = ", ".join(f"{counts[outcome]:,} {outcome.value}" for outcome in Outcome)
        print(printable(f"Compared with {self._earlier.name}: {totals}"), flush=True)
        if counts[Outcome.DIFFERENT]:
            return DIFFERENT_STATUS
        return UNPROVEN_STATUS if counts[Outcome.NOT_COMPARABLE] or not self._has_compared_answers else 0

    def _verdicts(self) -> Iterator[tuple[str, Verdict]]:
        for line, text in self._batch.outputs():
            now = Output.parse(text)
            assert now  # the batch has written it, or has read it before
            if now.line.custom_id is None:
                self._num_without_id += 1
            else:
                yield now.line.custom_id, self._judge(line, self._earlier.take(now.line.custom_id), now)
        for custom_id in self._earlier.ids_left():
            yield custom_id, Verdict(Outcome.NOT_COMPARABLE, "only the earlier file has it")

    def _judge(self, line: RequestLine | None, before: Output | None, now: Output) -> Verdict:
        """`line` is None if it could not be sent."""
        if not before:
            return Verdict(Outcome.NOT_COMPARABLE, "the earlier file does not have it")
        if line and before.line.status is not None and before.line.digest != now.line.digest:
            return Verdict(Outcome.NOT_COMPARABLE, "the earlier run was asked something else under this id")
        if before.line.is_error or now.line.is_error:
            return _judge_errors(before, now)
        assert line
        self._has_compared_answers = True
        self._has_other_stamp |= before.line.stamp != now.line.stamp
        return self._judge_answers(line, before, now)

    def _judge_answers(self, line: RequestLine, before: Output, now: Output) -> Verdict:
        request = json.loads(line.body)
        model = line.model
        if not model and isinstance(now.body, dict):  # the server has chosen one
            model = str(now.body.get("model", ""))
        answers = (answer_of(before.body, request), answer_of(now.body, request))
        found = differences(*answers, find_tokenizer=partial(self._files.tokenizer, model))
        if not found:
            return Verdict(Outcome.IDENTICAL)
        compat = self._batch.models.settings_of(model).compat
        if samples_without_seed(line, request, self._files.sampling_defaults(model), compat):
            return Verdict(Outcome.NOT_COMPARABLE, UNSEEDED)
        return Verdict(Outcome.DIFFERENT, "; ".join(found))


def _judge_errors(before: Output, now: Output) -> Verdict:
    """A refusal's wording is no part of an answer, so the same status is the same error."""
    if before.line.status and is_mishap(before.line.status):
        return Verdict(Outcome.NOT_COMPARABLE, f"the earlier run got no answer ({before.problem})")
    if before.line.is_error and now.line.is_error and before.line.status == now.line.status:
        wording = "" if before.problem == now.problem else ", in other words"
        return Verdict(Outcome.IDENTICAL, f"an error both times{wording}")
    earlier, later = (f"an error ({each.problem})" if each.line.is_error else "an answer" for each in (before, now))
    return Verdict(Outcome.DIFFERENT, f"it was {earlier} and is now {later}")
