"""A decoder of transformers on our flat batch, with our attention and paged KV cache in place of its own."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.batch import NO_TOKEN, Batch, BatchBuffer
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands.attention import Attention
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.fallback.network import Fallback
from tokenloom_shard.model.mixers.attention import attention_cache_spec
from tokenloom_shard.model.network import Forward
from tokenloom_shard.settings import CacheDtype

# The names under which transformers knows our two attention functions.
SERVING = "tokenloom"
PROBING = "tokenloom_probe"

PROBE_TOKENS = 2
LAYER_TYPES = {"full_attention", "sliding_attention"}
UNSUPPORTED_OPTIONS = ("s_aux", "position_bias", "alibi")


class Paged(Fallback):
    """Gives the model a step's tokens as one long sequence. Only attention, which is ours, sees where each one ends.

    Call `plug_in` and then `attend_with` before the first step.
    """

    impl = "transformers-paged"
    _attentions: list[Attention]  # in the order in which the model calls them
    _context_length: int

    def plug_in(self, context_length: int) -> None:
        """Learn each layer's attention from a first pass. Raise if the model asks for what ours does not do."""
        model = self.model
        if "position_ids" not in inspect.signature(model.forward).parameters:
            raise ValueError("it takes no position_ids")
        layer_types = getattr(model.config.get_text_config(), "layer_types", None) or []
        if others := set(layer_types) - LAYER_TYPES:
            raise ValueError(f"it has layers of type {min(others)}")

        probe = _AttentionProbe(context_length, model.device)
        AttentionInterface.register(PROBING, probe.attend)
        AttentionMaskInterface.register(PROBING, probe.make_mask)
        self._use_attention(PROBING)
        model(torch.zeros(1, PROBE_TOKENS, dtype=torch.long, device=model.device), use_cache=False)
        if not probe.attentions:
            raise ValueError("its attention cannot be replaced")
        self._attentions = probe.attentions
        self._context_length = context_length
        self._use_attention(SERVING)  # no mask function has this name, so no mask is made

    def use_cache_dtype(self, cache_dtype: CacheDtype) -> None:
        """Have every layer's cache in this type. Call `attend_with` again afterwards."""
        self.config.kv_cache_dtype = cache_dtype
        self._attentions = [replace(attention, cache_dtype=cache_dtype) for attention in self._attentions]

    def kernel_cases(self) -> list[cases.Case]:
        """Give the uses of our attention that `plug_in` found, for the start-up check."""
        return [cases.Attend.of(attention) for attention in self._attentions]

    def attend_with(self, kernels: Kernels) -> None:
        """Take the kernels that passed the check. They decide the shape of a page."""
        self.kernels = kernels
        self.cache_specs = [attention_cache_spec(each, kernels, self._context_length) for each in self._attentions]

    def compile(self, buffer: BatchBuffer, caches: list[LayerCache]) -> Forward:
        return lambda _: self._forward(buffer.trimmed(), caches)

    def _use_attention(self, name: str) -> None:
        for module in self.model.modules():
            if hasattr(module, "config"):
                module.config._attn_implementation = name

    def _forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        layers = zip(caches, self._attentions, strict=True)

        def attend(
            _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: object, **__: object
        ) -> tuple[Tensor, None]:
            cache, attention = next(layers)
            return self._attend(q, k, v, cache, batch, attention), None

        is_token = batch.token_ids != NO_TOKEN

        def insert_embeddings(_table: nn.Module, _ids: object, embedded: Tensor) -> Tensor:
            """A hook does this, since with inputs_embeds no sequence would have its ids, which some models need."""
            if is_token.all():
                return embedded
            return embedded.where(is_token[:, None], batch.embeddings.to(embedded.dtype))

        AttentionInterface.register(SERVING, attend)
        with self.model.get_input_embeddings().register_forward_hook(insert_embeddings):
            output = self.model(
                input_ids=batch.token_ids.where(is_token, 0).long()[None],
                position_ids=batch.positions.long()[None],
                use_cache=False,
                logits_to_keep=batch.output_rows.long(),
            )
        logits: Tensor = output.logits[0].float().contiguous()
        return logits

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
        """Take each as [1, heads, tokens, dimensions], and give [1, tokens, heads, dimensions], as transformers does.

        Values that are narrower than the keys are padded with zeros, since the cache holds both at one width.
        """
        head_dim = q.shape[3]
        value_dim = v.shape[3]
        heads = torch.cat([q, k, functional.pad(v, (0, head_dim - value_dim))], 1)[0]
        qkv = heads.transpose(0, 1).flatten(1).to(self.kernels.activation_dtype).contiguous()
        attended: Tensor = self.kernels.attend(qkv, cache, batch, attention).unflatten(1, (-1, head_dim))
        return attended[None, :, :, :value_dim].to(q.dtype).contiguous()


class _AttentionProbe:
    """Stands in for a model's attention and mask functions for one pass, and notes what each layer asks of them."""

    def __init__(self, context_length: int, device: torch.device) -> None:
        self.attentions: list[Attention] = []
        self._device = device
        self._no_rotary = torch.empty(context_length, 0, device=device)  # the model rotates queries and keys itself
        # The window of each mask made. The config cannot tell, since it may have one that the model never applies.
        self._windows: dict[Tensor, int] = {}

    def make_mask(self, local_size: int | None = None, use_vmap: bool = False, **_: object) -> Tensor:
        mask = torch.zeros(1, 1, PROBE_TOKENS, PROBE_TOKENS, device=self._device)
        if not use_vmap:  # transformers sets this only for a masking rule of the model's own
            self._windows[mask] = local_size or 0
        return mask

    def attend(
        self, _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any
    ) -> tuple[Tensor, None]:
        for name in UNSUPPORTED_OPTIONS:
            if options.get(name) is not None:
                raise ValueError(f"its attention has {name}")
        head_dim = q.shape[3]
        value_dim = v.shape[3]
        has_own_mask = mask is not None and mask not in self._windows
        if has_own_mask or value_dim > head_dim:
            raise ValueError("its attention has a mask or a shape of its own")

        window = options.get("sliding_window") if mask is None else self._windows[mask]
        attention = Attention(
            heads=q.shape[1],
            kv_heads=k.shape[1],
            head_dim=head_dim,
            scale=options.get("scaling") or head_dim**-0.5,
            window=window or 0,
            rotary=self._no_rotary,
            cap=options.get("softcap") or 0,
        )
        self.attentions.append(attention)
        return q.transpose(1, 2)[..., :value_dim].contiguous(), None  # anything of the right shape will do
