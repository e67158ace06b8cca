"""Models of real shapes that take no memory, and the set-ups in which they are rehearsed."""

import json
from dataclasses import dataclass, field, replace

import torch
from safetensors.torch import save_file

from benchmarks.shapes import SHAPES, save_config
from tests.gpu.chat_model import byte_tokenizer
from tests.rehearsal.card import A100, H100, L4, Card

ADAPTER_RANK = 8

# These three have the switches of attention and the activations that Llama and Qwen3 lack.
GEMMA_2_9B = {"model_type": "gemma2", "hidden_size": 3584, "intermediate_size": 14336, "num_hidden_layers": 42}
GEMMA_2_9B |= {"num_attention_heads": 16, "num_key_value_heads": 8}
QWEN2_VL_7B = {"model_type": "qwen2_vl", "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
QWEN2_VL_7B |= {"num_attention_heads": 28, "num_key_value_heads": 4}
MPNET_BASE = {"model_type": "mpnet", "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
MPNET_BASE |= {"num_attention_heads": 12, "vocab_size": 30527, "max_position_embeddings": 514}


@dataclass(frozen=True)
class Setup:
    shape: dict
    card: Card
    settings: dict = field(default_factory=dict)
    draft: dict | None = None
    ranks: int = 1
    # The most launches that a layer may take, without adapters and with them.
    budget: tuple[int, int] | None = None
    few_layers: dict = field(default_factory=lambda: {"num_hidden_layers": 3})  # with one of each kind

    def shallow(self):
        """Give the same with a few layers, which is quicker and needs the same kernels."""
        layers = self.few_layers
        return replace(self, shape=self.shape | layers, draft=self.draft and self.draft | layers)


SETUPS = {
    "8B": Setup(SHAPES["8B"], L4, {"speculate": 4}, budget=(9, 13)),
    "8B in int4": Setup(SHAPES["8B"], L4, {"quantize": "int4"}, draft=SHAPES["1B"], budget=(10, 13)),
    "30B mixture": Setup(SHAPES["30B-A3B"], H100, {"speculate": 4}, budget=(14, 16)),
    "30B mixture in int8": Setup(SHAPES["30B-A3B"], A100, {"quantize": "int8", "max_loras": 0}, budget=(14, 0)),
    "70B on 8 ranks": Setup(SHAPES["70B"], H100, draft=SHAPES["1B"], ranks=8, budget=(16, 20)),
    "Gemma 2": Setup(GEMMA_2_9B, H100, {"max_loras": 0}, budget=(13, 0)).shallow(),
    "Qwen2-VL": Setup(QWEN2_VL_7B, H100, {"max_loras": 0}, budget=(10, 0)).shallow(),
    "Gemma 2 in float32": Setup(GEMMA_2_9B, L4, {"max_loras": 0, "dtype": "float32"}, budget=(13, 0)).shallow(),
    "8B in small steps": Setup(
        SHAPES["8B"], L4, {"max_batch_prefill_tokens": 64, "max_batch_size": 32}, budget=(9, 13)
    ).shallow(),
    "MPNet": Setup(MPNET_BASE, H100, {"task": "embed"}, budget=(9, 0)),
}


def save_model(folder, shape):
    """Its tokenizer has a token for each byte, and leaves the rest of the vocabulary unused."""
    save_config(folder, shape | {"eos_token_id": 2})
    byte_tokenizer(vocab_size=0).save(str(folder / "tokenizer.json"))
    return folder


def save_adapter(folder, network):
    """It acts on each layer's first matmul."""
    folder.mkdir(exist_ok=True)
    tensors = {}
    modules = []
    for layer in network.layers:
        site = layer.sublayers[0].adapter_sites()[0]
        module, outputs = next(iter(site.modules.items()))
        modules.append(module)
        wrappers = "model.language_model" if network.config.has_media_encoders else "model"
        name = f"base_model.model.{wrappers}.{module}"
        tensors[f"{name}.lora_A.weight"] = torch.zeros(ADAPTER_RANK, site.inputs.total)
        tensors[f"{name}.lora_B.weight"] = torch.zeros(outputs.total, ADAPTER_RANK)
    about = {"peft_type": "LORA", "r": ADAPTER_RANK, "target_modules": modules}
    (folder / "adapter_config.json").write_text(json.dumps(about))
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
