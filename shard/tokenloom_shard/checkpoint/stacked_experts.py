"""Experts that are stored stacked, with one tensor for a matmul of them all. The network sees them one by one.

A stack is first named like a linear layer, as `{experts}.gate_up_proj.weight`, `.bias` or `.weight_scale`, so that it
can be quantised like one. Each expert then gets a `View` of it, such as `{experts}.7.up_proj.weight`.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tokenloom_shard.checkpoint.tensor_files import Header
from tokenloom_text.files import read_json

# A stack is a bare parameter, so what would follow a dot in a layer's names follows an underscore.
_BARE_STACK = re.compile(r"(.+\.experts\.(?:gate_up|gate|up|down)_proj)(?:_(\w+))?")
_SUFFIXES = {
    None: "weight",
    "blocks": "weight",
    "scales": "weight_scale",
    "scale": "weight_scale",
    "scale_inv": "weight_scale_inv",
}
_STACK = re.compile(r"(.+\.experts)\.(gate_up_proj|gate_proj|up_proj|down_proj)\.(\w+)")
_NUMBERED = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


@dataclass(frozen=True)
class Stacking:
    """What the shapes cannot tell of a family's stacks."""

    renames: dict[str, str] = field(default_factory=dict)  # from parts of stored names to the family's own
    matmuls: dict[str, str] = field(default_factory=dict)  # its names for an expert's matmuls, if not the usual ones
    is_interleaved: bool = False  # whether the gate's outputs and the up projection's alternate


# transformers holds these under other names than their makers' files have, and a raw state dict has its names.
_MIXTRAL = Stacking(renames={".mlp.": ".block_sparse_moe."}, matmuls=_NUMBERED)
_GRANITE = Stacking(
    renames={
        ".block_sparse_moe.input_linear.": ".block_sparse_moe.experts.gate_up_proj.",
        ".block_sparse_moe.output_linear.": ".block_sparse_moe.experts.down_proj.",
        ".block_sparse_moe.router.weight": ".block_sparse_moe.router.layer.weight",
    }
)
STACKINGS = {
    "mixtral": _MIXTRAL,
    "minimax_m2": _MIXTRAL,
    "granitemoe": _GRANITE,
    "granitemoeshared": _GRANITE,
    "granitemoehybrid": _GRANITE,
    "lfm2_moe": Stacking(matmuls=_NUMBERED),
    "gpt_oss": Stacking(is_interleaved=True),
}


class View(NamedTuple):
    """Where one expert's weight or bias lies in a stack."""

    stack: str
    expert: int
    rows: range  # among the outputs of the stack's matmul
    shape: list[int]


def stacking_of(folder: Path) -> Stacking:
    model_type = read_json(folder / "config.json", required=False).get("model_type")
    return STACKINGS.get(str(model_type), Stacking())


def name_stacks(headers: dict[str, Header], stacking: Stacking) -> dict[str, Header]:
    """Name each stack's tensors as those of a linear layer, and mark the ones that are transposed."""
    named = {}
    for name, header in headers.items():
        for theirs, ours in stacking.renames.items():
            name = name.replace(theirs, ours)
        if bare := _BARE_STACK.fullmatch(name):
            module, suffix = bare.groups()
            name = f"{module}.{_SUFFIXES.get(suffix, suffix)}"
            if suffix == "blocks" and len(header.shape) == 4:  # a row's bytes are cut into blocks, in their order
                experts, outputs, num_blocks, block_bytes = header.shape
                header = header._replace(shape=[experts, outputs, num_blocks * block_bytes])
        named[name] = header

    for name, header in named.items():
        stack = _STACK.fullmatch(name)
        if stack and len(header.shape) == 3 and _are_transposed(stack[1], named):
            named[name] = header._replace(is_transposed=True)
    return named


def view_stacks(headers: dict[str, Header], stacking: Stacking) -> dict[str, View]:
    """Give every expert's tensors, under the names that they would have if they were stored one by one."""
    views = {}
    for name, header in headers.items():
        stack = _STACK.fullmatch(name)
        if not stack or len(header.shape) != {"weight": 3, "bias": 2}.get(stack[3]):
            continue
        experts, stacked_matmul, kind = stack.groups()
        outputs, *inputs = expert_shape(header)
        for matmul, rows in _unfuse(stacked_matmul, range(outputs), stacking).items():
            own_name = f"{stacking.matmuls.get(matmul, matmul)}.{kind}"
            for expert in range(header.shape[0]):
                views[f"{experts}.{expert}.{own_name}"] = View(name, expert, rows, [len(rows), *inputs])
    return views


def expert_shape(stack: Header) -> list[int]:
    """Give the shape of one expert's part of a stack, with the outputs first."""
    return stack.shape[:0:-1] if stack.is_transposed else stack.shape[1:]


def _unfuse(matmul: str, outputs: range, stacking: Stacking) -> dict[str, range]:
    if matmul != "gate_up_proj":
        return {matmul: outputs}
    if stacking.is_interleaved:
        return {"gate_proj": outputs[0::2], "up_proj": outputs[1::2]}
    half = len(outputs) // 2
    return {"gate_proj": outputs[:half], "up_proj": outputs[half:]}


def _are_transposed(experts: str, headers: dict[str, Header]) -> bool:
    """Say whether a layer's stacks have their inputs first. One matrix may be square, but the two together tell.

    The outputs of both multiply to twice what their inputs do, and packing codes only makes the inputs fewer.
    """
    gate_up = headers.get(f"{experts}.gate_up_proj.weight")
    down = headers.get(f"{experts}.down_proj.weight")
    if not (gate_up and down and len(gate_up.shape) == len(down.shape) == 3):
        return False
    return gate_up.shape[1] * down.shape[1] < gate_up.shape[2] * down.shape[2]
