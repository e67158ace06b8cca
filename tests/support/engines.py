"""Drives an engine in this process."""

import random

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.kernels.choice import available_kernels
from tokenloom_shard.loading import load_engine
from tokenloom_shard.settings import ShardSettings

C_KERNELS = [name for name in available_kernels() if name != "torch"]


def engine_for(folder, **settings):
    return load_engine("test", folder, ShardSettings(**{"max_batch_total_tokens": 16384} | settings))


def random_ids(count, seed=0, below=301):
    rng = random.Random(seed)
    return [rng.randrange(3, below) for _ in range(count)]


def sequence(prompt, new=8, top=3, prompt_from=None, **sampling):
    return pb.Sequence(
        prompt_ids=prompt,
        sampling=pb.Sampling(**sampling),
        stopping=pb.Stopping(max_new_tokens=new, ignore_eos=True),
        logprobs=pb.Logprobs(top=top, prompt_from=prompt_from),
    )


def generate(engine, sequences):
    """Each sequence's outputs, merged into one."""
    merged = [pb.Output() for _ in sequences]
    for id_, request in enumerate(sequences):
        request.id = id_
    engine.add("test", sequences)
    while not all(output.finish.reason for output in merged):
        for output in engine.step().get("test", []):
            merged[output.id].MergeFrom(output)
    return merged


def answer(output):
    """Tokens and logprobs, to the bit."""
    return [token.SerializeToString() for token in [*output.prompt_tokens, *output.tokens]]
