"""Launches the Triton kernels that make up a mixture of experts."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tokenloom_shard.kernels import tiles
from tokenloom_shard.kernels.gpu.base import row_shape
from tokenloom_shard.kernels.gpu.matmuls import TritonMatmuls, activation_constants, in_stored_order
from tokenloom_shard.kernels.operands.experts import Experts
from tokenloom_shard.kernels.operands.weights import IDENTITY, Activation, Weight
from tokenloom_shard.kernels.triton import experts as mixture


class TritonExperts(TritonMatmuls):
    """Launches the kernels of `triton/experts.py`."""

    def unrounded_logits(self, x: Tensor, weight: Weight) -> Tensor:
        return self.logits(x, weight)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, live_rows: Tensor | None = None) -> Tensor:
        if live_rows is None:
            live_rows = x.new_full((), len(x), dtype=torch.int32)
        chosen, shares = self._route(scores, experts, live_rows)
        spans = chosen.new_empty((experts.count, 2))
        places = torch.empty_like(chosen)
        sources = torch.empty_like(chosen)
        self.launch(
            mixture.sort_choices,
            (len(spans),),
            chosen=chosen,
            num_choices=len(chosen),
            spans=spans,
            places=places,
            sources=sources,
            NUM_CHOSEN=experts.routing.num_chosen,
        )
        if experts.gate:
            gates = self._matmul_experts(x, sources, spans, experts.gate, experts.gate_activation)
            inner = self.gate_rows(self._matmul_experts(x, sources, spans, experts.up), gates, "identity")
        else:
            inner = self._matmul_experts(x, sources, spans, experts.up, experts.activation)
        results = self._matmul_experts(inner, None, spans, experts.down)
        y = torch.empty_like(x)
        self.launch(
            mixture.mix,
            (len(x), cdiv(x.shape[1], mixture.MIX_BLOCK.value)),
            results=results,
            live_rows=live_rows,
            places=places,
            shares=shares,
            y=y,
            width=x.shape[1],
            NUM_CHOSEN=experts.routing.num_chosen,
        )
        return y

    def _route(self, scores: Tensor, experts: Experts, live_rows: Tensor) -> tuple[Tensor, Tensor]:
        """Give each row's experts and their shares, row after row."""
        routing = experts.routing
        assert scores.shape[1] == routing.num_terms * experts.count
        chosen = scores.new_empty(len(scores) * routing.num_chosen, dtype=torch.int32)
        shares = scores.new_empty(len(chosen))
        self.launch(
            mixture.route,
            (len(scores),),
            scores=scores,
            correction_bias=experts.correction_bias,
            scales=experts.scales,
            live_rows=live_rows,
            chosen=chosen,
            shares=shares,
            NUM_CHOSEN=routing.num_chosen,
            NORMALIZES=routing.normalizes,
            IS_SIGMOID=routing.scoring == "sigmoid",
            EPSILON=float(routing.epsilon),
            NUM_GROUPS=routing.num_groups,
            NUM_CHOSEN_GROUPS=routing.num_chosen_groups,
            NUM_TERMS=routing.num_terms,
            **row_shape(experts.count),
        )
        return chosen, shares

    def _matmul_experts(
        self, x: Tensor, sources: Tensor | None, spans: Tensor, weight: Weight, activation: Activation = IDENTITY
    ) -> Tensor:
        """Give a row for each choice, sorted by expert. `sources` names its row of `x`, unless `x` is sorted too."""
        num_experts, num_columns, _ = weight.data.shape
        num_choices = len(x if sources is None else sources)
        y = x.new_empty((num_choices, weight.outputs))
        tile = tiles.choose_tile(num_choices / num_experts, num_columns, self._fits_largest_tile)
        num_tiles = tiles.most_expert_tiles(num_choices, num_experts, tile.ROWS)
        self.launch(
            mixture.multiply_experts,
            (num_tiles * cdiv(num_columns, tile.COLUMNS),),
            sources=sources,
            spans=spans,
            bias=weight.bias,
            num_tiles=num_tiles,
            num_columns=num_columns,
            y=y,
            num_outputs=weight.outputs,
            EXPERTS=num_experts,
            PADDED_EXPERTS=next_power_of_2(num_experts),
            **activation_constants(activation),
            **self._summing_arguments(in_stored_order(x, weight), weight, tile),
        )
        return y
