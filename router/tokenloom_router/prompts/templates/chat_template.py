"""Renders a conversation as transformers does, in sandboxed Jinja."""

import re
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from tokenloom_proto.errors import InvalidRequest, StartupError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.prompts.templates.limits import (
    PROBE_TOOL,
    Repair,
    apply_repairs,
    needed_repairs,
    probe_messages,
    takes_shape,
)
from tokenloom_router.prompts.templates.repairs import REASONING_KEYS, Message, Messages
from tokenloom_router.prompts.templates.sandbox import compile_template
from tokenloom_router.prompts.templates.tekken import tekken_template
from tokenloom_router.prompts.tools.plain_schemas import plain_tool
from tokenloom_router.workers import giving_way
from tokenloom_text.files import named_tokens, read_json, read_text, tekken_config

Content = str | list[dict[str, str]]  # a message's: a string, or a list of parts

# Marks are set off by a private-use character, which ordinary text does not have.
_END_MARK = "\ue000end of message\ue000"
_MEDIA_MARK = re.compile("\ue000(image|video|audio)\ue000")
_PROBE_TEXT = "Zebra"
_NO_REASONING = dict.fromkeys(REASONING_KEYS, "")
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def media_mark(kind: str) -> str:
    """Returns the mark that keeps an image's, video's or sound's place in a message's text until that is rendered."""
    return f"\ue000{kind}\ue000"


class TemplateRefused(InvalidRequest):
    pass


class ChatTemplate:
    """A model's template, with a second one for requests that have tools if the model has that.

    Templates differ in what they take: content as a string or as parts, media parts, the developer role, the order of
    roles. None says so, so this finds out by rendering small probes, and then gives the template the form it takes.
    """

    def __init__(self, source: str, variables: dict[str, str], for_tools: str | None = None) -> None:
        self.source = source
        self.all_sources = source + (for_tools or "")
        self._template = compile_template(source, variables)
        self._for_tools = ChatTemplate(for_tools, variables) if for_tools else None
        self._probed_media: dict[tuple[str, bool], str] = {}
        self._probed_repairs: dict[bool, list[Repair]] = {}  # by whether there are tools

    def render(
        self,
        messages: Messages,
        variables: dict[str, Any],
        leave_open: bool = False,
        modalities: Mapping[str, pb.Modality] | None = None,
    ) -> str:
        """Renders the messages, in a shape that the template takes.

        With `leave_open` the text ends where the last message's content does, so that the model continues it.
        """
        has_tools = bool(variables.get("tools"))
        if self._for_tools and has_tools:
            return self._for_tools.render(messages, variables, leave_open, modalities)
        if leave_open:
            *earlier, last = messages
            messages = [*earlier, last | {"content": (last["content"] or "") + _END_MARK}]
        variables = self._with_known_effort(variables)
        messages = self._in_known_shape(messages, variables)
        try:
            text = self.render_as_is(messages, variables, modalities)
        except TemplateRefused:
            if not has_tools or not isinstance(variables["tools"], list):
                raise
            tools = [self._in_known_form(tool) for tool in giving_way(variables["tools"])]
            text = self.render_as_is(messages, variables | {"tools": tools}, modalities)
        if not leave_open:
            return text
        if _END_MARK not in text:
            raise TemplateRefused("The chat template leaves out the last message, so it cannot be continued")
        return text[: text.rindex(_END_MARK)]

    def render_as_is(
        self, messages: Messages, variables: dict[str, Any], modalities: Mapping[str, pb.Modality] | None = None
    ) -> str:
        """Renders the messages without repairing their shape, which shows what the template itself makes of it."""
        if self._for_tools and variables.get("tools"):
            return self._for_tools.render_as_is(messages, variables, modalities)
        if not self._takes_developer_role:
            messages = [_without_developer_role(message) for message in messages]
        if self._needs_reasoning:
            messages = [_NO_REASONING | one if one["role"] == "assistant" else one for one in messages]
        if modalities or not self._takes_strings:
            messages = [one | {"content": self._content(one, modalities or {})} for one in messages]
        try:
            return self._template.render({"tools": None, "documents": None} | variables | {"messages": messages})
        except Exception as error:  # a template can fail in any way that Python can
            raise TemplateRefused(f"The chat template refused these messages: {error}") from None

    def _in_known_shape(self, messages: Messages, variables: dict[str, Any]) -> Messages:
        """Returns the messages, repaired unless the template takes them as they are."""
        has_tools = bool(variables.get("tools"))
        repaired = apply_repairs(self._repairs(has_tools), messages)
        if repaired == messages:  # as most are, which saves trying their shape
            return messages
        if has_tools:  # the template may fail on a real one's schema
            variables = variables | {"tools": [PROBE_TOOL]}
        return messages if takes_shape(partial(self._probe_conversation, variables), messages) else repaired

    def _repairs(self, has_tools: bool) -> list[Repair]:
        if has_tools not in self._probed_repairs:
            variables = {"tools": [PROBE_TOOL]} if has_tools else {}
            self._probed_repairs[has_tools] = needed_repairs(partial(self._probe_conversation, variables))
        return self._probed_repairs[has_tools]

    def _in_known_form(self, tool: dict[str, Any]) -> dict[str, Any]:
        """Returns the tool, simplified if the template fails on its schema."""
        return tool if self._probe_conversation({"tools": [tool]}, probe_messages("user")) else plain_tool(tool)

    def _with_known_effort(self, variables: dict[str, Any]) -> dict[str, Any]:
        """Agents send an effort unasked. One that the template refuses becomes the nearest that it takes."""
        effort = variables.get("reasoning_effort")
        if effort not in _EFFORTS or effort in self._efforts:
            return variables
        others = {name: value for name, value in variables.items() if name != "reasoning_effort"}
        levels = [level for level in reversed(self._efforts) if level != "none"]  # of two as near, the higher
        if not levels:
            return others
        nearest = min(levels, key=lambda level: abs(_EFFORTS.index(level) - _EFFORTS.index(effort)))
        return others | {"reasoning_effort": nearest}

    @cached_property
    def _efforts(self) -> list[str]:
        """The values of `reasoning_effort` that the template does not refuse."""
        question = probe_messages("user")
        if not self._probe_conversation({}, question):  # then the probe says nothing about efforts
            return list(_EFFORTS)
        return [effort for effort in _EFFORTS if self._probe_conversation({"reasoning_effort": effort}, question)]

    def _probe_conversation(self, variables: dict[str, Any], messages: Messages) -> str:
        """Returns the prompt for a reply to these messages, or nothing if the template refuses them."""
        try:
            return self.render_as_is(messages, {"add_generation_prompt": True} | variables)
        except TemplateRefused:
            return ""

    def _content(self, message: Message, modalities: Mapping[str, pb.Modality]) -> Content:
        """Gives a text with media marks the form that the template takes. Where it writes no marker for one, we do."""
        text = message["content"] or ""
        parts = []
        for index, piece in enumerate(_MEDIA_MARK.split(text)):
            is_mark = index % 2 == 1  # then the piece is the kind of media
            modality = modalities.get(piece) if is_mark else None
            if modality and modality.marker in self._probe_media(piece, is_result=message["role"] == "tool"):
                parts.append(_media_part(piece))
            elif modality:
                parts.append(_text_part(modality.framed))
            elif piece or not text:
                parts.append(_text_part(piece))
        is_all_text = all("text" in part for part in parts)
        if is_all_text and (self._takes_strings or not self._takes_parts):
            return "".join(part["text"] for part in parts)
        return parts

    @cached_property
    def _takes_strings(self) -> bool:
        return _PROBE_TEXT in self._probe({"role": "user", "content": _PROBE_TEXT})

    @cached_property
    def _takes_parts(self) -> bool:
        text = self._probe({"role": "user", "content": [_text_part(_PROBE_TEXT)]})
        is_list_printed = f"'{_PROBE_TEXT}'" in text  # by a template that expects a string
        return _PROBE_TEXT in text and not is_list_printed

    @cached_property
    def _takes_developer_role(self) -> bool:
        """Whether the template names the role, and keeps the text of such a message. Some only have the word."""
        if "developer" not in self.source:  # it may write any role as it comes, but the model has not seen this one
            return False

        def message(role: str, text: str) -> dict[str, Any]:
            return {"role": role, "content": text if self._takes_strings else [_text_part(text)]}

        return _PROBE_TEXT in self._probe(message("developer", _PROBE_TEXT), message("user", "Hi"))

    @cached_property
    def _needs_reasoning(self) -> bool:
        """Whether the template refuses an assistant's message that has no reasoning, not even an empty one."""
        question = {"role": "user", "content": "Hi"}
        answer = {"role": "assistant", "content": _PROBE_TEXT}
        return not self._probe(question, answer) and bool(self._probe(question, _NO_REASONING | answer))

    def _probe_media(self, kind: str, is_result: bool) -> str:
        """Returns what the template makes of a user's message, or a tool's, that has this kind of media."""
        if (kind, is_result) not in self._probed_media:
            *earlier, last = probe_messages("user call result" if is_result else "user")
            content = [_media_part(kind), _text_part(_PROBE_TEXT)]
            self._probed_media[kind, is_result] = self._probe(*earlier, last | {"content": content})
        return self._probed_media[kind, is_result]

    def _probe(self, *messages: dict[str, Any]) -> str:
        """Returns what the template makes of the messages, or nothing if it fails on them."""
        try:
            return self._template.render(messages=list(messages), tools=None, documents=None)
        except Exception:
            return ""


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _media_part(kind: str) -> dict[str, str]:
    return {"type": kind, kind: ""}


