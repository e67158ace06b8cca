"""Reduces a reply of any route to its answer: what two runs of one request on the same model must agree on."""

import base64
import contextlib
from collections.abc import Iterator
from typing import Any

import numpy

from tokenloom_launcher.commands.run_batch.lines import to_json

# Fields are named by their whole path, in which * is each item of a list. A bare name such as `id` would also catch a
# token's id, a token that is spelled so, and an argument of a tool call.
INCIDENTAL = """
    id created created_at completed_at model system_fingerprint
    total_duration load_duration prompt_eval_duration eval_duration
    usage.prompt_tokens_details usage.input_tokens_details usage.cache_creation_input_tokens
    choices.*.message.tool_calls.*.id message.tool_calls.*.id content.*.id output.*.id output.*.call_id
    meta_info.id meta_info.cached_tokens meta_info.weight_version meta_info.e2e_latency
    details.seed details.best_of_sequences.*.seed
""".split()  # noqa: SIM905
PARSED_ARGUMENTS = ("content.*.input", "message.tool_calls.*.function.arguments")  # Anthropic's and Ollama's
PACKED_VECTORS = ("data.*.embedding", "data.*.data", "embeddings.base64.*")  # base64, where they are strings


def answer_of(body: Any, request: dict[str, Any]) -> Any:
    """Take out ids, times and what the prefix cache saved, and unpack what is packed. This changes `body`."""
    for reply in body if isinstance(body, list) else [body]:
        if isinstance(reply, dict):
            _reduce(reply, request)
    return body


def _reduce(reply: dict[str, Any], request: dict[str, Any]) -> None:
    for path in INCIDENTAL:
        for holder, key in _places(reply, path.split(".")):
            del holder[key]
    for usage, key in _places(reply, ["usage", "cache_read_input_tokens"]):  # Anthropic counts these apart
        usage["input_tokens"] += usage.pop(key)
    for path in PARSED_ARGUMENTS:
        for holder, key in _places(reply, path.split(".")):
            holder[key] = to_json(holder[key]).decode()
    for path in PACKED_VECTORS:
        for holder, key in _places(reply, path.split(".")):
            if isinstance(holder[key], str):
                with contextlib.suppress(ValueError):  # it is then compared as it is
                    holder[key] = _unpack(holder[key], request)


def _places(value: Any, path: list[str]) -> Iterator[tuple[Any, Any]]:
    """Give the container and the key of each value that lies at the path."""
    step, *rest = path
    keys: list[Any] = []
    if step == "*" and isinstance(value, list):
        keys = list(range(len(value)))
    elif isinstance(value, dict) and step in value:
        keys = [step]
    for key in keys:
        if rest:
            yield from _places(value[key], rest)
        else:
            yield value, key


def _unpack(text: str, request: dict[str, Any]) -> Any:
    data = base64.b64decode(text, validate=True)
    order = {"big": ">", "little": "<"}.get(request.get("endianness", ""), "=")
    dtype = request.get("embed_dtype")
    if dtype == "bfloat16":  # the upper half of a float32
        return (numpy.frombuffer(data, f"{order}u2").astype(numpy.uint32) << 16).view(numpy.float32).tolist()
    return numpy.frombuffer(data, f"{order}f{2 if dtype == 'float16' else 4}").tolist()
