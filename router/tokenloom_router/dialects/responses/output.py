"""The items of a response's output, and the events that stream them. Each section of the model's reply is one item."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from tokenloom_router.dialects.common.fields import JsonObject
from tokenloom_router.dialects.openai.encoded_reasoning import encode_reasoning
from tokenloom_router.dialects.responses.built_in_tools import BUILT_INS
from tokenloom_router.dialects.responses.logprobs import TextLogprobs
from tokenloom_router.dialects.responses.toolbox import Address, Toolbox
from tokenloom_router.prompts.formats.parser import Section

REASONING_PREFIX = "rs_"

Event = tuple[str, JsonObject]  # its type, less "response.", and its other fields
Status = Literal["incomplete", "completed"]


@dataclass(frozen=True)
class OutputOptions:
    toolbox: Toolbox
    has_summary: bool
    has_encrypted_content: bool
    logprobs: TextLogprobs | None


class OutputItem(ABC):
    """Renders one section."""

    id_prefix: ClassVar[str]

    def __init__(self, section: Section, options: OutputOptions) -> None:
        self._section = section
        self._options = options

    @property
    def id(self) -> str:
        return self.id_prefix + self._section.id

    def whole(self, status: Status) -> JsonObject | None:
        """Returns the finished item, unless what there is of the section makes none."""
        return self._item(status, self._section.text)

    def start(self) -> Iterator[Event]:
        yield "output_item.added", {"output_index": self._section.index, "item": self._item("in_progress", None)}
        yield from self._opening()

    def stop(self, status: Status) -> Iterator[Event]:
        yield from self._closing(self._section.text)
        yield "output_item.done", {"output_index": self._section.index, "item": self.whole(status)}

    @abstractmethod
    def delta(self, text: str) -> Iterator[Event]: ...

    @abstractmethod
    def _fields(self, text: str | None) -> JsonObject:
        """Returns the fields that depend on the item's type. Without a text, it is only being announced."""

    def _opening(self) -> Iterator[Event]:
        yield from ()

    def _closing(self, text: str) -> Iterator[Event]:
        yield from ()

    def _item(self, status: str, text: str | None) -> JsonObject:
        return {"id": self.id, "status": status} | self._fields(text)

    def _event(self, kind: str, **fields: object) -> Event:
        return kind, {"output_index": self._section.index, "item_id": self.id, **fields}


class _Message(OutputItem):
    id_prefix = "msg_"

    def delta(self, text: str) -> Iterator[Event]:
        logprobs = self._options.logprobs
        entries = logprobs.of_next_piece(self._section) if logprobs else []
        yield self._event("output_text.delta", content_index=0, delta=text, logprobs=entries)

    def _fields(self, text: str | None) -> JsonObject:
        return {"type": "message", "role": "assistant", "content": [] if text is None else [self._part(text)]}

    def _opening(self) -> Iterator[Event]:
        part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        yield self._event("content_part.added", content_index=0, part=part)

    def _closing(self, text: str) -> Iterator[Event]:
        yield self._event("output_text.done", content_index=0, text=text, logprobs=self._logprobs())
        yield self._event("content_part.done", content_index=0, part=self._part(text))

    def _part(self, text: str) -> JsonObject:
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs()}

    def _logprobs(self) -> list[JsonObject]:
        return self._options.logprobs.of_section(self._section) if self._options.logprobs else []


class _Reasoning(OutputItem):
    """Many clients show only a summary. No model is there to write one, so whoever asks gets the reasoning itself."""

    id_prefix = REASONING_PREFIX

    def delta(self, text: str) -> Iterator[Event]:
        yield self._event("reasoning_text.delta", content_index=0, delta=text)
        if self._options.has_summary:
            yield self._event("reasoning_summary_text.delta", summary_index=0, delta=text)

    def _fields(self, text: str | None) -> JsonObject:
        fields: JsonObject = {"type": "reasoning", "summary": [], "content": []}
        if text is None:
            return fields
        fields["content"] = [{"type": "reasoning_text", "text": text}]
        if self._options.has_summary:
            fields["summary"] = [{"type": "summary_text", "text": text}]
        if self._options.has_encrypted_content:
            fields["encrypted_content"] = encode_reasoning(text)
        return fields

    def _opening(self) -> Iterator[Event]:
        yield self._event("content_part.added", content_index=0, part={"type": "reasoning_text", "text": ""})
        if self._options.has_summary:
            part = {"type": "summary_text", "text": ""}
            yield self._event("reasoning_summary_part.added", summary_index=0, part=part)

    def _closing(self, text: str) -> Iterator[Event]:
        yield self._event("reasoning_text.done", content_index=0, text=text)
        yield self._event("content_part.done", content_index=0, part={"type": "reasoning_text", "text": text})
        if self._options.has_summary:
            yield self._event("reasoning_summary_text.done", summary_index=0, text=text)
            part = {"type": "summary_text", "text": text}
            yield self._event("reasoning_summary_part.done", summary_index=0, part=part)


class _Call(OutputItem):
    @property
    def _address(self) -> Address:
        return self._options.toolbox.address_of(self._section.name)

    @property
    def _call_id(self) -> str:
        return f"call_{self._section.id}"

    def _naming(self) -> JsonObject:
        address = self._address
        namespace = {"namespace": address.namespace} if address.namespace else {}
        return {"call_id": self._call_id, "name": address.name, **namespace}


class _FunctionCall(_Call):
    id_prefix = "fc_"

    def delta(self, text: str) -> Iterator[Event]:
        yield self._event("function_call_arguments.delta", name=self._address.name, delta=text)

    def _fields(self, text: str | None) -> JsonObject:
        return {"type": "function_call", **self._naming(), "arguments": text or ""}

    def _closing(self, text: str) -> Iterator[Event]:
        yield self._event("function_call_arguments.done", name=self._address.name, arguments=text)


class _CustomCall(_Call):
    id_prefix = "ctc_"

    def delta(self, text: str) -> Iterator[Event]:
        yield self._event("custom_tool_call_input.delta", delta=text)

    def _fields(self, text: str | None) -> JsonObject:
        return {"type": "custom_tool_call", **self._naming(), "input": text or ""}

    def _closing(self, text: str) -> Iterator[Event]:
        yield self._event("custom_tool_call_input.done", input=text)


class _BuiltInCall(_Call):
    """Its item has the arguments as an object, so it is announced only when they are whole, and never if cut short."""

    @property
    def id(self) -> str:
        return BUILT_INS[self._address.name].id_prefix + self._section.id

    def whole(self, status: Status) -> JsonObject | None:
        return super().whole("completed") if self._section.is_whole_tool_call else None

    def start(self) -> Iterator[Event]:
        yield from ()

    def delta(self, text: str) -> Iterator[Event]:
        yield from ()

    def stop(self, status: Status) -> Iterator[Event]:
        if self._section.is_whole_tool_call:
            yield from super().start()
            yield from super().stop(status)

    def _fields(self, text: str | None) -> JsonObject:
        kind = self._address.name
        fields = BUILT_INS[kind].item_fields(json.loads(self._section.text))
        return {"type": f"{kind}_call", "call_id": self._call_id, **fields}


def output_item(section: Section, options: OutputOptions) -> OutputItem:
    if section.kind == "text":
        return _Message(section, options)
    if section.kind == "reasoning":
        return _Reasoning(section, options)
    if section.is_custom:
        return _CustomCall(section, options)
    is_built_in = options.toolbox.address_of(section.name).is_built_in
    return _BuiltInCall(section, options) if is_built_in else _FunctionCall(section, options)
