"""The OpenAPI document, made from the endpoints' own types."""

import functools
import inspect
import operator
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from starlette.routing import compile_path

from tokenloom_router.dialects.common.fields import JsonObject
from tokenloom_router.dialects.common.openapi.limits import field_limits
from tokenloom_router.dialects.common.openapi.routes import DIALECTS, PATH_EXAMPLES, REMARKS
from tokenloom_router.dialects.common.openapi.schemas import make_schemas
from tokenloom_router.http.access import Access
from tokenloom_router.http.endpoint import Endpoint
from tokenloom_router.http.replies import LineStream
from tokenloom_router.settings import RouterSettings

INTRODUCTION = (
    "A body is JSON. Null means unset, unless a field says otherwise. A field that is not listed is ignored, but one "
    "that would change the answer in another server is refused by name: each body lists those. The ranges are this "
    "server's, and token ids must also lie within the model's vocabulary.\n\n"
    "On a server with several models, a body's `model`, or else `?model=` in the URL, chooses one on any route. "
    "Without either, the first model that can do the task answers. The ranges are those of the top-level flags, "
    "which a model's own may change.\n\n"
    "Send a key as `Authorization: Bearer KEY` or as `x-api-key: KEY`. SGLang's `data_parallel_rank` and `bootstrap_*` "
    "fields work in the body of any dialect."
)
_SECURITY: dict[Access, list[JsonObject]] = {"anyone": [], "user": [{"bearer": []}, {}], "admin": [{"bearer": []}]}


def describe(endpoints: Sequence[Endpoint], settings: RouterSettings) -> JsonObject:
    """Makes the document. It takes long enough to be kept off the event loop."""
    kinds = set()
    for endpoint in endpoints:
        kinds |= {endpoint.body, endpoint.reply, endpoint.event, _error_type(endpoint)}
    schemas, named_schemas = make_schemas(kinds - {None}, field_limits(settings))
    paths: dict[str, JsonObject] = {}
    for endpoint in endpoints:
        _, path, _ = compile_path(endpoint.path)
        for method in endpoint.methods.split():
            paths.setdefault(path, {})[method.lower()] = _operation(endpoint, method, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "tokenloom", "version": version("tokenloom"), "description": INTRODUCTION},
        **({"servers": [{"url": settings.root_path}]} if settings.root_path else {}),
        "tags": [{"name": one.name, "description": one.description, "x-routes": list(one.routes)} for one in DIALECTS],
        "paths": paths,
        "components": {"schemas": named_schemas, "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}}},
    }


def _error_type(endpoint: Endpoint) -> Any:
    """Returns the union of the error types of all the dialects that share the endpoint."""
    return functools.reduce(operator.or_, endpoint.other_errors, endpoint.errors.schema)


def _operation(endpoint: Endpoint, method: str, schemas: Mapping[Any, JsonObject]) -> JsonObject:
    _, path, parameters = compile_path(endpoint.path)
    route = f"{method} {path}"
    error = {"application/json": {"schema": schemas[_error_type(endpoint)]}}
    operation: JsonObject = {
        "tags": [dialect.name for dialect in DIALECTS if route in dialect.routes],
        "summary": inspect.getdoc(endpoint.handler),
        "security": _SECURITY[endpoint.access],
        "responses": {
            "200": {"description": "Success", "content": _replies(endpoint, schemas)},
            "default": {"description": "An error", "content": error},
        },
    }
    if path in REMARKS:
        operation["description"] = REMARKS[path]
    if parameters:
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}, "example": PATH_EXAMPLES[name]}
            for name in parameters
        ]
    if endpoint.body is not None:
        body = {"schema": schemas[endpoint.body], "examples": _examples(route)}
        operation["requestBody"] = {"required": True, "content": {"application/json": body}}
    return operation


def _replies(endpoint: Endpoint, schemas: Mapping[Any, JsonObject]) -> JsonObject:
    """Returns the successful replies, by media type. A stream's schema is that of one event."""
    replies: JsonObject = {}
    if endpoint.reply is not None:
        media_type = "text/plain" if endpoint.reply is str else "application/json"
        replies[media_type] = {"schema": schemas[endpoint.reply]}
    if endpoint.event is not None:
        kinds = {"anyOf": [schemas[endpoint.event], schemas[_error_type(endpoint)]]}
        event = kinds if endpoint.stream is LineStream else _server_sent(kinds)
        replies[endpoint.stream.media_type] = {"schema": event}
    return replies


def _server_sent(content: JsonObject) -> JsonObject:
    data = {"type": "string", "contentMediaType": "application/json", "contentSchema": content}
    return {"type": "object", "properties": {"data": {"anyOf": [data, {"const": "[DONE]"}]}}}


def _examples(route: str) -> JsonObject:
    """`x-tag` is an example's dialect, and `x-tasks` are those of the models on which it works, unless all do."""
    examples: JsonObject = {}
    for dialect in DIALECTS:
        for example in dialect.routes.get(route, []):
            entry: JsonObject = {"summary": example.summary, "value": example.body, "x-tag": dialect.name}
            if example.tasks:
                entry["x-tasks"] = example.tasks
            examples[f"{dialect.name}: {example.summary}"] = entry
    return examples
