"""OpenAI's Responses API, as chat. Nothing is stored."""

import itertools
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field
from starlette.types import ASGIApp
from typing_extensions import TypedDict

from tokenloom_proto.errors import InvalidRequest, TokenloomError
from tokenloom_router.dialects.common.body import Fields, Many, Positive
from tokenloom_router.dialects.openai import ERRORS
from tokenloom_router.dialects.openai.messages import MAX_MESSAGES, call_message, image_content, joined, merged
from tokenloom_router.dialects.openai.tools import FunctionTool, Tools, only
from tokenloom_router.dialects.openai.via_chat import Object, Phase, TranslatedBody, section_events, text_as_parts
from tokenloom_router.http.endpoint import Endpoint, Exchange
from tokenloom_router.http.replies import EventStream, Json
from tokenloom_router.prompts.reply_parser import Section
from tokenloom_router.serving.choice import Choice
from tokenloom_router.workers import giving_way, off_loop

NAMES = {"messages": "input", "response_format": "text.format"}
_PART_TYPES = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class ImagePart(BaseModel):
    type: Literal["input_image"]
    image_url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


Part = Annotated[TextPart | ImagePart, Field(discriminator="type")]
Parts = Annotated[Many[Part], BeforeValidator(text_as_parts, str | list[Part])]


class MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Parts


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Parts | None = None
    summary: Parts | None = None


