"""From a step's final states to each chunk's tokens, logprobs and hidden states."""

from collections.abc import Callable, Iterable
from itertools import islice
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.kernels.batch import Counts
from tokenloom_shard.model.network import Network
from tokenloom_shard.sampling.draws import draw_tokens
from tokenloom_shard.sampling.logprobs import PendingTokens, score
from tokenloom_shard.sampling.state import Draw, SamplingState
from tokenloom_shard.scheduler.chunk import NO_TOKENS, Chunk, ChunkResult, PendingResults
from tokenloom_shard.scheduler.transcript import Transcript

# Prompts are scored this many logits at a time, so that a long one takes no more memory.
SCORED_LOGITS = {"cpu": 2**21, "cuda": 2**25}
BROKEN_LOGITS = "The model's logits were NaN or infinite, or every token was banned"
GRAMMAR_CONFLICT = "`grammar` allows only tokens that bad words, allowed token ids or a minimum length rule out"


class Sampler:
    """Owns the sampling state of every sequence that generates, and the tokens that the last step drew.

    A step's final states come in the order of `Batch.output_rows`: the rows to draw from, then those that score
    prompts, and then any others whose hidden states are asked for.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self._kernels = network.kernels
        self._states: WeakKeyDictionary[Transcript, SamplingState] = WeakKeyDictionary()
        self._rows_scored_at_once = max(1, SCORED_LOGITS[self._kernels.device.kind] // network.config.vocab_size)
        # The next step may need these ids before the host has seen them.
        self.last_ids = torch.zeros(1, dtype=torch.int32, device=self._kernels.device.torch)
        self.last_rows: dict[Transcript, int] = {}  # each sequence's row in `last_ids`

    def add(self, transcript: Transcript, request: pb.Sequence, eos_token_ids: list[int]) -> SamplingState:
        state = SamplingState(request, transcript, eos_token_ids, self._network.config.vocab_size)
        self._states[transcript] = state
        return state

    def state_of(self, transcript: Transcript) -> SamplingState:
        return self._states[transcript]

    def sample(self, chunks: list[Chunk], hidden: Tensor, counts: Counts, output_rows: Iterable[int]) -> PendingResults:
        """Start the rest of a step on rank 0. The step before it must have been committed."""
        wait_for_draws = self._draw(chunks, hidden, counts)
        score_parts = self._score_prompts(chunks, hidden, counts) if counts.scored else []
        hidden_states = self._download_hidden_states(chunks, hidden, output_rows)

        def wait() -> list[ChunkResult]:
            drawn = iter(wait_for_draws())
            scored = (token for wait_for_part in score_parts for token in wait_for_part())
            results = [self._result(chunk, drawn, scored) for chunk in chunks]
            for index, wait_for_states in hidden_states.items():
                results[index].hidden_states = wait_for_states()[0].numpy().tobytes()
            return results

        return wait

    def follow(self, hidden: Tensor, counts: Counts) -> None:
        """On the other ranks, compute this rank's share of the logits that `sample` asks for, in the same parts."""
        scored = hidden[counts.draws : counts.draws + counts.scored]
        for rows in (hidden[: counts.draws], *scored.split(self._rows_scored_at_once)):
            if len(rows):
                self._network.logits(rows)

    def _draw(self, chunks: list[Chunk], hidden: Tensor, counts: Counts) -> PendingTokens:
        draws: list[Draw] = []
        self.last_rows = {}
        for chunk in chunks:
            if chunk.num_draws:
                state = self._states[chunk.transcript]
                self.last_rows[chunk.transcript] = len(draws)
                draws.append(Draw(state, NO_TOKENS, chunk.is_void))
                if chunk.drafts:
                    draws += [Draw(state, chunk.drafts[:count], chunk.is_void) for count in range(1, chunk.num_draws)]
        if not draws:
            return list
        rows = hidden if counts.draws == counts.outputs else hidden[: counts.draws]  # a slice takes microseconds
        self.last_ids, wait = draw_tokens(self._kernels, self._network.logits(rows), draws)
        return wait

    def _score_prompts(self, chunks: list[Chunk], hidden: Tensor, counts: Counts) -> list[PendingTokens]:
        ids: list[int] = []
        asked: list[pb.Logprobs] = []
        for chunk in chunks:
            if chunk.scored:
                logprobs = self._states[chunk.transcript].logprobs
                assert logprobs is not None
                ids += chunk.transcript.tokens[chunk.scored.start : chunk.scored.stop]
                asked += [logprobs] * len(chunk.scored)
        device_ids = self._kernels.device.upload(torch.tensor(ids))
        rows = hidden[counts.draws : counts.draws + counts.scored]
        parts = []
        for start in range(0, counts.scored, self._rows_scored_at_once):
            part = slice(start, start + self._rows_scored_at_once)
            parts.append(score(self._kernels, self._network.logits(rows[part]), device_ids[part], asked[part]))
        return parts

    def _download_hidden_states(
        self, chunks: list[Chunk], hidden: Tensor, output_rows: Iterable[int]
    ) -> dict[int, Callable[[], list[Tensor]]]:
        """Start the download for each chunk that wants hidden states, and list them by the chunk's index."""
        if not any(chunk.hidden for chunk in chunks):
            return {}
        device = self._kernels.device
        output_of_row = {row: output for output, row in enumerate(output_rows)}
        downloads = {}
        first_row = 0
        for index, chunk in enumerate(chunks):
            if chunk.hidden:
                outputs = [output_of_row[first_row + position - chunk.start] for position in chunk.hidden]
                downloads[index] = device.download([hidden[device.upload(torch.tensor(outputs))].float()])
            first_row += chunk.num_tokens
        return downloads

    def _result(self, chunk: Chunk, drawn: Iterable[pb.Token | None], scored: Iterable[pb.Token | None]) -> ChunkResult:
        """Take a chunk's tokens off the step's iterators."""
        result = ChunkResult()
        is_whole = _keep_until_broken(islice(drawn, chunk.num_draws), result.tokens)
        if chunk.scored and not _keep_until_broken(islice(scored, len(chunk.scored)), result.prompt_tokens):
            is_whole = False
        if not is_whole:
            state = self._states[chunk.transcript]
            result.is_late = state.guide is not None and state.guide.is_late
            result.failure = _explain_failure(state)
        return result


def _keep_until_broken(tokens: Iterable[pb.Token | None], kept: list[pb.Token]) -> bool:
    """Read all the tokens, keep those before the first that is None, and say whether that was all of them."""
    is_whole = True
    for token in tokens:
        if token is None:
            is_whole = False
        elif is_whole:
            kept.append(token)
    return is_whole


def _explain_failure(state: SamplingState) -> pb.Finish:
    """Say why nothing could be drawn for a sequence."""
    guide = state.guide
    if guide and guide.fault:
        return guide.fault
    has_bans = state.lists.bad_words or state.lists.allowed or state.min_new_tokens
    if guide and guide.constraint and has_bans:
        return pb.Finish(reason=pb.FINISH_REASON_INVALID, message=GRAMMAR_CONFLICT)
    return pb.Finish(reason=pb.FINISH_REASON_FAILED, message=BROKEN_LOGITS)
