"""What makes a sequence valid. The router checks before it answers; the shard checks again for direct callers."""

from collections.abc import Collection

from tokenloom_proto.errors import ContextOverflow, InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb

GREEDY_BELOW = 1e-5  # a lower temperature means greedy
MAX_SALT_BYTES = 1024
MAX_LISTED_TOKENS = 16384  # in logit_bias, and in each list of ids
MAX_SCORED_TOKENS = 1024
MAX_GRAMMAR_BYTES = 1_000_000
MAX_PARAMS_BYTES = 65536
MAX_MARKERS = 16  # that start reasoning, and that end it
MAX_MARKER_BYTES = 256
PREFILL_PORT = 8998  # a prefill group's by default, where SGLang's gateway expects it
MEDIA_LIMITS = {"max_pixels": 2**27, "max_seconds": 3600, "max_frames": 64}  # the defaults of `pb.MediaLimits`
REPETITION_PENALTY_RANGE = (1e-6, 1e6)
LOGIT_BIAS_RANGE = (-100, 100)

_FLOAT32_BYTES = 4
_OFFSETS_PER_ROW = 3  # an embedding's rotary position has three dimensions
_POOLING_FIELDS = {
    *("id", "prompt_ids", "priority", "share", "cache_salt", "bypass_cache"),
    *("allowance", "reports_wait", "pooling"),
}
SAMPLING_RANGES = {
    "temperature": (0, 1e6),
    "min_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "share_penalty": (-2, 2),
}


def max_new_tokens(sequence: pb.Sequence, limits: pb.Limits) -> int:
    """Give the most tokens that the sequence may generate. Without a limit of its own, it may fill the context."""
    if sequence.stopping.HasField("max_new_tokens") or sequence.HasField("pooling"):
        return sequence.stopping.max_new_tokens
    return limits.max_total_tokens - len(sequence.prompt_ids)


def check_sequence(sequence: pb.Sequence, info: pb.InfoResponse) -> None:
    """Raise `InvalidRequest`, naming the field, unless the shard that `info` describes can run `sequence`."""
    pools = sequence.HasField("pooling")
    task = sequence.pooling.task if pools else pb.TASK_GENERATE
    if task not in info.tasks or (pools and task == pb.TASK_GENERATE):
        raise InvalidRequest(f"must suit this model's tasks: {', '.join(map(pb.Task.Name, info.tasks))}", "pooling")
    if not sequence.prompt_ids:
        raise InvalidRequest("The prompt is empty: it needs at least one token")
    if pools:
        _check_pooling(sequence, info)
    else:
        _check_generation(sequence, info)
    check_token_ids("prompt_ids", sequence.prompt_ids, info.vocab_size)
    if len(sequence.cache_salt) > MAX_SALT_BYTES:
        raise InvalidRequest(f"must have at most {MAX_SALT_BYTES} bytes", "cache_salt")


def _check_pooling(sequence: pb.Sequence, info: pb.InfoResponse) -> None:
    asked = sequence.pooling
    length = len(sequence.prompt_ids)
    other_fields = {field.name for field, _ in sequence.ListFields()} - _POOLING_FIELDS
    if other_fields:
        raise InvalidRequest("cannot be used with `pooling`", min(other_fields))
    if length > info.limits.max_total_tokens:
        raise InvalidRequest(f"may have {info.limits.max_total_tokens} tokens, got {length}", "prompt_ids")
    max_dimensions = info.pooled_size if asked.task == pb.TASK_EMBED else 0
    _check_range("dimensions", asked.dimensions, 0, max_dimensions)
    _check_range("second_segment", asked.second_segment, 0, length)
    _check_range("skip_tokens", asked.skip_tokens, 0, length - 1)


def _check_generation(sequence: pb.Sequence, info: pb.InfoResponse) -> None:
    _check_token_lists(sequence, info.vocab_size)
    _check_lengths(sequence, info.limits)
    _check_something_is_allowed(sequence, info)
    _check_sampling(sequence.sampling)
    _check_logprobs(sequence, info.limits)
    _check_embeddings(sequence, info)
    _check_transfer(sequence)
    _check_thinking_budget(sequence)
    check_preparable(sequence, info)
    check_token_ids("generated_ids", sequence.generated_ids, info.vocab_size)


