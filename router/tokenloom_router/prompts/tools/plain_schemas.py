"""Simplifies a tool for a chat template that fails on its schema.

Templates that rewrite a schema as a signature expect each argument to have one type and a description, and little
else. So each argument gets just that, and the rest of its schema goes into the description. The grammar is unaffected.
"""

import json
from typing import Any

from tokenloom_router.prompts.tools.schema_repair import repaired, types_of
from tokenloom_text.schema_keywords import Schema

_SCALARS = ("string", "integer", "number", "boolean")
_PLAIN_ROOT = ("type", "properties", "required", "additionalProperties", "title", "description", "$schema")


def plain_tool(tool: Any) -> Any:
    """Takes and returns a tool in OpenAI's form. Anything else, as `chat_template_kwargs` may have, stays as it is."""
    function = tool.get("function") if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("parameters"), dict):
        return tool
    schema = repaired(function["parameters"])
    listed = schema.get("properties", {})
    properties = {name: _plain_argument(part) for name, part in listed.items() if part is not False}
    parameters = {"type": "object", "properties": properties, "required": schema.get("required", [])}
    rest = {keyword: value for keyword, value in schema.items() if keyword not in _PLAIN_ROOT}
    description = _described(function.get("description") or "", rest)
    return tool | {"function": function | {"description": description, "parameters": parameters}}


def _plain_argument(given: Schema | bool) -> Schema:
    schema = dict(given) if isinstance(given, dict) else {}
    description = schema.pop("description", "")
    plain = _plain_type(schema)
    return plain | {"description": _described(description, {} if schema == plain else schema)}


def _plain_type(schema: object) -> Schema:
    """Returns the schema's first type other than null, with what a template expects beside that type."""
    if not isinstance(schema, dict):
        return {"type": "string"}
    options = [schema, *schema.get("anyOf", []), *schema.get("oneOf", [])]
    for option in options:
        if not isinstance(option, dict):
            continue
        for name in types_of(option, default=["object"] if "$ref" in option else []):
            if name in _SCALARS:
                return {"type": name}
            if name == "array":
                return {"type": name, "items": _plain_type(option.get("items"))}
            if name == "object":
                values = _plain_type(option.get("additionalProperties"))
                return {"type": name, "properties": {}, "additionalProperties": values}
    return {"type": "string"}


def _described(description: str, schema: Schema) -> str:
    if not schema:
        return description
    return f"{description} JSON schema: {json.dumps(schema, ensure_ascii=False)}".lstrip()
