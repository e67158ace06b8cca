"""A response, whole or as a stream of events. Each section of the model's reply is one item of its output."""

import itertools
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Literal

from typing_extensions import TypedDict

from tokenloom_proto.errors import TokenloomError
from tokenloom_router.dialects.common.fields import JsonObject
from tokenloom_router.dialects.openai.via_chat import Phase, section_events
from tokenloom_router.dialects.responses.body import Item
from tokenloom_router.prompts.reply_parser import Section
from tokenloom_router.serving.choice import Choice
from tokenloom_router.serving.submission import Submission

# By the kind of a section.
_PART_TYPES = {"text": "output_text", "reasoning": "reasoning_text", "tool_call": "function_call_arguments"}
_ID_PREFIXES = {"text": "msg_", "reasoning": "rs_", "tool_call": "fc_"}

_Event = tuple[str, JsonObject]  # its type, less "response.", and its other fields


class ResponseUsage(TypedDict):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens_details: dict[str, int]


class ResponseReply(TypedDict):
    """It also repeats the request's settings."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    output: list[Item]
    incomplete_details: dict[str, str] | None
    error: dict[str, str] | None
    usage: ResponseUsage | None


class ResponseEvent(TypedDict):
    type: str
    sequence_number: int


class ResponseRenderer:
    """Renders a submission of one choice."""

    def __init__(self, submission: Submission, repeated_fields: JsonObject, model_name: str) -> None:
        self._submission = submission
        self._choice = submission.choices[0]
        self._sequence_numbers = itertools.count()
        self._head = repeated_fields | {
            "id": self._choice.request.tag.id,
            "object": "response",
            "created_at": int(time.time()),
            "store": False,
            "model": model_name,
        }

    def response(self, error: TokenloomError | None = None) -> JsonObject:
        """Returns the response as it stands now."""
        choice = self._choice
        return self._head | {
            "status": "failed" if error else _status(choice),
            "output": [self._finished_item(section) for section in choice.sections],
            "incomplete_details": {"reason": "max_output_tokens"} if choice.finish == "length" else None,
            "error": {"code": "server_error", "message": str(error)} if error else None,
            "usage": _usage(choice) if choice.finish else None,
        }

    async def stream(self) -> AsyncIterator[list[JsonObject]]:
        """An error ends the stream with a failed response, and not with the usual error event."""
        yield self._numbered((kind, {"response": self.response()}) for kind in ("created", "in_progress"))
        try:
            async for events in section_events(self._submission, self._item_events):
                yield self._numbered(events)
            last = self.response()
        except TokenloomError as error:
            last = self.response(error)
        yield self._numbered([(last["status"], {"response": last})])

    def _numbered(self, events: Iterable[_Event]) -> list[JsonObject]:
        numbers = self._sequence_numbers
        return [{"type": f"response.{kind}", "sequence_number": next(numbers), **fields} for kind, fields in events]

    def _item_events(self, phase: Phase, section: Section, text: str) -> Iterator[_Event]:
        part_type = _PART_TYPES[section.kind]
        is_tool_call = section.kind == "tool_call"  # its item has arguments, and no parts
        where: JsonObject = {"output_index": section.index, "item_id": _item_id(section)}
        where |= {"name": section.name} if is_tool_call else {"content_index": 0}
        logprobs: JsonObject = {"logprobs": []} if section.kind == "text" else {}
        if phase == "start":
            yield "output_item.added", {"output_index": section.index, "item": _item(section, "in_progress")}
            if not is_tool_call:
                yield "content_part.added", where | {"part": _part(section, "")}
        elif phase == "delta":
            yield f"{part_type}.delta", where | logprobs | {"delta": text}
        else:
            key = "arguments" if is_tool_call else "text"
            yield f"{part_type}.done", where | logprobs | {key: section.text}
            if not is_tool_call:
                yield "content_part.done", where | {"part": _part(section, section.text)}
            yield "output_item.done", {"output_index": section.index, "item": self._finished_item(section)}

    def _finished_item(self, section: Section) -> JsonObject:
        is_cut = section is self._choice.sections[-1] and self._choice.is_cut
        return _item(section, "incomplete" if is_cut else "completed")


def _status(choice: Choice) -> str:
    if not choice.finish:
        return "in_progress"
    return "incomplete" if choice.is_cut else "completed"


def _item(section: Section, status: Literal["in_progress", "incomplete", "completed"]) -> JsonObject:
    """An item that is in progress is only being announced, so it is empty."""
    is_empty = status == "in_progress"
    head = {"id": _item_id(section), "status": status}
    if section.kind == "tool_call":
        return {
            "type": "function_call",
            **head,
            "call_id": f"call_{section.id}",
            "name": section.name,
            "arguments": "" if is_empty else section.text,
        }
    content = [] if is_empty else [_part(section, section.text)]
    if section.kind == "text":
        return {"type": "message", **head, "role": "assistant", "content": content}
    return {"type": "reasoning", **head, "summary": [], "content": content}


def _item_id(section: Section) -> str:
    return _ID_PREFIXES[section.kind] + section.id


def _part(section: Section, text: str) -> JsonObject:
    part: JsonObject = {"type": _PART_TYPES[section.kind], "text": text}
    if section.kind == "text":
        part["annotations"] = []
    return part


def _usage(choice: Choice) -> ResponseUsage:
    return ResponseUsage(
        input_tokens=len(choice.prompt_ids),
        output_tokens=choice.num_tokens,
        total_tokens=len(choice.prompt_ids) + choice.num_tokens,
        input_tokens_details={"cached_tokens": choice.cached_tokens, "cache_write_tokens": 0},
        output_tokens_details={"reasoning_tokens": choice.reasoning_tokens},
    )
