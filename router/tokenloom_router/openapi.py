"""The OpenAPI document, made from the endpoints' own types."""

import functools
import inspect
import operator
import typing
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter
from starlette.routing import compile_path

from tokenloom_router.endpoint import Endpoint


@functools.cache
def describe(endpoints: tuple[Endpoint, ...]) -> dict[str, Any]:
    errors = {e: functools.reduce(operator.or_, e.other_errors, e.errors.schema) for e in endpoints}
    types = {kind for e in endpoints for kind in (e.body, e.reply, e.event, errors[e]) if kind is not None}
    found, shared = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in sorted(types, key=str)],
        ref_template="#/components/schemas/{model}",
    )

    def content(media_type: str, kind: Any) -> dict[str, Any]:
        return {} if kind is None else {media_type: {"schema": found[kind, "validation"]}}

    paths: dict[str, dict[str, Any]] = {}
    for e in endpoints:
        replies = content("text/plain" if e.reply is str else "application/json", e.reply)
        if e.event is not None:  # the schema is that of one event
            kinds = {"anyOf": [found[e.event, "validation"], found[errors[e], "validation"]]}
            data = {"type": "string", "contentMediaType": "application/json", "contentSchema": kinds}
            event = {"type": "object", "properties": {"data": {"anyOf": [data, {"const": "[DONE]"}]}}}
            replies["text/event-stream"] = {"schema": event}
        operation: dict[str, Any] = {
            "summary": inspect.getdoc(e.handler),
            "security": [] if e.access == "anyone" else [{"bearer": []}, *[{}] * (e.access == "user")],
            "responses": {
                "200": {"description": "Success", "content": replies},
                "default": {"description": "An error", "content": content("application/json", errors[e])},
            },
        }
        _, path, names = compile_path(e.path)
        if names:
            text = {"in": "path", "required": True, "schema": {"type": "string"}}
            operation["parameters"] = [text | {"name": name} for name in names]
        if e.body is not None:
            body = content("application/json", e.body)
            if example := getattr((typing.get_args(e.body) or [e.body])[0], "example", None):
                body["application/json"]["example"] = example
            operation["requestBody"] = {"required": True, "content": body}
        paths.setdefault(path, {}).update(dict.fromkeys(e.methods.lower().split(), operation))
    return {
        "openapi": "3.1.0",
        "info": {"title": "tokenloom", "version": version("tokenloom")},
        "paths": paths,
        "components": {"schemas": shared["$defs"], "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}}},
    }
