"""Stands in for a checkpoint of any size from its config alone, also for one that ships quantised."""

import fnmatch
import functools
import re

import torch

from tokenloom_shard.checkpoint.config import read_config
from tokenloom_shard.checkpoint.quantization_config import read_quantization
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.checkpoint.safetensors_source import SafetensorsSource
from tokenloom_shard.checkpoint.tensor_source import Packing
from tokenloom_shard.kernels import codes
from tokenloom_shard.kernels.codes import CodeFormat
from tokenloom_text.files import read_json

NVFP4 = Packing(CodeFormat.NVFP4, 16)
MXFP4 = Packing(CodeFormat.MXFP4, 32)
WHOLE_ROW = 2**20  # as the size of a group
MODELOPT = {"FP8": Packing(CodeFormat.FP8, WHOLE_ROW), "NVFP4": NVFP4, "W4A16_NVFP4": NVFP4}
# No library quantises these, though not every config lists them.
NEVER_QUANTIZED = re.compile(r"embed|\.(gate|router|shared_expert_gate|in_proj_a|in_proj_b|in_proj_ba)$|^mtp\.")


class NoFiles(SafetensorsSource):
    def __init__(self):
        self.files, self._headers, self._views, self._quantized, self._zero_biases = [], {}, {}, {}, set()


class HollowCheckpoint(Checkpoint):
    """Gives whatever is asked for, on the host. Each tensor is one zero or one row, repeated by its strides."""

    dtype = torch.bfloat16

    def __init__(self, folder, *, bits):
        self._config = read_config(folder)
        self._packing = shipped_packing(folder)
        super().__init__(folder, bits=bits)
        self.unread = {f"{self._config.family.names.embedding}.weight"}  # so tied tables have only this one
        if projection := self._config.family.prediction.projection:
            self.unread.add(f"{projection.format(after_last=self._config.num_hidden_layers)}.weight")

    def _open(self, files):
        return NoFiles()

    def _packings(self, name):
        return {self._packing(name)}

    def _runs(self, pieces):
        return [(piece, self._packing(piece.name)) for piece in pieces]

    def check_all_read(self, may_stay_unread):
        pass

    def weight_counts(self):
        """Give the tables, and one matrix for all the routed experts of each layer. Planning needs no more."""
        config = self._config
        tables = {config.family.names.embedding, *([] if config.tie_word_embeddings else ["lm_head"])}
        counts = {f"{table}.weight": config.vocab_size * config.hidden_size for table in tables}
        if config.num_local_experts:
            style = config.family.mixture
            width = config.moe_latent_size or config.hidden_size
            count = config.num_local_experts * (len(style.expert_gate_up) + 1) * config.moe_intermediate_size * width
            names = [f"layers.{i}.{style.experts}.0.{style.expert_down}.weight" for i in range(len(config.layer_types))]
            counts |= dict.fromkeys([name for name in names if self._packing(name)] or names, count)
        return counts

    def read(self, name, shape, *part):
        return torch.zeros((), dtype=self.dtype).expand(*map(len, part), *shape[len(part) :])

    def read_linear(self, pieces, may_repack=True):
        name, (_, num_inputs), _, columns = pieces[0]
        outputs = sum(len(piece.rows) for piece in pieces)
        if may_repack and self.are_alike([piece.name for piece in pieces]):
            packing = self._packing(name)
        elif self.bits:
            bits = self._bits_for(name)
            packing = Packing(CodeFormat.integers(bits), codes.OWN_BLOCKS[bits])
            num_inputs, columns = len(columns), range(len(columns))
        else:
            return self.read(name, (outputs, len(columns)))
        coding = _coding(packing, num_inputs, columns)
        return codes.Coded(torch.zeros((), dtype=torch.int32).expand(outputs, coding.row_words), coding)


@functools.cache
def _coding(packing, num_inputs, columns):
    """Encode one row of zeros, to learn how a rank's columns are laid out."""
    row = torch.zeros(1, num_inputs, dtype=torch.uint8)
    scales = torch.zeros(1, -(-num_inputs // packing.group_size))
    if packing.format is CodeFormat.FP8:
        return codes.encode_fp8(row.view(torch.float8_e4m3fn), scales, packing.group_size, columns).coding
    if packing.format in codes.FP4_BLOCKS:
        scales = scales.to(torch.uint8 if packing == MXFP4 else torch.float8_e4m3fn)
        return codes.encode_fp4(row[:, : num_inputs // 2], scales, columns).coding
    groups = torch.arange(columns.start, columns.stop) // packing.group_size
    return codes.encode(row[:, : len(columns)], scales, scales, groups, packing.format.bits).coding


def shipped_packing(folder):
    """Give a function from a weight's name to its `Packing` or None, going by the config's lists of layers."""
    quantization = read_quantization(folder)
    if not quantization:
        return lambda name: None
    config = read_json(folder / "config.json")
    raw = read_json(folder / "hf_quant_config.json", required=False).get("quantization")
    raw = raw or config.get("quantization_config") or config["text_config"]["quantization_config"]
    listed = raw.get("exclude_modules") or raw.get("ignore") or raw.get("modules_to_not_convert") or []
    left_out = re.compile("|".join(map(_pattern, [*listed, "lm_head"])))
    by_layer = {_unwrapped(name): layer["quant_algo"] for name, layer in raw.get("quantized_layers", {}).items()}

    def packing_of(name):
        module = name.removesuffix(".weight")
        if by_layer:  # it may list a layer's experts as one
            return MODELOPT.get(by_layer.get(module) or by_layer.get(re.sub(r"(?<=experts)\.\d+\.\w+$", "", module)))
        if left_out.match(module) or NEVER_QUANTIZED.search(module):
            return None
        return _usual_packing(quantization.method, raw)

    return functools.cache(packing_of)


def _usual_packing(method, raw):
    if method == "modelopt":
        return MODELOPT[raw["quant_algo"]]
    if method == "mxfp4":
        return MXFP4
    if method == "fp8":
        return Packing(CodeFormat.FP8, (raw.get("weight_block_size") or [1, WHOLE_ROW])[1])
    (weights,) = [group["weights"] for group in raw["config_groups"].values()]
    if weights["type"] == "float" and weights["num_bits"] == 4:
        return {16: NVFP4, 32: MXFP4}[weights["group_size"]]
    code_format = CodeFormat.FP8 if weights["type"] == "float" else CodeFormat.integers(weights["num_bits"])
    return Packing(code_format, weights.get("group_size") or WHOLE_ROW)


def _pattern(listed):
    """An entry is a regular expression after `re:`, and otherwise a glob that also covers what lies within."""
    if listed.startswith("re:"):
        return listed.removeprefix("re:")
    glob = _unwrapped(listed)
    return f"{fnmatch.translate(glob)}|{fnmatch.translate(f'{glob}.*')}"


def _unwrapped(name):
    return re.sub(r"^((model|language_model|backbone)\.)+", "", name)