def _check_token_lists(sequence: pb.Sequence, vocab_size: int) -> None:
    sampling = sequence.sampling
    num_banned = sum(len(word.ids) for word in sampling.bad_words)
    if num_banned > MAX_LISTED_TOKENS:  # before they are listed, since a message can hold a billion
        raise InvalidRequest(f"may have {MAX_LISTED_TOKENS} tokens, got {num_banned}", "bad_words")
    lists: list[tuple[str, Collection[int], int]] = [
        ("logit_bias", sampling.logit_bias, MAX_LISTED_TOKENS),
        ("stop_token_ids", sequence.stopping.stop_token_ids, MAX_LISTED_TOKENS),
        ("allowed_token_ids", sampling.allowed_token_ids, MAX_LISTED_TOKENS),
        ("bad_words", [id_ for word in sampling.bad_words for id_ in word.ids], MAX_LISTED_TOKENS),
        ("logprobs.token_ids", sequence.logprobs.token_ids, MAX_SCORED_TOKENS),
    ]
    for field, ids, limit in lists:
        check_num_tokens(field, ids, limit)
        check_token_ids(field, ids, vocab_size)


def _check_transfer(sequence: pb.Sequence) -> None:
    if not sequence.HasField("transfer"):
        return
    if not 0 < len(sequence.transfer.room.encode()) <= MAX_SALT_BYTES:
        raise InvalidRequest(f"must have 1 to {MAX_SALT_BYTES} bytes", "transfer.room")
    max_generated = 1 if sequence.transfer.source else 0  # a decode group may get the token that prefill drew
    if len(sequence.generated_ids) > max_generated:
        raise InvalidRequest("is only for the start of a sequence", "transfer")


def _check_thinking_budget(sequence: pb.Sequence) -> None:
    if not sequence.HasField("thinking_budget"):
        return
    budget = sequence.thinking_budget
    for name, markers, fewest in (("starts", budget.starts, 0), ("ends", budget.ends, 1)):
        field = f"thinking_budget.{name}"
        if not fewest <= len(markers) <= MAX_MARKERS:
            raise InvalidRequest(f"must have {fewest} to {MAX_MARKERS} texts, got {len(markers)}", field)
        if any(len(marker.encode()) > MAX_MARKER_BYTES or not marker.strip() for marker in markers):
            raise InvalidRequest(f"must have texts of at most {MAX_MARKER_BYTES} bytes that are not blank", field)


def needs_guide(sequence: pb.Sequence) -> bool:
    """Tell whether the sequence has a grammar, a logit processor or a thinking budget."""
    return needs_preparing(sequence) or sequence.HasField("thinking_budget")


def needs_preparing(asked: pb.Sequence | pb.PrepareRequest) -> bool:
    """Tell whether there is a grammar to compile or a logit processor to set up."""
    return asked.HasField("grammar") or asked.HasField("processor")


def check_preparable(asked: pb.Sequence | pb.PrepareRequest, info: pb.InfoResponse) -> None:
    """Check what can be seen without compiling the grammar or calling the processor."""
    size = asked.grammar.ByteSize()
    if size > MAX_GRAMMAR_BYTES:
        raise InvalidRequest(f"may have {MAX_GRAMMAR_BYTES} bytes, got {size}", "grammar")
    if asked.HasField("grammar") and not info.eos_token_ids:
        raise InvalidRequest("needs a model that has an end-of-sequence token", "grammar")
    if asked.HasField("processor") and asked.processor.name not in info.processors:
        known = ", ".join(info.processors) or "there are none"
        raise InvalidRequest(f"must be the name of a logit processor that the operator installed: {known}", "processor")
    if asked.processor.ByteSize() > MAX_PARAMS_BYTES:
        raise InvalidRequest(f"may have {MAX_PARAMS_BYTES} bytes", "processor.params")


def check_modality(kind: str, info: pb.InfoResponse, field: str) -> None:
    if kind not in info.modalities:
        why = f": {info.media_refusal}" if info.media_refusal else ""
        takes = " and ".join(["text", *sorted(info.modalities)])
        raise InvalidRequest(f"has {kind[:50]} input, but this model takes only {takes}{why}", field)


def check_num_tokens(field: str, ids: Collection[int], limit: int = MAX_LISTED_TOKENS) -> None:
    if len(ids) > limit:
        raise InvalidRequest(f"may have {limit} tokens, got {len(ids)}", field)


def check_token_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise InvalidRequest(f"has token id {extreme}; the model's ids are 0 to {vocab_size - 1}", field)


