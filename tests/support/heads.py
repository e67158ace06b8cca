"""Gives a tiny model a prediction head, and computes that in plain torch. transformers has only the head's layer."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import oracle, save_case


class Kind(NamedTuple):
    """A family's head, as vLLM's source defines it. The names are those of real files."""

    alone: dict  # what makes the family's case a model of just the head's layers
    layers: (
        str  # their prefix, with {index} for the head's own count and {further} for one that goes on from the model's
    )
    parts: tuple  # the norms of the embedding and of the state, the projection, and the final norm
    gain_offset: float = 0
    blanks_first: bool = False
    feeds_back_normed: bool = True


QWEN = Kind(
    {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
    "mtp.layers.{index}",
    ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"),
    gain_offset=1,
)
DEEPSEEK = Kind(
    {"num_hidden_layers": 1, "first_k_dense_replace": 0},
    "model.layers.{further}",
    tuple(f"model.layers.{{further}}.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm")),
    blanks_first=True,
)
GLM = DEEPSEEK._replace(feeds_back_normed=False)
NEMOTRON = Kind(
    {"num_hidden_layers": 2, "hybrid_override_pattern": "*E"},
    "mtp.layers.{index}",
    ("mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.0.eh_proj", "mtp.layers.1.final_layernorm"),
)
KINDS = {
    "qwen3_next": QWEN,
    "qwen3_5": QWEN,
    "qwen3_5_moe with one key head": QWEN,
    "deepseek_v3": DEEPSEEK,
    "glm4_moe": GLM,
    "glm4_moe_lite with biases": GLM._replace(alone={"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]}),
    "nemotron 3 with latent experts": NEMOTRON,
}
LAYER = re.compile(r"(?:model|backbone)\.(?:language_model\.)?layers\.(\d+)\.(.*)")


class ModelWithHead:
    """Saves one of the cases with a random head, and is that head's oracle."""

    def __init__(self, folder, case, seed=0, **options):
        self.folder = save_case(Path(folder), case, seed=seed, **options)
        self.kind = KINDS[case]
        self.model = oracle(folder)
        self.config = self.model.config.get_text_config()
        with tempfile.TemporaryDirectory() as scratch:
            save_case(scratch, case, seed=seed + 100, **options | self.kind.alone)
            self.layers = oracle(scratch).get_decoder()
            stored = load_file(Path(scratch, "model.safetensors"))
            self.layer_tensors = {name: tensor.clone() for name, tensor in stored.items() if LAYER.fullmatch(name)}
        self.final_norm = getattr(self.layers, "norm", None) or self.layers.norm_f
        width = self.config.hidden_size
        self.embedding_gains, self.state_gains = 1 + 0.3 * torch.randn(2, width)
        self.projection = torch.randn(width, 2 * width) / width**0.5
        self._save()

    def _save(self):
        kind = self.kind
        num_layers = self.config.num_hidden_layers
        tensors = load_file(self.folder / "model.safetensors")
        for name, tensor in self.layer_tensors.items():
            index, rest = LAYER.fullmatch(name).groups()
            tensors[f"{kind.layers.format(index=index, further=num_layers)}.{rest}"] = tensor
        gains = [self.embedding_gains - kind.gain_offset, self.state_gains - kind.gain_offset]
        for name, tensor in zip(kind.parts, [*gains, self.projection, self.final_norm.weight.data], strict=True):
            tensors[f"{name.format(further=num_layers)}.weight"] = tensor
        if "further" in kind.layers:  # such a head comes with copies of both tables
            prefix = kind.layers.format(further=num_layers)
            tensors[f"{prefix}.embed_tokens.weight"] = self.model.get_input_embeddings().weight.data
            tensors[f"{prefix}.shared_head.head.weight"] = self.model.lm_head.weight.data
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
        save_file(tensors, self.folder / "model.safetensors", {"format": "pt"})

    @torch.inference_mode()
    def logits(self, tokens, drafts):
        """Give the head's logits for the token that follows the tokens and the drafts."""
        states = self.model.get_decoder()(torch.tensor([tokens[:-1]])).last_hidden_state[0]
        for count in range(len(drafts) + 1):
            normed, unnormed = self._run(tokens[1:] + drafts[:count], states)
            states = torch.cat([states, (normed if self.kind.feeds_back_normed else unnormed)[-1:]])
        return self.model.lm_head(normed[-1])

    def _run(self, next_ids, states):
        def norm(x, gains):
            return x * (x.pow(2).mean(1, keepdim=True) + epsilon).rsqrt() * gains

        epsilon = getattr(self.config, "rms_norm_eps", None) or self.config.layer_norm_epsilon
        embedded = self.model.get_input_embeddings()(torch.tensor(next_ids))
        if self.kind.blanks_first:
            embedded[0] = 0
        joined = torch.cat([norm(embedded, self.embedding_gains), norm(states, self.state_gains)], 1)
        unnormed = []
        with self.final_norm.register_forward_pre_hook(lambda _, inputs: unnormed.append(inputs[0][0])):
            normed = self.layers(inputs_embeds=(joined @ self.projection.T)[None], use_cache=False).last_hidden_state
        return normed[0], unnormed[0]
