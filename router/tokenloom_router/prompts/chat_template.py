"""Renders a conversation as transformers does, in sandboxed Jinja."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenloom_proto.errors import InvalidRequest, StartupError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.prompts.tekken_template import tekken_template
from tokenloom_text.files import named_tokens, read_json, read_text, tekken_config

_END_MARK = "\ue000end of message\ue000"
_MEDIA_MARK = re.compile("\ue000(image|video|audio)\ue000")
_PROBE = "Zebra"


def media_mark(kind: str) -> str:
    """Keeps an item's place in a message's text until that is rendered."""
    return f"\ue000{kind}\ue000"


class TemplateRefused(InvalidRequest):
    pass


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    def __init__(self, source: str, variables: dict[str, str], for_tools: str | None = None) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(variables, raise_exception=_raise, strftime_now=lambda f: datetime.now().strftime(f))
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise StartupError(f"The chat template is not valid Jinja: {error}") from None
        self.source = source
        self.all_sources = source + (for_tools or "")
        self._for_tools = ChatTemplate(for_tools, variables) if for_tools else None
        self._probes: dict[str, str] = {}

    def render(
        self,
        messages: list[dict[str, Any]],
        variables: dict[str, Any],
        leave_open: bool = False,
        modalities: Mapping[str, pb.Modality] | None = None,
    ) -> str:
        """With `leave_open` the text ends where the last message's content does, so that the model continues it."""
        if self._for_tools and variables.get("tools"):
            return self._for_tools.render(messages, variables, leave_open, modalities)
        if not self._knows_developer:  # OpenAI's newer name for the system role
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if leave_open:
            messages = [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + _END_MARK}]
        if modalities or _PROBE not in self._probe("string"):
            messages = [m | {"content": self._content(m["content"], modalities or {})} for m in messages]
        try:
            text = self._template.render({"tools": None, "documents": None} | variables | {"messages": messages})
        except Exception as error:  # a template can fail in any way that Python can
            raise TemplateRefused(f"The chat template refused these messages: {error}") from None
        if leave_open and _END_MARK not in text:
            raise TemplateRefused("The chat template leaves out the last message, so it cannot be continued")
        return text[: text.rindex(_END_MARK)] if leave_open else text

    @cached_property
    def _knows_developer(self) -> bool:
        """Whether the template names the role, and keeps the text of such a message. Some only have the word."""
        if "developer" not in self.source:  # it may write any role as it comes, but the model has not seen this one
            return False
        content = _PROBE if _PROBE in self._probe("string") else [{"type": "text", "text": _PROBE}]
        question = "Hi" if isinstance(content, str) else [{"type": "text", "text": "Hi"}]
        messages = [{"role": "developer", "content": content}, {"role": "user", "content": question}]
        try:
            return _PROBE in self._template.render(messages=messages, tools=None, documents=None)
        except Exception:
            return False

    def _content(self, text: str, modalities: Mapping[str, pb.Modality]) -> str | list[dict[str, str]]:
        """A template may take strings, lists of parts, or both. Where it writes no marker for an item, we do."""
        parts = []
        for index, piece in enumerate(_MEDIA_MARK.split(text)):
            modality = modalities.get(piece) if index % 2 else None
            if modality and modality.marker in self._probe(piece):
                parts.append({"type": piece, piece: ""})
            elif piece or not text:
                parts.append({"type": "text", "text": modality.framed if modality else piece})
        takes_parts = _PROBE in self._probe("text") and f"'{_PROBE}'" not in self._probe("text")
        if all("text" in part for part in parts) and (_PROBE in self._probe("string") or not takes_parts):
            return "".join(part["text"] for part in parts)
        return parts

    def _probe(self, kind: str) -> str:
        """What it makes of a string, of a text part, or of an item before one."""
        if kind not in self._probes:
            parts = [{"type": kind, kind: ""}] * (kind != "text") + [{"type": "text", "text": _PROBE}]
            try:
                message = {"role": "user", "content": _PROBE if kind == "string" else parts}
                self._probes[kind] = self._template.render(messages=[message], tools=None, documents=None)
            except Exception:
                self._probes[kind] = ""
        return self._probes[kind]


def load_chat_template(folder: Path, override: str | None = None) -> ChatTemplate | None:
    """`override` is a file, or a template itself."""
    if override and "{" in override:
        return ChatTemplate(override, named_tokens(folder))
    files = [folder / "chat_template.jinja", folder / "chat_template.json"]  # the second is a processor's
    own = next(filter(Path.is_file, files), folder / "tokenizer_config.json")
    path = Path(override).expanduser() if override else own
    is_json = path.suffix == ".json"
    source = read_json(path, bool(override)).get("chat_template") if is_json else read_text(path)
    extra = folder / "additional_chat_templates" / "tool_use.jinja"
    for_tools = read_text(extra) if extra.is_file() and not override else None
    if override and not source:
        raise StartupError(f"{path} has no chat template")
    if isinstance(source, list):
        named = {entry["name"]: entry["template"] for entry in source}
        source, for_tools = named.get("default"), named.get("tool_use")
    source = source or tekken_template(str(tekken_config(folder).get("version")))
    return ChatTemplate(source, named_tokens(folder), for_tools) if source else None


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
