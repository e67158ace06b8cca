"""The one decoder."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tokenloom_proto.errors import InvalidRequest
from tokenloom_shard.checkpoint.split import split
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.reference import Attention, Experts, Features, Gate, LowRank, Site, Weight
from tokenloom_shard.model.native import NativeNetwork
from tokenloom_shard.scheduler.sequence import Sequence


@dataclass(frozen=True)
class Mlp:
    gate_up: Weight
    down: Weight


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Weight
    attention: Attention
    out: Weight
    attention_post_norm: Tensor | None
    mlp_norm: Tensor
    mlp: Mlp | Experts
    mlp_post_norm: Tensor | None


class Decoder(NativeNetwork):
    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        k, config, epsilon = self.kernels, self.config, self.config.rms_norm_eps
        scale = config.embedding_multiplier  # of the next update
        token_scale = config.hidden_size**0.5 if config.family.is_gemma else scale
        x = self._add_up(k.embed(batch.token_ids, self.embedding, self._share.vocabulary.start, token_scale))
        update, adapters, sites = batch.embeddings, batch.adapters, itertools.count()
        live_rows, live_outputs = batch.count("tokens"), batch.count("outputs")

        def adapted() -> LowRank | None:
            """For the next of `sites`."""
            return (
                self.slots.low_rank(next(sites), adapters, batch.count("adapted"))
                if self.slots and batch.may_adapt
                else None
            )

        def settled(partial: Tensor, post_norm: Tensor | None) -> Tensor:
            whole = self._add_up(partial)
            return whole if post_norm is None else k.norm(whole, None, post_norm, epsilon)

        for index, layer in enumerate(self.layers):
            qkv = k.linear(k.norm(x, update, layer.attention_norm, epsilon, scale), layer.qkv, adapted())
            attended = k.attend(qkv, caches[index % len(caches)], batch, layer.attention)
            if layer is self.layers[-1]:  # the other rows have now left all that later tokens need
                x, attended = k.take_rows(x, batch.output_rows), k.take_rows(attended, batch.output_rows)
                adapters, live_rows = batch.output_adapters, live_outputs
            update = settled(k.linear(attended, layer.out, adapted()), layer.attention_post_norm)
            scale = config.residual_multiplier
            update = k.norm(x, update, layer.mlp_norm, epsilon, scale)
            if isinstance(layer.mlp, Experts):
                update = k.experts(update, layer.mlp, live_rows)
            else:
                update = k.linear(k.gated(update, layer.mlp.gate_up, adapted(), self._gate), layer.mlp.down, adapted())
            update = settled(update, layer.mlp_post_norm)
        return k.norm(x, update, self.final_norm, epsilon, scale)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.kernels.logits(hidden, self.head, self.config.final_logit_softcapping)
        if self.config.logits_scaling != 1:
            logits /= self.config.logits_scaling
        return self.group.join_columns(logits, self._vocabulary_widths)

    def prepare(self, sequence: Sequence) -> None:
        rope, has_offsets = self.config.ropes["full_attention"], any(s.offsets for s in sequence.request.embeddings)
        if has_offsets and not rope.mrope_section:
            raise InvalidRequest("are for a model that places tokens in three dimensions", "embeddings.offsets")
        if any(max(span.offsets, default=0) >= self.context for span in sequence.request.embeddings):
            raise InvalidRequest(f"must be below the context of {self.context}", "embeddings.offsets")
        if not self.config.is_causal:
            sequence.wholes = [range(sequence.num_prompt)]
        most = sequence.num_prompt + sequence.max_new_tokens
        if rope.rope_type == "longrope" and most > rope.original_max_position_embeddings:
            sequence.long_after = rope.original_max_position_embeddings
        is_plain = not has_offsets and not sequence.wholes and sequence.long_after > most
        # A long video takes more positions than tokens.
        if not is_plain and (room := self.context - int(sequence.lay_out()[0, -1])) < sequence.max_new_tokens:
            if room <= sequence.num_generated:
                raise InvalidRequest(f"place tokens past the context of {self.context}", "embeddings.offsets")
            sequence.max_new_tokens = room

    def sites(self) -> list[Site]:
        if self.config.pooling:  # adapters are for models that generate
            return []
        return [site for i in range(len(self.layers)) for site in self._sites(i, f"model.layers.{i}")]

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        config, shape = self.config, cases.WeightShape.of
        yield cases.Embed(shape(self.embedding))
        yield cases.Norm(config.hidden_size, "first")
        yield cases.Norm(config.hidden_size)
        if config.family.has_post_norms:
            yield cases.Norm(config.hidden_size, "post")
        for layer in self.layers:
            matmuls = [cases.Matmul(shape(layer.qkv)), cases.Matmul(shape(layer.out))]
            if isinstance(layer.mlp, Experts):
                yield cases.Matmul(shape(layer.mlp.router), "logits")
                yield cases.Mixture.of(layer.mlp)
            else:
                matmuls.append(cases.Matmul(shape(layer.mlp.gate_up), "gated", self._gate))
                matmuls.append(cases.Matmul(shape(layer.mlp.down)))
            yield from matmuls
            if has_adapters:
                yield from (replace(matmul, has_adapters=True) for matmul in matmuls)
        if not config.pooling:
            yield cases.Matmul(shape(self.head), "logits", cap=config.final_logit_softcapping)
            yield cases.Logsumexp(config.vocab_size)
            yield cases.Draw(config.vocab_size)
        yield from super().kernel_cases(has_adapters)

    def _load(self) -> None:
        config, checkpoint = self.config, self._checkpoint
        self._gate: Gate = "gelu" if config.hidden_act.startswith("gelu") else "silu"
        self._vocabulary_widths = [len(share.vocabulary) for share in split(config, self.group.size)]
        self.layers = [self._load_layer(i, f"layers.{i}") for i in range(config.num_hidden_layers)]
        self.final_norm = self._gains("norm")
        # As in transformers, tied tables may be stored under either name, and are not tied if both are and differ.
        names = ["embed_tokens.weight", "lm_head.weight"][: 1 if config.pooling else 2]
        if (
            config.tie_word_embeddings or config.has_media_encoders
        ):  # with towers, two levels of the config may each say so
            names = [name for name in names if name in checkpoint.unread] or names
        first, *others = map(self._table, names)
        self.head = self.embedding = self._embedding(names[0])
        if others and not (config.tie_word_embeddings and checkpoint.read(*others[0]).equal(checkpoint.read(*first))):
            self.head = self.kernels.pack(checkpoint.read_linear(others))
        checkpoint.check_all_read(
            lambda name: (
                name.startswith(("lm_head.", "score."))
                or ".inv_freq" in name
                or (config.has_media_encoders and not name.startswith("layers."))
            )
        )

    def _load_layer(self, index: int, prefix: str) -> Layer:
        config, family, k, (qkv, out, *mlp) = self.config, self.config.family, self.kernels, self._sites(index, prefix)
        attention = self._by_layer[index]
        if family.has_head_norm:
            gains = [self._gains(f"{prefix}.self_attn.{name}_norm", config.head_dim) for name in "qk"]
            attention = replace(attention, head_norm=torch.stack(gains))
        second_norm, has_post_norms = self._gains(f"{prefix}.post_attention_layernorm"), family.has_post_norms
        return Layer(
            self._gains(f"{prefix}.input_layernorm"),
            k.pack(*self._by_outputs(qkv.modules, config.attention_bias or family.has_qkv_bias)),
            attention,
            k.pack(*self._by_inputs(min(out.modules), out.inputs, config.attention_bias)),
            second_norm if has_post_norms else None,
            self._gains(f"{prefix}.pre_feedforward_layernorm") if has_post_norms else second_norm,
            self._load_mlp(*mlp) if mlp else self._load_experts(prefix),
            self._gains(f"{prefix}.post_feedforward_layernorm") if has_post_norms else None,
        )

    def _load_mlp(self, gate_up: Site, down: Site) -> Mlp:
        return Mlp(
            self.kernels.pack_gated(*self._by_outputs(gate_up.modules, self.config.mlp_bias)),
            self.kernels.pack(*self._by_inputs(min(down.modules), down.inputs, self.config.mlp_bias)),
        )

    def _load_experts(self, prefix: str) -> Experts:
        """Every rank has a part of every expert, so ranks share the work evenly whichever are chosen."""
        config, k, (block, gate, up, down) = self.config, self.kernels, self.config.family.expert_names
        count, inner = config.num_local_experts, (config.moe_intermediate_size, self._share.expert_inner)
        names = [f"{prefix}.{block}.experts.{i}" for i in range(count)]
        ups_alike, downs_alike = (
            self._checkpoint.are_alike([f"{name}.{part}.weight" for name in names for part in parts])
            for parts in ([gate, up], [down])
        )
        gate_ups = (self._by_outputs({f"{n}.{gate}": inner, f"{n}.{up}": inner}, False, ups_alike)[0] for n in names)
        downs = (self._by_inputs(f"{name}.{down}", inner, False, downs_alike)[0] for name in names)
        return Experts(
            k.pack(self._checkpoint.read(f"{prefix}.{block}.gate.weight", (count, config.hidden_size))),
            k.pack_experts(gate_ups, count, is_gated=True),
            k.pack_experts(downs, count, is_gated=False),
            self._gate,
            config.num_experts_per_tok,
            config.norm_topk_prob,
        )

    def _gains(self, name: str, size: int = 0) -> Tensor:
        return self._vector(f"{name}.weight", size) + self.config.family.is_gemma

    def _sites(self, index: int, prefix: str) -> list[Site]:
        """A layer's products, in the order in which they run. Experts are not among them."""
        attention, mlp, size = f"{prefix}.self_attn", f"{prefix}.mlp", self.config.hidden_size
        hidden, queries, keys, inner = (size, range(size)), self._queries, self._keys, self._inner
        qkv: dict[str, Features] = {
            f"{attention}.q_proj": queries,
            f"{attention}.k_proj": keys,
            f"{attention}.v_proj": keys,
        }
        gate_up: dict[str, Features] = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        if self.config.family.is_fused:
            qkv = {f"{attention}.qkv_proj": _fused(queries, keys, keys)}
            gate_up = {f"{mlp}.gate_up_proj": _fused(inner, inner)}
        sites = [Site(qkv, hidden), Site({f"{attention}.o_proj": hidden}, queries)]
        if not self.config.has_experts(index):
            sites += [Site(gate_up, hidden, is_gated=True), Site({f"{mlp}.down_proj": hidden}, inner)]
        return sites


def _fused(*parts: tuple[int, range]) -> Features:
    """The outputs of layers that are stored as one."""
    *starts, total = itertools.accumulate((count for count, _ in parts), initial=0)
    return (
        total,
        *(range(first + ours.start, first + ours.stop) for first, (_, ours) in zip(starts, parts, strict=True)),
    )
