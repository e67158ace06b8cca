"""Times a model with and without drafts, and checks that the answers are equal.

Two engines share the weights and take steps by turns, so that a machine whose speed drifts treats both alike.

usage: python -m benchmarks.speculation [--model ID] [--draft-model ID] [--speculate N] [--rounds N]
"""

import argparse
import gc
import itertools
import random
import statistics
import time

from tokenloom_launcher.downloads.models import find_model
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.engine.engine import Engine
from tokenloom_shard.hardware.ranks import Placement
from tokenloom_shard.runner.runner import Runner
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.startup.loading import load_engine
from tokenloom_text.tokenizer import Tokenizer

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
TEXT = (
    "The ferry leaves the north pier at seven, and reaches the island shortly before nine. Passengers with bicycles "
    "should board first, and leave them on the lower deck. A small kitchen serves coffee, soup and sandwiches until "
    "half an hour before arrival. In winter the crossing can be rough, so the captain may wait for the wind to drop. "
    "Tickets are sold at the harbour office, where a timetable for the buses on the island is also kept. Dogs travel "
    "free, but must stay on a lead. The last boat back departs at six, and anyone who misses it can find a bed at the "
    "old lighthouse, which the village runs as a hostel from April to October."
)
REWRITE = f"Correct the spelling in this text, and change nothing else.\n\n{TEXT.replace('the ', 'teh ', 3)}"
TOPICS = ["a lighthouse", "a violin", "the desert", "two rivals"]
SALTS = itertools.count()


def workloads(tokenizer: Tokenizer, vocab_size: int) -> dict[str, list[pb.Sequence]]:
    def request(prompt: str | list[int], new: int, temperature: float = 0, seed: int = 0) -> pb.Sequence:
        ids = tokenizer.encode(CHAT.format(prompt), False) if isinstance(prompt, str) else prompt
        stopping = pb.Stopping(max_new_tokens=new, ignore_eos=prompt != REWRITE)
        return pb.Sequence(prompt_ids=ids, stopping=stopping, sampling=pb.Sampling(temperature=temperature, seed=seed))

    stories = [f"Write a story about {topic}." for topic in TOPICS]
    return {
        "rewrite": [request(REWRITE, 160)],
        "open-ended, greedy": [request("Explain how tides work.", 96)],
        "open-ended, sampled": [request(stories[0], 96, 0.8)],
        "random tokens": [request(random.Random(0).choices(range(100, vocab_size), k=128), 96, 1)],
        "16 clients": [request(stories[i % len(stories)], 48, 0.8, i) for i in range(16)],
    }


def race(engines: list[Engine], requests: list[pb.Sequence]) -> tuple[list[float], int]:
    """Give each engine's seconds from the prompts to the last token, and how many tokens that was."""
    seconds = [0.0 for _ in engines]
    made = [0 for _ in engines]
    answers: list[list[list[int]]] = [[[] for _ in requests] for _ in engines]
    for id_, request in enumerate(requests):
        request.id = id_
        request.cache_salt = str(next(SALTS)).encode()  # so that no round finds an earlier one's prefix
    for engine in engines:
        engine.add("benchmark", requests)
    while running := [i for i, engine in enumerate(engines) if engine.planner.sequences]:
        behind = min(running, key=made.__getitem__)
        start = time.perf_counter()
        outputs = engines[behind].step()
        seconds[behind] += time.perf_counter() - start
        for output in outputs.get("benchmark", []):
            answers[behind][output.id] += [token.id for token in output.tokens]
            made[behind] += len(output.tokens)
    if answers[0] != answers[1]:
        raise SystemExit(f"The answers differ: {answers}")
    return seconds, made[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one that speaks ChatML")
    parser.add_argument("--draft-model")
    parser.add_argument("--speculate", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    folder = find_model(flags.model, None)
    draft = str(find_model(flags.draft_model, None)) if flags.draft_model else None
    settings = ShardSettings.model_validate(
        {"speculate": flags.speculate, "draft_model": draft, "max_batch_total_tokens": 16384}
    )
    engine = load_engine(flags.model, Checkpoint(folder, bits=settings.bits), settings, Placement())
    limits = engine.info.limits
    plain = Engine(engine.info, Runner(engine.runner.network, limits), engine.guides)
    gc.freeze()
    print(f"{flags.model}, {engine.info.kernels} kernels, up to {flags.speculate} drafts; medians, prompts included")

    for name, requests in workloads(Tokenizer(folder), engine.info.vocab_size).items():
        before = engine.load()
        times, counts = zip(*(race([plain, engine], requests) for _ in range(flags.rounds)), strict=True)
        after = engine.load()
        plain_s, drafting_s = zip(*times, strict=True)
        tokens = counts[0]
        gains = sorted(without / with_drafts for without, with_drafts in times)
        print(
            f"{name:20} {tokens / statistics.median(plain_s):6.0f} -> {tokens / statistics.median(drafting_s):6.0f} "
            f"tokens/s, {statistics.median(gains):.2f} times ({gains[0]:.2f} to {gains[-1]:.2f}); "
            f"{(after.accepted_tokens - before.accepted_tokens) // flags.rounds} of "
            f"{(after.drafted_tokens - before.drafted_tokens) // flags.rounds} drafts accepted, in {tokens} tokens"
        )


if __name__ == "__main__":
    main()
