"""The limits that are checked after a body has been parsed, and that its type therefore does not show."""

from tokenloom_proto import rules
from tokenloom_router.dialects.common.sampling import SamplingBody
from tokenloom_router.prompts.validation import MAX_BAD_WORDS
from tokenloom_router.settings import RouterSettings
from tokenloom_text.stops import MAX_STOP_CHARACTERS

MAX_TOP_LOGPROBS = 100  # a shard's limit, which the router learns only once the model has loaded

Limits = dict[str, float]  # JSON Schema's keywords, and their values


def field_limits(settings: RouterSettings) -> dict[str, Limits]:
    """Returns the limits by a request field's name, or by `Type.name` where one type differs.

    A keyword applies to every part of the field that it fits: `maximum` to the numbers in a list, for example.
    """
    stops: Limits = {"maxItems": settings.max_stop_sequences, "maxLength": MAX_STOP_CHARACTERS}
    ranges = {name: bounds for name, bounds in rules.SAMPLING_RANGES.items() if name in SamplingBody.model_fields}
    return {
        **{name: _between(*bounds) for name, bounds in ranges.items()},
        "top_p": _between(0, 1),
        "SamplingParams.top_p": {"exclusiveMinimum": 0, "maximum": 1},
        "typical_p": {"exclusiveMinimum": 0, "maximum": 1},
        "repetition_penalty": _between(*rules.REPETITION_PENALTY_RANGE),
        "logit_bias": _between(*rules.LOGIT_BIAS_RANGE) | {"maxProperties": rules.MAX_LISTED_TOKENS},
        "stop": stops,
        "stop_regex": stops,
        "stop_sequences": stops,
        "bad_words": {"maxItems": MAX_BAD_WORDS, "maxLength": MAX_STOP_CHARACTERS},
        "stop_token_ids": {"maxItems": rules.MAX_LISTED_TOKENS},
        "allowed_token_ids": {"maxItems": rules.MAX_LISTED_TOKENS},
        "label_token_ids": {"maxItems": rules.MAX_SCORED_TOKENS},
        "token_ids_logprob": {"maxItems": rules.MAX_SCORED_TOKENS},
        "n": {"maximum": settings.max_client_batch_size},
        "best_of": {"maximum": settings.max_best_of},
        "top_n_tokens": {"maximum": min(settings.max_top_n_tokens, MAX_TOP_LOGPROBS)},
        "logprobs": {"maximum": MAX_TOP_LOGPROBS},
        "top_logprobs": {"maximum": MAX_TOP_LOGPROBS},
        "top_logprobs_num": {"maximum": MAX_TOP_LOGPROBS},
    }


def _between(low: float, high: float) -> Limits:
    return {"minimum": low, "maximum": high}
