"""Undoes what llama.cpp's converter does to tensors, which keep their GGUF names here.

Each step changes a dictionary of views in place, and passes over the tensors that a block lacks.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.family import Family, Values
from tokenloom_shard.checkpoint.gguf.views import View, computed, join, unpermute_rotary

Tensors = dict[str, View]

# In these architectures, the rows of queries and keys are reordered so that rotated pairs are neighbours.
_INTERLEAVED = (
    "llama",
    "mistral3",
    "smollm3",
    "granite",
    "granitemoe",
    "granitehybrid",
    "nemotron_h",
    "nemotron_h_moe",
)
_KINDS = ("weight", "bias")


class Model(NamedTuple):
    architecture: str
    family: Family
    config: Values  # its config.json


def restore_outer(tensors: Tensors, model: Model) -> None:
    """Restore the tensors that are in no block."""
    _lower_gains(tensors, model)
    for name in ("token_types.weight", "cls.output.weight"):
        _change(tensors, name, _as_matrix)


def restore_block(block: Tensors, model: Model) -> None:
    """Restore the tensors of one block, which are named as within it."""
    _lower_gains(block, model)
    if "attn_output.weight" in block:
        _restore_attention(block, model)
    if "ssm_out.weight" in block and "delta_rule" in model.family.mixers.values():
        _restore_delta_rule(block, model)
    _restore_recurrence(block)
    _restore_mlps(block, model.family)


def _lower_gains(tensors: Tensors, model: Model) -> None:
    """The file has added the family's offset to the gains of every norm that has one."""
    if offset := model.family.gain_offset:
        for name in tensors:
            if name.endswith("norm.weight") and name != "ssm_norm.weight":
                tensors[name] = tensors[name].map(lambda gains: gains - offset)


def _restore_attention(block: Tensors, model: Model) -> None:
    config = model.config
    family = model.family
    if "latent_attention" in family.mixers.values():
        _join_latent_projections(block, config)
        return
    if len(family.names.qkv) == 1:
        _join(block, ["attn_q", "attn_k", "attn_v"], "attn_qkv")
        return
    if "attn_qkv.weight" in block:
        queries = block["attn_output.weight"].shape[-1] * (2 if family.attention.has_output_gate else 1)
        keys = (block["attn_qkv.weight"].shape[0] - queries) // 2
        _split(block, "attn_qkv", {"attn_q": queries, "attn_k": keys}, rest="attn_v")
    if model.architecture in _INTERLEAVED:
        num_heads = config["num_attention_heads"]
        num_kv_heads = config.get("num_key_value_heads") or num_heads
        for kind in _KINDS:
            _change(block, f"attn_q.{kind}", lambda view: unpermute_rotary(view, num_heads))
            _change(block, f"attn_k.{kind}", lambda view: unpermute_rotary(view, num_kv_heads))


def _join_latent_projections(block: Tensors, config: Values) -> None:
    """The matrix that makes keys and values of a latent is stored as a stack of heads for each, the keys' transposed.

    Older files have it whole, and some have both forms.
    """
    if "attn_k_b.weight" not in block or "attn_v_b.weight" not in block:
        return
    num_heads = config["num_attention_heads"]
    rank = config["kv_lora_rank"]
    keys = block.pop("attn_k_b.weight").reshape(num_heads, rank, -1)
    values = block.pop("attn_v_b.weight").reshape(num_heads, -1, rank)
    shape = (num_heads * (keys.shape[2] + values.shape[1]), rank)
    joined = computed(lambda keys, values: torch.cat([keys.mT, values], 1).flatten(0, 1), shape, keys, values)
    block.setdefault("attn_kv_b.weight", joined)


def _restore_delta_rule(block: Tensors, model: Model) -> None:
    config = model.config
    num_key_heads = config["linear_num_key_heads"]
    num_value_heads = config["linear_num_value_heads"]
    keys = num_key_heads * config["linear_key_head_dim"]
    values = num_value_heads * config["linear_value_head_dim"]
    widest = max(view.shape[0] for view in block.values())
    if block["ssm_out.weight"].shape[-1] != values or 2 * keys + values > widest:
        raise StartupError(f"The tensors beside {block['ssm_out.weight'].name} do not fit the file's `ssm` sizes")
    _split(block, "attn_qkv_gate", {"attn_qkv": 2 * keys + values}, rest="attn_gate")
    if model.family.recurrent.groups_projections:
        _group_projections(block, [keys, keys, values, values], num_key_heads)
        return

    _split(block, "ssm_beta_alpha", {"ssm_beta": num_value_heads}, rest="ssm_alpha")
    heads = _value_head_order(num_key_heads, num_value_heads, 1)
    channels = _value_head_order(num_key_heads, num_value_heads, config["linear_value_head_dim"])
    qkv = torch.cat([torch.arange(2 * keys), 2 * keys + channels])
    orders = {
        "attn_qkv.weight": qkv,
        "ssm_conv1d.weight": qkv,
        "attn_gate.weight": channels,
        **dict.fromkeys(["ssm_beta.weight", "ssm_alpha.weight", "ssm_a", "ssm_dt.bias"], heads),
    }
    for name in orders.keys() & block.keys():
        block[name] = _reorder(block[name], orders[name])
    block["ssm_out.weight"] = block["ssm_out.weight"].columns(channels)


