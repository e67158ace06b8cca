"""Perplexity for each type of weights and of KV cache, on the help topics that ship with Python, or on your own text.

The text is cut into pieces of 512 tokens, and the last 255 of each are scored. If the tokenizer begins a text with a
special token, so does each piece. `llama-perplexity -c 512 --chunks N -f FILE` scores the same tokens of the file that
--write-text leaves.

usage: python -m benchmarks.perplexity [--model ID] [--quantize none int8 int4] [--kv-cache-dtype auto int8 fp8]
                                       [--text FILE] [--pieces N] [--write-text FILE]
"""

import argparse
import gc
import itertools
import math
import statistics
import typing
from pathlib import Path
from pydoc_data.topics import topics

from tokenloom_launcher.downloads.models import find_model
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.hardware.ranks import Placement
from tokenloom_shard.settings import CacheDtype, ShardSettings
from tokenloom_shard.startup.loading import load_engine
from tokenloom_text.tokenizer import Tokenizer

PIECE = 512
PIECES_AT_ONCE = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="as `tokenloom serve` takes it")
    parser.add_argument("--quantize", nargs="+", choices=["none", "int8", "int4"], default=["none"])
    parser.add_argument("--kv-cache-dtype", nargs="+", choices=typing.get_args(CacheDtype), default=["auto"])
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--pieces", type=int, default=40, help="the most that are scored")
    parser.add_argument("--write-text", type=Path, help="save the text in this file, and score nothing")
    flags = parser.parse_args()
    text = flags.text.read_text("utf-8-sig") if flags.text else "\n".join(topics.values())
    if flags.write_text:
        flags.write_text.write_bytes(text.encode())
        return

    folder = find_model(flags.model, None)
    pieces = cut_into_pieces(Tokenizer(folder), text)[: max(0, flags.pieces)]
    if not pieces:
        parser.error(f"it needs at least one piece of {PIECE} tokens")
    first: list[float] = []
    for quantize, cache_dtype in itertools.product(flags.quantize, flags.kv_cache_dtype):
        settings = ShardSettings(
            quantize=None if quantize == "none" else quantize,
            kv_cache_dtype=cache_dtype,
            kernels=flags.kernels,
            max_total_tokens=PIECE + 1,
            max_batch_total_tokens=PIECES_AT_ONCE * PIECE,
            max_loras=0,
        )
        logprobs = score(folder, settings, pieces)
        gc.collect()  # so that two copies of the weights are never held at once
        perplexity = math.exp(-statistics.fmean(logprobs))
        line = f"--quantize {quantize} --kv-cache-dtype {cache_dtype:4}  {perplexity:.4f} on {len(logprobs)} tokens"
        print(f"{line}, {describe_change(first, logprobs)}" if first else line, flush=True)
        first = first or logprobs


def cut_into_pieces(tokenizer: Tokenizer, text: str) -> list[list[int]]:
    """The special tokens that begin a text take the place of each later piece's first ones."""
    opening, _ = tokenizer.frame(1, add_special_tokens=True).specials
    ids = opening + tokenizer.encode(text, add_special_tokens=False)
    starts = range(0, len(ids) - PIECE + 1, PIECE)
    return [opening + ids[start + len(opening) : start + PIECE] for start in starts]


def score(folder: Path, settings: ShardSettings, pieces: list[list[int]]) -> list[float]:
    """Give the logprobs of the scored tokens, in the order of the text."""
    engine = load_engine(folder.name, Checkpoint(folder, bits=settings.bits), settings, Placement())
    asked = {"stopping": pb.Stopping(max_new_tokens=0), "logprobs": pb.Logprobs(prompt_from=PIECE // 2 + 1)}
    engine.add("", [pb.Sequence(id=index, prompt_ids=piece, **asked) for index, piece in enumerate(pieces)])
    by_piece: list[list[float]] = [[] for _ in pieces]
    while engine.planner.sequences:
        for output in engine.step().get("", []):
            by_piece[output.id] += [token.logprob for token in output.prompt_tokens]
    return list(itertools.chain.from_iterable(by_piece))


def describe_change(first: list[float], logprobs: list[float]) -> str:
    """Compare with the first run token by token, whose standard error is far below that of either perplexity."""
    losses = [before - after for before, after in zip(first, logprobs, strict=True)]
    standard_error = statistics.stdev(losses) / math.sqrt(len(losses))
    return f"{math.expm1(statistics.fmean(losses)):+.2%} ± {standard_error:.2%} against the first"


if __name__ == "__main__":
    main()
