"""Drives an engine in this process."""

import contextlib
import gc
import json
import random
import subprocess
import sys
import tempfile

import numpy as np
import torch

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.device import Device
from tokenloom_shard.engine import Engine
from tokenloom_shard.group import Placement
from tokenloom_shard.kernels.choice import available_kernels
from tokenloom_shard.loading import load_engine
from tokenloom_shard.model.checkpoint import Checkpoint
from tokenloom_shard.planner import Planner
from tokenloom_shard.settings import ShardSettings

C_KERNELS = [name for name in available_kernels(Device()) if name not in ("torch", "triton")]


DEFAULTS = {"device": "cpu", "max_batch_total_tokens": 16384}


def engine_for(folder, **settings):
    return load_engine("test", Checkpoint(folder), ShardSettings(**DEFAULTS | settings), Placement())


@contextlib.contextmanager
def ranks_for(folder, size, **settings):
    """Rank 0's engine. The other ranks are processes."""
    with tempfile.TemporaryDirectory() as meeting:
        start = "import json, sys; from tokenloom_shard.main import main; main(*json.loads(sys.argv[1]), on_ready=int)"
        placements = [{"rank": rank, "size": size, "rendezvous": f"{meeting}/ranks"} for rank in range(size)]
        arguments = [json.dumps(["test", str(folder), "", DEFAULTS | settings, place]) for place in placements[1:]]
        followers = [subprocess.Popen([sys.executable, "-c", start, argument]) for argument in arguments]
        try:
            settings = ShardSettings(**DEFAULTS | settings)
            yield load_engine("test", Checkpoint(folder), settings, Placement(**placements[0]))
        finally:
            gc.collect()
            for follower in followers:
                follower.kill()
                follower.wait()
            if torch.distributed.is_initialized():
                torch.distributed.destroy_process_group()


def replanned(engine, prefix_caching=True, **limits):
    """The same model under an empty cache and tighter limits."""
    info = pb.InfoResponse()
    info.CopyFrom(engine.info)
    info.limits.MergeFrom(pb.Limits(**limits))
    planner = Planner(info.limits, prefix_caching, engine.runner.network.config.is_causal)
    new = Engine(info, planner, engine.runner, engine.guides)
    new.adapters = engine.adapters
    return new


def with_adapters(engine, **folders):
    for name, folder in folders.items():
        engine.adapters.load(pb.LoadAdapterRequest(name=name, folder=str(folder), replace=True))
    return engine


def random_ids(count, seed=0, below=301):
    rng = random.Random(seed)
    return [rng.randrange(3, below) for _ in range(count)]


def sequence(prompt, new=8, top=3, prompt_from=None, adapter="", **sampling):
    return pb.Sequence(
        adapter=adapter,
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
            output.hidden_states = merged[output.id].hidden_states + output.hidden_states
            output.pooled = merged[output.id].pooled + output.pooled
            merged[output.id].MergeFrom(output)
    return merged


def pool(engine, prompts, task=None, **asked):
    pooling = pb.Pooling(task=task or engine.info.tasks[0], **asked)
    outputs = generate(engine, [pb.Sequence(prompt_ids=ids, pooling=pooling) for ids in prompts])
    assert {output.finish.reason for output in outputs} == {pb.FINISH_REASON_LENGTH}, outputs
    return [np.frombuffer(output.pooled, "<f4") for output in outputs]


def answer(output):
    """Tokens and logprobs, to the bit."""
    return [token.SerializeToString() for token in [*output.prompt_tokens, *output.tokens]]
