"""A chat message in OpenAI's form, with its parts and its tool calls."""

import contextlib
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.fields import JsonObject, Many
from tokenloom_router.dialects.common.guidance import as_text
from tokenloom_router.http.json_body import read_value
from tokenloom_router.prompts.templates.chat_template import media_mark
from tokenloom_router.prompts.templates.repairs import REASONING_KEYS
from tokenloom_router.prompts.tools.custom_input import ARGUMENT
from tokenloom_router.request import Media

LOW_DETAIL_PIXELS = 512
# The kind of media in each type of part. The part has a field that is named as its type is.
MEDIA_KINDS = {"image_url": "image", "video_url": "video", "audio_url": "audio", "input_audio": "audio"}


class Link(BaseModel):
    url: str = Field(validation_alias=AliasChoices("url", "data"))
    detail: Literal["auto", "low", "high", "original"] | None = None

    def media(self, kind: str, field: str = "prompt") -> Media:
        return Media(kind, self.url, field, shrink_to=LOW_DETAIL_PIXELS if self.detail == "low" else 0)


def _url_as_link(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


LinkOrUrl = Annotated[Link, BeforeValidator(_url_as_link, json_schema_input_type=str | Link)]


class File(BaseModel):
    filename: str | None = None
    file_data: str | None = None
    file_id: str | None = None


class Part(BaseModel):
    model_config = ConfigDict(extra="allow")  # gateways have types of their own, which `history.py` reads

    type: str
    text: str | None = None
    image_url: LinkOrUrl | None = None
    video_url: LinkOrUrl | None = None
    audio_url: LinkOrUrl | None = None
    input_audio: Link | None = None
    refusal: str | None = None
    file: File | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, data: Any) -> Any:
        return {"type": "text", "text": data} if isinstance(data, str) else data

    def media(self) -> Media | None:
        if self.type not in MEDIA_KINDS:
            return None
        link: Link | None = getattr(self, self.type)
        return link.media(MEDIA_KINDS[self.type]) if link else None


class Function(BaseModel):
    name: str
    arguments: Any = None


def _call_if_named(call: object) -> object:
    """Clients in typed languages write an empty `function_call` where there is none."""
    return call if isinstance(call, dict) and call.get("name") else None


class ToolCall(BaseModel):
    model_config = ConfigDict(extra="allow")

    function: Function

    @model_validator(mode="before")
    @classmethod
    def _from_custom(cls, data: Any) -> Any:
        """The model knows a custom tool as a function of one string."""
        custom = data.get("custom") if isinstance(data, dict) else None
        if not isinstance(custom, dict) or data.get("function"):
            return data
        function = {"name": custom.get("name"), "arguments": {ARGUMENT: custom.get("input") or ""}}
        return {"id": data.get("id"), "type": "function", "function": function}


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # the template may know more fields than we do

    role: str
    content: str | Many[Part] | None = None
    tool_calls: Many[ToolCall] | None = None
    function_call: Annotated[Function | None, BeforeValidator(_call_if_named)] = None

    @model_validator(mode="before")
    @classmethod
    def _result_as_text(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("role") not in ("tool", "function"):
            return data
        return data | {"content": result_content(data.get("content"))}

    def for_template(self) -> JsonObject:
        """Returns the message as chat templates expect it. Its content is a string, with a mark for each media part."""
        message = self.model_dump(exclude_none=True)
        message["content"] = self.text("messages", marks_media=True)
        for tool_call in message.get("tool_calls", []):
            function = tool_call["function"]
            function["arguments"] = _parsed_arguments(function.get("arguments"))
        if not self.tool_calls:
            message.pop("tool_calls", None)
        if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
        return message

    def text(self, field: str, marks_media: bool = False) -> str:
        """Returns the content as one string. Without `marks_media`, a media part is an error in the body's `field`."""
        if not isinstance(self.content, list):
            return self.content or ""
        pieces = []
        follows_text = False
        for part in self.content:
            media = part.media() if marks_media else None
            if part.type == "text" and part.text is not None:
                pieces.append("\n" + part.text if follows_text else part.text)
            elif media:
                pieces.append(media_mark(media.kind))
            else:
                known = ", ".join(["text", *MEDIA_KINDS]) if marks_media else "text"
                raise InvalidRequest(f"has a `{part.type[:50]}` part that is empty or not one of: {known}", field)
            follows_text = part.type == "text"
        return "".join(pieces)


def result_content(content: object) -> object:
    """Returns a result's parts or its text. Some clients send what their tool returned as it is, and not as JSON."""
    is_parts = isinstance(content, list) and all(map(_is_part, content))
    return content if is_parts or content is None else as_text(content)


def _is_part(item: object) -> bool:
    return isinstance(item, str) or (isinstance(item, dict) and "type" in item)


def _parsed_arguments(arguments: object) -> object:
    """Clients send them as JSON text, and templates want them parsed. Text that is not JSON stays as it is."""
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = read_value(arguments.encode())
    return arguments or {}
