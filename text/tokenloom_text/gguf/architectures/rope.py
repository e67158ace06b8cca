"""The `rope_parameters` of a file's model. GGUF keeps some kinds of scaling as keys, and others as tensors."""

import math

from tokenloom_text.gguf.architectures.metadata import Metadata, Values, shortest
from tokenloom_text.gguf.header import DIVISORS, LONG_DIVISORS, SHORT_DIVISORS, GgufError

MAX_PAIRS = 4096  # so that a damaged file cannot make config.json large


def rope_of(metadata: Metadata, head_dim: int, usual_base: float = 10_000) -> Values:
    """Give the rope of the layers without a window."""
    rope = {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base", usual_base)}
    rotated = metadata.count("rope.dimension_count", head_dim)
    if not 0 < rotated <= head_dim:
        raise metadata.refusal("rope.dimension_count", f"but a head has {head_dim} dimensions")
    if rotated < head_dim:
        rope["partial_rotary_factor"] = share_of(rotated, head_dim)
    return rope | _scaling(metadata)


def ropes_by_layer_type(metadata: Metadata, full: Values, usual_window_base: float) -> Values:
    """Add the rope of the layers with a window, which is never scaled."""
    windowed = {"rope_type": "default", "rope_theta": metadata.number("rope.freq_base_swa", usual_window_base)}
    return {"full_attention": full, "sliding_attention": windowed}


def query_scaling(metadata: Metadata, usual_beta: float = 0) -> Values:
    """Give the part of a rope that makes queries grow with their position, as in Mistral's later models."""
    beta = metadata.number("attention.temperature_scale", usual_beta)
    if not beta:
        return {}
    original = original_context(metadata)
    if metadata.count("attention.temperature_length", original) != original:
        raise metadata.refusal(
            "attention.temperature_length", f"but only the rope's context of {original} is supported"
        )
    return {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original}


def original_context(metadata: Metadata) -> int:
    return metadata.count("rope.scaling.original_context_length", 0) or metadata.count("context_length")


def share_of(part: int, whole: int) -> float:
    """Give a fraction whose product with `whole` is not rounded down to less than `part`."""
    share = part / whole
    return share if int(whole * share) == part else math.nextafter(share, 1)


def read_divisors(metadata: Metadata, name: str) -> list[float]:
    shape = metadata.shape(name)
    if len(shape) != 1 or shape[0] > MAX_PAIRS:
        raise GgufError(f"its tensor {name} has shape {list(shape)}, but must have a number for each of a rope's pairs")
    divisors = metadata.header.read_floats(name)
    if not all(0 < divisor < math.inf for divisor in divisors):
        raise GgufError(f"its tensor {name} has numbers that are not positive and finite")
    return [shortest(divisor) for divisor in divisors]


def _scaling(metadata: Metadata) -> Values:
    kind = metadata.text("rope.scaling.type", "linear")  # the oldest files give only a factor
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise metadata.refusal("rope.scaling.type", "which is not supported")
    factor = metadata.number("rope.scaling.factor", metadata.number("rope.scale_linear", 1))
    is_stretched = kind in ("linear", "yarn") and factor not in (0, 1)

    has_longrope = kind == "longrope" or metadata.has_tensor(LONG_DIVISORS)
    if has_longrope or metadata.has_tensor(DIVISORS):
        if is_stretched:
            raise metadata.refusal("rope.scaling.factor", "which is not supported beside a tensor of rope factors")
        return _longrope(metadata) if has_longrope else _fixed_divisors(metadata)
    if not is_stretched:
        metadata.ignore("rope.scaling.yarn_")
        return {}
    return _yarn(metadata, factor) if kind == "yarn" else {"rope_type": "linear", "factor": factor}


def _yarn(metadata: Metadata, factor: float) -> Values:
    yarn = {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original_context(metadata),
        "beta_fast": metadata.number("rope.scaling.yarn_beta_fast", 32),
        "beta_slow": metadata.number("rope.scaling.yarn_beta_slow", 1),
        "truncate": metadata.flag("rope.scaling.yarn_truncate", True),
    }
    if mscale_all_dim := metadata.number("rope.scaling.yarn_log_multiplier", 0):
        yarn |= {"mscale": 1, "mscale_all_dim": mscale_all_dim}
    return yarn


def _longrope(metadata: Metadata) -> Values:
    return {
        "rope_type": "longrope",
        "short_factor": read_divisors(metadata, SHORT_DIVISORS),
        "long_factor": read_divisors(metadata, LONG_DIVISORS),
        "original_max_position_embeddings": original_context(metadata),
        "attention_factor": metadata.number("rope.scaling.attn_factor", 1),
    }


def _fixed_divisors(metadata: Metadata) -> Values:
    """Of Llama 3's scaling, a file keeps only the result. That is a longrope whose factors never change."""
    divisors = read_divisors(metadata, DIVISORS)
    return {
        "rope_type": "longrope",
        "short_factor": divisors,
        "long_factor": divisors,
        "original_max_position_embeddings": metadata.count("context_length"),
        "attention_factor": 1,
    }
