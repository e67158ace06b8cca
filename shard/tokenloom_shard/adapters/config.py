"""PEFT's `adapter_config.json`. Each option is honoured, has no bearing on inference, or is refused by name."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from tokenloom_proto.errors import StartupError
from tokenloom_text.files import describe_problem, read_json
from tokenloom_text.storage import ADAPTER_CONFIG

T = TypeVar("T")
Modules = str | list[str]  # a regex for the whole name, or endings

ALL_LINEAR = "all-linear"  # as `target_modules`: every linear layer but the LM head
USUAL_TARGETS = ["q_proj", "v_proj"]
# These options describe the adapter, or shape only its training.
HARMLESS = {
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",  # it concerns embeddings, which no adapter of ours changes
    "eva_config",
    "fan_in_fan_out",  # PEFT itself overrules it for linear layers
    "inference_mode",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
}


class LoraConfig(BaseModel):
    """Says which layers an adapter changes, and how strongly. Its methods take PEFT's full name of a layer."""

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] = "CAUSAL_LM"
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, FiniteFloat] = {}
    target_modules: Modules = USUAL_TARGETS
    exclude_modules: Modules = []
    layers_to_transform: int | list[int] = []
    layers_pattern: Modules = []
    bias: Literal["none"] = "none"
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True  # others change the base weights

    def selects(self, module: str) -> bool:
        """Say whether the adapter changes this linear layer."""
        if _matches(self.exclude_modules, module):
            return False
        if self.target_modules == ALL_LINEAR:
            return True
        if not _matches(self.target_modules, module):
            return False
        # As in PEFT, the choice of layers limits neither a regex nor a target that is a module's whole name.
        if isinstance(self.target_modules, str) or module in self.target_modules:
            return True
        return self._is_in_chosen_layer(module)

    def rank(self, module: str) -> int:
        """Give the LoRA rank of this layer's A and B."""
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        """Give the factor on what this layer's A and B add."""
        rank = self.rank(module)
        alpha = _by_pattern(self.alpha_pattern, module, self.lora_alpha)
        return alpha / math.sqrt(rank) if self.use_rslora else alpha / rank

    def _is_in_chosen_layer(self, module: str) -> bool:
        layers = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        if not layers:
            return True
        patterns = [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern
        list_of_layers = "|".join(patterns) or "layers"
        found = re.search(rf"(?:^|\.)(?:{list_of_layers})\.(?P<index>\d+)\.", module)
        return found is not None and int(found["index"]) in layers


def read_lora_config(folder: Path) -> LoraConfig:
    raw = {name: value for name, value in read_json(folder / ADAPTER_CONFIG).items() if value is not None}
    try:
        config = LoraConfig.model_validate(raw)
    except ValidationError as error:
        raise StartupError(f"Cannot serve adapter_config.json:{describe_problem(error)}") from None

    unknown = raw.keys() - LoraConfig.model_fields.keys() - HARMLESS
    if in_use := [name for name in unknown if raw[name]]:
        raise StartupError(f"Cannot serve adapter_config.json: `{min(in_use)}` is not supported")
    tables = [name for name in ("lm_head", "model.embed_tokens") if config.selects(name)]
    if tables and config.target_modules != ALL_LINEAR:
        raise StartupError(
            f"Cannot serve adapter_config.json: `target_modules` has {tables[0]}, which is not supported"
        )
    return config


def _matches(modules: Modules, module: str) -> bool:
    if isinstance(modules, str):
        return bool(re.fullmatch(modules, module))
    return any(f".{module}".endswith(f".{ending}") for ending in modules)


def _by_pattern(values: Mapping[str, T], module: str, default: T) -> T:
    """Give the value of the first pattern that matches the end of the module's name."""
    for pattern, value in values.items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return value
    return default
