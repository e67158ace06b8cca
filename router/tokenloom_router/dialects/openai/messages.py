"""A conversation in OpenAI's form, and the prompt that it makes."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.rules import check_modality
from tokenloom_router.dialects.common.body import Body, Many
from tokenloom_router.dialects.openai.tools import ChatTool, Tools, only
from tokenloom_router.http.json_body import read_value
from tokenloom_router.prompts.chat_template import media_mark
from tokenloom_router.prompts.tool_formats import call_format, with_tools
from tokenloom_router.reply_format import END_THINK, THINK, CallFormat, Reasoning
from tokenloom_router.request import Media
from tokenloom_router.serving.served_model import ServedModel
from tokenloom_router.workers import giving_way, off_loop
from tokenloom_text.control_tokens import ControlTokens

MAX_MESSAGES = 20_000
LOW_DETAIL_PIXELS = 512
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # clients and templates each use one of them
KINDS = {"image_url": "image", "video_url": "video", "audio_url": "audio", "input_audio": "audio"}  # by a part's type


class Link(BaseModel):
    url: str = Field(validation_alias=AliasChoices("url", "data"))
    detail: Literal["auto", "low", "high", "original"] | None = None

    def media(self, kind: str, field: str = "prompt") -> Media:
        return Media(kind, self.url, field, LOW_DETAIL_PIXELS * (self.detail == "low"))


Linked = Annotated[Link, BeforeValidator(lambda v: {"url": v} if isinstance(v, str) else v, str | Link)]


class Part(BaseModel):
    type: str
    text: str | None = None
    image_url: Linked | None = None
    video_url: Linked | None = None
    audio_url: Linked | None = None
    input_audio: Link | None = None

    def media(self) -> Media | None:
        link: Link | None = getattr(self, self.type) if self.type in KINDS else None
        return link.media(KINDS[self.type]) if link else None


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

    def for_template(self) -> dict[str, Any]:
        message: dict[str, Any] = self.model_dump(exclude_none=True) | {"content": self.text("messages", True)}
        for call in message.get("tool_calls", []):
            function = call["function"]
            function["arguments"] = function.get("arguments") or {}
            if isinstance(function["arguments"], str):  # as clients send it; templates want it parsed
                with contextlib.suppress(ValueError):
                    function["arguments"] = read_value(function["arguments"].encode())
        if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
        if not self.tool_calls:
            message.pop("tool_calls", None)
        return message

    def text(self, field: str, marks_media: bool = False) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        pieces, gap = [], ""
        for part in self.content:
            if part.type == "text" and part.text is not None:
                pieces.append(gap + part.text)
            elif marks_media and (media := part.media()):
                pieces.append(media_mark(media.kind))
            else:
                known = ", ".join(["text", *(KINDS if marks_media else [])])
                raise InvalidRequest(f"has a `{part.type[:50]}` part that is empty or not one of: {known}", field)
            gap = "\n" * (part.type == "text")
        return "".join(pieces)


class Conversation(Body):
    messages: Annotated[Many[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False  # templates add their own
    chat_template_kwargs: dict[str, Any] = {}
    documents: Many[dict[str, Any]] | None = None
    reasoning_effort: str | None = None
    tools: Tools[Annotated[ChatTool, only("function")]] = []

    @property
    def has_generation_prompt(self) -> bool:
        return self.add_generation_prompt is not False and not self.continue_final_message

    def media(self) -> list[Media]:
        parts = (part for message in self.messages if isinstance(message.content, list) for part in message.content)
        return list(filter(None, map(Part.media, parts)))

    def render(self, model: ServedModel) -> str:
        if not model.chat_template:
            raise InvalidRequest("This model has no chat template: send plain text in place of `messages`")
        info = model.require_info()
        for media in self.media():
            check_modality(media.kind, info, "messages")
        is_unsaid = not self.model_fields_set & {"add_generation_prompt", "continue_final_message"}
        if is_unsaid and model.options.compat == "tgi":
            self.continue_final_message = self.messages[-1].role == "assistant"
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequest("cannot be true together with `add_generation_prompt`", "continue_final_message")
        variables = self.model_dump(include={"documents", "reasoning_effort"}, exclude_none=True)
        variables["add_generation_prompt"] = self.has_generation_prompt
        defaults = {"enable_thinking": False} if self.reasoning_effort == "none" else {}
        variables = defaults | self.chat_template_kwargs | variables
        messages = [message.for_template() for message in giving_way(self.messages)]
        tools = [tool.function.for_template() for tool in self.tools]
        control_tokens = self._control_tokens(model)
        if control_tokens:
            messages = [control_tokens.mark(message) for message in giving_way(messages)]
            tools, variables = control_tokens.mark([tools, variables])
        if self.tools or any(message.tool_calls for message in self.messages):
            messages, tools = with_tools(self.call_format(model), messages, tools)
            variables["tools"] = tools or None
        variables = model.options.default_chat_template_kwargs | variables
        prompt = model.chat_template.render(messages, variables, self.continue_final_message, info.modalities)
        if control_tokens:
            prompt = control_tokens.disarm(prompt)
        has_processor = info.modalities or info.media_refusal
        if has_processor and "add_special_tokens" not in self.model_fields_set:  # as that decides
            self.add_special_tokens = not prompt.startswith(model.tokenizer.named_tokens.get("bos_token", ""))
        return prompt

    def _control_tokens(self, model: ServedModel) -> ControlTokens | None:
        """Give the tokens that stay plain text if a message has them. The model decides, and not the request."""
        assert model.chat_template
        sanitizer = model.tokenizer.sanitizer
        asked = self.chat_template_kwargs.get("sanitize_control_tokens")
        if asked is not None and bool(asked) != bool(sanitizer):
            problem = "cannot change `sanitize_control_tokens`, which the model's tokenizer_config.json sets"
            raise InvalidRequest(problem, "chat_template_kwargs")
        return sanitizer.control_tokens(model.chat_template.all_sources) if sanitizer else None

    async def expanded(self, model: ServedModel) -> str:
        """The text that the model reads."""
        return await model.expand(await off_loop(self.render, model), self.media(), "messages")

    def call_format(self, model: ServedModel) -> CallFormat | None:
        assert model.chat_template
        return call_format(model.chat_template, model.options.tool_call_parser)

    def reasoning_after(self, prompt: str, model: ServedModel) -> Reasoning:
        assert model.chat_template
        if "think>" not in model.chat_template.source and model.tokenizer.token_id(THINK) is None:
            return "none"
        end = prompt[-100:].rstrip()
        begun = self.messages[-1].text("messages", True) if self.continue_final_message else ""
        if end.endswith(THINK) or begun.rfind(THINK) > begun.rfind(END_THINK):
            return "begun"
        return "possible" if self.has_generation_prompt and not end.endswith(END_THINK) else "none"


def merged(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """One message for each turn, of dialects that send its text, reasoning and calls apart."""
    turns = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        parts = list(group)
        turn = {"role": role, "tool_calls": [call for part in parts for call in part.get("tool_calls", [])]}
        for key in ("content", "reasoning"):
            turn[key] = joined([part[key] for part in parts if part.get(key)], "\n\n") or None
        turns += parts if role == "tool" else [turn]
    return turns


def joined(contents: Iterable[str | list[dict[str, Any]]], gap: str) -> list[dict[str, Any]] | str:
    """Texts and lists of parts as one message's content."""
    parts: list[dict[str, Any]] = []
    for is_text, group in itertools.groupby(contents, lambda content: isinstance(content, str)):
        run: list[Any] = list(group)
        parts += [{"type": "text", "text": gap.join(run)}] if is_text else itertools.chain(*run)
    return parts if any(part["type"] != "text" for part in parts) else gap.join(part["text"] for part in parts)


def image_content(url: str, detail: str | None = None) -> list[dict[str, Any]]:
    return [{"type": "image_url", "image_url": {"url": url, "detail": detail}}]


def call_message(id_: str, name: str, arguments: object) -> dict[str, Any]:
    call = {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}
