"""The one decoder, which runs every generating family. What differs between them is in `mixers/` and `mlps/`."""

import re
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.adapters.site import Site
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.checkpoint.split import split_evenly
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.cases.rows import Add
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands.weights import Activation, Weight
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.layer import Layer
from tokenloom_shard.model.layouts import decoder_layout
from tokenloom_shard.model.loader import WeightLoader, tensors_of
from tokenloom_shard.model.native import NativeNetwork
from tokenloom_shard.model.stack import Stack
from tokenloom_shard.scheduler.transcript import PromptLayout

LM_HEAD = "lm_head.weight"


class Decoder(NativeNetwork):
    """A stack of layers between an embedding and an LM head."""

    stack: Stack
    embedding: Weight
    lm_head: Weight  # the embedding itself, if the two are tied or the model does not generate

    @property
    def layers(self) -> list[Layer]:
        return self.blueprint.layers

    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        context = ForwardContext.for_tokens(self.kernels, self.group, batch, self.slots)
        stand_ins = batch.embeddings[:, : self.config.hidden_size]  # zeros for the tokens that have an id
        if self.config.hidden_size_per_layer_input:  # they need a copy of their own, since the stream changes in place
            context = replace(context, embedded=self.kernels.add(self.embed(context), stand_ins))
        return self.stack.forward(self.embed(context), stand_ins, caches, context)

    def forward_head(self, batch: Batch, cache: LayerCache) -> Tensor:
        """Run the prediction head, on a batch whose `embeddings` are the states that it goes on from."""
        assert self.blueprint.prediction_head
        context = ForwardContext.for_tokens(self.kernels, self.group, batch)
        return self.blueprint.prediction_head.forward(self.embed(context), batch.embeddings, cache, context)

    def embed(self, context: ForwardContext) -> Tensor:
        """Give the embeddings of the batch's tokens, in float32."""
        config = self.config
        scale = config.hidden_size**0.5 if config.family.scales_embeddings else config.embedding_multiplier
        ours = self.kernels.embed(context.batch.token_ids, self.embedding, self.blueprint.vocabulary.start, scale)
        return context.all_reduce(ours)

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
        if config.hidden_size_per_layer_input:
            yield Add(config.hidden_size, "first")
        yield from self.stack.kernel_cases()
        yield from super().kernel_cases(has_adapters)
        if self.blueprint.prediction_head:
            yield from self.blueprint.prediction_head.kernel_cases()
        if not config.pooling:
            cap = Activation.soft_cap(config.final_logit_softcapping)
            yield cases.Matmul(cases.WeightShape.of(self.lm_head), cap, is_logits=True)
            yield cases.Logsumexp(config.vocab_size)
            yield cases.Draw(config.vocab_size)

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        yield from self.stack.tensors()
        if self.blueprint.prediction_head:
            yield from self.blueprint.prediction_head.tensors()
        yield from tensors_of(self.embedding)
        yield from tensors_of(self.lm_head)

    @property
    def _embedding_name(self) -> str:
        return f"{self.config.family.names.embedding}.weight"

    def _load(self, loader: WeightLoader) -> None:
        config = self.config
        self._load_tables(loader)  # first, since packing one takes twice its size in temporaries
        self.stack = Stack(self.blueprint.layers, config.family.names.final_norm, loader)
        if self.blueprint.prediction_head:
            self.blueprint.prediction_head.load(loader)
        num_ranks = self.group.size
        self._vocabulary_widths = [split_evenly(config.vocab_size, rank, num_ranks).size for rank in range(num_ranks)]
        loader.check_all_read(self._may_stay_unread)

    def _load_tables(self, loader: WeightLoader) -> None:
        """As in transformers, tied tables may be stored under either name, and are not tied if both are and differ."""
        config = self.config
        checkpoint = loader.checkpoint
        names = [self._embedding_name] if config.pooling else [self._embedding_name, LM_HEAD]
        # With media encoders, either of two levels of the config may say that they are tied.
        if config.tie_word_embeddings or config.has_media_encoders:
            names = [name for name in names if name in checkpoint.unread] or names
        self.embedding = loader.table(self._our_rows(names[0]))
        if len(names) == 1 or (config.tie_word_embeddings and self._has_equal_tables(checkpoint)):
            self.lm_head = self.embedding
        else:
            self.lm_head = loader.packed(self._load_lm_head)

    def _load_lm_head(self, loader: WeightLoader) -> Weight:
        return self.kernels.pack(loader.checkpoint.read_linear([self._our_rows(LM_HEAD)]))

    def _has_equal_tables(self, checkpoint: Checkpoint) -> bool:
        lm_head = checkpoint.read(*self._our_rows(LM_HEAD))
        return lm_head.equal(checkpoint.read(*self._our_rows(self._embedding_name)))

    def _may_stay_unread(self, name: str) -> bool:
        is_other_head = name.startswith(("lm_head.", "score."))
        is_rope_buffer = ".inv_freq" in name
        is_for_media = self.config.has_media_encoders and not name.startswith("layers.")
        return is_other_head or is_rope_buffer or is_for_media or self._is_for_prediction(name) or self._is_spare(name)

    def _is_for_prediction(self, name: str) -> bool:
        """Say whether a tensor belongs to a multi-token prediction head, which some store as one more layer."""
        config = self.config
        layer = re.match(r"layers\.(\d+)\.", name)
        is_later_layer = layer is not None and int(layer[1]) >= config.num_hidden_layers
        return name.startswith("mtp.") or (is_later_layer and config.family.prediction.follows_last_layer)

    def _is_spare(self, name: str) -> bool:
        pattern = self.config.family.names.spare
        return pattern is not None and re.search(pattern, name) is not None
