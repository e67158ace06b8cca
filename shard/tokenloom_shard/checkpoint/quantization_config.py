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

Json = dict[str, Any]
Block = tuple[int, int]  # how many outputs and inputs share a scale
ALL = -1  # as a side of a block
BY_TENSOR = (ALL, ALL)
BY_CHANNEL = (1, ALL)
MX_BLOCK = (1, 32)
NVFP4_BLOCK = (1, 16)

# Each of these, if set, changes what the stored numbers mean.
_REFUSED = [
    "is_marlin_format",
    "rotation",
    "adapter",
    "weight_scale_semantics",
    "transform_config",
    "sparsity_config",
    "moe_sparsity_config",
]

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
    """What any method's config comes down to. Each of the classes below reads one method's, and `reduce`s it."""

    method: str
    bits: set[int]  # each layer has one of these widths
    blocks: set[Block]  # and one of these blocks
    has_zeros: bool = False  # whether every quantised layer has zero points
    is_reordered: bool = False  # whether every layer lists the group of each input
    zeros_are_lowered: bool = False  # whether zero points are stored less 1, as in GPTQ's first format


class _Gptq(BaseModel):
    bits: Literal[2, 3, 4, 8]
    group_size: int = ALL
    desc_act: bool = False
    format: Literal["gptq", "gptq_v2"] = Field("gptq", validation_alias=AliasChoices("checkpoint_format", "format"))
    pack_dtype: Literal["int32"] = "int32"
    dynamic: Json = {}  # changes to these fields, for the layers that match each pattern
    meta: Any = None

    def reduce(self, method: str) -> Quantization:
        changes = [change for change in self.dynamic.values() if isinstance(change, dict)]
        variants = [self, *(self.model_validate(dict(self) | change) for change in changes)]
        bits = {int(variant.bits) for variant in variants}
        if 3 in bits and self.format == "gptq" and re.search(r"gptqmodel:[0-6]\.", str(self.meta)):
            raise _refusal("GPTQModel before 7.0 wrote the zero points of 3-bit layers in a way of its own")
        return Quantization(
            method,
            bits,
            blocks={(1, variant.group_size) for variant in variants},
            has_zeros=True,
            is_reordered=method == "gptq" and all(variant.desc_act for variant in variants),
            zeros_are_lowered=self.format == "gptq",
        )


class _Awq(_Gptq):
    bits: Literal[4] = Field(4, validation_alias=AliasChoices("bits", "w_bit"))
    group_size: int = Field(128, validation_alias=AliasChoices("group_size", "q_group_size"))
    format: Literal["gemm"] = Field("gemm", validation_alias=AliasChoices("version", "format"))  # type: ignore[assignment]


class _Fp8(BaseModel):
    weight_block_size: tuple[PositiveInt, PositiveInt] = (128, 128)
    expert_dtype: Literal["fp8"] = "fp8"

    def reduce(self, method: str) -> Quantization:
        return Quantization(method, bits={8}, blocks={BY_TENSOR, BY_CHANNEL, self.weight_block_size})


class _Mxfp4(BaseModel):
    def reduce(self, method: str) -> Quantization:
        return Quantization(method, bits={4}, blocks={MX_BLOCK})


_ModelOptAlgorithm = Literal[
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "FP8_BLOCK_SCALES",
    "MXFP8",
    "NVFP4",
    "W4A16_NVFP4",
]


class _ModelOptLayer(BaseModel):
    quant_algo: _ModelOptAlgorithm


class _ModelOpt(BaseModel):
    """NVIDIA's. Its other algorithms scale the activations before a matmul, or pack integers in ways of their own."""

    quant_algo: Literal[_ModelOptAlgorithm, "MIXED_PRECISION"] | None = None  # None if only the cache is quantised
    quantized_layers: dict[str, _ModelOptLayer] = {}

    def reduce(self, method: str) -> Quantization:
        blocks = {BY_TENSOR, BY_CHANNEL, (128, 128), MX_BLOCK, NVFP4_BLOCK}  # no two give scales of one shape
        return Quantization(method, bits={4, 8}, blocks=blocks)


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
        if self.block_structure:
            return self.block_structure
        if self.group_size:
            return (1, self.group_size)
        return BY_CHANNEL if self.strategy == "channel" else BY_TENSOR


class _ConfigGroup(BaseModel):
    weights: _Weights | None = None
    format: _Format | None = None


