"""The JSON schemas of requests and replies, with each field's description and limits."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import AliasChoices, BaseModel, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from tokenloom_router.dialects.common.body import Body
from tokenloom_router.dialects.common.openapi.descriptions import ABOUT, entries_for, read_tables, table_name
from tokenloom_router.dialects.common.openapi.limits import Limits
from tokenloom_router.dialects.common.unsupported import NEUTRAL

_NUMBER_KEYWORDS = ("minimum", "exclusiveMinimum", "maximum")
_KEYWORDS_OF_TYPE = {
    "number": _NUMBER_KEYWORDS,
    "integer": _NUMBER_KEYWORDS,
    "string": ("maxLength",),
    "array": ("maxItems",),
    "object": ("maxProperties",),
}


def make_schemas(
    kinds: Iterable[Any], limits: Mapping[str, Limits]
) -> tuple[dict[Any, JsonSchemaValue], dict[str, JsonSchemaValue]]:
    """Returns the schema of each of `kinds`, and the named schemas that those refer to."""

    class DescribingGenerator(GenerateJsonSchema):
        def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
            result = super().model_schema(schema)
            _describe(result, schema["cls"])
            _describe_request(result, schema["cls"], limits)
            return result

        def typed_dict_schema(self, schema: core_schema.TypedDictSchema) -> JsonSchemaValue:
            result = super().typed_dict_schema(schema)
            _describe(result, schema["cls"])
            return result

        def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
            """Where a function picks the branch, a value may also fit another, such as one for all unknown types."""
            result = super().tagged_union_schema(schema)
            if callable(schema["discriminator"]):
                result["anyOf"] = result.pop("oneOf")
            return result

    found, named = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in sorted(kinds, key=str)],
        ref_template="#/components/schemas/{model}",
        schema_generator=DescribingGenerator,
    )
    return {kind: schema for (kind, _), schema in found.items()}, named["$defs"]


def _describe(schema: JsonSchemaValue, kind: type) -> None:
    schema["title"] = table_name(kind)
    if about := read_tables().get(table_name(kind), {}).get(ABOUT):
        schema["description"] = about
    for name, field in schema["properties"].items():
        if entries := entries_for(kind, name):
            field["description"] = " ".join(entries.values())


def _describe_request(schema: JsonSchemaValue, kind: type[BaseModel], limits: Mapping[str, Limits]) -> None:
    """Adds the fields' limits and other names, and the fields that the type refuses."""
    fields = schema["properties"]
    for name, field in fields.items():
        _narrow(field, limits.get(f"{kind.__name__}.{name}") or limits.get(name, {}))
    for info in kind.model_fields.values():
        if isinstance(info.validation_alias, AliasChoices):
            name, *others = info.validation_alias.choices
            spellings = " or ".join(f"`{other}`" for other in others)
            fields[name]["description"] = f"{fields[name].get('description', '')} Also read as {spellings}."
    if issubclass(kind, Body):
        names = NEUTRAL.keys() - kind.model_fields.keys() - kind.aliases
        refused = {name: NEUTRAL[name] for name in names}
        refused |= {name: [False] for name in getattr(kind, "refused", ())}
        schema["x-refused"] = refused  # each with the values at which it is harmless, and so accepted


def _narrow(schema: JsonSchemaValue, limits: Limits) -> None:
    """Puts each limit on the parts of a field's schema that it fits."""
    for keyword in _KEYWORDS_OF_TYPE.get(schema.get("type", ""), ()):
        if keyword in limits:
            schema[keyword] = limits[keyword]
    if "maximum" in schema:
        schema.pop("exclusiveMaximum", None)
    for part in [*schema.get("anyOf", []), schema.get("items"), schema.get("additionalProperties")]:
        if isinstance(part, dict):
            _narrow(part, limits)
