"""The C kernels read a prefix once for the sequences that share its pages, and each query keeps its bits."""

import ctypes
import math
import random
import shutil
from dataclasses import dataclass, replace

import pytest
import torch

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.kernels.batch import FIELD_SIZES, Batch, Counts
from tokenloom_shard.kernels.cases.attention import attend_in_chunks
from tokenloom_shard.kernels.cpu import CpuKernels
from tokenloom_shard.kernels.cpu.abi import open_library
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands.attention import Attention
from tokenloom_shard.scheduler.pages import pages_for

CONTEXT = 1000
FRAMES = 400


@pytest.fixture
def with_threads(make, tmp_path):
    """Gives kernels on a copy of the library, since its pool of threads only grows, and decides how much is shared."""
    usual = make()
    if not isinstance(usual, CpuKernels):
        pytest.skip("only the C kernels share reads")
    if not isinstance(usual._library, ctypes.CDLL):
        pytest.skip("the Arm kernels have one thread under qemu")
    library = open_library(str(shutil.copy(usual._library._name, tmp_path)))

    def kernels_with(threads, dtype=torch.float32):
        library.tl_start_threads(threads)
        return CpuKernels(dtype, usual.device, usual.name, library)

    return kernels_with


@dataclass
class Stored:
    """A sequence whose tokens before `start` are in the cache, and whose others are the next step's."""

    qkv: torch.Tensor
    frames: list[int]
    start: int


class Cache:
    """Hands out frames in a random order. The layer has the second frame of each page, and frame 0 stays NaN."""

    def __init__(self, kernels, attention, rng):
        self.kernels = kernels
        self.attention = attention
        frames = kernels.new_cache(attention, FRAMES).fill_(math.nan)
        self.layer = LayerCache(frames, frames_per_page=2, frame_offset=1)
        self.free = rng.sample(range(1, FRAMES), FRAMES - 1)

    def add(self, own_tokens, step_tokens, parent=None, shared_pages=0):
        """Store a sequence that begins with some of its parent's pages, all but its last `step_tokens`."""
        shared = shared_pages * PAGE_SIZE
        qkv = torch.randn(shared + own_tokens + step_tokens, self.attention.row_width)
        frames = [self.free.pop() for _ in range(shared_pages, pages_for(len(qkv)))]
        if parent:
            qkv[:shared] = parent.qkv[:shared]
            frames = parent.frames[:shared_pages] + frames
        if own_tokens:
            self.step([Stored(qkv[: shared + own_tokens], frames, shared)])
        return Stored(qkv, frames, shared + own_tokens)

    def copy(self, sequence):
        """Give the same sequence on frames of its own."""
        frames = [self.free.pop() for _ in sequence.frames]
        self.layer.frames[frames] = self.layer.frames[sequence.frames]
        return replace(sequence, frames=frames)

    def spoil(self, sequence):
        """Fill the sequence's pages with NaN from `start` on, as the worst of rejected drafts would."""
        qkv = torch.full((len(sequence.frames) * PAGE_SIZE, self.attention.row_width), math.nan)
        self.step([replace(sequence, qkv=qkv)])

    def step(self, sequences):
        """Give each sequence's results, and the number of keys that were read."""
        lengths = [len(each.qkv) - each.start for each in sequences]
        qkv = torch.cat([each.qkv[each.start :] for each in sequences])
        keys_read = torch.zeros(len(qkv), self.attention.kv_heads)
        results = self.kernels.attend(qkv, self.layer, self._batch(sequences, lengths), self.attention, keys_read)
        return results.split(lengths), keys_read.sum()

    def _batch(self, sequences, lengths):
        window = self.attention.window or CONTEXT
        tables = []
        table_starts = []
        for each in sequences:
            first_page = max(0, each.start + 1 - window) // PAGE_SIZE
            table_starts.append(len(tables) - 2 * first_page)
            for frame in each.frames[first_page:]:
                tables += [0, frame]
        positions = torch.cat([torch.arange(each.start, len(each.qkv)) for each in sequences])
        fields = dict.fromkeys([*FIELD_SIZES, "embeddings"], positions) | {
            "counts": torch.tensor(Counts(tokens=len(positions), sequences=len(sequences))),
            "sequence_indices": torch.repeat_interleave(torch.tensor(lengths)),
            "query_starts": torch.tensor([0, *lengths]).cumsum(0),
            "table_starts": torch.tensor([table_starts]),
            "page_tables": torch.tensor(tables),
        }
        return Batch(**{name: values.int() for name, values in fields.items()})


