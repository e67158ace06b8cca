"""What the sampler knows of one sequence."""

import math
from array import array
from functools import cached_property
from typing import NamedTuple

from tokenloom_proto.rules import GREEDY_BELOW
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.guidance.guide import Guide
from tokenloom_shard.sampling.tally import Tally
from tokenloom_shard.sampling.token_lists import shared_lists, without_lists
from tokenloom_shard.scheduler.chunk import NO_TOKENS
from tokenloom_shard.scheduler.transcript import PromptLayout, Transcript

# A request that sets no other field of `Sampling` changes no single logit, and skips `penalties.py`.
FILTER_FIELDS = {"temperature", "top_k", "top_p", "min_p", "typical_p", "seed"}
HEAVY_ENTRIES = 8192  # in all of a request's lists of tokens


class Filters(NamedTuple):
    """The settings that the `draw` kernel takes for a row, in its order. The defaults are greedy."""

    temperature: float = 0
    top_k: float = 0
    top_p: float = 1
    min_p: float = 0


class SamplingState:
    """A request's sampling settings, read once, and the counts and guide that follow its tokens.

    A draw depends only on these settings and on the tokens before it. So nothing here needs undoing when drafts are
    rejected or the sequence is preempted.
    """

    def __init__(self, request: pb.Sequence, transcript: Transcript, eos_token_ids: list[int], vocab_size: int) -> None:
        # It must not refer to the transcript itself, which is its key in the sampler's weak dictionary.
        self.tokens = transcript.tokens
        self.layout = transcript.layout
        self.vocab_size = vocab_size
        self.guide: Guide | None = None

        sampling = request.sampling
        self.settings = without_lists(sampling)
        self.is_greedy = sampling.temperature < GREEDY_BELOW
        self.is_typical = 0 < sampling.typical_p < 1 and not self.is_greedy
        filters = Filters(sampling.temperature, sampling.top_k, sampling.top_p or 1, sampling.min_p)
        self.filters = array("d", Filters() if self.is_greedy else filters)
        self._mixed_seed = _split_mix(sampling.seed)
        self.logprobs = _copy_logprobs(request)
        self.raw_logprobs_before = _raw_logprobs_before(transcript.layout) if request.raw_logprobs else 0
        self.min_new_tokens = request.stopping.min_new_tokens

        # A grammar cannot go on after an end-of-sequence token, so one that is to be ignored is banned instead.
        ignores_eos = request.stopping.ignore_eos
        has_grammar = request.HasField("grammar")
        self.banned_eos = array("i", eos_token_ids if ignores_eos and has_grammar else [])
        self.lists = shared_lists(request, [] if ignores_eos and not has_grammar else eos_token_ids)

        set_fields = {field.name for field, _ in sampling.ListFields()}
        self.has_penalties = bool(set_fields - FILTER_FIELDS or self.min_new_tokens or self.banned_eos)

    @property
    def has_heavy_draws(self) -> bool:
        """Whether each draw costs a CPU so much that a step should take only some such sequences."""
        return self.is_typical or self.settings.watermark.delta != 0 or self.lists.num_entries > HEAVY_ENTRIES

    @cached_property
    def text_prompt(self) -> "array[int]":
        """What the decoder reads before the generated tokens, without the placeholders of embeddings."""
        if self.layout.decoder_start:
            return array("i", self.layout.decoder_start)
        text = array("i")
        position = 0
        for span in self.layout.embeddings:
            text += self.tokens[position : span.start]
            position = span.end
        return text + self.tokens[position : self.layout.num_prompt]

    @cached_property
    def tally_with_prompt(self) -> Tally:
        return Tally(self.text_prompt, self.layout.num_prompt)

    @cached_property
    def tally_of_reply(self) -> Tally:
        return Tally((), self.layout.num_prompt)

    def random_number(self, position: int) -> float:
        """Give a number in [0, 1) that depends on the seed and the token's position alone."""
        return (_split_mix(self._mixed_seed + position) >> 11) / 2**53

    def set_guide(self, guide: Guide) -> None:
        """Apply a grammar, a logit processor or a thinking budget to every draw from now on."""
        self.guide = guide


class Draw(NamedTuple):
    """A token that is to be drawn for a sequence, as if it already had the drafts."""

    state: SamplingState
    drafts: "array[int]" = NO_TOKENS
    is_void: bool = False  # its token will be thrown away

    @property
    def position(self) -> int:
        return len(self.state.tokens) + len(self.drafts)

    @property
    def num_generated(self) -> int:
        return self.position - self.state.layout.num_prompt

    def last_tokens(self, count: int) -> "array[int]":
        if not count:
            return NO_TOKENS
        return (self.state.tokens[-count:] + self.drafts)[-count:]


def _raw_logprobs_before(layout: PromptLayout) -> float:
    """Give the position up to which one pass over the tokens rotates them as they were rotated when they were drawn."""
    return math.inf if layout.num_prompt > layout.long_after else layout.long_after


def _copy_logprobs(request: pb.Sequence) -> pb.Logprobs | None:
    """Copy the field, since a part of a message keeps all of it in memory."""
    if not request.HasField("logprobs"):
        return None
    logprobs = pb.Logprobs()
    logprobs.CopyFrom(request.logprobs)
    return logprobs


def _split_mix(x: int) -> int:
    """Give SplitMix64's output for the state `x`."""
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31
