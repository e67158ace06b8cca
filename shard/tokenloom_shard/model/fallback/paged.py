"""A decoder of transformers on our flat batch, with our attention and paged cache in place of its own."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.batch import NO_TOKEN, Batch, BatchBuffer
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.reference import Attention, Kernels
from tokenloom_shard.model.fallback.network import Fallback
from tokenloom_shard.model.mixers.attention import attention_cache_spec

NAME, PROBE = "tokenloom", "tokenloom_probe"


class Paged(Fallback):
    impl = "transformers-paged"

    def plug_in(self, context: int) -> None:
        """Learns each layer's attention from a first pass. Raises if the model asks for what ours does not do."""
        self._attentions: list[Attention] = []
        self._context = context
        model, text = self.model, self.model.config.get_text_config()
        if "position_ids" not in inspect.signature(model.forward).parameters:
            raise ValueError("it takes no position_ids")
        if others := set(getattr(text, "layer_types", None) or []) - {"full_attention", "sliding_attention"}:
            raise ValueError(f"it has layers of type {min(others)}")
        no_rotary = torch.empty(context, 0, device=model.device)  # the model turns queries and keys itself
        windows: dict[Tensor, int] = {}  # by mask, since a config may have a window that the model never applies

        def make_mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Tensor:
            mask = torch.zeros(1, 1, 2, 2, device=model.device)
            if not use_vmap:  # which a rule of the model's own needs
                windows[mask] = local_size or 0
            return mask

        def note(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
            extras = [name for name in ("s_aux", "position_bias", "alibi") if options.get(name) is not None]
            if extras or (mask is not None and mask not in windows) or v.shape[3] > q.shape[3]:
                raise ValueError(f"its attention has {extras[0] if extras else 'a mask or a shape of its own'}")
            window, dim = windows.get(mask, options.get("sliding_window")), q.shape[3]
            scale, cap = options.get("scaling") or dim**-0.5, options.get("softcap") or 0
            self._attentions.append(Attention(q.shape[1], k.shape[1], dim, scale, window or 0, no_rotary, cap=cap))
            return q.transpose(1, 2)[..., : v.shape[3]].contiguous(), None

        AttentionInterface.register(PROBE, note)
        AttentionMaskInterface.register(PROBE, make_mask)
        self._use(PROBE)
        model(torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=False)
        if not self._attentions:
            raise ValueError("its attention cannot be replaced")
        self._use(NAME)  # under which no mask is made

    def kernel_cases(self) -> list[cases.Case]:
        """Give the uses of our attention that `plug_in` found, for the start-up check."""
        return [cases.Attend.of(attention) for attention in self._attentions]

    def attend_with(self, kernels: Kernels) -> None:
        """Take the kernels that passed the check. They decide the shape of a page."""
        self.kernels = kernels
        self.cache_specs = [attention_cache_spec(each, kernels, self._context) for each in self._attentions]

    def compile(self, buffer: BatchBuffer, caches: list[LayerCache]) -> Callable[[], Tensor]:
        return lambda: self._forward(buffer.trimmed(), caches)

    def _use(self, attention: str) -> None:
        for module in self.model.modules():
            if hasattr(module, "config"):
                module.config._attn_implementation = attention

    def _forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        layers = zip(caches, self._attentions, strict=True)

        def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
            heads = torch.cat([q, k, functional.pad(v, (0, q.shape[3] - v.shape[3]))], 1)[0].transpose(0, 1)
            qkv, (cache, attention) = heads.flatten(1).to(self.kernels.activation_dtype).contiguous(), next(layers)
            attended = self.kernels.attend(qkv, cache, batch, attention).unflatten(1, (-1, q.shape[3]))
            return attended[None, :, :, : v.shape[3]].to(q.dtype).contiguous(), None

        AttentionInterface.register(NAME, attend)
        is_token, rows = batch.token_ids != NO_TOKEN, batch.output_rows.long()
        ids, positions = (batch.token_ids * is_token).long()[None], batch.positions.long()[None]

        def stand_in(_table: Any, _ids: Any, embedded: Tensor) -> Tensor:
            """Not as inputs_embeds, since some models need the ids too, and every sequence of the step would suffer."""
            return (
                embedded if is_token.all() else embedded.where(is_token[:, None], batch.embeddings.to(embedded.dtype))
            )

        with self.model.get_input_embeddings().register_forward_hook(stand_in):
            output = self.model(input_ids=ids, position_ids=positions, use_cache=False, logits_to_keep=rows)
        logits: Tensor = output.logits[0].float().contiguous()
        return logits
