"""The dialects' ways to ask for a grammar or a logit processor."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import ConfigDict, Field

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.body import Body, Many

Schema = dict[str, Any] | str  # an object, or the same as JSON text
ANY_OBJECT = '{"type": "object"}'


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def only_one(grammars: Mapping[str, pb.Grammar | None]) -> tuple[str, pb.Grammar | None]:
    """Of the fields that can give a grammar, the one that does."""
    given = [(name, grammar) for name, grammar in grammars.items() if grammar is not None]
    if len(given) > 1:
        raise InvalidRequest(f"cannot be used together with `{given[0][0]}`", given[1][0])
    return given[0] if given else ("grammar", None)


def grammar_of(kind: str, value: Any) -> pb.Grammar | None:
    """`kind` is a field of `Grammar`."""
    if value is None:
        return None
    fields: dict[str, Any] = {kind: pb.Choices(texts=value) if kind == "choices" else as_text(value)}
    return pb.Grammar(**fields)


def processor_of(name: str | None, params: dict[str, Any] | None) -> pb.Processor | None:
    if params and not name:
        raise InvalidRequest("needs `custom_logit_processor`", "custom_params")
    return pb.Processor(name=name, params=as_text(params or {})) if name else None


PROCESSOR_NAMES = {"processor": "custom_logit_processor", "processor.params": "custom_params"}


class NamedSchema(Body):
    json_schema: Schema = Field(alias="schema")


class ResponseFormat(Body):
    """OpenAI's, with vLLM's structural tags and TGI's `value`. A schema is always enforced, `strict` or not."""

    type: Literal["text", "json_object", "json_schema", "structural_tag", "json", "regex"]
    json_schema: NamedSchema | None = None
    value: Schema | None = None
    format: dict[str, Any] | None = None
    structures: Many[Any] | None = None
    triggers: Many[Any] | None = None
    plain_schema: Schema | None = Field(None, alias="schema")

    def grammar(self, field: str) -> pb.Grammar | None:
        if self.type == "text":
            return None
        if self.type == "structural_tag":
            return grammar_of(
                self.type, self.model_dump(include={"format", "structures", "triggers"}, exclude_unset=True)
            )
        value = self.value
        if self.type == "json_schema" and isinstance(value, dict):  # TGI's is {name, schema}
            value = value.get("schema")
        sources = (self.json_schema and self.json_schema.json_schema, value, self.plain_schema)
        given = next((one for one in sources if one is not None), ANY_OBJECT if self.type == "json_object" else None)
        if given is None or (self.type == "regex" and not isinstance(given, str)):
            raise InvalidRequest(
                f"of type {self.type} needs {'a pattern' if self.type == 'regex' else 'a schema'}", field
            )
        return grammar_of("regex" if self.type == "regex" else "json_schema", given)


class StructuredOutputs(Body):
    model_config = ConfigDict(extra="forbid")

    json_schema: Schema | None = Field(None, alias="json")
    regex: str | None = None
    choice: Many[str] | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: Schema | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: Literal[False] = False
    disable_fallback: bool = False


class GuidedBody(Body):
    """OpenAI's field, vLLM's new and old ones, and those that SGLang adds. At most one may give a grammar."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = Field(default_factory=lambda: StructuredOutputs.parse({}))
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    structural_tag: Schema | None = None
    json_schema: Schema | None = None
    regex: str | None = None
    ebnf: str | None = None
    custom_logit_processor: str | None = None
    custom_params: dict[str, Any] | None = None

    def wanted_grammar(self) -> tuple[str, pb.Grammar | None]:
        """And the name of its field."""
        new = self.structured_outputs
        fields = {
            "structured_outputs.json": ("json_schema", new.json_schema),
            "structured_outputs.json_object": ("json_schema", ANY_OBJECT if new.json_object else None),
            "structured_outputs.regex": ("regex", new.regex),
            "structured_outputs.choice": ("choices", new.choice),
            "structured_outputs.grammar": ("ebnf", new.grammar),
            "structured_outputs.structural_tag": ("structural_tag", new.structural_tag),
            "guided_json": ("json_schema", self.guided_json),
            "guided_regex": ("regex", self.guided_regex),
            "guided_choice": ("choices", self.guided_choice),
            "guided_grammar": ("ebnf", self.guided_grammar),
            **{kind: (kind, getattr(self, kind)) for kind in ("structural_tag", "json_schema", "regex", "ebnf")},
        }
        grammars = {
            "response_format": self.response_format.grammar("response_format") if self.response_format else None
        }
        name, grammar = only_one(grammars | {name: grammar_of(*given) for name, given in fields.items()})
        patterns = ("" if new.disable_any_whitespace else None, new.whitespace_pattern, self.guided_whitespace_pattern)
        if grammar and (pattern := next((one for one in patterns if one is not None), None)) is not None:
            grammar.whitespace_pattern = pattern
        return name, grammar
