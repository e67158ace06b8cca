"""Embeds 1,000 texts of 8 to 200 tokens over HTTP, and in this process with sentence-transformers, in turns.

usage: python -m benchmarks.embeddings [--model ID] [--rounds 3]
"""

import argparse
import contextlib
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from tests.support.server import Server

DTYPES = ("float32", "bfloat16")


def make_texts(model: SentenceTransformer) -> list[str]:
    """Make texts of words that are one token each. Two more tokens are the special ones around a text."""
    rng = random.Random(0)
    tokenizer = model.tokenizer
    words = [word for word in sorted(tokenizer.get_vocab()) if word.isascii() and word.isalpha()][::10]
    words = [word for word in words if len(tokenizer.tokenize(word)) == 1]
    return [" ".join(rng.choices(words, k=rng.randint(8, 200) - 2)) for _ in range(1000)]


def over_http(server: Server, texts: list[str]) -> list[list[float]]:
    return [item.embedding for item in server.openai.embeddings.create(model="dummy", input=texts).data]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with contextlib.ExitStack() as servers:
        runners: dict[str, Callable[[list[str]], Any]] = {}
        for dtype in DTYPES:
            model = SentenceTransformer(arguments.model, device="cpu", model_kwargs={"dtype": getattr(torch, dtype)})
            runners |= {
                f"sentence-transformers {dtype}, batches of {n}": partial(model.encode, batch_size=n) for n in (8, 32)
            }
            server = servers.enter_context(Server(arguments.model, "--dtype", dtype, "--device", "cpu"))
            runners[f"tokenloom {dtype}"] = partial(over_http, server)
        texts = make_texts(model)
        samples = {name: np.array(run(texts[:50])) for name, run in runners.items()}  # also warms up
        rates: dict[str, list[float]] = {name: [] for name in runners}
        for _ in range(arguments.rounds):
            for name, run in runners.items():
                start = time.perf_counter()
                run(texts)
                rates[name].append(len(texts) / (time.perf_counter() - start))
    reference = next(iter(samples.values()))  # sentence-transformers in float32
    for name, values in rates.items():
        error = np.abs(samples[name] - reference).max()
        print(f"{name:50} {statistics.median(values):6.1f} texts/s  {np.round(values)}  largest error {error:.1e}")


if __name__ == "__main__":
    main()
