"""Measures the time until a server is ready, on a first start and on later ones, and its resident memory under load.

    python -m benchmarks.start MODEL [--starts 3] [flags of `tokenloom serve`]

The first start has an empty cache folder of its own, and the later ones find what it has left there. The model must be
on disk. Memory is that of all the server's processes, once ready, and after a prompt of 512 tokens and 8 streams. The
sum of RSS counts a page once for each process that has it, and the sum of PSS once in all.
"""

import argparse
import os
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from huggingface_hub import constants

from tests.support.server import Server, wait_for

PROMPT_TOKENS = 512
STREAMS = 8
STREAM_PROMPT_TOKENS = 32
NEW_TOKENS = 32
SAVING_S = 600
COLUMNS = "{:>5}  {:>7}  {:>5}  {:>13}  {:>12}  {:>13}  {:>13}  {:>11}"


def processes_of(server):
    launcher = psutil.Process(server.process.pid)
    return [launcher, *launcher.children(recursive=True)]


def cpu_seconds(server):
    return sum(sum(process.cpu_times()[:4]) for process in processes_of(server))


def resident_gb(server):
    """Gives the sums of RSS and of PSS."""
    memories = [process.memory_full_info() for process in processes_of(server)]
    return sum(memory.rss for memory in memories) / 1e9, sum(memory.pss for memory in memories) / 1e9


def complete(server, first_id, num_tokens, new_tokens):
    body = {"prompt": list(range(first_id, first_id + num_tokens)), "max_tokens": new_tokens, "ignore_eos": True}
    server.http.post("/v1/completions", json=body, timeout=None).raise_for_status()


def run_load(server):
    """Gives the tokens that this leaves in the KV cache. No two prompts share a page."""
    complete(server, 1000, PROMPT_TOKENS, 1)
    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(lambda index: complete(server, 200 + index, STREAM_PROMPT_TOKENS, NEW_TOKENS), range(STREAMS)))
    return PROMPT_TOKENS + STREAMS * (STREAM_PROMPT_TOKENS + NEW_TOKENS)


def cache_gb(server, num_tokens):
    most_tokens, most_gb = re.search(r"cache of up to (\d+) \(([\d.]+) GB\)", server.log).groups()
    return float(most_gb) * num_tokens / int(most_tokens)


def measure(number, flags, variables):
    began = time.monotonic()
    with Server(*flags, env=variables) as server:
        ready_s = time.monotonic() - began
        cpu_s = cpu_seconds(server)
        complete(server, 100, 1, 1)
        first_token_s = time.monotonic() - began - ready_s
        ready_rss, _ = resident_gb(server)
        num_tokens = run_load(server)
        rss, pss = resident_gb(server)
        figures = [ready_s, cpu_s, first_token_s, ready_rss, rss, pss, cache_gb(server, num_tokens)]
        print(COLUMNS.format(number, *(f"{figure:.2f}" for figure in figures)), flush=True)
        if variables["WEIGHT_CACHE_GB"] != "0" and " on cpu" in server.log:
            wait_for(lambda: "The packed weights are" in server.log, SAVING_S)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--starts", type=int, default=3)
    parser.add_argument("--weight-cache-gb", default="1000")
    flags, server_flags = parser.parse_known_args()
    titles = ["start", "ready s", "CPU s", "first token s", "ready RSS GB", "loaded RSS GB", "loaded PSS GB"]
    print(COLUMNS.format(*titles, "KV cache GB"))
    usual_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    usual_cache.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=usual_cache) as cache:  # on the disk that a server would use
        variables = {"XDG_CACHE_HOME": cache, "HF_HOME": constants.HF_HOME, "WEIGHT_CACHE_GB": flags.weight_cache_gb}
        for number in range(1, flags.starts + 1):
            measure(number, [flags.model, *server_flags], variables)


if __name__ == "__main__":
    main()
