"""Rounds weights and stores them as the quantising libraries do. Each gives a layer's tensors and what they mean."""

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import edit_json


def pack(codes, bits):
    """Each row as one long integer, cut into words."""
    size = -(-codes.shape[1] * bits // 32) * 4
    rows = [sum(code << bits * i for i, code in enumerate(row)) for row in codes.long().tolist()]
    data = bytearray(b"".join(row.to_bytes(size, "little") for row in rows))
    return torch.frombuffer(data, dtype=torch.int32).view(len(rows), -1).clone()


def _round(weight, bits, block, symmetric=False, reorder=False):
    """`bits` is None for FP8. Integer codes and zero points are unsigned."""
    rows, groups = (torch.arange(n) // (span if span > 0 else n) for n, span in zip(weight.shape, block, strict=True))
    shape = (int(rows[-1]) + 1, int(groups[-1]) + 1)
    # The order comes from the inputs' statistics, so layers that read the same inputs share it.
    groups = groups[torch.randperm(len(groups), generator=torch.Generator().manual_seed(0))] if reorder else groups
    middle = 2 ** (bits - 1) if bits else 0
    scales = (weight.abs().max() / (middle or 400) * (1 + torch.rand(shape))).half().float()
    zeros = torch.full(shape, middle) + (0 if symmetric else torch.randint(-1, 2, shape))
    scale, zero = scales[rows][:, groups], zeros[rows][:, groups]
    codes = (weight / scale + zero).round().clamp(0, 2**bits - 1) if bits else (weight / scale).to(torch.float8_e4m3fn)
    return codes, scales, zeros, groups.int(), (codes.float() - zero) * scale


def gptq(weight, bits=4, group=32, symmetric=False, reorder=False, lowered=True):
    codes, scales, zeros, groups, meant = _round(weight, bits, (1, group), symmetric, reorder)
    tensors = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T - int(lowered), bits), "scales": scales.T.half()}
    return tensors | {"g_idx": groups}, meant


def awq(weight, group=32):
    codes, scales, zeros, _, meant = _round(weight, 4, (1, group))
    order = [first + i for first in range(0, len(weight), 8) for i in (0, 2, 4, 6, 1, 3, 5, 7)]
    return {"qweight": pack(codes[order].T, 4), "qzeros": pack(zeros[order].T, 4), "scales": scales.T.half()}, meant


def fp8(weight, block=(-1, -1), scale_name="weight_scale"):
    codes, scales, _, _, meant = _round(weight, None, block, symmetric=True)
    return {"weight": codes, scale_name: scales.squeeze() if block == (-1, -1) else scales}, meant


def compressed(weight, bits=4, block=(1, 32), symmetric=True, reorder=False, packed=True):
    codes, scales, zeros, groups, meant = _round(weight, bits, block, symmetric, reorder)
    tensors, middle = {"weight_scale": scales}, 2 ** (bits - 1)
    if packed:
        tensors |= {"weight_packed": pack(codes, bits), "weight_shape": torch.tensor(weight.shape)}
    else:
        tensors["weight"] = (codes - middle).to(torch.int8)
    if not symmetric:
        is_packed = packed and block[0] == 1
        tensors["weight_zero_point"] = pack(zeros.T, bits).T if is_packed else (zeros - middle).to(torch.int8)
    return tensors | ({"weight_g_idx": groups} if reorder else {}), meant


def gptq_config(bits=4, group=32, **more):
    return {"quant_method": "gptq", "bits": bits, "group_size": group} | more


def compressed_config(*weights, format="pack-quantized", **more):
    groups = {f"group_{i}": {"targets": ["Linear"], "weights": kind} for i, kind in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups} | more


def quantize(folder, config, packer):
    """Rewrite a model. `packer(name, weight)` may give None to leave a layer. Gives the weights now meant."""
    torch.manual_seed(0)
    stored = load_file(folder / "model.safetensors")
    meant = {name: tensor.clone() for name, tensor in stored.items()}
    for name in meant:
        if name.endswith(("proj.weight", "lm_head.weight", "w1.weight", "w2.weight", "w3.weight")) and (
            packed := packer(name, meant[name])
        ):
            del stored[name]
            stored |= {name.removesuffix("weight") + key: value.contiguous() for key, value in packed[0].items()}
            meant[name] = packed[1]
    save_file(stored, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=config)
    return meant
