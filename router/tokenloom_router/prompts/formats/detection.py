"""Finds how a model writes its replies. Its template is the oracle: what that writes, we must be able to read."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from tokenloom_router.prompts.formats.probes import Prober, Sample, find_call
from tokenloom_router.prompts.formats.response_template import ResponseTemplate, read_response_template
from tokenloom_router.prompts.formats.tool_prompt import Habits
from tokenloom_router.prompts.templates.chat_template import ChatTemplate
from tokenloom_router.reply_format import Framing, ToolFormat
from tokenloom_router.reply_format.framings import FRAMINGS, GEMMA_4, MISTRAL, THINK, UNMARKED, framing_named
from tokenloom_router.reply_format.tool_formats import GENERIC, TOOL_FORMATS, tool_formats_named
from tokenloom_router.settings import RouterSettings
from tokenloom_text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_KNOWN_BY_TOKENS = (THINK, MISTRAL, GEMMA_4)  # a model that has these tokens may reason, whatever its template shows


@dataclass(frozen=True)
class ModelFormat:
    """How one model writes its replies, and what its template does with tools."""

    framing: Framing = UNMARKED
    tool_format: ToolFormat | None = None  # None: the template writes calls in a format that is not known here
    habits: Habits = field(default_factory=Habits)

    def summary(self) -> dict[str, str | None]:
        return {
            "tool_call_parser": self.tool_format.name if self.tool_format else None,
            "reasoning_parser": self.framing.name if self.framing.reasonings else None,
        }


def find_format(
    template: ChatTemplate | None, folder: Path, tokenizer: Tokenizer, settings: RouterSettings
) -> ModelFormat:
    """Renders the template some ten times, so run it off the event loop."""
    if template is None:
        return ModelFormat()
    prober = Prober(template, settings.default_chat_template_kwargs)
    declared = read_response_template(folder)
    tool_format, habits = _find_tool_format(template, prober, declared, settings.tool_call_parser)
    framing = tool_format.framing if tool_format else None
    framing = framing or _find_framing(template, prober, declared, tokenizer, settings.reasoning_parser)
    found = ModelFormat(framing, tool_format, habits)
    logger.info(
        "Reply format: tool calls are %s, and reasoning is %s",
        tool_format.name if tool_format else "in an unknown format, so `tools` will be refused",
        found.summary()["reasoning_parser"] or "not marked",
    )
    return found


def _find_tool_format(
    template: ChatTemplate, prober: Prober, declared: ResponseTemplate, wanted: str
) -> tuple[ToolFormat | None, Habits]:
    """`wanted` is the value of `--tool-call-parser`."""
    named = tool_formats_named(wanted)
    if GENERIC in named:
        return GENERIC, Habits()
    known = named or TOOL_FORMATS
    new = [] if named else declared.own_tool_formats()
    candidates = [*known, *new]

    first_sample = None
    for sample in prober.samples():
        first_sample = first_sample or sample
        if written := _written_format(sample, known, prober) or _written_format(sample, new, prober):
            return written, sample.habits
    if first_sample:  # it writes calls, but in none of these formats
        if named:
            logger.warning("The chat template does not write tool calls as --tool-call-parser %s does", wanted)
        return next(iter(named or declared.matching(candidates)), None), first_sample.habits

    evidence = template.all_sources + prober.prompt_with_tools
    hinted = declared.matching(candidates)
    if prober.lists_tools:
        hinted += [one for one in candidates if _has_all(evidence, one.signs)] + named
    if not hinted:
        # Such a template has a format of its own, but failed on the probes.
        has_failed = "tool_calls" in template.all_sources and (prober.lists_tools or not prober.prompt())
        return None if has_failed and not named else GENERIC, Habits()
    habits = Habits(lists_tools=prober.lists_tools, calls="unwritten")
    return hinted[0], prober.sample(habits, hinted[0].ids, hinted[0]).habits


def _written_format(sample: Sample, candidates: Sequence[ToolFormat], prober: Prober) -> ToolFormat | None:
    """Returns the format that accounts for the most of the sample's text, if any does for its call."""
    best = None
    most_characters = 0
    for candidate in candidates:
        place = find_call(sample.text, candidate)
        if not place or len(place) <= most_characters:
            continue
        # A call without a marker could be the inside of some other format, unless it stands where text would.
        if candidate.bare_openings and _last_line(sample.text[: place.start]) != _last_line(prober.before_answer()):
            continue
        best = candidate
        most_characters = len(place)
    return best


def _last_line(text: str) -> str:
    return text.rstrip().rpartition("\n")[2]


def _find_framing(
    template: ChatTemplate, prober: Prober, declared: ResponseTemplate, tokenizer: Tokenizer, wanted: str
) -> Framing:
    """`wanted` is the value of `--reasoning-parser`."""
    reply = prober.reasoned_reply()
    evidence = template.all_sources + reply
    shown = [one for one in FRAMINGS if _has_all(evidence, one.signs)]
    if named := framing_named(wanted):
        shown.append(named)
    elif wanted != "auto":
        logger.warning("--reasoning-parser %s is not known here, and has no effect", wanted)
    shown += [one for one in _KNOWN_BY_TOKENS if tokenizer.token_id(one.reasonings[0].end) is not None]
    framing = declared.framing([*shown, THINK, *FRAMINGS]) or next(iter(shown), UNMARKED)

    added = reply.removeprefix(prober.prompt())
    if framing.reasonings and added.lstrip().startswith(framing.reasonings[0].start):
        return replace(framing, lead=added.removesuffix(added.lstrip()))
    return framing


def _has_all(text: str, signs: Sequence[str]) -> bool:
    return bool(signs) and all(sign in text for sign in signs)
