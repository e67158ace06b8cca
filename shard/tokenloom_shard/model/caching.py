"""What an attention layer asks the KV cache to keep, whether our code or that of transformers calls it."""

from tokenloom_shard.kernels.reference import Attention, Kernels
from tokenloom_shard.scheduler.cache_specs import CacheSpec, FullContext, SlidingWindow


def attention_cache_spec(attention: Attention, kernels: Kernels, context: int, is_causal: bool = True) -> CacheSpec:
    """Only a causal layer can give pages back, and only if a sequence can outgrow its window."""
    page_shape = kernels.page_shape(attention)
    if is_causal and 0 < attention.window < context:
        return CacheSpec(SlidingWindow(attention.window), page_shape)
    return CacheSpec(FullContext(), page_shape)
