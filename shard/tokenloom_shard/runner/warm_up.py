"""Made-up steps that take as much memory as any real step can, and load torch's kernels before the first request."""

from array import array

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.kernels import cases
from tokenloom_shard.runner.runner import Runner
from tokenloom_shard.scheduler.pages import pages_for
from tokenloom_shard.scheduler.planner import Chunk
from tokenloom_shard.scheduler.sequence import Sequence


def warm_up(runner: Runner, limits: pb.Limits, most_draws: int = 0) -> None:
    """Every rank calls this. It leaves junk in page 0."""
    most_tokens, most_sequences = limits.max_batch_prefill_tokens + limits.max_batch_size - 1, limits.max_batch_size
    for tokens in [most_tokens, *cases.warm_up_sizes(runner.kernels, most_tokens - 1)]:
        if runner.network.group.rank:
            runner.follow()
            continue
        count = min(tokens, most_sequences)
        lengths = [min(tokens * (i + 1) // count - tokens * i // count, limits.max_total_tokens) for i in range(count)]
        chunks = [_costliest_chunk(runner, length, limits) for length in lengths]
        runner.sample(chunks, runner.forward(chunks))()
    if most_draws > most_sequences and runner.network.group.rank:
        runner.follow()
    elif most_draws > most_sequences:  # with drafts, a step can have more rows of logits than sequences
        count = min(-(-min(most_draws, most_tokens) // most_sequences), limits.max_total_tokens)
        chunks = [_costliest_chunk(runner, 1, limits) for _ in range(min(most_sequences, most_tokens // count))]
        for chunk in chunks:
            chunk.drafts, chunk.draws, chunk.end = array("i", [0] * (count - 1)), count, count
            chunk.sequence.pages *= pages_for(count)
        runner.sample(chunks, runner.forward(chunks))()


def _costliest_chunk(runner: Runner, length: int, limits: pb.Limits) -> Chunk:
    request = pb.Sequence(
        prompt_ids=[0] * length,
        sampling=pb.Sampling(temperature=1, top_k=2, top_p=0.5, repetition_penalty=2),
        logprobs=pb.Logprobs(top=limits.max_top_logprobs, stage=pb.LOGPROB_STAGE_SAMPLED),
    )
    if pooling_config := runner.network.config.pooling:
        request = pb.Sequence(prompt_ids=[0] * length, pooling=pb.Pooling(task=f"TASK_{pooling_config.task.upper()}"))
    sequence = Sequence(None, request, pb.InfoResponse(limits=limits))
    runner.prepare(sequence)
    sequence.pages = array("i", [0] * pages_for(length))
    if pooling_config:
        sequence.next_hidden, sequence.end_hidden = 0, length
        return Chunk(sequence, 0, 0, length, draws=False, hidden=range(length))
    return Chunk(sequence, 0, 0, length, draws=True, scored=range(1, length))
