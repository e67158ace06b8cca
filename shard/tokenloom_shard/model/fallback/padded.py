"""Encoder-decoders, and decoders that cannot use our KV cache: padded batches, each with the model's own cache.

Sequences that start in one step run as one cohort until they end. To the planner each prompt is one bidirectional span,
so it is never chunked, and pages only count memory.
"""

import inspect
import logging
import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_proto.shares import FairQueue
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.kernels.batch import BatchBuffer
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.model.fallback.network import Fallback
from tokenloom_shard.model.network import Forward
from tokenloom_shard.scheduler.chunk import Chunk
from tokenloom_shard.scheduler.claims import LEAD_TOKENS
from tokenloom_shard.scheduler.sequence import Sequence
from tokenloom_shard.scheduler.transcript import PromptLayout, Transcript

log = logging.getLogger(__name__)

MAX_COHORTS = 4  # while this many run, new sequences wait, and so gather into a batch
TOKENS_PER_REPEATED_TOKEN = 4  # so that taking turns costs about a fifth of the work at most
SHORTEST_BUCKET = 32  # prompts shorter than twice this are all padded together


@dataclass(eq=False)
class Cohort:
    """Sequences that run as one padded batch. `encoded` and `cache` are objects of transformers."""

    members: list[Transcript]
    ids: Tensor  # [members, tokens]: all that the decoder has read
    mask: Tensor  # of those, or of the prompts that an encoder read
    encoded: Any = None
    cache: dict[str, Any] = field(default_factory=dict)  # under the name that the model gives it


