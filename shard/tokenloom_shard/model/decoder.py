"""The one decoder, which runs every generating family. What differs between them is in `mixers/` and `mlps/`."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.adapters.site import Site
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.checkpoint.split import split_evenly
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands import Weight
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.layouts import decoder_layout
from tokenloom_shard.model.loader import WeightLoader, tensors_of
from tokenloom_shard.model.mixers.base import Mixer
from tokenloom_shard.model.mlps.base import Mlp
from tokenloom_shard.model.native import NativeNetwork
from tokenloom_shard.scheduler.transcript import PromptLayout

EMBEDDING = "embed_tokens.weight"
LM_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class DecoderLayer:
    """A mixer and an MLP, each with the gains of an RMS norm of its input, and in some families of its output."""

    mixer_norm: Tensor
    mixer: Mixer
    mixer_post_norm: Tensor | None
    mlp_norm: Tensor
    mlp: Mlp
    mlp_post_norm: Tensor | None

    def norms(self) -> list[Tensor]:
        norms = (self.mixer_norm, self.mixer_post_norm, self.mlp_norm, self.mlp_post_norm)
        return [gains for gains in norms if gains is not None]


class Decoder(NativeNetwork):
    """A stack of pre-norm layers between an embedding and an LM head. It does not know which kinds of layer exist."""

    layers: list[DecoderLayer]
    final_norm: Tensor
    embedding: Weight
    lm_head: Weight  # the embedding itself, if the two are tied or the model does not generate

    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        """Each update joins the residual stream within the next norm, which saves a kernel.

        `x` is reused for every activation, because the C kernels hand a buffer on as soon as no variable holds it.
        """
        kernels = self.kernels
        epsilon = self.config.rms_norm_eps
        context = ForwardContext.for_tokens(kernels, batch, self.slots)
        residual = self._embed(batch.token_ids)
        x = batch.embeddings  # the first update: zeros, or what stands in for a token
        scale = self.config.embedding_multiplier

        for layer, cache in zip(self.layers, itertools.cycle(caches)):  # one cache serves all, if it is not causal
            x = kernels.norm(residual, x, layer.mixer_norm, epsilon, scale)
            x = layer.mixer.mix(x, cache, context)
            if layer is self.layers[-1]:  # the other rows have now left in the caches all that later tokens need
                residual = kernels.take_rows(residual, batch.output_rows)
                x = kernels.take_rows(x, batch.output_rows)
                context = context.for_outputs()
            x = layer.mixer.project(x, context)
            x = self._finish_update(x, layer.mixer_post_norm)
            scale = self.config.residual_multiplier

            x = kernels.norm(residual, x, layer.mlp_norm, epsilon, scale)
            x = layer.mlp.forward(x, context)
            x = self._finish_update(x, layer.mlp_post_norm)
        return kernels.norm(residual, x, self.final_norm, epsilon, scale)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.kernels.logits(hidden, self.lm_head, self.config.final_logit_softcapping)
        if self.config.logits_scaling != 1:
            logits /= self.config.logits_scaling
        return self.group.gather_columns(logits, self._vocabulary_widths)

    def lay_out(self, request: pb.Sequence, max_new_tokens: int) -> PromptLayout:
        return decoder_layout(request, max_new_tokens, self.config, self.context_length)

    def sites(self) -> list[Site]:
        if self.config.pooling:  # adapters are for models that generate
            return []
        return [site for sublayer in self.blueprint.sublayers() for site in sublayer.adapter_sites()]

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        config = self.config
        yield cases.Embed(cases.WeightShape.of(self.embedding))
        yield cases.Norm(config.hidden_size, "first")
        yield cases.Norm(config.hidden_size)
        if config.family.names.mixer_post_norm or config.family.names.mlp_post_norm:
            yield cases.Norm(config.hidden_size, "post")
        yield from super().kernel_cases(has_adapters)
        if not config.pooling:
            yield cases.Matmul(cases.WeightShape.of(self.lm_head), "logits", cap=config.final_logit_softcapping)
            yield cases.Logsumexp(config.vocab_size)
            yield cases.Draw(config.vocab_size)

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        for layer in self.layers:
            yield from layer.norms()
        yield self.final_norm
        yield from tensors_of(self.embedding)
        yield from tensors_of(self.lm_head)

    def _embed(self, token_ids: Tensor) -> Tensor:
        config = self.config
        scale = config.hidden_size**0.5 if config.family.scales_embeddings else config.embedding_multiplier
        return self._all_reduce(self.kernels.embed(token_ids, self.embedding, self.blueprint.vocabulary.start, scale))

    def _finish_update(self, term: Tensor, post_norm: Tensor | None) -> Tensor:
        """Turn this rank's term of a sublayer's output into the update of the residual stream."""
        update = self._all_reduce(term)
        if post_norm is None:
            return update
        return self.kernels.norm(update, None, post_norm, self.config.rms_norm_eps)

    def _load(self, loader: WeightLoader) -> None:
        config = self.config
        halves = zip(self.blueprint.mixers, self.blueprint.mlps, strict=True)
        self.layers = [self._load_layer(mixer, mlp, loader) for mixer, mlp in halves]
        self.final_norm = loader.gains("norm", config.hidden_size)
        self._load_tables(loader.checkpoint)
        num_ranks = self.group.size
        self._vocabulary_widths = [split_evenly(config.vocab_size, rank, num_ranks).size for rank in range(num_ranks)]
        loader.checkpoint.check_all_read(self._may_stay_unread)

    def _load_layer(self, mixer: Mixer, mlp: Mlp, loader: WeightLoader) -> DecoderLayer:
        def gains(norm: str) -> Tensor:
            return loader.gains(mixer.layer.name(norm), self.config.hidden_size)

        names = self.config.family.names
        layer = DecoderLayer(
            mixer_norm=gains(names.mixer_norm),
            mixer=mixer,
            mixer_post_norm=gains(names.mixer_post_norm) if names.mixer_post_norm else None,
            mlp_norm=gains(names.mlp_norm),
            mlp=mlp,
            mlp_post_norm=gains(names.mlp_post_norm) if names.mlp_post_norm else None,
        )
        mixer.load(loader)
        mlp.load(loader)
        return layer

    def _load_tables(self, checkpoint: Checkpoint) -> None:
        """As in transformers, tied tables may be stored under either name, and are not tied if both are and differ."""
        config = self.config
        names = [EMBEDDING] if config.pooling else [EMBEDDING, LM_HEAD]
        # With media encoders, either of two levels of the config may say that they are tied.
        if config.tie_word_embeddings or config.has_media_encoders:
            names = [name for name in names if name in checkpoint.unread] or names
        self.embedding = self._load_embedding(names[0], checkpoint)
        if len(names) == 1 or (config.tie_word_embeddings and self._has_equal_tables(checkpoint)):
            self.lm_head = self.embedding
        else:
            self.lm_head = self.kernels.pack(checkpoint.read_linear([self._our_rows(LM_HEAD)]))

    def _has_equal_tables(self, checkpoint: Checkpoint) -> bool:
        lm_head = checkpoint.read(*self._our_rows(LM_HEAD))
        return lm_head.equal(checkpoint.read(*self._our_rows(EMBEDDING)))

    def _may_stay_unread(self, name: str) -> bool:
        is_other_head = name.startswith(("lm_head.", "score."))
        is_rope_buffer = ".inv_freq" in name
        is_for_media = self.config.has_media_encoders and not name.startswith("layers.")
        return is_other_head or is_rope_buffer or is_for_media
