"""The OpenAPI document is complete and true: its descriptions, its limits and its examples."""

import shutil

import jsonschema
import pytest

from tests.support.models import save_adapter, save_tiny
from tests.support.server import Server, sse_events
from tokenloom_router.app import api_endpoints
from tokenloom_router.dialects.common.openapi import schemas
from tokenloom_router.dialects.common.openapi.descriptions import ABOUT, entries_for, read_tables, table_name
from tokenloom_router.dialects.common.openapi.document import describe
from tokenloom_router.dialects.common.openapi.limits import field_limits
from tokenloom_router.dialects.common.openapi.routes import DIALECTS, REMARKS
from tokenloom_router.settings import RouterSettings


@pytest.fixture(scope="module")
def api(server):
    return server.http.get("/openapi.json").json()


def operations(api):
    return {f"{method.upper()} {path}": one for path, entry in api["paths"].items() for method, one in entry.items()}


def test_every_field_has_an_entry_and_every_entry_a_field(monkeypatch):
    """The entries are in router/tokenloom_router/dialects/common/openapi/fields."""
    fields = []
    monkeypatch.setattr(schemas, "entries_for", lambda *field: fields.append(field) or entries_for(*field))
    describe(api_endpoints(RouterSettings()), RouterSettings())
    assert len(fields) > 800
    assert [f"{kind.__name__}.{name}" for kind, name in fields if not entries_for(kind, name)] == []

    used = {(table, name) for kind, name in fields for table in entries_for(kind, name)}
    used |= {(table_name(kind), ABOUT) for kind, _ in fields}
    assert {(table, name) for table, entries in read_tables().items() for name in entries} - used == set()
    names = {name for _, name in fields} | {f"{kind.__name__}.{name}" for kind, name in fields}
    assert field_limits(RouterSettings()).keys() <= names


def test_every_route_has_a_dialect_a_summary_and_an_example(api):
    routes = operations(api)
    assert {route for dialect in DIALECTS for route in dialect.routes} == routes.keys()
    assert REMARKS.keys() <= api["paths"].keys()
    for dialect in DIALECTS:
        for route, examples in dialect.routes.items():
            assert routes[route]["summary"], route
            assert bool(examples) == ("requestBody" in routes[route]), route


def values_at_the_bounds(schema):
    """Yields values at and just beyond each limit of a field, with whether they should be accepted."""
    for part in schema.get("anyOf", [schema]):
        step = 1 if part.get("type") == "integer" else 0.01
        if "minimum" in part:
            yield from [(part["minimum"], True), (part["minimum"] - step, False)]
        if "exclusiveMinimum" in part:
            yield from [(part["exclusiveMinimum"] + step, True), (part["exclusiveMinimum"], False)]
        if "maximum" in part:
            yield from [(part["maximum"], True), (part["maximum"] + step, False)]
        if "maxItems" in part and part["items"].get("type") in ("string", "integer"):
            item = "a" if part["items"]["type"] == "string" else 100
            yield from [([item] * part["maxItems"], True), ([item] * (part["maxItems"] + 1), False)]
        if "maxProperties" in part:
            yield from (({"100": bias}, is_ok) for bias, is_ok in values_at_the_bounds(part["additionalProperties"]))


@pytest.fixture(scope="module")
def host(tiny_chat, tmp_path_factory):
    """A server that runs in a folder with the adapter and the weights that the examples name."""
    folder = tmp_path_factory.mktemp("examples")
    save_adapter(folder / "adapters/my-adapter", tiny_chat)
    shutil.copytree(tiny_chat, folder / "checkpoints/next")
    flags = ["--admin-key", "k", "--max-client-batch-size", 8, "--max-best-of", 3, "--max-stop-sequences", 5]
    with Server(tiny_chat, *flags, cwd=folder) as server:
        server.http.headers["authorization"] = "Bearer k"
        yield server


BODIES = {
    "CompletionBody": ("/v1/completions", lambda field: {"prompt": "Hi", "max_tokens": 1} | field),
    "ChatBody": (
        "/v1/chat/completions",
        lambda field: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "logprobs": True} | field,
    ),
    "MessagesBody": (
        "/v1/messages",
        lambda field: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1} | field,
    ),
    "ResponsesBody": ("/v1/responses", lambda field: {"input": "Hi", "max_output_tokens": 1} | field),
    "Parameters": (
        "/generate",
        lambda field: {"inputs": "Hi", "parameters": {"max_new_tokens": 1, "do_sample": True} | field},
    ),
    "SamplingParams": ("/generate", lambda field: {"text": "Hi", "sampling_params": {"max_new_tokens": 1} | field}),
    "NativeBody": (
        "/generate",
        lambda field: {"text": "Hi", "sampling_params": {"max_new_tokens": 1}, "return_logprob": True} | field,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("type_name", BODIES)
def test_the_stated_limits_are_the_ones_enforced(host, type_name):
    path, body_with = BODIES[type_name]
    fields = host.http.get("/openapi.json").json()["components"]["schemas"][type_name]["properties"]
    wrong = []
    for name in fields.keys() & field_limits(RouterSettings()).keys():
        for value, is_accepted in values_at_the_bounds(fields[name]):
            reply = host.http.post(path, json=body_with({name: value}))
            if reply.status_code not in ([200] if is_accepted else [400, 422]):
                wrong.append((name, str(value)[:20], reply.text[:200]))
    assert wrong == []


def check_examples(server, task, is_admin=False):
    """Send, in the page's order, every example that suits a model of this task, and every request without a body."""
    api = server.http.get("/openapi.json").json()
    count = 0
    for tag in api["tags"]:
        for route in tag["x-routes"]:
            method, path = route.split()
            operation = operations(api)[route]
            if not is_admin and operation["security"] == [{"bearer": []}]:
                continue
            if "{response_id}" in path and task != "generate":
                continue
            for parameter in operation.get("parameters", []):
                value = parameter["example"]
                if parameter["name"] == "response_id":
                    value = server.post("/v1/responses", input="Hi", max_output_tokens=1).json()["id"]
                path = path.replace(f"{{{parameter['name']}}}", value)
            content = operation.get("requestBody", {}).get("content", {}).get("application/json")
            examples = content["examples"].values() if content else [{"value": None, "x-tag": tag["name"]}]
            for example in examples:
                if example["x-tag"] != tag["name"] or task not in example.get("x-tasks", [task]):
                    continue
                if content:
                    schema = content["schema"] | {"components": api["components"]}
                    jsonschema.Draft202012Validator(schema).validate(example["value"])
                reply = server.http.request(method, path, json=example["value"])
                assert reply.status_code == 200, (route, reply.text)
                assert not [event for event in sse_events(reply.text) if "error" in event], route
                count += 1
    assert count > 25


@pytest.mark.slow
def test_the_examples_work_on_a_model_that_generates(host):
    check_examples(host, "generate", is_admin=True)


def test_the_examples_work_on_an_embedder_and_a_classifier(embedder, cross_encoder):
    check_examples(embedder, "embed")
    check_examples(cross_encoder, "classify")


@pytest.mark.slow
def test_the_examples_work_on_a_model_that_finds_entities(smol, tmp_path):
    with Server(save_tiny(tmp_path, "bert", tokenizer_from=smol, head="ForTokenClassification")) as tagger:
        check_examples(tagger, "token_classify")
