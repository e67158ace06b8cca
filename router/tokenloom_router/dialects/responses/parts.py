"""The parts of a message or of a tool's output, and the chat content that they mean.

Chat decides what becomes of a part that the model cannot read, so such a part is handed on and not refused here.
"""

from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, Discriminator, Tag

from tokenloom_router.dialects.common.fields import JsonObject, Many, Name
from tokenloom_router.dialects.common.guidance import as_text
from tokenloom_router.dialects.openai.via_chat import Content, image_content, join_contents, text_as_parts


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


class UnknownPart(BaseModel):
    type: Name

    def as_content(self) -> Content:
        return [{"type": self.type}]


def models_by_type(*models: type[BaseModel]) -> dict[str, type[BaseModel]]:
    """Returns the model for each value that `type` may have."""
    return {name: model for model in models for name in get_args(model.model_fields["type"].annotation)}


_MODELS = models_by_type(TextPart, RefusalPart, ImagePart, AudioPart, VideoPart, FilePart)


def _tag_of(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else getattr(part, "type", None)
    return _MODELS.get(str(kind), UnknownPart).__name__


def _as_parts(content: object) -> object:
    """Some clients give a tool's output as the very value that the tool returned."""
    if content is None:
        return []
    return text_as_parts(content if isinstance(content, str | list) else as_text(content))


Part = Annotated[
    Annotated[TextPart, Tag("TextPart")]
    | Annotated[RefusalPart, Tag("RefusalPart")]
    | Annotated[ImagePart, Tag("ImagePart")]
    | Annotated[AudioPart, Tag("AudioPart")]
    | Annotated[VideoPart, Tag("VideoPart")]
    | Annotated[FilePart, Tag("FilePart")]
    | Annotated[UnknownPart, Tag("UnknownPart")],
    Discriminator(_tag_of),
]
Parts = Annotated[Many[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])]


def content_of(parts: list[Part]) -> Content:
    return join_contents((part.as_content() for part in parts), gap="\n")
