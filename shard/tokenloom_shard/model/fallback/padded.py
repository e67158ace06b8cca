"""Encoder-decoders, and decoders that cannot use our cache: padded batches, each with the model's own cache.

Sequences that start in one step run as one cohort until they end. To the planner each prompt comes whole, and pages
only count memory.
"""

import inspect
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from tokenloom_proto.errors import InvalidRequest
from tokenloom_shard.kernels.batch import BatchBuffer
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.model.fallback.network import Fallback
from tokenloom_shard.scheduler.pages import PAGE_SIZE
from tokenloom_shard.scheduler.planner import Chunk
from tokenloom_shard.scheduler.sequence import Sequence

log = logging.getLogger(__name__)

MAX_COHORTS = 4  # while this many run, new sequences wait, and so gather into a batch


@dataclass(eq=False)
class Cohort:
    sequences: list[Sequence]
    ids: Tensor  # [sequences, tokens]: all that the decoder has read
    mask: Tensor  # of those, or of the prompts that an encoder read
    encoded: Any = None
    cache: dict[str, Any] = field(default_factory=dict)  # under the name that the model gives it


class Padded(Fallback):
    impl = "transformers-padded"
    pads = True  # whether prompts of different lengths may run together
    keeps_cache = True  # if not, each step reads the whole text again

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.config = self.config.model_copy(update={"is_causal": False})
        self._cohorts: dict[Sequence, Cohort] = {}
        self._takes = inspect.signature(self.model.forward).parameters.keys()
        settings = self.model.generation_config
        start = settings.decoder_start_token_id
        self.opening = [settings.bos_token_id if start is None else start, settings.forced_bos_token_id]
        self.opening = [id_ for id_ in self.opening if id_ is not None]  # what an encoder-decoder's answer follows

    @property
    def page_bytes(self) -> int:
        """An estimate: keys and values as wide as the model, and as much again for padding and copies."""
        layers: int = self.model.config.get_text_config(decoder=True).num_hidden_layers
        return PAGE_SIZE * layers * 4 * self.config.hidden_size * self.kernels.dtype.itemsize

    def prepare(self, sequence: Sequence) -> None:
        super().prepare(sequence)
        if sequence.embeddings:
            raise InvalidRequest("cannot be given to this model", "embeddings")
        sequence.wholes = [range(sequence.num_prompt + sequence.max_new_tokens)]
        if self.config.is_encoder_decoder:
            most = self.config.max_position_embeddings // 2
            if sequence.next_scored < sequence.num_prompt:
                raise InvalidRequest("An encoder-decoder gives no logprobs for its prompt")
            if sequence.num_prompt > most:
                raise InvalidRequest(
                    f"This model reads at most {most} tokens, but the prompt has {sequence.num_prompt}"
                )
            if sequence.num_generated >= most - len(self.opening):
                raise InvalidRequest("are more than this model can write", "generated_ids")
            sequence.max_new_tokens = min(sequence.max_new_tokens, most - len(self.opening))
            sequence.opening = self.opening

    def hold_back(self, sequences: list[Sequence]) -> None:
        self._cohorts = {s: self._cohorts[s] for s in sequences if s in self._cohorts and s.pages}
        running = {cohort: s.rank[0] for s, cohort in reversed(self._cohorts.items()) if not s.is_paused}
        for sequence in sequences:
            ahead = sum(place <= sequence.rank[0] for place in running.values())
            sequence.is_held = not sequence.pages and ahead >= MAX_COHORTS

    def compile(self, buffer: BatchBuffer, caches: list[LayerCache]) -> Callable[[], Tensor]:
        return lambda: self._step(buffer.chunks)

    def _step(self, chunks: list[Chunk]) -> Tensor:
        groups: defaultdict[Hashable, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            groups[(chunk.start and self._cohorts.get(chunk.sequence)) or self._kind_of(chunk)].append(chunk)
        self._cohorts, drawn, scored = {}, {}, {}
        for key, group in groups.items():
            sequences, kept = [chunk.sequence for chunk in group], group[0].end if group[0].scored else 1
            try:
                cohort = self._go_on(key, sequences) if isinstance(key, Cohort) else self._start(sequences)
                logits = self._run(cohort, kept)
                has_room = cohort.ids.shape[1] < self.config.max_position_embeddings  # or it starts anew, less padded
                self._cohorts |= dict.fromkeys(sequences if self.keeps_cache and has_room else [], cohort)
            except Exception as error:  # such as too little memory; the other cohorts go on
                log.error(f"The model failed on {len(group)} sequences: {error!r}")
                logits = torch.tensor(math.nan, device=self.model.device).expand(
                    len(group), kept, self.config.vocab_size
                )
            for chunk, rows in zip(group, logits, strict=True):
                drawn[chunk.sequence] = rows[-1:][: chunk.draws]
                scored[chunk.sequence] = rows[chunk.scored.start - 1 :][: len(chunk.scored)]
        return torch.cat([part[chunk.sequence] for part in (drawn, scored) for chunk in chunks]).float()

    def _kind_of(self, chunk: Chunk) -> Hashable:
        """Sequences of one kind can start together, and padding at most doubles their work."""
        sequence = chunk.sequence
        if chunk.scored:
            return sequence
        size = sequence.num_prompt if self.config.is_encoder_decoder else chunk.end
        return (max(size, 32).bit_length() if self.pads else size, chunk.end - size)

    def _start(self, sequences: list[Sequence]) -> Cohort:
        def padded(rows: list[list[int]], side: str) -> tuple[Tensor, Tensor]:
            tensors = [torch.tensor(row, device=self.model.device) for row in rows]
            ids = pad_sequence(tensors, True, self.config.pad_token_id or 0, side)
            return ids, pad_sequence(list(map(torch.ones_like, tensors)), True, 0, side)

        if not self.config.is_encoder_decoder:
            return Cohort(sequences, *padded([list(s.tokens) for s in sequences], "left"))
        prompts, mask = padded([list(s.tokens[: s.num_prompt]) for s in sequences], "right")
        ids, _ = padded([[*self.opening, *s.tokens[s.num_prompt :]] for s in sequences], "left")
        return Cohort(sequences, ids, mask, self.model.get_encoder()(input_ids=prompts, attention_mask=mask))

    def _go_on(self, cohort: Cohort, sequences: list[Sequence]) -> Cohort:
        """One that has been left out of a step is dropped, and later starts again from its tokens."""
        if sequences != cohort.sequences:
            rows = cohort.ids.new_tensor([cohort.sequences.index(sequence) for sequence in sequences])
            cohort.sequences, cohort.ids, cohort.mask = sequences, cohort.ids[rows], cohort.mask[rows]
            for cache in cohort.cache.values():
                cache.reorder_cache(rows)
            if cohort.encoded:
                cohort.encoded.last_hidden_state = cohort.encoded.last_hidden_state[rows]
        cohort.ids = torch.cat([cohort.ids, cohort.ids.new_tensor([[s.tokens[-1]] for s in sequences])], 1)
        if not cohort.encoded:
            cohort.mask = functional.pad(cohort.mask, (0, 1), value=1)
        return cohort

    def _run(self, cohort: Cohort, kept: int) -> Tensor:
        """[sequences, kept, vocabulary]: the logits after the last tokens."""
        given = cohort.cache | {"attention_mask": cohort.mask, "use_cache": self.keeps_cache}
        if cohort.encoded:
            given["encoder_outputs"] = cohort.encoded
        elif "position_ids" in self._takes:
            given["position_ids"] = (cohort.mask.cumsum(1) - 1).clamp(min=0)
        if "logits_to_keep" in self._takes:
            given["logits_to_keep"] = kept
        stage = {"next_sequence_length": 1 if cohort.cache else None, "is_first_iteration": not cohort.cache}
        output = self.model(**self.model.prepare_inputs_for_generation(cohort.ids, **stage, **given))
        name = "cache" if "cache" in output else "past_key_values"  # as a model's own code still calls it
        cohort.cache = {name: output[name]} if name in output else {}
        logits: Tensor = output.logits[:, -kept:]
        return logits
