"""What a model's JSON files say about its quantisation. What we cannot expand is refused.

A layer's tensors show whether it is quantised, and their shapes show with which of the config's widths and blocks. So
lists of ignored layers and patterns of targets are never matched against names, which differ between libraries.
"""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, Field, PositiveInt, ValidationError

from tokenloom_proto.errors import StartupError
from tokenloom_text.files import describe_problem, read_json

Block = tuple[int, int]  # how many outputs and inputs share a scale; -1 is all

# Each of these, if set, changes what the stored numbers mean.
_REFUSED = ["is_marlin_format", "rotation", "adapter", "weight_scale_semantics"]
_REFUSED += ["transform_config", "sparsity_config", "moe_sparsity_config"]

_Format = Literal[
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
    "dense",  # if only the cache is quantised
]


@dataclass(frozen=True)
class Quantization:
    method: str
    bits: set[int]
    blocks: set[Block]
    has_zeros: bool = False  # in every quantised layer
    is_reordered: bool = False  # every layer lists the group of each input
    zeros_are_lowered: bool = False  # by one, as in GPTQ's first format


class _Gptq(BaseModel):
    bits: Literal[2, 3, 4, 8]
    group_size: int = -1
    desc_act: bool = False
    format: Literal["gptq", "gptq_v2"] = Field("gptq", validation_alias=AliasChoices("checkpoint_format", "format"))
    pack_dtype: Literal["int32"] = "int32"
    dynamic: dict[str, Any] = {}
    meta: Any = None

    def reduce(self, method: str) -> Quantization:
        changes = [change for change in self.dynamic.values() if isinstance(change, dict)]
        kinds = [self, *(self.model_validate(dict(self) | change) for change in changes)]
        bits, blocks = {int(kind.bits) for kind in kinds}, {(1, kind.group_size) for kind in kinds}
        if 3 in bits and self.format == "gptq" and re.search(r"gptqmodel:[0-6]\.", str(self.meta)):
            raise _refusal("GPTQModel before 7.0 wrote the zero points of 3-bit layers in a way of its own")
        is_reordered = method == "gptq" and all(kind.desc_act for kind in kinds)
        return Quantization(method, bits, blocks, True, is_reordered, self.format == "gptq")


class _Awq(_Gptq):
    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    format: Literal["gemm"] = Field("gemm", validation_alias=AliasChoices("version", "format"))  # type: ignore[assignment]


class _Fp8(BaseModel):
    weight_block_size: tuple[PositiveInt, PositiveInt] = (128, 128)
    expert_dtype: Literal["fp8"] = "fp8"

    def reduce(self, method: str) -> Quantization:
        return Quantization(method, {8}, {(-1, -1), (1, -1), self.weight_block_size})


class _Weights(BaseModel, extra="forbid"):
    num_bits: int = Field(8, ge=2, le=8)
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "tensor_group", "block"] | None = None
    group_size: int = 0
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    dynamic: Literal[False] = False
    actorder: Any = None
    # These say how the numbers were found, or repeat the tensors' types.
    observer: Any = None
    observer_kwargs: Any = None
    scale_dtype: Any = None
    zp_dtype: Any = None

    @property
    def block(self) -> Block:
        return self.block_structure or (1 if self.group_size or self.strategy == "channel" else -1, self.group_size)


class _Group(BaseModel):
    weights: _Weights | None = None
    format: _Format | None = None


class _CompressedTensors(BaseModel):
    format: _Format = "dense"
    config_groups: dict[str, _Group] = {}

    def reduce(self, method: str) -> Quantization:
        groups = self.config_groups.values()
        if any(group.weights and (group.format or self.format) == "dense" for group in groups):
            raise _refusal("its `format` is dense, so it was never compressed")
        kinds = [group.weights for group in groups if group.weights]
        return Quantization(
            method,
            {kind.num_bits for kind in kinds},
            {kind.block for kind in kinds},
            not any(kind.symmetric for kind in kinds),
            all(kind.actorder in (True, "group", "dynamic") for kind in kinds),
        )


METHODS: dict[str, type[_Gptq | _Fp8 | _CompressedTensors]] = {
    "gptq": _Gptq,
    "awq": _Awq,
    "fp8": _Fp8,
    "fbgemm_fp8": _Fp8,
    "compressed-tensors": _CompressedTensors,
}


def read_quantization(folder: Path) -> Quantization | None:
    config = read_json(folder / "config.json", required=False)
    places = [place for place in (config, config.get("text_config")) if isinstance(place, dict)]
    found = [place.get(key) for place in places for key in ("quantization_config", "compression_config")]
    for name in ("quantize_config.json", "quant_config.json"):  # from before transformers knew these methods
        if not any(found) and (old := read_json(folder / name, required=False)):
            found = [{"quant_method": "awq" if "w_bit" in old else "gptq"} | old]
    if not any(found) and _is_modelopt(folder):
        found = [{"quant_method": "modelopt"}]
    if not (raw := _without_nulls(next(filter(None, found), None))):
        return None
    method = raw.get("quant_method") if isinstance(raw, dict) else None
    if not isinstance(method, str) or (method := method.lower()) not in METHODS:
        raise _refusal(f"its `quant_method` is {method!r}; supported are {', '.join(METHODS)}")
    raw |= {key: raw[key].lower() for key in ("version", "format") if isinstance(raw.get(key), str)}
    for place in places:
        if place.get("expert_dtype"):  # DeepSeek-V4 has it beside the quantization_config
            raw.setdefault("expert_dtype", place["expert_dtype"])
    if isinstance(raw.get("sparsity_config"), dict) and raw["sparsity_config"].get("format") == "dense":
        del raw["sparsity_config"]  # the zeros are stored like any other weight
    if refused := [key for key in _REFUSED if raw.get(key)]:
        raise _refusal(f"`{refused[0]}` is not supported")
    if raw.get("backend") == "llm-awq":
        raise _refusal("the `backend` llm-awq has a layout of its own")
    if config.get("model_type") in ("gpt2", "openai-gpt"):
        raise _refusal(f"the layers of a {config['model_type']} model are transposed")
    try:
        return METHODS[method].model_validate(raw).reduce(method)
    except ValidationError as error:
        raise _refusal(describe_problem(error).strip()) from None


def forget_quantization(config: Any) -> bool:
    """Hide the quantisation in a config of transformers, which gets expanded layers. Give whether there was any."""
    places = [config, getattr(config, "text_config", None) or config]
    removed = [vars(place).pop("quantization_config", None) for place in places]
    return any(removed)


def _is_modelopt(folder: Path) -> bool:
    """NVIDIA's ModelOpt may describe its weights only in a file of its own."""
    described = read_json(folder / "hf_quant_config.json", required=False).get("quantization")
    return isinstance(described, dict) and bool(described.get("quant_algo"))


def _refusal(reason: str) -> StartupError:
    return StartupError(f"Cannot load this quantization_config: {reason}")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value
