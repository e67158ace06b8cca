"""Drops the keywords that llguidance lacks wherever they rule nothing out, and respells those that have a synonym."""

from tokenloom_shard.guidance.schemas.parts import also_require
from tokenloom_text.schema_keywords import Schema

# llguidance ignores these, except that it cannot follow a circular reference with one beside it.
_ANNOTATIONS = ("deprecated", "example", "externalDocs", "markdownDescription", "contentSchema", "x-tool")
_BY_TYPE = {
    "array": ("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    "object": ("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_ALLOWING_ANYTHING = ("propertyNames", "unevaluatedProperties", "unevaluatedItems", "then", "else")
_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies"}


def drop_idle_keywords(schema: Schema) -> None:
    for keyword in [*_ANNOTATIONS, *_for_other_types(schema), *_idle(schema)]:
        schema.pop(keyword, None)
    if "not" in schema and _allows_anything(schema["not"]):  # as zod spells `never` and `undefined`
        del schema["not"]
        also_require(schema, [False])
    if "unevaluatedProperties" in schema and not schema.keys() & _APPLICATORS:
        schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
    if isinstance(schema.get("nullable"), bool):
        _respell_nullable(schema)


def _for_other_types(schema: Schema) -> list[str]:
    types = schema.get("type")
    if not isinstance(types, str | list):
        return []
    return [keyword for name, keywords in _BY_TYPE.items() if name not in types for keyword in keywords]


def _idle(schema: Schema) -> list[str]:
    idle = [keyword for keyword in _ALLOWING_ANYTHING if _allows_anything(schema.get(keyword, True))]
    if "if" not in schema or {"then", "else"} <= set(idle):
        idle += ["if", "then", "else"]
    if schema.get("not") is False:
        idle.append("not")
    if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
        idle.append("uniqueItems")
    if "contains" not in schema or (schema.get("minContains") == 0 and "maxContains" not in schema):
        idle += ["contains", "minContains", "maxContains"]
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        demands = schema.get(keyword)
        if isinstance(demands, dict) and all(one == [] or _allows_anything(one) for one in demands.values()):
            idle.append(keyword)
    return idle


def _allows_anything(schema: object) -> bool:
    return schema is True or (isinstance(schema, dict) and schema.keys() <= {"title", "description"})


def _respell_nullable(schema: Schema) -> None:
    """OpenAPI 3.0 has no type for null, and says `nullable: true` instead."""
    if not schema.pop("nullable"):
        return
    if "type" in schema:
        types = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        schema["type"] = types if "null" in types else [*types, "null"]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    if "$ref" in schema or "allOf" in schema:
        if "anyOf" not in schema:
            other = {keyword: schema.pop(keyword) for keyword in ("$ref", "allOf") if keyword in schema}
            schema["anyOf"] = [other, {"type": "null"}]
    elif isinstance(schema.get("anyOf"), list):
        schema["anyOf"].append({"type": "null"})