def _check_lengths(sequence: pb.Sequence, limits: pb.Limits) -> None:
    num_prompt = len(sequence.prompt_ids)
    num_new = max_new_tokens(sequence, limits)
    num_needed = num_new if sequence.stopping.HasField("max_new_tokens") else 1
    if num_prompt + num_needed > limits.max_total_tokens:
        raise ContextOverflow(
            f"This model's maximum context length is {limits.max_total_tokens} tokens, "
            f"but the request has {num_prompt} prompt tokens and asks for {num_needed} more",
            num_tokens=num_prompt,
            max_tokens=max(0, limits.max_total_tokens - num_needed),
        )
    if sequence.generated_ids and len(sequence.generated_ids) >= num_new:
        raise InvalidRequest(f"must have fewer tokens than the {num_new} that may be generated", "generated_ids")
    if sequence.stopping.min_new_tokens > num_new:
        raise InvalidRequest(f"is above the maximum of {num_new} new tokens", "min_new_tokens")


def _check_sampling(sampling: pb.Sampling) -> None:
    for field, (low, high) in SAMPLING_RANGES.items():
        _check_range(field, getattr(sampling, field), low, high)
    for field in ("top_p", "typical_p"):
        if sampling.HasField(field) and not 0 < getattr(sampling, field) <= 1:
            raise InvalidRequest(f"must be above 0 and at most 1, got {getattr(sampling, field):g}", field)
    _check_range("watermark.gamma", sampling.watermark.gamma, 0, 1)
    _check_range("watermark.delta", sampling.watermark.delta, -100, 100)
    if not all(word.ids for word in sampling.bad_words):
        raise InvalidRequest("must each have a token", "bad_words")
    if sampling.HasField("repetition_penalty"):
        _check_range("repetition_penalty", sampling.repetition_penalty, *REPETITION_PENALTY_RANGE)
    for bias in sampling.logit_bias.values():
        _check_range("logit_bias", bias, *LOGIT_BIAS_RANGE)


def _check_logprobs(sequence: pb.Sequence, limits: pb.Limits) -> None:
    logprobs = sequence.logprobs
    _check_range("top_logprobs", logprobs.top, 0, limits.max_top_logprobs)
    if logprobs.stage not in pb.LogprobStage.values():
        raise InvalidRequest(f"is unknown: {logprobs.stage}", "logprobs.stage")
    if logprobs.HasField("prompt_from"):
        _check_range("logprobs.prompt_from", logprobs.prompt_from, 1, len(sequence.prompt_ids))


def _check_something_is_allowed(sequence: pb.Sequence, info: pb.InfoResponse) -> None:
    allowed = set(sequence.sampling.allowed_token_ids)
    stopping = sequence.stopping
    banned = {word.ids[0] for word in sequence.sampling.bad_words if len(word.ids) == 1}
    if stopping.min_new_tokens:
        banned.update(stopping.stop_token_ids)
        if not stopping.ignore_eos:
            banned.update(info.eos_token_ids)
    if allowed and allowed <= banned:
        raise InvalidRequest("has only bad words, and tokens that would stop before the minimum", "allowed_token_ids")


def _check_embeddings(sequence: pb.Sequence, info: pb.InfoResponse) -> None:
    hidden_size = info.hidden_size
    end = 0
    for span in sequence.embeddings:
        rows, rest = divmod(len(span.values), _FLOAT32_BYTES * hidden_size)
        if rest or not rows:
            raise InvalidRequest(f"must have rows of {hidden_size} numbers", "embeddings")
        if span.start < end or span.start + rows > len(sequence.prompt_ids):
            raise InvalidRequest("must lie within the prompt, in order", "embeddings")
        if len(span.offsets) not in (0, _OFFSETS_PER_ROW * rows):
            raise InvalidRequest("must be three for each row", "embeddings.offsets")
        if len(span.deepstack) not in (0, _FLOAT32_BYTES * hidden_size * rows * info.num_deepstack_layers):
            problem = f"must have {hidden_size * info.num_deepstack_layers} numbers for each row, or none"
            raise InvalidRequest(problem, "embeddings.deepstack")
        if span.bidirectional and rows > info.limits.max_batch_prefill_tokens:
            raise InvalidRequest(f"An image of {rows} tokens needs a server with --max-batch-prefill-tokens {rows}")
        end = span.start + rows
    if 0 < sequence.logprobs.prompt_from < end:
        raise InvalidRequest("cannot score a prompt that is given as embeddings", "logprobs.prompt_from")


def _check_range(field: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # also true of NaN
        raise InvalidRequest(f"must be between {low:g} and {high:g}, got {value:g}", field)
