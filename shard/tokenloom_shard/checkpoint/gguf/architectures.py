"""Gives a GGUF file's tensors the names that the model's family reads.

GGUF names a tensor by what it does, alike in all architectures, so the family's own table of names serves to translate.
`restoring.py` first undoes what the converter did to the tensors themselves.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.families import FAMILIES
from tokenloom_shard.checkpoint.family import Family, Values
from tokenloom_shard.checkpoint.gguf.restoring import Model, Tensors, restore_block, restore_outer
from tokenloom_shard.checkpoint.gguf.views import View
from tokenloom_text.gguf.header import ROPE_TENSORS

Names = dict[str, str | None]  # from GGUF's names to the family's, which has None for what it lacks

_IN_BLOCK = re.compile(r"blk\.(\d{1,6})\.(.+)")
_ONE_EXPERT = re.compile(r"(ffn_[a-z]+)\.(\d+)\.(weight|bias)")  # as files had them before there were stacks
_COPIED_TABLES = ("nextn.embed_tokens.weight", "nextn.shared_head_head.weight")  # a prediction head uses the model's
_OF_MLP = ("ffn_", "exp_probs_b", "post_attention_norm")


def name_tensors(architecture: str, stored: Tensors, config: Values) -> Tensors:
    """Give the tensors that a network reads. One that is not known keeps its name, so that loading refuses it."""
    if config.get("model_type") not in FAMILIES:
        raise StartupError(f"A GGUF file cannot be served as model type {config.get('model_type')!r}")
    model = Model(architecture, FAMILIES[config["model_type"]], config)
    outer: Tensors = {}
    blocks: dict[int, Tensors] = defaultdict(dict)
    for name, view in stored.items():
        if in_block := _IN_BLOCK.fullmatch(name):
            blocks[int(in_block[1])][in_block[2]] = view
        elif name not in ROPE_TENSORS:
            outer[name] = view

    restore_outer(outer, model)
    outer_names = _outer_names(model.family)
    named = {_translate(name, outer_names) or _left_over(name, model): view for name, view in outer.items()}
    for index, block in blocks.items():
        restore_block(block, model)
        named.update(_name_block(index, block, model))
    return named


def _name_block(index: int, block: Tensors, model: Model) -> Iterator[tuple[str, View]]:
    family = model.family
    names = _block_names(family)
    mixer_prefix = mlp_prefix = f"{family.names.layers}.{index}"
    head_names: Names = {}
    if "nextn.eh_proj.weight" in block and family.prediction.layers:
        if index > model.config["num_hidden_layers"]:  # the first head serves for all drafts
            return
        prefixes = [prefix.format(after_last=index) for prefix, _ in family.prediction.layers]
        mixer_prefix = prefixes[0]
        mlp_prefix = prefixes[-1]
        head_names = _prediction_names(family, index)

    for name, view in block.items():
        prefix = mlp_prefix if name.startswith(_OF_MLP) else mixer_prefix
        if parts := [(f"{prefix}.{own}", part) for own, part in _name_in_layer(name, view, names, family)]:
            yield from parts
        elif name not in _COPIED_TABLES:
            yield _translate(name, head_names) or _left_over(f"blk.{index}.{name}", model), view


def _name_in_layer(name: str, view: View, names: Names, family: Family) -> Iterator[tuple[str, View]]:
    """Give a tensor under its name within a layer, or each expert's part of it, or nothing if it is not known."""
    experts = family.mixture.experts
    if own := _translate(name, names):
        yield own, view
    elif one := _ONE_EXPERT.fullmatch(name):
        if own := _translate(f"{one[1]}_exps.{one[3]}", _expert_names(family)):
            yield f"{experts}.{one[2]}.{own}", view
    elif (own := _translate(name, _expert_names(family))) and len(view.shape) > 1:
        for expert in range(view.shape[0]):
            yield f"{experts}.{expert}.{own}", view[expert]


def _translate(name: str, names: Names) -> str | None:
    """A table has either a tensor's whole name, or that of the layer whose weight or bias it is."""
    if name in names:
        return names[name]
    module, _, kind = name.rpartition(".")
    own = names.get(module)
    return f"{own}.{kind}" if own and kind in ("weight", "bias") else None


def _left_over(name: str, model: Model) -> str:
    """An encoder passes over the tensors outside its own modules, as those of another head."""
    return f"encoder.{name}" if model.family.is_encoder else name


