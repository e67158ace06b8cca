"""What the audit asks of an engine. `check_same_answer` has each family's one pass, so only the rest is here."""

import math
import random

import pytest
import torch

from tests.shard.model.test_fallback import save
from tests.support.checks import SEEDED, check_constants_are_whole, check_one_pass
from tests.support.drafts import with_seer
from tests.support.engines import answer, engine_for, generate, pool, random_ids, replanned, sequence, with_adapters
from tests.support.models import save_adapter, save_case, save_tiny
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.model import checksums


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    return {name: save_adapter(tmp_path_factory.mktemp(name), tiny, seed) for seed, name in enumerate("ab")}


@pytest.fixture
def engine(tiny, adapters):
    return with_adapters(engine_for(tiny, max_loras=1, weight_checksums=True), **adapters)


def uncached(request):
    request.bypass_cache = True
    return request


def damaged(engine):
    return engine.commands.check_weights(math.inf, is_first=True)


def flip(tensor, rng):
    """Flips one bit. The same seed flips it back."""
    data = tensor.detach().view(-1).view(torch.uint8).numpy()
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3_next"])
def test_a_sequence_that_bypasses_the_cache_takes_nothing_and_leaves_nothing(tmp_path, name):
    engine = engine_for(save_case(tmp_path, name), max_batch_prefill_tokens=50)
    twins = generate(engine, [uncached(sequence(random_ids(100), 40)) for _ in range(2)])
    assert (engine.load().cached_pages, engine.load().computed_tokens) == (0, 2 * 139)

    requests = [sequence(random_ids(100), 40), uncached(sequence(random_ids(100), 40)), sequence(random_ids(100), 40)]
    outputs = [generate(engine, [request])[0] for request in requests]
    assert [output.cached_tokens > 0 for output in outputs] == [False, False, True]
    assert list(map(answer, twins + outputs)) == [answer(outputs[0])] * 5


def test_an_input_to_pool_may_bypass_the_cache(tiny):
    engine = engine_for(tiny, task="embed")
    (expected,) = pool(engine, [random_ids(100)])
    request = pb.Sequence(prompt_ids=random_ids(100), pooling=pb.Pooling(task=pb.TASK_EMBED), bypass_cache=True)
    (output,) = generate(engine, [request])
    assert (output.cached_tokens, output.pooled) == (0, expected.tobytes())


def test_one_pass_scores_replies_with_adapters_drafts_and_preemption(engine):
    requests = [sequence(random_ids(60, i), 30, adapter=name, **SEEDED) for i, name in enumerate(["a", "a", "", "b"])]
    pressed = with_seer(engine, generate(engine, requests), num_pages=5)
    check_one_pass(pressed, requests)
    assert pressed.load().preemptions and pressed.load().accepted_tokens


def test_one_pass_scores_replies_that_were_steered(tiny_chat):
    engine = engine_for(tiny_chat)
    engine.guides.processors.factories["halve"] = lambda _: lambda logits, *_: logits.div_(2)
    engine.info.processors.append("halve")
    requests = [sequence(random_ids(20, i), 10, **SEEDED) for i in range(4)]
    requests[0].grammar.regex = "[0-9]{30}"
    requests[1].processor.name = "halve"
    requests[2].thinking_budget.MergeFrom(pb.ThinkingBudget(max_tokens=2, ends=["</think>"]))
    requests[3].logprobs.stage = pb.LOGPROB_STAGE_SAMPLED
    assert [len(reply) for reply in check_one_pass(engine, requests)] == [10] * 4


def test_longrope_gives_raw_logprobs_only_where_one_pass_can_match_them(tmp_path):
    engine = engine_for(save_case(tmp_path, "phi3 longrope"))  # it switches after 128 tokens
    replies = check_one_pass(engine, [sequence(random_ids(length), 12) for length in (116, 117, 127, 129)])
    assert [len(reply) for reply in replies] == [12, 11, 1, 12]


@pytest.mark.parametrize("name", ["bert", "mpnet", "quantised", "gpt2", "rwkv", "t5"])
def test_a_flipped_bit_in_any_tensor_is_found(tmp_path, tiny, name):
    if name in ("bert", "mpnet"):
        engine = engine_for(save_tiny(tmp_path, name, head=""), weight_checksums=True)
        pool(engine, [random_ids(20)])
    else:
        folder, settings = (tiny, {"quantize": "int4"}) if name == "quantised" else (save(tmp_path, name), {})
        engine = engine_for(folder, weight_checksums=True, **settings)
        generate(engine, [sequence(random_ids(20), 2)])
    network = engine.runner.network
    if network.impl == "tokenloom":
        check_constants_are_whole(network)

    tensors = [tensor for tensor in network.constants() if tensor.numel() and tensor.is_contiguous()]
    assert sum(tensor.nbytes for tensor in tensors) > 50_000
    for seed, tensor in enumerate(tensors):
        assert damaged(engine) == []
        flip(tensor, random.Random(seed))
        assert damaged(engine) == ["the weights of rank 0"]
        flip(tensor, random.Random(seed))


def test_a_flipped_bit_in_an_adapter_is_found_on_the_host_and_in_its_slot(engine):
    generate(engine, [sequence(random_ids(5), 1, adapter="a")])
    slots = engine.runner.network.slots
    in_use, idle = slots.adapters.values()
    for tensor in (idle.data, idle.table, slots.pool[0, : len(in_use.data)], slots._tables):
        assert damaged(engine) == []
        flip(tensor, random.Random(0))
        assert damaged(engine) == ["the adapters of rank 0"]
        flip(tensor, random.Random(0))


def test_nothing_that_is_done_on_purpose_between_slices_counts_as_damage(tiny, adapters, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "PIECE_BYTES", 16384)
    engine = with_adapters(engine_for(tiny, max_loras=1, weight_checksums=True), **adapters)
    other = save_tiny(tmp_path, seed=1)
    rng = random.Random(0)
    for update_at in (-1, 10, -1):
        num_slices = 0
        while (found := engine.commands.check_weights(0, is_first=num_slices == 0)) is None:
            if num_slices == update_at:
                engine.update_weights(str(other))
            name = rng.choice("ab")
            if rng.random() < 0.1:
                with_adapters(engine, **{name: adapters[rng.choice("ab")]})
            generate(engine, [sequence(random_ids(3), 1, adapter=name)])
            num_slices += 1
        assert (found, num_slices > 10) == ([], True)

    flip(engine.runner.network.lm_head.data, rng)
    assert damaged(engine) == ["the weights of rank 0"]


def test_no_checksum_is_taken_unless_it_is_asked_for(tiny, adapters, monkeypatch):
    monkeypatch.delattr(checksums, "hash_piece")
    assert not replanned(with_adapters(engine_for(tiny, max_loras=1), **adapters)).info.has_checksums