class _CompressedTensors(BaseModel):
    format: _Format = "dense"
    config_groups: dict[str, _ConfigGroup] = {}

    def reduce(self, method: str) -> Quantization:
        groups = self.config_groups.values()
        if any(group.weights and (group.format or self.format) == "dense" for group in groups):
            raise _refusal("its `format` is dense, so it was never compressed")
        schemes = [group.weights for group in groups if group.weights]
        return Quantization(
            method,
            bits={scheme.num_bits for scheme in schemes},
            blocks={scheme.block for scheme in schemes},
            has_zeros=not any(scheme.symmetric for scheme in schemes),
            is_reordered=all(scheme.actorder in (True, "group", "dynamic") for scheme in schemes),
        )


METHODS: dict[str, type[_Gptq | _Fp8 | _Mxfp4 | _ModelOpt | _CompressedTensors]] = {
    "gptq": _Gptq,
    "awq": _Awq,
    "fp8": _Fp8,
    "fbgemm_fp8": _Fp8,
    "compressed-tensors": _CompressedTensors,
    "mxfp4": _Mxfp4,
    "modelopt": _ModelOpt,
}


def read_quantization(folder: Path) -> Quantization | None:
    """Give None if the model is not quantised, and raise `StartupError` if it is in a way that we cannot read."""
    config = read_json(folder / "config.json", required=False)
    levels = [level for level in (config, config.get("text_config")) if isinstance(level, dict)]
    raw = _without_nulls(_find_description(folder, levels))
    if not raw:
        return None
    method = _method_of(raw)
    _normalize(raw, levels)
    _refuse_unsupported(raw, config.get("model_type"))
    try:
        return METHODS[method].model_validate(raw).reduce(method)
    except ValidationError as error:
        raise _refusal(describe_problem(error).strip()) from None


def forget_quantization(config: Any) -> bool:
    """Hide the quantisation in a config of transformers, which gets expanded layers. Say whether there was any."""
    levels = [config, getattr(config, "text_config", None) or config]
    removed = [vars(level).pop("quantization_config", None) for level in levels]
    return any(removed)


def _find_description(folder: Path, levels: list[Json]) -> object:
    """Give the first description in any of the places that libraries have put one. It may be any JSON value."""
    for level in levels:
        for key in ("quantization_config", "compression_config"):
            if level.get(key):
                return level[key]
    for name in ("quantize_config.json", "quant_config.json"):  # from before transformers knew these methods
        if old := read_json(folder / name, required=False):
            return {"quant_method": "awq" if "w_bit" in old else "gptq"} | old
    described = read_json(folder / "hf_quant_config.json", required=False).get("quantization")  # ModelOpt's own file
    if isinstance(described, dict) and (described.get("quant_algo") or described.get("kv_cache_quant_algo")):
        return {"quant_method": "modelopt"} | described
    return None


def _method_of(raw: object) -> str:
    method = None
    if isinstance(raw, dict):  # older versions of ModelOpt name no method
        method = raw.get("quant_method", "modelopt" if "quant_algo" in raw else None)
    if isinstance(method, str):
        method = re.sub(r"^modelopt_\w+", "modelopt", method.lower())  # vLLM has a name for each algorithm
        if method in METHODS:
            return method
    raise _refusal(f"its `quant_method` is {method!r}; supported are {', '.join(METHODS)}")


def _normalize(raw: Json, levels: list[Json]) -> None:
    """Bring other spellings of the same thing to one, in place."""
    for key in ("version", "format"):
        if isinstance(raw.get(key), str):
            raw[key] = raw[key].lower()
    for level in levels:
        if level.get("expert_dtype"):  # DeepSeek-V4 has it beside the quantization_config
            raw.setdefault("expert_dtype", level["expert_dtype"])
    sparsity = raw.get("sparsity_config")
    if isinstance(sparsity, dict) and sparsity.get("format") == "dense":
        del raw["sparsity_config"]  # the zeros are stored like any other weight


def _refuse_unsupported(raw: Json, model_type: object) -> None:
    for key in _REFUSED:
        if raw.get(key):
            raise _refusal(f"`{key}` is not supported")
    if raw.get("backend") == "llm-awq":
        raise _refusal("the `backend` llm-awq has a layout of its own")
    if model_type in ("gpt2", "openai-gpt"):
        raise _refusal(f"the layers of a {model_type} model are transposed")


def _refusal(reason: str) -> StartupError:
    return StartupError(f"Cannot load this quantization_config: {reason}")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value
