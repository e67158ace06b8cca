"""Made-up steps that take as much memory as any real step can, and load torch's kernels before the first request."""

from array import array
from collections.abc import Iterator

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.kernels import cases
from tokenloom_shard.runner.runner import Runner
from tokenloom_shard.scheduler.cache_layout import most_step_tokens
from tokenloom_shard.scheduler.chunk import Chunk, StateMove
from tokenloom_shard.scheduler.page_table import PageTable
from tokenloom_shard.scheduler.pages import pages_for
from tokenloom_shard.scheduler.transcript import Transcript


def warm_up(runner: Runner, limits: pb.Limits, most_draws: int = 0) -> None:
    """Every rank calls this. It leaves junk in two frames. With drafts, a step has `most_draws` rows of logits."""
    for chunks in _costliest_steps(runner, limits, most_draws):
        if runner.network.group.rank:
            runner.follow()
        else:
            wait = runner.sample(chunks, runner.forward(chunks))
            wait()


def _costliest_steps(runner: Runner, limits: pb.Limits, most_draws: int) -> Iterator[list[Chunk]]:
    most_tokens = most_step_tokens(limits) - 1  # a prompt is among the sequences, and so takes a decoding one's place
    most_sequences = limits.max_batch_size
    for num_tokens in [most_tokens, *cases.warm_up_sizes(runner.kernels, most_tokens - 1)]:
        count = min(num_tokens, most_sequences)
        lengths = [num_tokens * (i + 1) // count - num_tokens * i // count for i in range(count)]
        yield [_costliest_chunk(runner, limits, min(length, limits.max_total_tokens)) for length in lengths]

    if most_draws > most_sequences:
        draws_each = -(-min(most_draws, most_tokens) // most_sequences)
        draws_each = min(draws_each, limits.max_total_tokens)
        count = min(most_sequences, most_tokens // draws_each)
        yield [_costliest_chunk(runner, limits, 1, num_drafts=draws_each - 1) for _ in range(count)]


def _costliest_chunk(runner: Runner, limits: pb.Limits, length: int, num_drafts: int = 0) -> Chunk:
    """Make a whole prompt of that length, which asks for all that the model can give."""
    request = pb.Sequence(prompt_ids=[0] * length)
    max_new_tokens = 0 if runner.pooler else limits.max_total_tokens - length
    transcript = Transcript(array("i", request.prompt_ids), runner.network.lay_out(request, max_new_tokens))
    end = length + num_drafts
    chunk = Chunk(transcript, _tables_on_frame_zero(runner, end), 0, end)
    chunk.state = _state_on_frame_one(runner, end)

    if runner.pooler:
        request.pooling.CopyFrom(pb.Pooling(task=f"TASK_{runner.pooler.config.task.upper()}"))
        runner.pooler.add(transcript, request)
        chunk.hidden = range(length)  # more than some modes need, but as much as a request for each token's state
        return chunk
    request.sampling.CopyFrom(pb.Sampling(temperature=1, top_k=2, top_p=0.5, repetition_penalty=2))
    request.logprobs.CopyFrom(pb.Logprobs(top=limits.max_top_logprobs, stage=pb.LOGPROB_STAGE_SAMPLED))
    runner.sampler.add(transcript, request, eos_token_ids=[])
    chunk.scored = range(1, length)
    chunk.drafts = array("i", [0] * num_drafts)
    chunk.num_draws = 1 + num_drafts
    return chunk


def _tables_on_frame_zero(runner: Runner, num_tokens: int) -> list[PageTable]:
    tables = [PageTable(group) for group in runner.cache.layout.groups]
    for table in tables:
        for _ in range(pages_for(num_tokens)):
            table.append((0,) * table.frames_per_page)
    return tables


def _state_on_frame_one(runner: Runner, num_tokens: int) -> StateMove | None:
    """In frame 0, a state's floats would be read as keys, and might look like NaN."""
    layout = runner.cache.layout
    if not layout.state_frames:
        return None
    frames = array("i", [1]) * (layout.state_frames + layout.input_frames)
    return StateMove(frames, frames, 0, num_tokens)
