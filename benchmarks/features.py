"""What grammars and adapters cost: 16 requests at once over HTTP, with and without them, in turns.

usage: python -m benchmarks.features [--rounds 7]
"""

import argparse
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tests.support.models import SMOL, save_adapter
from tests.support.schemas import random_schema
from tests.support.server import Server
from tokenloom_launcher.downloads.models import find_model

CLIENTS, PROMPT_TOKENS, NEW_TOKENS = 16, 64, 128


def fields_for(kind: str, client: int) -> dict[str, Any]:
    if kind == "a schema each":  # the array is too long to finish
        schema = random_schema(client)
        return {"guided_json": {"$defs": schema.pop("$defs"), "type": "array", "items": schema, "minItems": NEW_TOKENS}}
    return {"model": str(client % 4)} if kind == "4 adapters of rank 16" else {}


def measure(server: Server, kind: str, rng: random.Random) -> float:
    def complete(client: int) -> int:
        body = {"prompt": prompts[client], "max_tokens": NEW_TOKENS, "ignore_eos": True, "seed": client}
        return int(
            server.post("/v1/completions", **body, **fields_for(kind, client)).json()["usage"]["completion_tokens"]
        )

    prompts = [[rng.randrange(300, 30_000) for _ in range(PROMPT_TOKENS)] for _ in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        start = time.perf_counter()
        assert sum(pool.map(complete, range(CLIENTS))) == CLIENTS * NEW_TOKENS
        return CLIENTS * NEW_TOKENS / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds, rng = parser.parse_args().rounds, random.Random(0)
    rates: dict[str, list[float]] = {"plain": [], "a schema each": [], "4 adapters of rank 16": []}
    with tempfile.TemporaryDirectory() as folder:
        adapters = [save_adapter(Path(folder, str(i)), find_model(SMOL, None), i, 0.01, r=16) for i in range(4)]
        with Server(SMOL, "--lora-adapters", *(f"{path.name}={path}" for path in adapters)) as server:
            for _ in range(rounds):
                for kind, values in rates.items():
                    values.append(measure(server, kind, rng))
    for kind, values in rates.items():
        shares = [value / plain for value, plain in zip(values, rates["plain"], strict=True)]
        summary = f"{statistics.median(shares):4.0%} of plain ({min(shares):.0%} to {max(shares):.0%})"
        print(f"{kind:24} {statistics.median(values):6.1f} tokens/s  {summary}")


if __name__ == "__main__":
    main()
