"""Describes a mixture of experts to the C kernels."""

from ctypes import Structure, c_double, c_int64, c_void_p

from torch import Tensor

from tokenloom_shard.kernels.cpu.abi import Op, address_of, fields, matrix
from tokenloom_shard.kernels.cpu.matmuls import CpuMatmuls
from tokenloom_shard.kernels.operands.experts import Experts
from tokenloom_shard.kernels.operands.weights import IDENTITY, Weight


class _Routing(Structure):
    """Mirrors `routing` in c/routing.h."""

    _fields_ = (
        *fields(c_int64, "num_experts num_chosen normalizes is_sigmoid num_groups num_chosen_groups num_terms"),
        ("epsilon", c_double),
        *fields(c_void_p, "correction_bias scales"),
    )


class _Mixture(Structure):
    """Mirrors `mixture` in c/experts.h."""

    _fields_ = (
        ("routing", _Routing),
        *fields(Op, "up down gate"),
        ("capacity", c_int64),
        *fields(c_void_p, "chosen places shares choices"),
    )


class CpuExperts(CpuMatmuls):
    """Calls the kernel of `c/experts.h`."""

    def unrounded_logits(self, x: Tensor, weight: Weight) -> Tensor:
        return self.logits(x, weight)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts, live_rows: Tensor | None = None) -> Tensor:
        assert scores.shape == (len(x), experts.routing.num_terms * experts.count)
        y = self._new(x, x.shape[1])
        gathered = self._new(x, x.shape[1])  # the inputs of the experts that are running
        gate = None
        if experts.gate:
            gate = self._prepare_matmul(gathered, experts.gate.of_expert(0), experts.gate_activation)
        up = self._prepare_matmul(gathered, experts.up.of_expert(0), IDENTITY if gate else experts.activation)
        down = self._prepare_matmul(up.y, experts.down.of_expert(0))
        chosen, places, shares, choices = (self._new(x, experts.routing.num_chosen) for _ in range(4))
        mixture = _Mixture(
            routing=_describe_routing(experts),
            up=up.op,
            down=down.op,
            gate=gate.op if gate else Op(),
            capacity=len(x),
            chosen=chosen.data_ptr(),
            places=places.data_ptr(),
            shares=shares.data_ptr(),
            choices=choices.data_ptr(),
        )
        self._run(y, Op(self._kernel("experts"), x=matrix(x), y=matrix(y), z=matrix(scores)), mixture)
        return y


def _describe_routing(experts: Experts) -> _Routing:
    routing = experts.routing
    return _Routing(
        num_experts=experts.count,
        num_chosen=routing.num_chosen,
        normalizes=routing.normalizes,
        is_sigmoid=routing.scoring == "sigmoid",
        num_groups=routing.num_groups,
        num_chosen_groups=routing.num_chosen_groups,
        num_terms=routing.num_terms,
        epsilon=routing.epsilon,
        correction_bias=address_of(experts.correction_bias),
        scales=address_of(experts.scales),
    )
