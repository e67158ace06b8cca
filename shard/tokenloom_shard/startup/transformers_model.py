"""Builds a fallback model with transformers, from our own reading of its checkpoint."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.config import NetworkConfig
from tokenloom_shard.checkpoint.quantization_config import forget_quantization
from tokenloom_shard.checkpoint.reader import Checkpoint, LazyTensor
from tokenloom_text.files import read_json

PADDED_CONTEXT = 4096  # by default; the attention of such a model may take memory by the square of this
NO_LIMIT = 2**17  # the context of a model whose positions are relative
# transformers reads these models' experts only stacked, but the libraries that quantise them store them one by one.
NEEDS_STACKS = ("gemma4", "gemma4_text", "qwen3_vl_moe")
STACKED_MATMULS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


@contextlib.contextmanager
def as_startup_error() -> Iterator[None]:
    try:
        yield
    except (StartupError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # a model's code may raise anything
        first_line = str(error).strip().partition("\n")[0]
        raise StartupError(f"transformers cannot run this model: {first_line}") from None


def read_network_config(folder: Path, trust_remote_code: bool) -> NetworkConfig:
    """Describe the model without reading its weights, and refuse one that transformers cannot build."""
    with as_startup_error():
        config = _read_config(folder, trust_remote_code)
        forget_quantization(config)
        return network_config_of(_empty_model(config, trust_remote_code))


def load_model(checkpoint: Checkpoint, trust_remote_code: bool, dtype: torch.dtype) -> Any:
    """The tensors come from `checkpoint`, so that nothing is unpickled and quantised layers come expanded."""
    transformers.logging.disable_progress_bar()
    folder = checkpoint.folder
    config = _read_config(folder, trust_remote_code)
    is_quantized = forget_quantization(config)
    model_class = type(_empty_model(config, trust_remote_code))
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or it reads ahead, and holds experts both apart and stacked
    tensors = checkpoint.state_dict()
    if config.model_type in NEEDS_STACKS:
        _stack_experts(tensors)
    model, report = model_class.from_pretrained(
        None, config=config, state_dict=tensors, dtype=dtype, output_loading_info=True
    )
    missing = set(report["missing_keys"])
    if is_quantized:  # GPTQ leaves out biases that are zero
        missing = {name for name in missing if not name.endswith(".bias")}
    if missing:
        raise StartupError(f"The checkpoint has no tensor {min(missing)}")
    if (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    elif config.is_encoder_decoder:  # older ones have it in config.json, and `config` drops it
        model.generation_config.forced_bos_token_id = read_json(folder / "config.json").get("forced_bos_token_id")
    return model


def network_config_of(model: Any) -> NetworkConfig:
    """Give what the engine must know of a transformers model."""
    text = model.config.get_text_config()
    positions = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None) or 0
    usual_context = None if positions > 0 else PADDED_CONTEXT
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this, the longest of a batch would change the others' frequencies
        positions = rope["original_max_position_embeddings"]
    if positions <= 0:
        positions = NO_LIMIT
    if model.config.is_encoder_decoder:  # the prompt and the generated text each have their own positions
        positions *= 2
    vocab_size = getattr(model.get_output_embeddings(), "out_features", text.vocab_size)
    pad_token_id = getattr(text, "pad_token_id", None)
    return NetworkConfig(
        model_type=model.config.model_type,
        vocab_size=vocab_size,
        hidden_size=model.get_input_embeddings().weight.shape[1],
        max_position_embeddings=positions,
        usual_context=usual_context,
        is_encoder_decoder=model.config.is_encoder_decoder,
        pad_token_id=pad_token_id if pad_token_id in range(vocab_size) else None,
    )


def _read_config(folder: Path, trust_remote_code: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    # In these two, config.json could name code on the Hub.
    config._attn_implementation = None
    config._experts_implementation = None
    return config


def _stack_experts(tensors: dict[str, LazyTensor]) -> None:
    """Replace experts that are stored one by one with their stacks."""

    def read(experts: list[list[LazyTensor]]) -> torch.Tensor:
        return torch.stack([torch.cat([part[...] for part in parts]) for parts in experts])

    for first in [name for name in tensors if name.endswith(".experts.0.down_proj.weight")]:
        module = first.removesuffix(".0.down_proj.weight")
        count = sum(name.startswith(f"{module}.") and name.endswith(".down_proj.weight") for name in tensors)
        for stack, matmuls in STACKED_MATMULS.items():
            names = [[f"{module}.{expert}.{matmul}.weight" for matmul in matmuls] for expert in range(count)]
            if missing := [name for parts in names for name in parts if name not in tensors]:
                raise StartupError(f"The checkpoint has no tensor {missing[0]}")
            experts = [[tensors.pop(name) for name in parts] for parts in names]
            tensors[f"{module}.{stack}"] = LazyTensor(functools.partial(read, experts))


def _empty_model(config: Any, trust_remote_code: bool) -> Any:
    """Build the model on the meta device, with the first kind of text-generating head that its type has."""
    kinds = ["Seq2SeqLM"] if config.is_encoder_decoder else ["ImageTextToText", "CausalLM", "Seq2SeqLM"]
    for kind in kinds:
        auto = getattr(transformers, f"AutoModelFor{kind}")
        has_own_code = trust_remote_code and auto.__name__ in getattr(config, "auto_map", {})
        if type(config) in auto._model_mapping or has_own_code:
            with torch.device("meta"):
                return auto.from_config(config, trust_remote_code=trust_remote_code)
    raise StartupError(f"transformers has no model of type {config.model_type!r} that makes text from text")
