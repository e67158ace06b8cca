"""The dialects' ways to ask for a grammar or a logit processor."""

import json
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import ConfigDict, Field

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dialects.common.body import Body
from tokenloom_router.dialects.common.fields import Many

Schema = dict[str, Any] | str  # an object, or the same as JSON text
ANY_OBJECT = '{"type": "object"}'
PROCESSOR_NAMES = {"processor": "custom_logit_processor", "processor.params": "custom_params"}  # for `Request.names`


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def only_one(grammars: Mapping[str, pb.Grammar | None]) -> tuple[str, pb.Grammar | None]:
    """Of the fields that can give a grammar, returns the name and the grammar of the one that does."""
    given = [name for name, grammar in grammars.items() if grammar is not None]
    if not given:
        return "grammar", None
    if len(given) > 1:
        raise InvalidRequest(f"cannot be used together with `{given[0]}`", given[1])
    return given[0], grammars[given[0]]


def grammar_of(kind: str, value: Any) -> pb.Grammar | None:
    """Returns a `Grammar` whose field `kind` has the value, unless that is None."""
    if value is None:
        return None
    if kind == "choices":
        return pb.Grammar(choices=pb.Choices(texts=value))
    fields: dict[str, Any] = {kind: as_text(value)}
    return pb.Grammar(**fields)


def processor_of(name: str | None, params: dict[str, Any] | None) -> pb.Processor | None:
    if params and not name:
        raise InvalidRequest("needs `custom_logit_processor`", "custom_params")
    return pb.Processor(name=name, params=as_text(params or {})) if name else None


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
        """`field` is this object's name in its body, for errors."""
        if self.type == "text":
            return None
        if self.type == "structural_tag":
            tag = self.model_dump(include={"format", "structures", "triggers"}, exclude_unset=True)
            return grammar_of("structural_tag", tag)
        given = self._schema_or_pattern()
        if self.type == "regex":
            if not isinstance(given, str):
                raise InvalidRequest("of type regex needs a pattern", field)
            return grammar_of("regex", given)
        if given is None and self.type != "json_object":
            raise InvalidRequest(f"of type {self.type} needs a schema", field)
        return grammar_of("json_schema", ANY_OBJECT if given is None else given)

    def _schema_or_pattern(self) -> Schema | None:
        """Clients put it in one of three places."""
        if self.json_schema:
            return self.json_schema.json_schema
        value = self.value
        if self.type == "json_schema" and isinstance(value, dict):  # TGI's is {name, schema}
            value = value.get("schema")
        return self.plain_schema if value is None else value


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
        """Returns the name of the field that gives a grammar, and that grammar."""
        outputs = self.structured_outputs
        grammars = {
            "response_format": self.response_format.grammar("response_format") if self.response_format else None,
            "structured_outputs.json": grammar_of("json_schema", outputs.json_schema),
            "structured_outputs.json_object": grammar_of("json_schema", ANY_OBJECT if outputs.json_object else None),
            "structured_outputs.regex": grammar_of("regex", outputs.regex),
            "structured_outputs.choice": grammar_of("choices", outputs.choice),
            "structured_outputs.grammar": grammar_of("ebnf", outputs.grammar),
            "structured_outputs.structural_tag": grammar_of("structural_tag", outputs.structural_tag),
            "guided_json": grammar_of("json_schema", self.guided_json),
            "guided_regex": grammar_of("regex", self.guided_regex),
            "guided_choice": grammar_of("choices", self.guided_choice),
            "guided_grammar": grammar_of("ebnf", self.guided_grammar),
            "structural_tag": grammar_of("structural_tag", self.structural_tag),
            "json_schema": grammar_of("json_schema", self.json_schema),
            "regex": grammar_of("regex", self.regex),
            "ebnf": grammar_of("ebnf", self.ebnf),
        }
        name, grammar = only_one(grammars)
        whitespace_pattern = self._whitespace_pattern()
        if grammar and whitespace_pattern is not None:
            grammar.whitespace_pattern = whitespace_pattern
        return name, grammar

    def _whitespace_pattern(self) -> str | None:
        if self.structured_outputs.disable_any_whitespace:
            return ""
        if self.structured_outputs.whitespace_pattern is not None:
            return self.structured_outputs.whitespace_pattern
        return self.guided_whitespace_pattern
