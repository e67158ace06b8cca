"""Perplexity with and without --quantize, on the help topics that ship with Python, or on your own text.

The text is cut into pieces of 512 tokens, and the second half of each is scored.

usage: python -m benchmarks.perplexity [--model ID] [--text FILE] [--pieces N]
"""

import argparse
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

from tokenloom_launcher.downloads.models import find_model
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.hardware.ranks import Placement
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.startup.loading import load_engine
from tokenloom_text.tokenizer import Tokenizer

PIECE = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--pieces", type=int, default=40)
    flags = parser.parse_args()
    folder = find_model(flags.model, None)
    text = flags.text.read_text("utf-8-sig") if flags.text else ""
    ids = Tokenizer(folder).encode(text or "\n".join(topics.values()), add_special_tokens=False)
    asked = {"stopping": pb.Stopping(max_new_tokens=0), "logprobs": pb.Logprobs(prompt_from=PIECE // 2 + 1)}
    count = min(flags.pieces, len(ids) // PIECE)
    if count < 1:
        parser.error(f"it needs at least one piece of {PIECE} tokens; the text has {len(ids)} tokens")
    for quantize in (None, "int8", "int4"):
        settings = ShardSettings(quantize=quantize, max_batch_total_tokens=16384)
        logprobs = []
        engine = load_engine(flags.model, Checkpoint(folder, bits=settings.bits), settings, Placement())
        engine.add("", [pb.Sequence(id=i, prompt_ids=ids[i * PIECE :][:PIECE], **asked) for i in range(count)])
        while engine.planner.sequences:
            logprobs += [token.logprob for output in engine.step().get("", []) for token in output.prompt_tokens]
        print(
            f"{quantize or engine.info.dtype:9} {math.exp(-statistics.fmean(logprobs)):.3f} on {len(logprobs)} tokens"
        )


if __name__ == "__main__":
    main()