def _without_developer_role(message: dict[str, Any]) -> dict[str, Any]:
    """`developer` is OpenAI's newer name for the system role."""
    return message | {"role": "system"} if message["role"] == "developer" else message


def load_chat_template(folder: Path, override: str | None = None) -> ChatTemplate | None:
    """Returns the template of the model in `folder`, if it has one. `override` is a file, or a template itself."""
    if override and "{" in override:
        return ChatTemplate(override, named_tokens(folder))
    path = Path(override).expanduser() if override else _template_file(folder)
    source = read_json(path, bool(override)).get("chat_template") if path.suffix == ".json" else read_text(path)
    if override and not source:
        raise StartupError(f"{path} has no chat template")

    for_tools = None
    tools_file = folder / "additional_chat_templates" / "tool_use.jinja"
    if not override and tools_file.is_file():
        for_tools = read_text(tools_file)
    if isinstance(source, list):  # an older way to have several
        by_name = {entry["name"]: entry["template"] for entry in source}
        source = by_name.get("default")
        for_tools = by_name.get("tool_use")
    if not source:
        source = tekken_template(str(tekken_config(folder).get("version")))
    return ChatTemplate(source, named_tokens(folder), for_tools) if source else None


def _template_file(folder: Path) -> Path:
    for name in ("chat_template.jinja", "chat_template.json"):  # the second is a processor's
        if (folder / name).is_file():
            return folder / name
    return folder / "tokenizer_config.json"
