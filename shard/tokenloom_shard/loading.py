"""Builds an engine from a model folder and the settings, within the memory that there is."""

import logging
import math
from pathlib import Path

import torch

from tokenloom_proto.errors import StartupError
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard import machine
from tokenloom_shard.engine import Engine
from tokenloom_shard.kernels.choice import choose_kernels
from tokenloom_shard.model.checkpoint import Checkpoint
from tokenloom_shard.model.config import ModelConfig, read_config
from tokenloom_shard.model.decoder import Decoder
from tokenloom_shard.pages import PAGE_SIZE, pages_for
from tokenloom_shard.planner import Planner
from tokenloom_shard.runner import Runner
from tokenloom_shard.settings import ShardSettings
from tokenloom_text.tokenizer import eos_token_ids

log = logging.getLogger(__name__)

WORKING_BYTES = 256 * 2**20  # for activations, logits and the router, beside weights and cache
DEFAULT_CACHE_SHARE = 0.5  # of free memory; the prefix cache fills it in time, and a CPU host has other work
CPU_PREFILL_TOKENS = 256  # enough to keep the arithmetic units busy; more only delays the decoding sequences
MAX_STREAM_SEQUENCES = 4096
MAX_TOP_LOGPROBS = 100


def load_engine(model_id: str, folder: Path, settings: ShardSettings) -> Engine:
    config, checkpoint = read_config(folder), Checkpoint(folder)
    dtype = checkpoint.dtype if settings.dtype == "auto" else getattr(torch, settings.dtype)
    dtype_name = str(dtype).removeprefix("torch.")
    context = _context_length(config, settings)
    needed, free = checkpoint.num_parameters * dtype.itemsize + WORKING_BYTES, machine.free_bytes()
    if needed > free:
        raise StartupError(f"Not enough memory: the model needs {_gb(needed)} in {dtype_name}, and {_gb(free)} is free")

    kernels, threads = choose_kernels(settings.kernels, dtype), settings.num_threads or machine.usable_cores()
    torch.set_num_threads(threads)  # for packing
    decoder = Decoder(config, checkpoint, kernels, context)
    kernels.use_threads(threads)
    page_bytes = math.prod(kernels.page_shape(decoder.attention)) * dtype.itemsize * len(decoder.layers)
    num_pages = _count_pages(settings, context, page_bytes, free - needed)

    checkpoint.digest.update(f"{config.model_dump_json()} {dtype_name} {kernels.name} 1".encode())
    info = pb.InfoResponse(
        model_id=model_id,
        tasks=[pb.TASK_GENERATE],
        dtype=dtype_name,
        device="cpu",
        kernels=kernels.name,
        num_shards=1,
        fingerprint=checkpoint.digest.hexdigest(),
        batch_invariant=kernels.batch_invariant,
        vocab_size=config.vocab_size,
        eos_token_ids=[id_ for id_ in eos_token_ids(folder) if 0 <= id_ < config.vocab_size],
        limits=pb.Limits(
            max_total_tokens=min(context, num_pages * PAGE_SIZE),
            max_batch_size=settings.max_batch_size,
            max_batch_prefill_tokens=min(
                settings.max_batch_prefill_tokens or CPU_PREFILL_TOKENS, num_pages * PAGE_SIZE
            ),
            max_stream_sequences=max(MAX_STREAM_SEQUENCES, 2 * settings.max_batch_size),
            max_top_logprobs=min(MAX_TOP_LOGPROBS, config.vocab_size),
            page_size=PAGE_SIZE,
            num_pages=num_pages,
        ),
    )
    log.info(
        f"Loaded {model_id}: {dtype_name}, {kernels.name} kernels, {threads} threads, context of "
        f"{info.limits.max_total_tokens} tokens, cache of up to {num_pages * PAGE_SIZE} ({_gb(num_pages * page_bytes)})"
    )
    return Engine(info, Planner(info.limits, settings.prefix_caching), Runner(decoder, info.limits))


def _context_length(config: ModelConfig, settings: ShardSettings) -> int:
    context = config.max_position_embeddings
    if settings.max_total_tokens and settings.max_total_tokens > context:
        raise StartupError(f"--max-total-tokens {settings.max_total_tokens} is above the model's context of {context}")
    return settings.max_total_tokens or context


def _count_pages(settings: ShardSettings, context: int, page_bytes: int, free_bytes: int) -> int:
    fitting, least = free_bytes // page_bytes, pages_for(settings.max_total_tokens or 1)
    if settings.max_batch_total_tokens:
        wanted = pages_for(settings.max_batch_total_tokens)
        if wanted < least:
            raise StartupError("--max-batch-total-tokens must be at least --max-total-tokens")
    else:
        wanted = max(least, min(int(fitting * DEFAULT_CACHE_SHARE), settings.max_batch_size * pages_for(context)))
    if wanted > fitting:
        raise StartupError(
            f"Not enough memory: a cache of {wanted * PAGE_SIZE} tokens needs {_gb(wanted * page_bytes)}, "
            f"and {_gb(free_bytes)} is free beside the model"
        )
    return wanted


def _gb(num_bytes: int) -> str:
    return f"{num_bytes / 1e9:.2f} GB"
