"""Writes small GGUF files. The `gguf` library cannot quantise most types, so their blocks are random."""

import json
import math
import re
import shutil
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from tokenloom_text.files import GGUF_INDEX, file_stamp

# Where a block has its float16 scale, if not at its start.
SCALE_PLACES = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208, "TQ1_0": 52, "TQ2_0": 64}
# The multiple of the scale that follows it as a second float16, and centres the weights on zero.
MINIMUMS = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}


class Blocks(NamedTuple):
    """A tensor as a file stores it."""

    data: np.ndarray  # uint8, with the bytes of a row in place of the last dimension
    type: str

    def expanded(self):
        return gguf.dequantize(self.data, Type[self.type])


def random_blocks(type_name, shape, rng, std=0.05):
    """Give a tensor of any type, whose weights have about this spread."""
    if type_name in ("F32", "F16", "BF16"):
        values = rng.normal(0, std, shape).astype(np.float32)
        return Blocks(gguf.quantize(values, Type[type_name]).view(np.uint8), type_name)
    block, block_bytes = gguf.GGML_QUANT_SIZES[Type[type_name]]
    assert shape[-1] % block == 0
    data = rng.integers(0, 256, (math.prod(shape) // block, block_bytes), np.uint8)
    if type_name == "TQ2_0":  # a code of 3 is not valid
        data &= ~(data >> 1 & data & 0x55)
    scales = rng.uniform(0.5, 1, len(data))
    _set_scales(data, type_name, scales)
    _set_scales(data, type_name, scales * std / Blocks(data[:64], type_name).expanded().std())
    return Blocks(data.reshape(*shape[:-1], -1), type_name)


def _set_scales(data, type_name, scales):
    halves = scales.astype(np.float16)[:, None]
    if type_name == "MXFP4":
        data[:, 0] = np.log2(scales).round() + 127
    elif type_name == "NVFP4":
        spread = torch.from_numpy(scales[:, None] * [1, 0.7, 1.3, 0.9])
        data[:, :4] = spread.to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    elif type_name == "IQ1_M":  # it lies in the top four bits of the last four pairs of bytes
        data[:, 49::2] = data[:, 49::2] & 15 | (halves.view(np.uint16) >> np.arange(0, 16, 4) & 15) << 4
    else:
        if type_name in MINIMUMS:
            halves = np.hstack([halves, halves * np.float16(MINIMUMS[type_name])])
        start = SCALE_PLACES.get(type_name, 0)
        data[:, start : start + 2 * halves.shape[1]] = halves.view(np.uint8)


def write_gguf(path, architecture, metadata, tensors):
    """`metadata` has whole keys. A tensor is an array, or its bytes and the name of its type."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        is_count = type(value) is int and value >= 0  # which llama.cpp reads only as unsigned
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, type_name = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=Type[type_name] if type_name else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_folder(folder, path, like):
    """Make a folder for a GGUF file as the launcher would, but with the config and tokenizer of the folder `like`."""
    shutil.copytree(like, folder, ignore=shutil.ignore_patterns("*.safetensors*", "onnx", "runs"), dirs_exist_ok=True)
    reader = gguf.GGUFReader(path)
    tensors = {
        each.name: {
            "file": 0,
            "offset": int(each.data_offset),
            "type": each.tensor_type.name,
            "shape": each.shape[::-1].tolist(),
        }
        for each in reader.tensors
    }
    index = {"architecture": reader.fields["general.architecture"].contents(), "tensors": tensors}
    (folder / GGUF_INDEX).write_text(json.dumps(index | {"files": [str(path)], "stamps": [file_stamp(path)]}))
    return folder


def save_llama_twins(folder, base, type_of, seed=0):
    """Give a GGUF model's folder, and one with the same weights as float32 safetensors.

    `base` is a Llama or a Mixtral, whose matrices are replaced by random ones. `type_of` takes a tensor's GGUF name.
    """
    config = json.loads((base / "config.json").read_text())
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rng = np.random.default_rng(seed)
    weights = load_file(base / "model.safetensors")
    groups = {}  # the names of the tensors that make up each stored one, which are several for experts
    for name in sorted(weights, key=lambda name: (len(name), name)):
        without_expert = re.sub(r"(?<=experts)\.\d+", "", name)
        groups.setdefault(names.get_name(without_expert, (".weight", ".bias")), []).append(name)

    tensors = {}
    for stored_name, group in groups.items():
        shape = weights[group[0]].shape
        is_stack = "_exps" in stored_name
        if len(shape) == 1:
            values = tensors[stored_name] = weights[group[0]].numpy()
        else:
            stored_shape = (len(group), *shape) if is_stack else shape
            tensors[stored_name] = random_blocks(type_of(stored_name), stored_shape, rng, std=shape[1] ** -0.5)
            values = tensors[stored_name].expanded()
        if num_heads := heads.get(stored_name.split(".")[-2]):  # the file has each rotated pair side by side
            values = values.reshape(num_heads, -1, 2, *shape[1:]).swapaxes(1, 2).reshape(shape)
        weights |= dict(zip(group, map(torch.tensor, values if is_stack else [values]), strict=True))

    twin = shutil.copytree(base, folder / "twin")
    save_file(weights, twin / "model.safetensors", {"format": "pt"})
    return write_folder(folder / "converted", write_gguf(folder / "model.gguf", "llama", {}, tensors), base), twin
