"""Takes the decode and prefill figures of transformers' own continuous batching, as a baseline."""

import itertools
import json
import math
import statistics
import time
from typing import Any

import torch

from benchmarks.shard_trial import Trial
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.startup.environment import keep_out_hub_code
from tokenloom_shard.startup.sizing import PREFILL_TOKENS

BLOCK_TOKENS = 256  # transformers' default
SPARE_BLOCKS = 1.5  # as a factor; it starts no prompt once its cache is nearly full
CACHE_SHARE = 0.5  # of the memory beside the weights; its attention needs much of the rest
TIMEOUT_S = 200


def measure_baseline(trial: Trial) -> None:
    keep_out_hub_code(ShardSettings())
    import transformers

    sizes = trial.sizes
    step_tokens = PREFILL_TOKENS[trial.machine.kind]
    # The first sequence must still be running when the last prompt has been read.
    new_tokens = sizes.timed_steps + math.ceil(sizes.batch * sizes.batch_context / step_tokens)
    sequence_blocks = math.ceil((sizes.batch_context + new_tokens) / BLOCK_TOKENS)
    cache_bytes = CACHE_SHARE * (trial.machine.free_bytes - trial.weight_bytes)
    fitting_blocks = (trial.cache_tokens or cache_bytes // trial.cache_bytes_per_token) // BLOCK_TOKENS
    batch = max(1, min(sizes.batch, int(fitting_blocks / SPARE_BLOCKS / sequence_blocks)))
    blocks = max(batch * sequence_blocks, sizes.prompt // BLOCK_TOKENS + 1)

    config = transformers.AutoConfig.for_model(**json.loads((trial.folder / "config.json").read_text()))
    with torch.device(trial.machine.kind):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=trial.machine.dtype).eval()
    generation = transformers.GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=new_tokens)
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=int(SPARE_BLOCKS * blocks) + 1, max_batch_tokens=step_tokens, max_requests_per_batch=sizes.batch
    )
    with model.continuous_batching_context_manager(
        generation_config=generation, continuous_batching_config=batching, timeout=5
    ) as manager:
        trial.report("baseline", f"transformers {transformers.__version__}, {model.config._attn_implementation}")
        _decode(trial, manager, 1, sizes.lone_context, sizes.timed_steps)
        _decode(trial, manager, batch, sizes.batch_context, new_tokens)
        _prefill(trial, manager)


def _decode(trial: Trial, manager: Any, count: int, length: int, new_tokens: int) -> None:
    """Time the steps between the last sequence's first token and the first sequence's last."""
    token_times = _generate(manager, [trial.random_prompt(length) for _ in range(count)], new_tokens)
    last_started = max(token_times, key=min)
    first_ended_at = min(map(max, token_times))
    together = [time_s for time_s in last_started if time_s <= first_ended_at]
    if len(together) < 2:
        raise RuntimeError(f"the {count} sequences did not run together")
    # The median leaves out the steps in which it captures another graph.
    step_s = statistics.median(later - earlier for earlier, later in itertools.pairwise(together))
    text = trial.describe_decode(count, step_s, length + new_tokens / 2)
    trial.report(f"baseline decode, {count} x {length} tokens", text)


def _prefill(trial: Trial, manager: Any) -> None:
    length = trial.sizes.prompt
    times_s = []
    for _ in range(trial.sizes.repeats):
        prompt = trial.random_prompt(length)
        sent_at = time.perf_counter()
        (token_times,) = _generate(manager, [prompt], 1)
        times_s.append(token_times[0] - sent_at)
    trial.report(f"baseline prefill, {length} tokens", trial.describe_prefill(length, statistics.median(times_s)))


def _generate(manager: Any, prompts: list[list[int]], new_tokens: int) -> list[list[float]]:
    """Give the time of each token of each sequence."""
    manager.add_requests(prompts, max_new_tokens=new_tokens, record_timestamps=True)
    deadline = time.monotonic() + TIMEOUT_S
    token_times = []
    while len(token_times) < len(prompts):
        result = manager.get_result(timeout=1)
        if result and result.error:
            raise RuntimeError(result.error)
        if result and result.is_finished():
            token_times.append(result.timestamps)
        elif not manager.is_running() or time.monotonic() > deadline:
            raise RuntimeError("transformers stopped generating")
    return token_times