def _outer_names(family: Family) -> Names:
    if family.is_encoder:
        return {
            "token_embd": "embeddings.word_embeddings",
            "position_embd": "embeddings.position_embeddings",
            "token_types": "embeddings.token_type_embeddings",
            "token_embd_norm": "embeddings.LayerNorm",
            "cls": family.classifier.hidden,
            "cls.output": family.classifier.output,
        }
    return {
        "token_embd": family.names.embedding,
        "output_norm": family.names.final_norm,
        "token_embd_norm": family.names.final_norm,  # LFM2's last norm, despite its name
        "output": "lm_head",
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
    }


def _block_names(family: Family) -> Names:
    names = family.names
    return {
        "attn_norm": names.mixer_norm,
        "attn_output_norm": names.mixer_norm,  # in an encoder
        "ffn_norm": names.mlp_norm,
        "layer_output_norm": names.mlp_norm,  # in an encoder
        "post_attention_norm": names.mixer_post_norm or names.mlp_norm,
        "post_ffw_norm": names.mlp_post_norm,
        **_attention_names(family),
        **_recurrent_names(family),
        **_mlp_names(family),
        # Gemma 4's.
        "layer_output_scale.weight": names.layer_scalar,
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    }


def _attention_names(family: Family) -> Names:
    names = family.names
    if "latent_attention" in family.mixers.values():
        latent = family.latent
        return {
            "attn_q": latent.query,
            "attn_q_a": latent.query_down,
            "attn_q_a_norm": latent.query_norm,
            "attn_q_b": latent.query_up,
            "attn_kv_a_mqa": latent.kv_down,
            "attn_kv_a_norm": latent.kv_norm,
            "attn_kv_b": latent.kv_up,
            "attn_output": names.attention_out,
        }
    return {
        **_parts_or_whole(names.qkv, ("attn_q", "attn_k", "attn_v"), "attn_qkv"),
        "attn_q_norm": names.head_norms[0],
        "attn_k_norm": names.head_norms[1],
        "attn_sinks.weight": "self_attn.sinks",
        "attn_output": names.attention_out,
    }


def _recurrent_names(family: Family) -> Names:
    if "short_convolution" in family.mixers.values():
        return {f"shortconv.{name}": f"conv.{name}" for name in ("in_proj", "conv", "out_proj")}
    names = {
        "ssm_conv1d": "conv1d",
        "ssm_a": "A_log",
        "ssm_dt.bias": "dt_bias",
        "ssm_norm": "norm",
        "ssm_out": "out_proj",
    }
    if "delta_rule" not in family.mixers.values():
        names |= {"ssm_in": "in_proj", "ssm_d": "D"}
        return {theirs: f"{family.scan.module}.{ours}" for theirs, ours in names.items()}
    if family.recurrent.groups_projections:
        names |= {"ssm_in": "in_proj_qkvz", "ssm_ba": "in_proj_ba"}
    else:
        names |= {
            "attn_qkv": "in_proj_qkv",
            "attn_gate": "in_proj_z",
            "ssm_beta": "in_proj_b",
            "ssm_alpha": "in_proj_a",
        }
    return {theirs: f"linear_attn.{ours}" for theirs, ours in names.items()}


def _mlp_names(family: Family) -> Names:
    mixture = family.mixture
    return {
        **_parts_or_whole(family.names.up, ("ffn_gate", "ffn_up"), "ffn_up"),
        "ffn_down": family.names.down,
        **_parts_or_whole(mixture.shared_up, ("ffn_gate_shexp", "ffn_up_shexp"), "ffn_up_shexp"),
        "ffn_down_shexp": mixture.shared_down,
        "ffn_gate_inp_shexp": mixture.shared_gate,
        "ffn_gate_inp": mixture.router,
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": mixture.expert_scales,
        "exp_probs_b.bias": mixture.correction_bias,
        "ffn_latent_down": mixture.latent_projections[0],
        "ffn_latent_up": mixture.latent_projections[1],
    }


def _expert_names(family: Family) -> Names:
    mixture = family.mixture
    up = _parts_or_whole(mixture.expert_gate_up, ("ffn_gate_exps", "ffn_up_exps"), "ffn_up_exps")
    return up | {"ffn_down_exps": mixture.expert_down}


def _prediction_names(family: Family, index: int) -> Names:
    style = family.prediction
    names = {
        "nextn.enorm": style.embedding_norm,
        "nextn.hnorm": style.state_norm,
        "nextn.eh_proj": style.projection,
        "nextn.shared_head_norm": style.final_norm,
    }
    return {theirs: ours.format(after_last=index) for theirs, ours in names.items()}


def _parts_or_whole(own: tuple[str, ...], parts: tuple[str, ...], whole: str) -> Names:
    """Pair names for layers that a family has either apart or as one."""
    return dict(zip(parts if len(own) > 1 else (whole,), own, strict=True))
