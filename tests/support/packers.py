"""Rounds weights and stores them as the quantising libraries do. Each gives a layer's tensors and what they mean."""

import re

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import edit_json

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])  # by a code's low three bits; the fourth is the sign
E4M3_MAX = 448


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


def _round_to_fp4(weight, scales):
    """Give pairs of codes, the first in the low bits, and the weights that they mean."""
    scale = scales.repeat_interleave(weight.shape[1] // scales.shape[1], 1)
    sizes = ((weight / scale).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (sizes + 8 * (weight < 0)).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, E2M1[sizes] * weight.sign() * scale


def _largest(weight, block):
    return weight.unflatten(1, (-1, block)).abs().amax(2)


def _mx_exponents(weight, largest_exponent):
    """The MX specification puts a block's largest weight in the highest binade of the codes."""
    return _largest(weight, 32).log2().floor() - largest_exponent


def mxfp4(weight):
    exponents = _mx_exponents(weight, 2)
    codes, meant = _round_to_fp4(weight, exponents.exp2())
    return {"weight_packed": codes, "weight_scale": (exponents + 127).to(torch.uint8)}, meant


def mxfp8(weight):
    exponents = _mx_exponents(weight, 8)
    scale = exponents.exp2().repeat_interleave(32, 1)
    codes = (weight / scale).clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": (exponents + 127).to(torch.uint8)}, codes.float() * scale


def nvfp4(weight, library="modelopt"):
    """One factor brings the scales into FP8's range. ModelOpt stores it, and compressed-tensors its inverse."""
    factor = weight.abs().max() / (E2M1[-1] * E4M3_MAX)
    scales = (_largest(weight, 16) / E2M1[-1] / factor).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn)
    codes, meant = _round_to_fp4(weight, scales.float() * factor)
    if library == "modelopt":
        return {"weight": codes, "weight_scale": scales, "weight_scale_2": factor, "input_scale": torch.ones(())}, meant
    tensors = {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / factor[None]}
    return tensors | {"input_global_scale": torch.ones(1)}, meant


def stacked(packer, stack, suffixes, inputs_first=False):
    """Pack each expert of a stack. `suffixes` says what each of the packer's tensors adds to the stack's name."""
    packed, meant = zip(*map(packer, stack.mT if inputs_first else stack), strict=True)
    tensors = {suffix: torch.stack([each[key] for each in packed]) for key, suffix in suffixes.items()}
    if not inputs_first:
        return tensors, torch.stack(meant)
    return {suffix: each.mT if each.ndim == 3 else each for suffix, each in tensors.items()}, torch.stack(meant).mT


def gpt_oss_mxfp4(stack):
    """In MXFP4 its matrices have their outputs first, and a dimension for the blocks."""
    tensors, meant = stacked(mxfp4, stack.mT, {"weight_packed": "_blocks", "weight_scale": "_scales"})
    return tensors | {"_blocks": tensors["_blocks"].unflatten(2, (-1, 16))}, meant.mT


def gptq_config(bits=4, group=32, **more):
    return {"quant_method": "gptq", "bits": bits, "group_size": group} | more


def compressed_config(*weights, format="pack-quantized", **more):
    groups = {f"group_{i}": {"targets": ["Linear"], "weights": kind} for i, kind in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups} | more


def quantize(folder, config, packer, stack_packer=None):
    """Rewrite a model. `packer(name, weight)` may give None to leave a layer. Gives the weights now meant."""
    torch.manual_seed(0)
    stored = load_file(folder / "model.safetensors")
    meant = {name: tensor.clone() for name, tensor in stored.items()}
    for name in meant:
        packed = None
        if stack_packer and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            packed = stack_packer(meant[name])
        elif re.search(r"(proj(_\w+)?|lm_head|w[123])\.weight$", name) and meant[name].ndim == 2:
            packed = packer(name, meant[name])
        if packed:
            del stored[name]
            stored |= {name.removesuffix("weight") + key: value.contiguous() for key, value in packed[0].items()}
            meant[name] = packed[1].contiguous()
    save_file(stored, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=config)
    return meant