class CallItem(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: str
    output: Parts


def _with_types(items: object) -> object:
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    if not isinstance(items, list):
        return items
    return [item | {"type": item.get("type") or "message"} if isinstance(item, dict) else item for item in items]


Item = Annotated[MessageItem | ReasoningItem | CallItem | ResultItem, Field(discriminator="type")]
Items = Annotated[Many[Item], Field(min_length=1, max_length=MAX_MESSAGES)]


class NamedFunction(BaseModel):
    type: Literal["function"]
    name: str


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    json_schema: Object | None = Field(None, alias="schema")


class TextOptions(BaseModel):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(BaseModel):
    effort: str | None = None


class ResponsesBody(TranslatedBody):
    refused = ("previous_response_id", "conversation", "prompt", "store", "background", "context_management")

    input: Annotated[Items, BeforeValidator(_with_types, str | Items)]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: Tools[Annotated[FunctionTool, only("function")]] = []
    tool_choice: Literal["auto", "none", "required"] | NamedFunction = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Many[Literal["reasoning.encrypted_content"]] = []
    truncation: Literal["disabled"] = "disabled"
    metadata: dict[str, str] = {}

    def settings(self) -> Object:
        """Those that a reply repeats."""
        names = "instructions max_output_tokens tool_choice parallel_tool_calls text reasoning truncation metadata"
        settings = self.model_dump(include={*names.split(), "temperature", "top_p"}, by_alias=True)
        return settings | {"tools": [{"type": "function", **dict(tool)} for tool in self.tools]}

    def as_chat(self) -> Object:
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice = self.tool_choice
        return {
            "messages": merged(system + list(map(_as_message, giving_way(self.input)))),
            "add_generation_prompt": True,
            "max_tokens": self.max_output_tokens,
            "tools": [{"function": tool} for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text.format and self.text.format.model_dump(by_alias=True),
            "reasoning_effort": self.reasoning.effort,
        }


def _as_message(item: Item) -> Object:
    def text(parts: list[Part] | None) -> str | list[Object]:
        each = (p.text if isinstance(p, TextPart) else image_content(p.image_url, p.detail) for p in parts or [])
        return joined(each, "\n")

    if isinstance(item, MessageItem):
        return {"role": "system" if item.role == "developer" else item.role, "content": text(item.content)}
    if isinstance(item, ReasoningItem):
        if isinstance(reasoning := text(item.content or item.summary), list):
            raise InvalidRequest("cannot have an image in a reasoning item", "input")
        return {"role": "assistant", "reasoning": reasoning}
    if isinstance(item, CallItem):
        return call_message(item.call_id, item.name, item.arguments)
    return {"role": "tool", "tool_call_id": item.call_id, "content": text(item.output)}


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


async def responses(exchange: Exchange) -> ASGIApp:
    """Continue a conversation that is sent whole, as a list of items."""
    exchange.reserve()
    body, id_ = await exchange.parse(ResponsesBody), f"resp_{secrets.token_hex(16)}"
    call = await exchange.submit([await body.request(exchange.model, id_, NAMES)])
    choice, numbers = call.choices[0], itertools.count()
    head = await off_loop(body.settings) | {
        "id": id_,
        "object": "response",
        "created_at": int(time.time()),
        "store": False,
        "model": exchange.model.check_name(body.model),
    }

    def response(error: TokenloomError | None = None) -> Object:
        return head | {
            "status": "failed" if error else _status(choice),
            "output": [_item(choice, section) for section in choice.sections],
            "incomplete_details": {"reason": "max_output_tokens"} if choice.finish == "length" else None,
            "error": {"code": "server_error", "message": str(error)} if error else None,
            "usage": _usage(choice) if choice.finish else None,
        }

    def numbered(events: Iterable[tuple[str, Object]]) -> list[Object]:
        return [{"type": f"response.{kind}", "sequence_number": next(numbers), **fields} for kind, fields in events]

    async def events() -> AsyncIterator[list[Object]]:
        yield numbered((kind, {"response": response()}) for kind in ("created", "in_progress"))
        try:
            async for group in section_events(call, lambda *step: _item_events(choice, *step)):
                yield numbered(group)
            last = response()
        except TokenloomError as error:
            last = response(error)
        yield numbered([(last["status"], {"response": last})])

    if body.stream:
        return EventStream(events(), is_named=True)
    await call.finished()
    return Json(response())


def _status(choice: Choice) -> str:
    return "in_progress" if not choice.finish else "incomplete" if choice.is_cut else "completed"


def _item_id(section: Section) -> str:
    return {"text": "msg_", "reasoning": "rs_", "call": "fc_"}[section.kind] + section.id


def _part(section: Section, text: str) -> Object:
    return {"type": _PART_TYPES[section.kind], "text": text} | ({"annotations": []} if section.kind == "text" else {})


def _item(choice: Choice, section: Section, is_new: bool = False) -> Object:
    is_cut = section is choice.sections[-1] and choice.is_cut
    item = {"id": _item_id(section), "status": "in_progress" if is_new else "incomplete" if is_cut else "completed"}
    if section.kind == "call":
        call = {"call_id": f"call_{section.id}", "name": section.name, "arguments": "" if is_new else section.text}
        return {"type": "function_call", **item, **call}
    content = [] if is_new else [_part(section, section.text)]
    if section.kind == "text":
        return {"type": "message", **item, "role": "assistant", "content": content}
    return {"type": "reasoning", **item, "summary": [], "content": content}


def _item_events(choice: Choice, phase: Phase, section: Section, text: str) -> Iterator[tuple[str, Object]]:
    kind, is_call = _PART_TYPES[section.kind], section.kind == "call"
    where: dict[str, Any] = {"output_index": section.index, "item_id": _item_id(section)}
    where |= {"name": section.name} if is_call else {"content_index": 0}
    extra: Object = {"logprobs": []} if section.kind == "text" else {}
    if phase == "start":
        yield "output_item.added", {"output_index": section.index, "item": _item(choice, section, is_new=True)}
        if not is_call:
            yield "content_part.added", where | {"part": _part(section, "")}
    elif phase == "delta":
        yield f"{kind}.delta", where | extra | {"delta": text}
    else:
        yield f"{kind}.done", where | extra | {"arguments" if is_call else "text": section.text}
        if not is_call:
            yield "content_part.done", where | {"part": _part(section, section.text)}
        yield "output_item.done", {"output_index": section.index, "item": _item(choice, section)}


def _usage(choice: Choice) -> ResponseUsage:
    return ResponseUsage(
        input_tokens=len(choice.prompt_ids),
        output_tokens=choice.num_tokens,
        total_tokens=len(choice.prompt_ids) + choice.num_tokens,
        input_tokens_details={"cached_tokens": choice.cached_tokens, "cache_write_tokens": 0},
        output_tokens_details={"reasoning_tokens": choice.reasoning_tokens},
    )


ENDPOINTS = [Endpoint("POST", "/v1/responses", responses, ERRORS, ResponsesBody, ResponseReply, event=ResponseEvent)]
