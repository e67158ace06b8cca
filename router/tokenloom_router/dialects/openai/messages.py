"""A chat message in OpenAI's form, with its parts and its tool calls."""

import contextlib
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.fields import JsonObject, Many
from tokenloom_router.http.json_body import read_value
from tokenloom_router.prompts.chat_template import media_mark
from tokenloom_router.request import Media

LOW_DETAIL_PIXELS = 512
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # clients and templates each use one of them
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


class Part(BaseModel):
    type: str
    text: str | None = None
    image_url: LinkOrUrl | None = None
    video_url: LinkOrUrl | None = None
    audio_url: LinkOrUrl | None = None
    input_audio: Link | None = None

    def media(self) -> Media | None:
        if self.type not in MEDIA_KINDS:
            return None
        link: Link | None = getattr(self, self.type)
        return link.media(MEDIA_KINDS[self.type]) if link else None


class Function(BaseModel):
    name: str
    arguments: Any = None


class ToolCall(BaseModel):
    model_config = ConfigDict(extra="allow")

    function: Function


class Message(BaseModel):
    model_config = ConfigDict(extra="allow")  # the template may know more fields than we do

    role: str
    content: str | Many[Part] | None = None
    tool_calls: Many[ToolCall] | None = None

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


def _parsed_arguments(arguments: object) -> object:
    """Clients send them as JSON text, and templates want them parsed. Text that is not JSON stays as it is."""
    if not arguments:
        return {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            return read_value(arguments.encode())
    return arguments
