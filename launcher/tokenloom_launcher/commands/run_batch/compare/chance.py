"""Tells whether a line's answer is left to chance, in which case no two runs need agree."""

from collections.abc import Mapping
from typing import Any

from tokenloom_launcher.commands.run_batch.lines import RequestLine
from tokenloom_router.dialects.tgi.compat import COMPAT

OPENAI_STYLE = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
OLLAMA = ("/api/chat", "/api/generate")
OLLAMAS_RANDOM_SEED = -1
TGI_FILTERS = {"temperature": 1, "top_k": 0, "min_p": 0, "top_p": 1, "typical_p": 1}  # any other value samples


def samples_without_seed(
    line: RequestLine, request: dict[str, Any], model_defaults: Mapping[str, Any], compat: str
) -> bool:
    """`model_defaults` is the model's generation config. The server has answered the request, so its types are good."""
    if line.url in OPENAI_STYLE:
        return _is_random({**model_defaults, **_given(request)})
    if line.url in OLLAMA:
        options = _given(request.get("options"))
        if options.get("seed") == OLLAMAS_RANDOM_SEED:
            del options["seed"]
        return _is_random({**model_defaults, **options})
    if line.url != "/generate":
        return False
    if "inputs" in request:
        given = request.get("parameters")
        parameters = {
            **COMPAT[compat].defaults,
            **(COMPAT[compat].without_parameters if given is None else _given(given)),
        }
        has_filter = any(parameters.get(name, neutral) != neutral for name, neutral in TGI_FILTERS.items())
        return bool(parameters.get("do_sample") or has_filter) and _is_random(parameters)
    params = request.get("sampling_params")
    return any(_is_random(_given(each)) for each in (params if isinstance(params, list) else [params]))


def _given(fields: dict[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (fields or {}).items() if value is not None}


def _is_random(fields: Mapping[str, Any]) -> bool:
    is_greedy = fields.get("temperature") == 0 or fields.get("top_k") == 1 or fields.get("top_p") == 0
    return not is_greedy and "seed" not in fields and "sampling_seed" not in fields
