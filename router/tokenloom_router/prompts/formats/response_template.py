"""Reads what a checkpoint says of its own replies: the `response_template` in its tokenizer_config.json.

That gives each field of a reply the texts or regexes that open and close it. It either singles out a known format,
or describes a new one whose markers are fixed texts and whose arguments are JSON.
"""

import contextlib
import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import regex
from pydantic import BaseModel, ValidationError

from tokenloom_router.prompts.formats.probes import TOOL_CALL
from tokenloom_router.reply_format import Framing, Span, ToolFormat
from tokenloom_router.reply_format.description import PLAIN
from tokenloom_router.reply_format.patterns import GAP, NAME
from tokenloom_router.reply_format.shapes import json_blocks, json_list
from tokenloom_text.files import describe_problem, read_json

logger = logging.getLogger(__name__)

NAME_OF_FORMAT = "response_template"
MATCH_TIMEOUT_S = 0.05  # the checkpoint's regexes run only on our own short samples, and not for longer than this
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_WHITESPACE = re.compile(r"\\s[*+?]|(?:\\n|\n| )[*?]")
_NAME_GROUP = re.compile(r"\(\?P<name>[^()]*\)")
_FIXED_TEXT = re.compile(r"(?:\\\W|\\n|[^\\.^$*+?()\[\]|])*")


class ReplyField(BaseModel):
    open: str | list[str] = ""
    open_pattern: str = ""
    close: str | list[str] = ""
    close_pattern: str = ""
    content: str = "text"
    content_args: dict[str, Any] = {}
    transform_each: bool = False

    @property
    def opening(self) -> str:
        return self.open_pattern or _as_regex(self.open)

    @property
    def closing(self) -> str:
        return self.close_pattern or _as_regex(self.close)

    def span(self) -> Span | None:
        """Returns its usual markers, if both are fixed texts."""
        start = _first(self.open) or _fixed_text(self.open_pattern)
        end = _first(self.close) or _fixed_text(self.close_pattern)
        return Span(start.strip(), end.strip()) if start.strip() and end.strip() else None


class ResponseTemplate(BaseModel):
    """Without any fields, it says nothing."""

    fields: dict[str, ReplyField] = {}

    def framing(self, known: Sequence[Framing]) -> Framing | None:
        """Returns the first known framing that has its markers of reasoning, or else a new one."""
        spans = (self.fields[name].span() for name in _REASONING_FIELDS if name in self.fields)
        reasoning = next(filter(None, spans), None)
        if not reasoning:
            return None
        for framing in known:
            if any(span.start.strip() == reasoning.start for span in framing.reasonings):
                return framing
        answer = self.fields["content"].span() if "content" in self.fields else None
        return Framing(
            names=(NAME_OF_FORMAT,), reasonings=(reasoning,), answers=(answer, PLAIN) if answer else (PLAIN,)
        )

    def matching(self, candidates: Sequence[ToolFormat]) -> list[ToolFormat]:
        """Returns the formats whose calls it would find, and would read in the right notation."""
        calls = self.fields.get("tool_calls")
        return [one for one in candidates if _describes(calls, one)] if calls and calls.opening else []

    def own_tool_formats(self) -> list[ToolFormat]:
        """Returns the format that it spells out, if it does."""
        calls = self.fields.get("tool_calls")
        if not calls or calls.content != "json" or calls.content_args:
            return []
        if span := calls.span():
            shape = json_list if calls.transform_each else json_blocks
            return [shape(NAME_OF_FORMAT, start=span.start, end=span.end)]
        before, *after = map(_fixed_text, _NAME_GROUP.split(calls.open_pattern))
        end = _first(calls.close) or _fixed_text(calls.close_pattern)
        if not before.strip() or len(after) != 1 or not end:
            return []
        blocks = json_blocks(NAME_OF_FORMAT, start=before.strip(), end=end)
        return [replace(blocks, head=(GAP, NAME, after[0], GAP), tail=(GAP, end))]


def read_response_template(folder: Path) -> ResponseTemplate:
    declared = read_json(folder / "tokenizer_config.json", required=False).get("response_template")
    try:
        return ResponseTemplate.model_validate(declared or {})
    except ValidationError as error:
        logger.warning("The model's response_template is passed over: %s", describe_problem(error).strip())
        return ResponseTemplate()


def _describes(calls: ReplyField, tool_format: ToolFormat) -> bool:
    """Whether the field finds a sample call, and says that its inside is JSON just if that is in braces or brackets."""
    sample = tool_format.write([TOOL_CALL])
    pattern = f"(?:{calls.opening})(?P<inside>.*?)(?:{calls.closing or '$'})"
    with contextlib.suppress(regex.error, TimeoutError):
        if found := regex.search(pattern, sample, regex.DOTALL, timeout=MATCH_TIMEOUT_S):
            inside: str = found["inside"]
            return inside.lstrip().startswith(("{", "[")) == (calls.content == "json")
    return False


def _first(texts: str | list[str]) -> str:
    return texts if isinstance(texts, str) else next(iter(texts), "")


def _as_regex(texts: str | list[str]) -> str:
    return "|".join(map(re.escape, [texts] if isinstance(texts, str) else texts))


def _fixed_text(pattern: str) -> str:
    """Returns the one text that a regex matches, apart from optional whitespace, or else nothing."""
    pattern = _WHITESPACE.sub("", pattern)
    if not _FIXED_TEXT.fullmatch(pattern):
        return ""
    return re.sub(r"\\(.)", lambda escape: "\n" if escape[1] == "n" else escape[1], pattern, flags=re.DOTALL)
