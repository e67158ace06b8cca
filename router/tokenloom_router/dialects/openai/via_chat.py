"""What the dialects share that are translated into chat, and whose reply is a list of sections."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import model_validator

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.body import Labels, SamplingBody
from tokenloom_router.dialects.openai.chat import ChatBody, chat_request
from tokenloom_router.prompts.reply_parser import Section
from tokenloom_router.request import Request
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_router.serving.submission import Submission
from tokenloom_router.workers import off_loop

Object = dict[str, Any]
Phase = Literal["start", "delta", "stop"]
E = TypeVar("E")


def text_as_parts(content: object) -> object:
    """Wherever a list of parts is expected, a string stands for one part of text."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class TranslatedBody(SamplingBody):
    refused: ClassVar[tuple[str, ...]] = ()  # the dialect's own fields that do not work here

    model: str = ""
    stream: bool = False
    chat_template_kwargs: Object = {}
    custom_labels: Labels = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, data: Any) -> Any:
        for name in cls.refused:
            if isinstance(data, dict) and data.get(name):
                raise InvalidRequest("is not supported: this server keeps no conversations and runs no tools", name)
        return data

    @abstractmethod
    def as_chat(self) -> Object:
        """A chat body, less the fields that are the same there."""

    def chat_body(self) -> ChatBody:
        same = self.model_dump(include=set(TranslatedBody.model_fields), exclude_unset=True)
        return ChatBody.parse(same | self.as_chat())

    async def request(self, model: ServedModel, id_: str, names: Mapping[str, str]) -> Request:
        """`names` has the dialect's own names for chat's fields."""
        try:
            request = await off_loop(lambda: chat_request(self.chat_body(), model, id_))
        except InvalidRequest as error:
            raise error.renamed(names) from None
        renamed = {key: " or ".join(names.get(n, n) for n in name.split(" or ")) for key, name in request.names.items()}
        return replace(request, names={**names, **renamed})


async def section_events(
    call: Submission, render: Callable[[Phase, Section, str], Iterable[E]]
) -> AsyncIterator[list[E]]:
    """Each section of the call's one choice starts, grows and stops before the next."""
    current: Section | None = None
    async for events in call:
        rendered: list[E] = []
        for section, text in (piece for event in events for piece in event.pieces):
            if current and current is not section:
                rendered += render("stop", current, "")
            rendered += render("delta" if text else "start", section, text)
            current = section
        yield rendered
    if current:
        yield list(render("stop", current, ""))