def _value_head_order(num_key_heads: int, num_value_heads: int, head_dim: int) -> Tensor:
    """Qwen 3.5's files have the first value head of every key head, then the second of each, and so on."""
    return torch.arange(num_value_heads * head_dim).view(-1, num_key_heads, head_dim).transpose(0, 1).flatten()


def _group_projections(block: Tensors, widths: list[int], num_key_heads: int) -> None:
    """Qwen3-Next has one matrix, with each key head's queries, keys, values and gates together, as older files do."""
    if "attn_qkv.weight" not in block or "attn_gate.weight" not in block:
        return
    joined = join([block.pop("attn_qkv.weight"), block.pop("attn_gate.weight")])
    by_key_head = [part.view(num_key_heads, -1) for part in torch.arange(sum(widths)).split(widths)]
    block["ssm_in.weight"] = _reorder(joined, torch.cat(by_key_head, 1).flatten())


def _restore_recurrence(block: Tensors) -> None:
    _change(block, "ssm_a", lambda view: view.reshape(-1).map(lambda rates: rates.neg().log()))  # of -exp(A_log)
    for name in ("ssm_d", "ssm_norm.weight"):
        _change(block, name, lambda view: view.reshape(-1))
    for name in ("ssm_conv1d.weight", "shortconv.conv.weight"):
        _change(block, name, lambda view: view.reshape(-1, 1, view.shape[-1]))


def _restore_mlps(block: Tensors, family: Family) -> None:
    if len(family.names.up) == 1:
        _join(block, ["ffn_gate", "ffn_up"], "ffn_up")
    if len(family.mixture.shared_up) == 1:
        _join(block, ["ffn_gate_shexp", "ffn_up_shexp"], "ffn_up_shexp")
    _change(block, "ffn_gate_inp_shexp.weight", _as_matrix)

    stack = block.get("ffn_gate_up_exps.weight")
    if stack and len(stack.shape) == 3:
        num_experts, num_outputs, num_inputs = stack.shape
        halves = stack.reshape(2 * num_experts, num_outputs // 2, num_inputs)
        block["ffn_gate_exps.weight"] = halves.rows(range(0, 2 * num_experts, 2))
        block["ffn_up_exps.weight"] = halves.rows(range(1, 2 * num_experts, 2))
        del block["ffn_gate_up_exps.weight"]


def _reorder(view: View, order: Tensor) -> View:
    """The reshaping changes nothing, but refuses a tensor with more rows, which would else be dropped."""
    return view.reshape(len(order), *view.shape[1:]).rows(order)


def _as_matrix(view: View) -> View:
    """A matrix of one row may be stored as a vector."""
    return view.reshape(-1, view.shape[-1])


def _change(tensors: Tensors, name: str, change: Callable[[View], View]) -> None:
    if name in tensors:
        tensors[name] = change(tensors[name])


def _join(block: Tensors, parts: list[str], whole: str) -> None:
    """Put some layers' outputs end to end."""
    for kind in _KINDS:
        if all(f"{part}.{kind}" in block for part in parts):
            block[f"{whole}.{kind}"] = join([block.pop(f"{part}.{kind}") for part in parts])


def _split(block: Tensors, whole: str, first_parts: dict[str, int], rest: str) -> None:
    """Divide a layer's outputs among parts of these sizes, and a last one that takes the rest."""
    for kind in _KINDS:
        view = block.pop(f"{whole}.{kind}", None)
        if view is None:
            continue
        start = 0
        for part, size in first_parts.items():
            block[f"{part}.{kind}"] = view.rows(range(start, start + size))
            start += size
        block[f"{rest}.{kind}"] = view.rows(range(start, view.shape[0]))
