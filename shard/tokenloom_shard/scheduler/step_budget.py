"""What is left of a step while it is being planned."""

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.scheduler.cache_manager import CacheManager
from tokenloom_shard.scheduler.chunk import Chunk
from tokenloom_shard.scheduler.sequence import Sequence

MOST_MISFITS = 128  # waiting inputs that a step looks past, for one that fits undivided into what is left of it
SMALL_CHUNKS_A_STEP = 8

Plan = dict[Sequence, Chunk]  # a step's chunks, in the order of the batch


class StepBudget:
    """Collects one step's chunks, and keeps them within the limits on sequences, prompt tokens and adapters."""

    def __init__(self, limits: pb.Limits, cache: CacheManager) -> None:
        self.plan: Plan = {}
        self.is_full = False  # of sequences
        self.prompt_tokens_left: int = limits.max_batch_prefill_tokens
        self.num_misfits = 0
        self.num_heavy_starts = 0
        self._cache = cache
        self._small_chunk_tokens = limits.max_batch_prefill_tokens // SMALL_CHUNKS_A_STEP
        self.max_sequences = limits.max_batch_size
        self._max_adapters = limits.max_batch_adapters
        self._adapters: set[int] = set()

    @property
    def is_open_to_starts(self) -> bool:
        return self.prompt_tokens_left > 0 and self.num_misfits < MOST_MISFITS

    def has_adapter_slot_for(self, sequence: Sequence) -> bool:
        serial = sequence.spec.adapter_serial
        return not serial or serial in self._adapters or len(self._adapters) < self._max_adapters

    def add_decode(self, sequence: Sequence) -> None:
        """Add a running sequence's one new token, which costs none of the prompt tokens."""
        self._add(sequence, sequence.num_planned + 1)

    def add_prefill(self, sequence: Sequence, is_small: bool = False) -> None:
        """Add as many of a sequence's uncomputed tokens as are left, up to a snapshot. No bidirectional span is cut."""
        assert sequence.allocation
        start = sequence.num_planned
        end = sequence.last_cut(start + min(sequence.num_wanted, self.prompt_tokens_left))
        if is_small and start < (early_end := sequence.last_cut(start + self._small_chunk_tokens)) < end:
            end = early_end
        end = self._cache.next_cut(sequence.allocation, start, end)
        if end > start:
            self.prompt_tokens_left -= end - start
            self._add(sequence, end)

    def to_plan(self) -> Plan:
        """Give the chunks, with those that share an adapter side by side."""
        if not self._adapters:
            return self.plan
        return dict(sorted(self.plan.items(), key=lambda entry: entry[1].adapter_serial))

    def _add(self, sequence: Sequence, end: int) -> None:
        chunk = self.plan[sequence] = sequence.take_chunk(end)
        self.is_full = len(self.plan) == self.max_sequences
        if sequence.allocation and sequence.allocation.state:
            self._cache.move_state(sequence.allocation, chunk, sequence.num_settled)
        if sequence.spec.adapter_serial:
            self._adapters.add(sequence.spec.adapter_serial)