def plain_attention(heads, kv_heads, head_dim):
    angles = torch.randn(CONTEXT, 2)
    return Attention(heads, kv_heads, head_dim, 0.3, 0, torch.cat([angles.cos(), angles.sin()], 1))


def random_attention(rng, cache_dtype):
    kv_heads = rng.choice([1, 2])
    heads = kv_heads * rng.choice([1, 1, 2, 3])
    return replace(
        plain_attention(heads, kv_heads, rng.choice([7, 16, 22])),
        window=rng.choice([0, 0, 40, 300]),
        sinks=rng.choice([None, torch.randn(heads)]),
        bias=rng.choice([None, None, torch.randn(heads, 2 * CONTEXT)]),
        cap=rng.choice([0, 0, 5]),
        cache_dtype=cache_dtype,
    )


def random_tree(cache, rng):
    """Give decodes, drafts and prompt chunks, of which most branch off another at some page."""
    sequences = [cache.add(rng.randint(260, 600), 1)]
    for _ in range(9):
        parent = rng.choice(sequences)
        most_pages = parent.start // PAGE_SIZE
        shared_pages = rng.choice([most_pages, most_pages, rng.randint(0, most_pages)])
        own_tokens = rng.choice([0, rng.randint(1, 35)])
        step_tokens = rng.choice([1, 1, 1, rng.randint(2, 5), rng.randint(6, 60)])
        sequences.append(cache.add(own_tokens, step_tokens, parent, shared_pages))
    rng.shuffle(sequences)
    return sequences


@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [(torch.float32, "auto"), (torch.bfloat16, "auto"), (torch.bfloat16, "int8")]
)
def test_every_query_in_a_tree_of_prefixes_gets_the_bits_that_it_has_alone(with_threads, dtype, cache_dtype):
    for seed in range(8):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        cache = Cache(with_threads(1 if seed < 4 else 2, dtype), random_attention(rng, cache_dtype), rng)
        sequences = random_tree(cache, rng)
        results, read_together = cache.step(sequences)
        for each, result in zip(sequences, results, strict=True):
            cache.spoil(each)
            [alone], _ = cache.step([each])
            assert torch.equal(result, alone), seed
        as_one_prompt = attend_in_chunks(cache.kernels, cache.attention, each.qkv, CONTEXT)[0]
        assert torch.equal(result, as_one_prompt[each.start :]), seed
        if not cache.attention.window:
            _, read_apart = cache.step([cache.copy(each) for each in sequences])
            assert read_together < read_apart, seed


@pytest.mark.parametrize(("window", "shared_keys"), [(0, 288), (259, 256)])
def test_decoding_sequences_read_each_of_their_prefixes_once(with_threads, window, shared_keys):
    torch.manual_seed(0)
    cache = Cache(with_threads(1), replace(plain_attention(1, 1, 4), window=window), random.Random(0))
    parents = [cache.add(288, 1), cache.add(288, 1)]
    sequences = [cache.add(2, 1, parent, shared_pages=9) for parent in parents * 4]
    _, keys_read = cache.step(sequences)
    assert keys_read == 2 * shared_keys + 8 * 3


def test_one_head_is_still_spread_over_the_threads(with_threads):
    torch.manual_seed(0)
    cache = Cache(with_threads(2), plain_attention(1, 1, 4), random.Random(0))
    parent = cache.add(288, 1)
    _, keys_read = cache.step([cache.add(0, 1, parent, shared_pages=9) for _ in range(12)])
    assert keys_read == 6 * 288 + 12  # three tasks for each thread
