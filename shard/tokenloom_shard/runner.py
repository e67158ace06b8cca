"""Runs a planned step on the model."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard import sampler
from tokenloom_shard.batch import BatchBuffer
from tokenloom_shard.model.decoder import Decoder
from tokenloom_shard.planner import Chunk, Result

SCORED_LOGITS = 2**21  # prompts are scored this many logits at a time, so that a long one takes no more memory
BROKEN_LOGITS = "The model's logits were NaN or infinite, or every token was banned"


class Runner:
    def __init__(self, decoder: Decoder, limits: pb.Limits) -> None:
        self.decoder = decoder
        self.kernels = decoder.kernels
        self.caches = [self.kernels.new_cache(decoder.attention, limits.num_pages) for _ in decoder.layers]
        self._buffer = BatchBuffer(limits)
        self._forward = self.kernels.compile(lambda batch: decoder.forward(batch, self.caches), self._buffer)

    def forward(self, chunks: list[Chunk]) -> Tensor:
        self._buffer.fill(chunks)
        return self._forward()

    def sample(self, chunks: list[Chunk], hidden: Tensor) -> Callable[[], list[Result]]:
        """Start the rest of the step. The function returned waits for it."""
        drawing = [chunk.sequence for chunk in chunks if chunk.draws]
        read_tokens: Callable[[], list[pb.Token | None]] = list
        if drawing:
            read_tokens = sampler.sample(self.kernels, self.decoder.logits(hidden[: len(drawing)]), drawing)
        row, scores = len(drawing), []
        for chunk in chunks:
            scores.append(self._score_prompt(chunk, hidden[row : row + len(chunk.scored)]) if chunk.scored else [])
            row += len(chunk.scored)

        def read() -> list[Result]:
            drawn, results = iter(read_tokens()), []
            for chunk, slices in zip(chunks, scores, strict=True):
                result = Result([token for part in slices for token in part.tokens()])
                token = next(drawn) if chunk.draws else None
                if token is not None:
                    result.tokens.append(token)
                if (chunk.draws and token is None) or any(math.isnan(t.logprob) for t in result.prompt_tokens):
                    result.error = BROKEN_LOGITS
                results.append(result)
            return results

        return read

    def _score_prompt(self, chunk: Chunk, hidden: Tensor) -> list[sampler.Scores]:
        ids = torch.tensor(chunk.sequence.tokens[chunk.scored.start : chunk.scored.stop])
        size, top = max(1, SCORED_LOGITS // self.decoder.config.vocab_size), chunk.sequence.request.logprobs.top
        return [
            sampler.score(self.kernels, self.decoder.logits(rows), row_ids, top)
            for rows, row_ids in zip(hidden.split(size), ids.split(size), strict=True)
        ]
