"""Reads all that clients and gateways leave in a chat history, as text, media, reasoning and calls of functions.

A client cannot take anything out of its history, so nothing there may fail every later turn. What the model cannot
read is refused only where a person has just put it. Anywhere else, a note tells the model that it was left out.
"""

import base64
import itertools
import re
from typing import Any

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.rules import check_modality
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.fields import JsonObject
from tokenloom_router.dialects.openai.messages import MEDIA_KINDS, File, Message, Part, ToolCall
from tokenloom_router.prompts.templates.repairs import REASONING_KEYS, SYSTEM_ROLES
from tokenloom_router.workers import giving_way

# Marks a part that was in an earlier message than the one which now holds it. A client may keep a question that was
# refused, and put the next one after it.
EARLIER = "x-earlier"

# Claude Code's first system block. A gateway may join the next one to it, with or without a line break.
_BILLING_HEADER = re.compile(r"x-anthropic-billing-header:(?:(?: *\w+=[^;\n]*;?)+|.*)\s*")
_TEXT_TYPES = ("text", "input_text", "output_text")
_REASONING_TYPES = ("thinking", "reasoning", "reasoning_content", "redacted_thinking")
_CALL_TYPES = ("tool_use", "tool_call", "function_call")  # parts in which a framework repeats `tool_calls`
_REASONING_LISTS = ("reasoning_details", "thinking_blocks")  # OpenRouter's and LiteLLM's
_THOUGHT_KEYS = ("text", "thinking", "reasoning", "reasoning_content", "content", "summary")
_PDF_START = "JVBERi"  # "%PDF" in base64


class UnreadableImage(InvalidRequest):
    """The question has an image that the model cannot read."""


def readable_history(messages: list[Message], info: pb.InfoResponse) -> list[Message]:
    """Returns messages whose parts are all texts, or media that the model takes. Run it off the event loop."""
    question = _question(messages)
    readable = []
    call_id = None  # of the latest `function_call`
    for index, message in enumerate(giving_way(messages)):
        is_system = message.role in SYSTEM_ROLES
        changes = _read_content(message, info, refuses=is_system or message is question)
        if is_system and message.content and not changes["content"] and len(messages) > 1:
            continue  # it had only the billing header
        if message.function_call and not message.tool_calls:
            call_id = f"call{index:05}"
            call = ToolCall.model_validate({"id": call_id, "type": "function", "function": message.function_call})
            changes["tool_calls"] = [call]
        if message.role == "function":
            changes |= {"role": "tool", "tool_call_id": call_id}
        readable.append(message.model_copy(update=changes | {"function_call": None}))
    return readable or [Message(role="system", content="")]


def without_billing_header(text: str) -> str:
    """The header changes from one request to the next, and would keep all that follows it out of the prefix cache."""
    header = _BILLING_HEADER.match(text)
    return text[header.end() :] if header else text


def file_text(name: str | None, text: str) -> str:
    return f"{name}:\n{text}" if name else text


def _question(messages: list[Message]) -> Message | None:
    """Returns the user's message that this request is to answer, if it is one.

    One that follows a result does not count: agents put the result's media there, where a result may have only text.
    """
    spoken = (message for message in reversed(messages) if message.role not in SYSTEM_ROLES)
    latest = list(itertools.islice(spoken, 3))
    if latest and latest[0].role == "assistant":  # the start of the answer
        del latest[0]
    roles = [message.role for message in latest[:2]]
    if roles[:1] != ["user"] or roles[1:] in (["tool"], ["function"]):
        return None
    return latest[0]


