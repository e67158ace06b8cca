"""The lines that say that the server is ready, with a request to try."""

import json
import shlex
import ssl
import time

import psutil

from tokenloom_launcher.preparation import PreparedModel
from tokenloom_launcher.settings import Settings, name_of
from tokenloom_shard.checkpoint.config import FallbackConfig, ModelConfig

MAX_EXAMPLES = 4


def announce(models: list[PreparedModel], url: str) -> None:
    """`url` is empty for shards without a router."""
    seconds = time.time() - psutil.Process().create_time()
    lines = [f"Ready in {seconds:.1f} s"]
    if url:
        lines[0] += f" at {url}. Try:"
        lines += [f"  {example}" for example in _examples(models, url)]
    if not all(model.settings.pinned for model in models):
        lines.append("Unless it is pinned, a model loads at its first request.")
    print("\n".join(lines), flush=True)


def _examples(models: list[PreparedModel], url: str) -> list[str]:
    """Give a curl command for each of the first models, which names its model if there are several."""
    curl = _curl(models[0].settings)
    commands = []
    for model in models[:MAX_EXAMPLES]:
        path, body = _example_request(model.config)
        if len(models) > 1:
            body = {"model": name_of(model.settings), **body}
        commands.append(f"{curl} {url}{path} -d {shlex.quote(json.dumps(body))}")
    if len(models) > 1:
        commands.append(f"{curl} {url}/v1/models")
    return commands


def _curl(settings: Settings) -> str:
    """The URL has an address, where a certificate has a name as a rule, so the example cannot verify it."""
    words = ["curl"]
    if settings.ssl_certfile:
        words.append("--insecure")
    if settings.ssl_cert_reqs == ssl.CERT_REQUIRED:
        words.append("--cert CLIENT.pem --key CLIENT.key")
    if settings.needs_key:
        words.append('-H "Authorization: Bearer $API_KEY"')
    return " ".join(words)


def _example_request(config: ModelConfig | FallbackConfig) -> tuple[str, dict[str, object]]:
    """Give the path and body of a request that suits the model."""
    if not config.pooling:
        return "/generate", {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 2}}
    if len(config.pooling.labels) == 1:
        return "/rerank", {"query": "Where is Paris?", "documents": ["Tea is hot.", "Paris is in France."]}
    if config.pooling.task == "token_classify":
        return "/", {"inputs": "Ada lives in Paris."}
    return "/v1/embeddings" if config.pooling.task == "embed" else "/classify", {"input": "What fine tea!"}
