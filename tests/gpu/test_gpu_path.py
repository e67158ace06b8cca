"""The GPU path. Without a card, what can run does so in Triton's interpreter, on the same padded, overlapped steps."""

import gc
import math
import os

import pytest
import torch

from tests.support.checks import (
    check_against_peft,
    check_against_transformers,
    check_one_pass,
    check_pooled,
    check_same_answer,
)
from tests.support.engines import (
    answer,
    engine_for,
    generate,
    random_ids,
    ranks_for,
    replanned,
    sequence,
    with_adapters,
)
from tests.support.interpreter import prepare_interpreter
from tests.support.models import CASES, save_adapter, save_case, save_tiny
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.hardware.device import Device, Gpu
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.cases.latent import AttendLatents
from tokenloom_shard.kernels.check import check_kernels
from tokenloom_shard.kernels.codes import GGUF_LAYOUTS, CodeFormat
from tokenloom_shard.kernels.operands.experts import Routing
from tokenloom_shard.kernels.operands.weights import Activation
from tokenloom_shard.kernels.selection import choose_kernels

HAS_GPU = torch.cuda.is_available()
SETTINGS = {"device": "cuda" if HAS_GPU else "cpu", "kernels": "triton", "max_batch_size": 128 if HAS_GPU else 3}
DTYPES = ["float32", "float16", "bfloat16"] if HAS_GPU else ["float32", "float16"]
TOLERANCE = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.4}

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@pytest.fixture(scope="module", autouse=True)
def prepared_interpreter():
    prepare_interpreter()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), attention_bias=True, mlp_bias=True)


@pytest.fixture
def unchecked(monkeypatch):
    """The start-up check takes long in the interpreter."""
    monkeypatch.setattr("tokenloom_shard.kernels.selection.check_kernels", lambda *_: True)


@needs_gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "window"), [(32, 8, 128, 0), (9, 3, 64, 100), (8, 1, 256, 0)])
def test_kernels_are_right_and_do_not_vary_with_the_batch(dtype, heads, kv_heads, dim, window):
    kernels = choose_kernels("triton", getattr(torch, dtype), Gpu(0, 1))
    attend = cases.Attend(heads, kv_heads, dim, window, rotated=dim)
    narrow = cases.Matmul(cases.WeightShape(1280, 8192), has_adapters=True)  # its inputs are cut into parts
    assert check_kernels(kernels, [attend, narrow], most_rows=4096)


@needs_gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("name", "block"), [("mxfp4", 32), ("nvfp4", 16), ("fp8", 64)])
def test_compressed_floats_are_right_and_do_not_vary_with_the_batch(dtype, name, block):
    kernels = choose_kernels("triton", getattr(torch, dtype), Gpu(0, 1))
    shape = cases.WeightShape(2880, 2880, has_bias=True, format=CodeFormat(name), block=block)
    gate = Activation("clamped_silu", is_gated=True, limit=7, alpha=1.702)
    assert check_kernels(kernels, [cases.Matmul(shape, gate)], most_rows=4096)


@needs_gpu
@pytest.mark.parametrize("code_format", GGUF_LAYOUTS, ids=lambda code_format: code_format.name)
def test_gguf_formats_are_right_and_do_not_vary_with_the_batch(code_format):
    kernels = choose_kernels("triton", torch.bfloat16, Gpu(0, 1))
    shape = cases.WeightShape(2048, 2048, format=code_format, block=code_format.block)
    gate = Activation("silu", is_gated=True)
    mixture = cases.Mixture(8, shape, shape, gate, Routing(2))
    assert check_kernels(kernels, [cases.Matmul(shape, gate)], most_rows=256)  # more tiles would take long to compile
    assert check_kernels(kernels, [mixture], most_rows=16)


@needs_gpu
@pytest.mark.parametrize(
    "options",
    [
        *({"dtype": dtype, "max_loras": 2, "max_lora_rank": 12} for dtype in DTYPES),
        *({"dtype": "bfloat16", "quantize": bits} for bits in ("int4", "int8")),
    ],
)
def test_the_start_up_check_finds_the_kernels_right_and_batch_invariant(folder, options):
    info = engine_for(folder, **options, **SETTINGS).info
    assert info.kernels == "triton"
    assert info.batch_invariant


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_model_matches_transformers(folder, dtype, request):
    if not HAS_GPU and dtype == "float32":
        request.getfixturevalue("unchecked")
    engine = engine_for(folder, dtype=dtype, **SETTINGS)
    check_against_transformers(engine, folder, TOLERANCE[dtype], lengths=(5, 1500, 33) if HAS_GPU else (3, 66))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES if HAS_GPU or os.environ.get("ALL_MODELS") else ["gemma3", "mixtral"])