def _read_content(message: Message, info: pb.InfoResponse, refuses: bool) -> JsonObject:
    """Returns the message's new `content`, and its `reasoning` if that was in some other place."""
    extra = message.model_extra or {}
    given = message.content or _said_otherwise(extra)
    parts = []
    thoughts = []
    for part in [_text_part(given)] if isinstance(given, str) else given:
        if part.type in _REASONING_TYPES:
            thoughts.append(part.model_dump())
            continue
        may_refuse = refuses and EARLIER not in (part.model_extra or {})
        repeats_a_call = part.type in _CALL_TYPES and message.tool_calls
        is_blank = part.type in _TEXT_TYPES and part.text is None and not may_refuse
        if not repeats_a_call and not is_blank:
            parts.append(_readable_part(part, info, may_refuse))
    if message.role in SYSTEM_ROLES:
        parts = _without_billing_parts(parts)

    changes: JsonObject = {"content": parts}
    places = [*map(extra.get, REASONING_KEYS), thoughts, *map(extra.get, _REASONING_LISTS)]
    if any(places):
        reasoning = next(filter(None, map(_thought, places)), None)  # gateways repeat it in several of the places
        changes |= dict.fromkeys(REASONING_KEYS, reasoning)
    return changes


def _said_otherwise(extra: JsonObject) -> str | list[Part]:
    """Returns what an assistant without `content` said: a refusal, or the transcript of its speech."""
    audio = extra.get("audio")
    said = extra.get("refusal") or (audio.get("transcript") if isinstance(audio, dict) else None)
    if isinstance(said, str):
        return said
    return [Part(type="audio")] if audio else []


def _thought(value: Any) -> str:
    """Returns the text in reasoning of any shape. What is encrypted is of use only to the model that wrote it."""
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(_thought, value)))
    if isinstance(value, dict):
        return next(filter(None, (_thought(value.get(key)) for key in _THOUGHT_KEYS)), "")
    return value if isinstance(value, str) else ""


def _without_billing_parts(parts: list[Part]) -> list[Part]:
    kept = []
    for part in parts:
        if not part.text or not _BILLING_HEADER.match(part.text):
            kept.append(part)
        elif rest := without_billing_header(part.text):
            kept.append(_text_part(rest))
    return kept


def _readable_part(part: Part, info: pb.InfoResponse, refuses: bool) -> Part:
    try:
        part = _as_text_or_media(part)
        if media := part.media():
            check_modality(media.kind, info, "messages")
    except InvalidRequest as error:
        if refuses and part.image_url:
            raise UnreadableImage(error.problem, error.field) from None
        if refuses:
            raise
        return _text_part(f"[Left out, since this model cannot read it: {_name(part)}]")
    return part


def _as_text_or_media(part: Part) -> Part:
    extra = part.model_extra or {}
    source = extra.get("source")
    if part.media() or (part.type == "text" and part.text is not None):
        return part
    if part.type in _TEXT_TYPES and part.text is not None:
        return _text_part(part.text)
    if part.type == "refusal" and part.refusal is not None:
        return _text_part(part.refusal)
    if part.type == "document" and isinstance(source, dict) and source.get("type") == "text":  # LiteLLM's
        return _text_part(file_text(extra.get("title"), str(source.get("data", ""))))
    if part.type == "file" and part.file and (read := _read_file(part.file)):
        return read
    if part.type in (*_TEXT_TYPES, *MEDIA_KINDS):
        raise InvalidRequest(f"has a `{part.type}` part that is empty", "messages")
    raise InvalidRequest(f"has content that cannot be read here: {_name(part)}. Send it as text", "messages")


def _read_file(file: File) -> Part | None:
    """Reads a file of text, or one that is an image, a video or a sound. Returns None for any other."""
    if not file.file_data:
        return None
    header, _, encoded = file.file_data.rpartition("base64,")
    kind = header.removeprefix("data:").partition("/")[0]
    if kind in MEDIA_KINDS.values():
        return Part.model_validate({"type": f"{kind}_url", f"{kind}_url": file.file_data})
    if encoded.startswith(_PDF_START):  # some are valid UTF-8, but not their own text
        return None
    try:
        text = base64.b64decode(encoded, validate=True).decode()
    except ValueError:
        return None
    return None if "\0" in text else _text_part(file_text(file.filename, text))


def _name(part: Part) -> str:
    """Says what a part is, to the client in an error or to the model in a note."""
    if part.type == "file" and part.file:
        name = part.file.filename or part.file.file_id or ""
        return f"`file` {name[:200]}".rstrip()
    return f"`{MEDIA_KINDS.get(part.type, part.type[:50])}`"


def _text_part(text: str) -> Part:
    return Part(type="text", text=text)