class Padded(Fallback):
    """Owns the cohorts. A sequence that is left out of a step leaves its cohort, and later starts from its tokens."""

    impl = "transformers-padded"
    pads = True  # whether prompts of different lengths may run together
    keeps_cache = True  # if not, each step reads the whole text again

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.config = self.config.model_copy(update={"is_causal": False})
        self._cohorts: dict[Transcript, Cohort] = {}
        self._tokens_until_next_turn = 0  # to be drawn before those that were left out may push others out again
        self._forward_parameters = inspect.signature(self.model.forward).parameters.keys()
        settings = self.model.generation_config
        start = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
        # What an encoder-decoder's answer follows.
        self.decoder_start = [id_ for id_ in (start, settings.forced_bos_token_id) if id_ is not None]

    @property
    def page_bytes(self) -> int:
        """An estimate: keys and values as wide as the model, and as much again for padding and copies."""
        layers: int = self.model.config.get_text_config(decoder=True).num_hidden_layers
        return PAGE_SIZE * layers * 4 * self.config.hidden_size * self.kernels.dtype.itemsize

    def lay_out(self, request: pb.Sequence, max_new_tokens: int) -> PromptLayout:
        layout = super().lay_out(request, max_new_tokens)
        if layout.embeddings:
            raise InvalidRequest("cannot be given to this model", "embeddings")
        layout = replace(layout, bidirectional_spans=(range(layout.num_prompt + max_new_tokens),))
        if not self.config.is_encoder_decoder:
            return layout

        side_context = self.config.max_position_embeddings // 2  # the encoder and the decoder each have their own
        most_new_tokens = side_context - len(self.decoder_start)
        if 0 < request.logprobs.prompt_from < layout.num_prompt:
            raise InvalidRequest("An encoder-decoder gives no logprobs for its prompt")
        if layout.num_prompt > side_context:
            raise InvalidRequest(
                f"This model reads at most {side_context} tokens, but the prompt has {layout.num_prompt}"
            )
        if len(request.generated_ids) >= most_new_tokens:
            raise InvalidRequest("are more than this model can write", "generated_ids")
        return replace(layout, decoder_start=tuple(self.decoder_start), most_new_tokens=most_new_tokens)

    def held_back(self, order: FairQueue[Sequence], num_places: int) -> set[Sequence]:
        members = [sequence for sequence in order.running if sequence.transcript in self._cohorts]
        self._cohorts = {member.transcript: self._cohorts[member.transcript] for member in members}
        active = {member: self._cohorts[member.transcript] for member in members if not member.is_paused}
        return self._may_not_start(order, active) | self._may_not_return(order, active, num_places)

    def _may_not_start(self, order: FairQueue[Sequence], active: dict[Sequence, Cohort]) -> set[Sequence]:
        """Name each waiting sequence while `MAX_COHORTS` are running that need not give way to it."""
        if len(set(active.values())) < MAX_COHORTS:
            return set()

        def must_wait(sequence: Sequence) -> bool:
            leads = order.leads_over(sequence, LEAD_TOKENS)
            giving_way = order.outranked_by(sequence).union(*(lead.running for lead in leads if not lead.num_own))
            return len({cohort for member, cohort in active.items() if member not in giving_way}) >= MAX_COHORTS

        return {sequence for sequence in order if not sequence.allocation and must_wait(sequence)}

    def _may_not_return(
        self, order: FairQueue[Sequence], active: dict[Sequence, Cohort], num_places: int
    ) -> set[Sequence]:
        """Name those that were left out of a step, and would push an equal out of the next.

        Each change of turn computes whole texts again, so a turn lasts until it has paid for the last change.
        """
        if not self._tokens_until_next_turn or len(order.running) <= num_places:
            return set()
        left_out = [each for each in order if each.allocation and each not in active and each.num_wanted]
        return {each for each in left_out[num_places - len(active) :] if not order.outranked_by(each)}

    def compile(self, buffer: BatchBuffer, caches: list[LayerCache]) -> Forward:
        return self._step

    def _step(self, chunks: list[Chunk]) -> Tensor:
        batches: defaultdict[Hashable, list[Chunk]] = defaultdict(list)  # by cohort, or else by what can start together
        for chunk in chunks:
            cohort = self._cohorts.get(chunk.transcript) if chunk.start else None
            batches[cohort or self._bucket_of(chunk)].append(chunk)
            if not cohort and self.keeps_cache:
                self._tokens_until_next_turn += TOKENS_PER_REPEATED_TOKEN * chunk.start
        self._tokens_until_next_turn = max(0, self._tokens_until_next_turn - len(chunks))

        self._cohorts = {}
        drawn = {}
        scored = {}
        for key, batch in batches.items():
            logits = self._run_batch(key if isinstance(key, Cohort) else None, batch)
            for chunk, rows in zip(batch, logits, strict=True):
                drawn[chunk] = rows[-1:] if chunk.num_draws else rows[:0]
                scored[chunk] = rows[chunk.scored.start - 1 : chunk.scored.stop - 1] if chunk.scored else rows[:0]
        return torch.cat([part[chunk] for part in (drawn, scored) for chunk in chunks]).float()

    def _bucket_of(self, chunk: Chunk) -> Hashable:
        """Name the new sequences that can start together with this one, so that padding at most doubles their work."""
        if chunk.scored:
            return chunk  # it runs alone
        size = chunk.transcript.layout.num_prompt if self.config.is_encoder_decoder else chunk.end
        size_class = max(size, SHORTEST_BUCKET).bit_length() if self.pads else size
        return size_class, chunk.end - size

    def _run_batch(self, cohort: Cohort | None, chunks: list[Chunk]) -> Tensor:
        """Give [chunks, rows, vocabulary] logits. If the model fails they are NaN, so that other cohorts go on."""
        members = [chunk.transcript for chunk in chunks]
        num_rows = chunks[0].end if chunks[0].scored else 1
        try:
            cohort = self._go_on(cohort, members) if cohort else self._start(members)
            logits = self._run(cohort, num_rows)
        except Exception as error:  # such as too little memory
            log.error(f"The model failed on {len(chunks)} sequences: {error!r}")
            return torch.tensor(math.nan, device=self.model.device).expand(
                len(chunks), num_rows, self.config.vocab_size
            )
        has_room = cohort.ids.shape[1] < self.config.max_position_embeddings  # or it starts anew, with less padding
        if self.keeps_cache and has_room:
            self._cohorts |= dict.fromkeys(members, cohort)
        return logits

    def _start(self, members: list[Transcript]) -> Cohort:
        if not self.config.is_encoder_decoder:
            ids, mask = self._pad([list(member.tokens) for member in members], "left")
            return Cohort(members, ids, mask)
        prompts = [list(member.tokens[: member.layout.num_prompt]) for member in members]
        answers = [[*self.decoder_start, *member.tokens[member.layout.num_prompt :]] for member in members]
        prompt_ids, mask = self._pad(prompts, "right")
        ids, _ = self._pad(answers, "left")
        return Cohort(members, ids, mask, self.model.get_encoder()(input_ids=prompt_ids, attention_mask=mask))

    def _pad(self, rows: list[list[int]], side: str) -> tuple[Tensor, Tensor]:
        """Give the rows as one tensor, and its attention mask."""
        tensors = [torch.tensor(row, device=self.model.device) for row in rows]
        ones = [torch.ones_like(tensor) for tensor in tensors]
        ids = pad_sequence(tensors, batch_first=True, padding_value=self.config.pad_token_id or 0, padding_side=side)
        return ids, pad_sequence(ones, batch_first=True, padding_value=0, padding_side=side)

    def _go_on(self, cohort: Cohort, members: list[Transcript]) -> Cohort:
        """Cut the cohort to these members, and give each its newest token."""
        if members != cohort.members:
            rows = cohort.ids.new_tensor([cohort.members.index(member) for member in members])
            cohort.members = members
            cohort.ids = cohort.ids[rows]
            cohort.mask = cohort.mask[rows]
            for cache in cohort.cache.values():
                cache.reorder_cache(rows)
            if cohort.encoded:
                cohort.encoded.last_hidden_state = cohort.encoded.last_hidden_state[rows]
        newest = cohort.ids.new_tensor([[member.tokens[-1]] for member in members])
        cohort.ids = torch.cat([cohort.ids, newest], 1)
        if not cohort.encoded:
            cohort.mask = functional.pad(cohort.mask, (0, 1), value=1)
        return cohort

    def _run(self, cohort: Cohort, num_rows: int) -> Tensor:
        """Give the logits after each member's last `num_rows` tokens."""
        given = cohort.cache | {"attention_mask": cohort.mask, "use_cache": self.keeps_cache}
        if cohort.encoded:
            given["encoder_outputs"] = cohort.encoded
        elif "position_ids" in self._forward_parameters:
            given["position_ids"] = (cohort.mask.cumsum(1) - 1).clamp(min=0)
        if "logits_to_keep" in self._forward_parameters:
            given["logits_to_keep"] = num_rows
        stage = {"next_sequence_length": 1 if cohort.cache else None, "is_first_iteration": not cohort.cache}
        output = self.model(**self.model.prepare_inputs_for_generation(cohort.ids, **stage, **given))
        name = "cache" if "cache" in output else "past_key_values"  # as a model's own code still calls it
        cohort.cache = {name: output[name]} if name in output else {}
        logits: Tensor = output.logits[:, -num_rows:]
        return logits
