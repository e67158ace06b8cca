"""How many streamed tokens the router and gRPC carry, with a model so small that compute all but vanishes.

usage: python -m benchmarks.streaming [--streams 256] [--tokens 400]
"""

import argparse
import asyncio
import contextlib
import json
import tempfile
import time
from pathlib import Path

import tokenizers
import uvloop

from benchmarks.traffic import Client, Report, allow_many_connections, cpu_s, encode
from tests.support.models import TINY, save_tiny
from tests.support.server import Server

TARGET = 10_000  # tokens a second


def save_model(folder: Path, **sizes: int) -> Path:
    """Each token is a word, so that each makes an event, and none ends a text."""
    words = {f"w{i}": i for i in range(TINY["vocab_size"])}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}"}))
    smallest = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    return save_tiny(folder, **smallest | sizes, eos_token_id=None)


def requests_for(count: int) -> dict[str, bytes]:
    openai = {"max_tokens": count, "stream": True}
    tgi = {"max_new_tokens": count}
    return {
        "/v1/completions": encode("/v1/completions", prompt="w5", **openai),
        "/v1/chat/completions": encode("/v1/chat/completions", messages=[{"role": "user", "content": "w5"}], **openai),
        "/generate_stream": encode("/generate_stream", inputs="w5", parameters=tgi),
    }


async def stream(url: str, request: bytes, streams: int, tokens: int) -> None:
    with contextlib.closing(Client(url)) as client:
        replies = await asyncio.gather(*(client.send(request) for _ in range(streams)))
    assert all(reply.num_events >= tokens for reply in replies)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=400, help="in each stream")
    flags = parser.parse_args()
    report = Report()
    total = flags.streams * flags.tokens
    allow_many_connections()
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder))
        with Server(model, "--max-batch-size", flags.streams, "--num-threads", 1) as server:
            processes = {name: server.children(f"tokenloom_{name}.main")[0] for name in ("router", "shard")}
            for path, request in requests_for(flags.tokens).items():
                before_s = {name: cpu_s(process) for name, process in processes.items()}
                start = time.perf_counter()
                uvloop.run(stream(server.url, request, flags.streams, flags.tokens))
                rate = total / (time.perf_counter() - start)
                used_s = {name: cpu_s(process) - before_s[name] for name, process in processes.items()}
                costs = [f"{name} {1e6 * seconds / total:.1f}" for name, seconds in used_s.items()]
                report.add(path, f"{rate:,.0f} tokens/s; CPU µs a token: {', '.join(costs)}", rate >= TARGET)
    report.exit()


if __name__ == "__main__":
    main()
