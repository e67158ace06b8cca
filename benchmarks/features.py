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

CLIENTS = 16
PROMPT_TOKENS = 64
NEW_TOKENS = 128
ADAPTERS = 4


def fields_for(kind: str, client: int) -> dict[str, Any]:
    if kind == "a schema each":  # the array is too long to finish
        schema = random_schema(client)
        return {"guided_json": {"$defs": schema.pop("$defs"), "type": "array", "items": schema, "minItems": NEW_TOKENS}}
    return {"model": str(client % ADAPTERS)} if kind == "4 adapters of rank 16" else {}


def measure(server: Server, kind: str, rng: random.Random) -> float:
    """Give the tokens a second of one round."""
    prompts = [[rng.randrange(300, 30_000) for _ in range(PROMPT_TOKENS)] for _ in range(CLIENTS)]

    def complete(client: int) -> int:
        body = {"prompt": prompts[client], "max_tokens": NEW_TOKENS, "ignore_eos": True, "seed": client}
        reply = server.post("/v1/completions", **body, **fields_for(kind, client))
        return int(reply.json()["usage"]["completion_tokens"])

    with ThreadPoolExecutor(CLIENTS) as pool:
        start = time.perf_counter()
        assert sum(pool.map(complete, range(CLIENTS))) == CLIENTS * NEW_TOKENS
        return CLIENTS * NEW_TOKENS / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    rng = random.Random(0)
    rates: dict[str, list[float]] = {"plain": [], "a schema each": [], "4 adapters of rank 16": []}
    with tempfile.TemporaryDirectory() as folder:
        base = find_model(SMOL, None)
        adapters = [save_adapter(Path(folder, str(i)), base, seed=i, strength=0.01, r=16) for i in range(ADAPTERS)]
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
