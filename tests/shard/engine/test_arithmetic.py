"""The bits of answers change only together with `ARITHMETIC_VERSION`, and so with the fingerprint.

After raising it, run `python -m tests.shard.engine.test_arithmetic`, which records this machine's sets of C kernels.

A set's bits are the same on every machine that can run it, since the C is compiled without contraction. The cases keep
clear of all else that could vary:

- Weights come from a hash, not from torch's generator. With 8 bits, the quantiser's sums are exact in any order.
- Rotary periods are powers of two, which every `pow` gives exactly. Sines, cosines, `log` and `expf` are computed in
  float64 and rounded to float32, which hides a difference between libraries in the last place.
- Nothing is asked for that torch would sum in floats: no entropy, typical sampling or scaling of embeddings.
"""

import hashlib
import json
import platform
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.engines import C_KERNELS, answer, engine_for, generate, pool, sequence, with_adapters
from tests.support.models import CASES, save_adapter, save_tiny
from tokenloom_proto.fingerprints import weights_of
from tokenloom_shard.engine import fingerprint as arithmetic
from tokenloom_shard.engine.fingerprint import ARITHMETIC_VERSION, fingerprint

RECORD = Path(__file__).with_name("arithmetic.json")
EXACT_ROPE = {"rope_theta": 256.0}  # to the powers 0, 1/8, 2/8 and so on, for heads of 16

# The model in `CASES`, and the settings. Together they reach the common operations, and each kind of weight and cache.
RUNS = {
    "float32 with an adapter": ("llama", {"max_loras": 1}),
    "bfloat16 with an adapter": ("llama3 in bfloat16", {"max_loras": 1}),
    "float16 with biases": ("llama biased in float16", {}),
    "int8": ("qwen3 yarn", {"quantize": "int8"}),
    "int4": ("llama3 in bfloat16", {"quantize": "int4"}),
    "int8 cache": ("llama", {"kv_cache_dtype": "int8"}),
    "fp8 cache": ("llama3 in bfloat16", {"kv_cache_dtype": "fp8"}),
    "soft caps and windows": ("gemma2", {}),
    "experts": ("qwen3_moe", {}),
    "encoder": ("bert", {"task": "embed", "pooling": "mean"}),
}
PROMPTS = [[3 + (7 * i * i + i) % 298 for i in range(length)] for length in (5, 150)]


def fill_from_hash(path):
    tensors = load_file(path)
    for name, tensor in tensors.items():
        data = bytearray(hashlib.shake_128(name.encode()).digest(tensor.numel()))
        values = torch.frombuffer(data, dtype=torch.int8).view(tensor.shape) / 512
        is_gain = "norm" in name.lower() and name.endswith("weight")
        tensors[name] = (values + 1 if is_gain else values).to(tensor.dtype)
    save_file(tensors, path, {"format": "pt"})


def save_run(folder, name):
    case, settings = RUNS[name]
    if case == "bert":
        save_tiny(folder, case, head="")
    else:
        model_type, changes = CASES[case]
        rope = changes.get("rope_parameters", {"rope_type": "default"}) | EXACT_ROPE
        save_tiny(folder, model_type, **changes | {"head_dim": 16, "rope_parameters": rope})
    fill_from_hash(folder / "model.safetensors")
    if "max_loras" in settings:
        fill_from_hash(save_adapter(folder / "adapter", folder) / "adapter_model.safetensors")
    return folder


def digest_of_run(folder, name, kernels):
    case, settings = RUNS[name]
    engine = engine_for(folder, kernels=kernels, max_batch_size=8, max_batch_prefill_tokens=64, **settings)
    assert engine.info.kernels == kernels
    if case == "bert":
        parts = [vector.tobytes() for vector in pool(engine, PROMPTS, activation=False)]
    else:
        short, long = PROMPTS
        filters = {"top_k": 50, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.25, "frequency_penalty": 0.25}
        sequences = [sequence(long, prompt_from=1), sequence(short, 40, temperature=0.8, seed=1, **filters)]
        if "max_loras" in settings:
            with_adapters(engine, a=folder / "adapter")
            sequences.append(sequence(long, adapter="a"))
        outputs = generate(engine, sequences)
        assert all(len(output.tokens) >= 8 for output in outputs)
        parts = [part for output in outputs for part in answer(output)]
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def key(kernels):
    return f"{kernels} on {platform.machine()}"


@pytest.mark.parametrize("name", RUNS)
def test_the_bits_are_those_recorded_for_this_version(name, tmp_path):
    record = json.loads(RECORD.read_text())
    assert record["version"] == ARITHMETIC_VERSION, f"Run `python -m {__name__}`"
    expected = {each: record["digests"][key(each)][name] for each in C_KERNELS if key(each) in record["digests"]}
    if not expected:
        pytest.skip("None of this machine's kernel sets is recorded")
    save_run(tmp_path, name)
    found = {kernels: digest_of_run(tmp_path, name, kernels) for kernels in expected}
    assert found == expected, f"If the change is meant, raise ARITHMETIC_VERSION and run `python -m {__name__}`"


def test_the_version_changes_the_fingerprint_but_not_its_name_for_the_weights(tiny, monkeypatch):
    engine = engine_for(tiny)
    monkeypatch.setattr(arithmetic, "ARITHMETIC_VERSION", ARITHMETIC_VERSION + 1)
    others = [fingerprint(engine.runner.network), engine_for(tiny, kernels="torch", dtype="bfloat16").info.fingerprint]
    assert engine.info.fingerprint not in others
    assert set(map(weights_of, others)) == {weights_of(engine.info.fingerprint)}


def write_record():
    """Under one version, sets and runs may be added, but nothing may change."""
    old = json.loads(RECORD.read_text())
    digests = old["digests"] if old["version"] == ARITHMETIC_VERSION else {}
    for name in RUNS:
        with tempfile.TemporaryDirectory() as temporary:
            folder = save_run(Path(temporary), name)
            for kernels in C_KERNELS:
                found = digest_of_run(folder, name, kernels)
                if digests.setdefault(key(kernels), {}).setdefault(name, found) != found:
                    sys.exit(f"The bits of {name!r} have changed with {key(kernels)}: raise ARITHMETIC_VERSION first")
    RECORD.write_text(json.dumps({"version": ARITHMETIC_VERSION, "digests": digests}, indent=2) + "\n")


if __name__ == "__main__":
    write_record()