def test_each_family_matches_transformers(tmp_path, name, request):
    if not HAS_GPU:
        request.getfixturevalue("unchecked")
    engine = engine_for(save_case(tmp_path, name), dtype="float32", **SETTINGS)
    check_against_transformers(engine, tmp_path, lengths=(290, 35) if HAS_GPU else (41,))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_an_encoder_matches_transformers(tmp_path, dtype, request):
    if not HAS_GPU and dtype == "float32":
        request.getfixturevalue("unchecked")
    head = "ForSequenceClassification"
    engine = engine_for(save_tiny(tmp_path, "mpnet", head=head, max_position_embeddings=512), dtype=dtype, **SETTINGS)
    check_pooled(engine, tmp_path, head, [random_ids(500 if HAS_GPU else 66), [7], [8, 9]], tolerance=TOLERANCE[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES if HAS_GPU else ["float16"])
def test_adapters_match_peft(folder, tmp_path, dtype, request):
    pytest.importorskip("peft")
    if not HAS_GPU:
        request.getfixturevalue("unchecked")
    adapters = {name: save_adapter(tmp_path / name, folder, rank, r=rank) for name, rank in [("a", 3), ("b", 12)]}
    engine = with_adapters(engine_for(folder, dtype=dtype, max_loras=2, max_lora_rank=12, **SETTINGS), **adapters)
    check_against_peft(engine, folder, adapters, TOLERANCE[dtype], 700 if HAS_GPU else 7)


@pytest.mark.slow
@pytest.mark.parametrize("bits", ["int4", "int8"])
def test_quantised_weights_match_plain_torch(folder, bits, request):
    if not HAS_GPU:
        request.getfixturevalue("unchecked")
    dtype = DTYPES[-1]
    engine = engine_for(folder, dtype=dtype, quantize=bits, **SETTINGS)
    errors = prompt_errors(engine, engine_for(folder, quantize=bits, kernels="torch"), 700 if HAS_GPU else 9)
    assert max(errors) < TOLERANCE[dtype]


@pytest.mark.slow
@pytest.mark.parametrize("cache_dtype", ["int8", "fp8"] if HAS_GPU else ["int8"])
def test_an_8_bit_cache_matches_plain_torch(folder, cache_dtype, request):
    if not HAS_GPU:
        request.getfixturevalue("unchecked")
    dtype = DTYPES[-1]
    engine = engine_for(folder, dtype=dtype, kv_cache_dtype=cache_dtype, **SETTINGS)
    plain = engine_for(folder, kv_cache_dtype=cache_dtype, kernels="torch")
    errors = sorted(prompt_errors(engine, plain, 700 if HAS_GPU else 9))
    assert errors[len(errors) * 3 // 4] < TOLERANCE[dtype]  # activations in 16 bits tip some numbers to the next code
    if HAS_GPU:
        check_same_answer(engine)


@needs_gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("cache_dtype", ["int8", "fp8"])
def test_attention_over_8_bits_is_right_and_does_not_vary_with_the_batch(dtype, cache_dtype):
    kernels = choose_kernels("triton", getattr(torch, dtype), Gpu(0, 1))
    attend = cases.Attend(32, 8, 128, rotated=128, cache_dtype=cache_dtype)
    latents = AttendLatents(16, latent_dim=512, rotary_dim=64, plain_dim=128, row_width=576, cache_dtype=cache_dtype)
    assert check_kernels(kernels, [attend, latents], most_rows=4096)


@needs_gpu
def test_a_mixture_on_tensor_cores(tmp_path):
    """Rounding changes a few tokens' experts, so only most logprobs can be near those of float32."""
    experts = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    folder = save_tiny(tmp_path, "qwen3_moe", hidden_size=512, head_dim=64, initializer_range=0.04, **experts)
    engine = engine_for(folder, dtype="bfloat16", **SETTINGS)
    errors = sorted(prompt_errors(engine, engine_for(folder, kernels="torch"), 1500))
    assert errors[len(errors) * 3 // 4] < 0.1
    check_same_answer(engine)


def prompt_errors(engine, other, length):
    ours, theirs = (generate(each, [sequence(random_ids(length), 1, prompt_from=1)])[0] for each in (engine, other))
    return [abs(a.logprob - b.logprob) for a, b in zip(ours.prompt_tokens, theirs.prompt_tokens, strict=True)]


@pytest.mark.slow
def test_overlapped_steps_survive_stops_releases_and_preemption(folder, unchecked):
    def requests():
        sampled = sequence(random_ids(30, 2), 6, temperature=1, seed=4, top_p=0.9, repetition_penalty=1.5)
        stopped = sequence(random_ids(2), logit_bias={7: 100})
        stopped.stopping.stop_token_ids.append(7)
        stopped.stopping.min_new_tokens = 1
        return [sequence(random_ids(29, 1), 6), stopped, sampled]

    engine = replanned(engine_for(folder, **SETTINGS), num_pages=3)
    engine.add("gone", [sequence([5, 6], 50)])
    engine.step()
    engine.release("gone", [0])
    ours = generate(engine, requests())
    plain = generate(engine_for(folder, kernels="torch"), requests())
    assert [[token.id for token in o.tokens] for o in ours] == [[token.id for token in o.tokens] for o in plain]
    assert ours[1].finish.reason == pb.FINISH_REASON_STOP_TOKEN
    assert engine.planner.load().preemptions > 0
    assert engine.planner.load().used_pages == 0


@pytest.mark.slow
@pytest.mark.parametrize("has_draft_model", [False, True])
def test_drafts_change_no_answer_of_overlapped_steps(folder, unchecked, has_draft_model):
    def requests():
        return [sequence([7, 8, 9] * 2, 90 if HAS_GPU else 7, top=1, allowed_token_ids=[7], temperature=1)]

    engine = engine_for(folder, speculate=3, draft_model=str(folder) if has_draft_model else None, **SETTINGS)
    ours = generate(engine, requests())
    engine.speculator = None
    assert engine.planner.load().accepted_tokens > 0
    assert answer(ours[0]) == answer(generate(engine, requests())[0])


@pytest.mark.skipif(HAS_GPU, reason="a graph is not called")
def test_a_graph_sees_only_fixed_buffers_and_its_padding_writes_nothing(folder, monkeypatch, unchecked):
    replayed = []

    def capture(_, function):
        return lambda: (replayed.append(len(function.args[0].token_ids)), function())[1]

    monkeypatch.setattr(Device, "capture", capture)
    engine = engine_for(folder, **SETTINGS)
    generate(engine, [sequence(random_ids(n), 2) for n in (1, 3, 5)])
    assert replayed == [16, 4]  # 9 tokens, then 3
    written = engine.runner.cache.layers[0].frames.abs().sum((1, 2, 4)) > 0
    assert written.sum() == 9 + 3


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_ranks_match_transformers(folder, size):
    """Three ranks all-reduce in another way than two. With too few cards, they exchange over gloo, not NCCL."""
    with ranks_for(folder, size, **SETTINGS) as engine:
        check_against_transformers(engine, folder, lengths=(600, 9) if HAS_GPU else (9,))


@needs_gpu
def test_graphs_capture_nccl(folder):
    expected = generate(engine_for(folder, **SETTINGS), [sequence(random_ids(40))])
    with ranks_for(folder, 1, **SETTINGS) as engine:
        is_alone = engine.runner.network.group.is_alone
        ours = generate(engine, [sequence(random_ids(40))])
    assert (is_alone, answer(ours[0])) == (False, answer(expected[0]))


@pytest.mark.slow
def test_one_pass_scores_a_reply_to_the_bit_and_checksums_see_the_device(folder, request):
    if not HAS_GPU:
        request.getfixturevalue("unchecked")
    engine = engine_for(folder, dtype=DTYPES[-1], weight_checksums=True, **SETTINGS)
    check_one_pass(engine, [sequence(random_ids(700 if HAS_GPU else 5), 60 if HAS_GPU else 3)])
    assert engine.commands.check_weights(math.inf, is_first=True) == []
    engine.runner.network.lm_head.data.view(-1)[0] += 1
    assert engine.commands.check_weights(math.inf, is_first=True) == ["the weights of rank 0"]


@needs_gpu
def test_real_widths(tmp_path):
    widths = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 16, "num_key_value_heads": 4}
    folder = save_tiny(tmp_path, **widths, head_dim=128, vocab_size=20_000, initializer_range=0.02)
    engine = engine_for(folder, dtype="bfloat16", **SETTINGS)
    check_against_transformers(engine, folder, 0.15, lengths=(5, 1500, 33))
    check_same_answer(engine)


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_same_answer_whatever_the_load(folder, dtype):
    check_same_answer(engine_for(folder, dtype=dtype, **SETTINGS))


@needs_gpu
def test_a_step_never_waits_for_the_device(folder):
    engine = engine_for(folder, **SETTINGS)
    requests = [sequence(random_ids(n), prompt_from=1, temperature=1, top_k=5, presence_penalty=1) for n in (9, 700)]
    requests[0].logprobs.stage = pb.LOGPROB_STAGE_SAMPLED
    torch.cuda.set_sync_debug_mode("error")  # waiting on an event, as a commit does, is allowed
    try:
        assert [len(output.tokens) for output in generate(engine, requests)] == [8, 8]
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_the_cache_stays_within_the_memory_fraction(tmp_path):
    folder = save_tiny(tmp_path, max_position_embeddings=65536)  # its cache could take 6 GB
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    fraction = (torch.cuda.memory_reserved() + 4e9) / total
    engine = engine_for(folder, cuda_memory_fraction=fraction, max_batch_total_tokens=None, **SETTINGS)
    generate(engine, [sequence(random_ids(2000, i), prompt_from=1, top=100) for i in range(8)])
    assert fraction * total - 1.5e9 < torch.cuda.memory_reserved() <= fraction * total
