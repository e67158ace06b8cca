"""What makes a sequence valid. The router checks before it answers; the shard checks again for direct callers."""

from collections.abc import Collection

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb

GREEDY_BELOW = 1e-5  # temperature
MAX_SALT_BYTES = 1024
MAX_LISTED_TOKENS = 16384  # in logit_bias, and in stop_token_ids

_SAMPLING_RANGES = {
    "temperature": (0, 1e6),
    "min_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
}


def max_new_tokens(sequence: pb.Sequence, limits: pb.Limits) -> int:
    if sequence.stopping.HasField("max_new_tokens"):
        return sequence.stopping.max_new_tokens
    return limits.max_total_tokens - len(sequence.prompt_ids)


def check_sequence(sequence: pb.Sequence, info: pb.InfoResponse) -> None:
    """Raise `InvalidRequest`, naming the field, unless the shard that `info` describes can run `sequence`."""
    for field, ids in [
        ("logit_bias", sequence.sampling.logit_bias),
        ("stop_token_ids", sequence.stopping.stop_token_ids),
    ]:
        if len(ids) > MAX_LISTED_TOKENS:
            raise InvalidRequest(f"may have {MAX_LISTED_TOKENS} tokens, got {len(ids)}", field)
    _check_lengths(sequence, info.limits)
    _check_sampling(sequence.sampling)
    _check_logprobs(sequence, info.limits)
    check_token_ids("prompt_ids", sequence.prompt_ids, info.vocab_size)
    check_token_ids("generated_ids", sequence.generated_ids, info.vocab_size)
    check_token_ids("stop_token_ids", sequence.stopping.stop_token_ids, info.vocab_size)
    check_token_ids("logit_bias", sequence.sampling.logit_bias, info.vocab_size)
    if len(sequence.cache_salt) > MAX_SALT_BYTES:
        raise InvalidRequest(f"must have at most {MAX_SALT_BYTES} bytes", "cache_salt")


def check_token_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise InvalidRequest(f"has token id {extreme}; the model's ids are 0 to {vocab_size - 1}", field)


def _check_lengths(sequence: pb.Sequence, limits: pb.Limits) -> None:
    num_prompt, num_new = len(sequence.prompt_ids), max_new_tokens(sequence, limits)
    if not num_prompt:
        raise InvalidRequest("The prompt is empty: it needs at least one token")
    num_needed = num_new if sequence.stopping.HasField("max_new_tokens") else 1
    if num_prompt + num_needed > limits.max_total_tokens:
        raise InvalidRequest(
            f"This model's maximum context length is {limits.max_total_tokens} tokens, "
            f"but the request has {num_prompt} prompt tokens and asks for {num_needed} more"
        )
    if sequence.generated_ids and len(sequence.generated_ids) >= num_new:
        raise InvalidRequest(f"must have fewer tokens than the {num_new} that may be generated", "generated_ids")
    if sequence.stopping.min_new_tokens > num_new:
        raise InvalidRequest(f"is above the maximum of {num_new} new tokens", "min_new_tokens")


def _check_sampling(sampling: pb.Sampling) -> None:
    for field, (low, high) in _SAMPLING_RANGES.items():
        _check_range(field, getattr(sampling, field), low, high)
    if sampling.HasField("top_p") and not 0 < sampling.top_p <= 1:
        raise InvalidRequest(f"must be above 0 and at most 1, got {sampling.top_p:g}", "top_p")
    if sampling.HasField("repetition_penalty"):
        _check_range("repetition_penalty", sampling.repetition_penalty, 1e-6, 1e6)
    for bias in sampling.logit_bias.values():
        _check_range("logit_bias", bias, -100, 100)


def _check_logprobs(sequence: pb.Sequence, limits: pb.Limits) -> None:
    logprobs = sequence.logprobs
    _check_range("top_logprobs", logprobs.top, 0, limits.max_top_logprobs)
    if logprobs.stage not in pb.LogprobStage.values():
        raise InvalidRequest(f"is unknown: {logprobs.stage}", "logprobs.stage")
    if logprobs.HasField("prompt_from"):
        _check_range("logprobs.prompt_from", logprobs.prompt_from, 1, len(sequence.prompt_ids))


def _check_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # also true of NaN
        raise InvalidRequest(f"must be between {low:g} and {high:g}, got {value:g}", field)
