"""The parts of a message or of a tool's output, and the chat content that they mean.

Chat decides what becomes of a part that the model cannot read, so such a part is handed on and not refused here.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator

from tokenloom_router.dialects.common.fields import JsonObject, Many
from tokenloom_router.dialects.common.guidance import as_text
from tokenloom_router.dialects.openai.messages import result_content
from tokenloom_router.dialects.openai.via_chat import Content, image_content, join_contents, union_by_type


def _url_within(source: object) -> object:
    """Gateways that translate from chat leave a source within an object, as chat has it."""
    return (source.get("url") or source.get("data")) if isinstance(source, dict) else source


Source = Annotated[str | None, BeforeValidator(_url_within)]


def _file_content(**file: str | None) -> list[JsonObject]:
    return [{"type": "file", "file": file}]


class TextPart(BaseModel):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str | None

    def as_content(self) -> Content:
        return self.text or ""


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    refusal: str

    def as_content(self) -> Content:
        return self.refusal


class ImagePart(BaseModel):
    type: Literal["input_image", "image_url", "computer_screenshot"]
    image_url: Source = None
    file_id: str | None = None
    detail: Literal["auto", "low", "high", "original"] | None = None

    def as_content(self) -> Content:
        return image_content(self.image_url, self.detail) if self.image_url else _file_content(file_id=self.file_id)


class AudioPart(BaseModel):
    type: Literal["input_audio"]
    audio_url: Source = None
    input_audio: Source = None
    file_id: str | None = None

    def as_content(self) -> Content:
        source = self.audio_url or self.input_audio
        return [{"type": "audio_url", "audio_url": source}] if source else _file_content(file_id=self.file_id)


class VideoPart(BaseModel):
    type: Literal["input_video", "video_url"]
    video_url: Source

    def as_content(self) -> Content:
        return [{"type": "video_url", "video_url": self.video_url}]


class FilePart(BaseModel):
    type: Literal["input_file"]
    filename: str | None = None
    file_data: str | None = None
    file_url: str | None = None
    file_id: str | None = None

    def as_content(self) -> Content:
        return _file_content(filename=self.filename or self.file_url, file_data=self.file_data, file_id=self.file_id)


def _as_parts(content: object) -> list[object]:
    """A string stands for a part of text, among parts too. Any other value that is not a list is read as its JSON."""
    if content is None:
        return []
    parts = content if isinstance(content, list) else [as_text(content)]
    return [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]


Part = union_by_type(TextPart, RefusalPart, ImagePart, AudioPart, VideoPart, FilePart)
_PartList = Many[Part]  # type: ignore[valid-type]
Parts = Annotated[_PartList, BeforeValidator(_as_parts, json_schema_input_type=str | _PartList)]
ResultParts = Annotated[Parts, BeforeValidator(result_content)]


def content_of(parts: list[Any]) -> Content:
    return join_contents((part.as_content() for part in parts), gap="\n")
